"""Printing Arrow records. JSON and CSV are streamed, so any number of rows fits in memory."""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from airflow_odf.cli.output import note, print_data, print_table
from airflow_odf.datasets.plain import plain_rows

_TABLE_ROWS = 1000


def print_rows(output: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    rows = (row for batch in batches for row in plain_rows(batch))
    objects = (dict(zip(schema.names, row, strict=True)) for row in rows)
    if output == "table":
        print_table(schema.names, map(_as_text, islice(rows, _TABLE_ROWS)))
        if next(rows, None) is not None:
            note(f"Only the first {_TABLE_ROWS:,} rows are shown. `-o csv` and `-o json` give all.")
    elif output == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(schema.names)
        writer.writerows(map(_as_text, rows))
    elif output == "json":
        _print_json(objects)
    else:
        print_data(output, list(objects))


def _print_json(objects: Iterator[dict[str, Any]]) -> None:
    opening = "["
    for item in objects:
        print(f"{opening}\n  {json.dumps(item, ensure_ascii=False)}", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _as_text(row: tuple[Any, ...]) -> list[Any]:
    return [json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value for value in row]
