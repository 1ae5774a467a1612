"""Generated input files: ten columns of mixed types, with text and nulls, about 110 bytes a row as CSV."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as csv
import pyarrow.parquet as pq

from benchmarks.jobs.totals import COLUMN, totals
from benchmarks.lab import Lab

Version = Literal["base", "Ledger", "Snapshot"]

_PART = 125_000


class Input(NamedTuple):
    path: Path
    totals: dict[str, int]


def input_file(lab: Lab, rows: int, suffix: Literal["csv", "parquet"], version: Version = "base") -> Input:
    """The base rows, or a later export of them in which 1% differ. ``rows`` is a multiple of 400."""

    def build(folder: Path) -> None:
        writer = csv.CSVWriter if suffix == "csv" else pq.ParquetWriter
        with writer(str(folder / f"rows.{suffix}"), records(0, 1).schema) as file:

            def written() -> Iterator[pa.Table]:
                for part in _parts(rows, version):
                    file.write_table(part)
                    yield part

            (folder / "totals.json").write_text(json.dumps(totals(written())))

    folder = lab.cached(f"{version}-{rows}-{suffix}", build)
    return Input(folder / f"rows.{suffix}", json.loads((folder / "totals.json").read_text()))


def records(start: int, length: int) -> pa.Table:
    """Rows whose ids count up from ``start``. The same arguments give the same rows."""
    seeds = iter(range(start * 100, start * 100 + 100))

    def fractions() -> pa.Array:
        return pc.random(length, initializer=next(seeds))

    def below(limit: float) -> pa.Array:
        return pc.multiply(fractions(), limit).cast(pa.int64(), safe=False)

    def text(prefix: str, limit: float) -> pa.Array:
        return pc.binary_join_element_wise(prefix, below(limit).cast(pa.string()), "")

    def sometimes(values: pa.Array, share: float) -> pa.Array:
        return pc.if_else(pc.less(fractions(), share), values, None)

    return pa.table(
        {
            "id": pa.arange(start, start + length),
            "event_time": pc.add(below(3e10), 16 * 10**11).cast(pa.timestamp("ms", "UTC")),
            "city": text("city-", 500),
            "customer": text("c-", 1e12),
            "price": pc.round(pc.multiply(fractions(), 1000), 2),
            "discount": sometimes(pc.round(fractions(), 4), 0.9),
            COLUMN: below(1000),
            "paid": pc.less(fractions(), 0.5),
            "note": sometimes(text("order ", 1e9), 0.7),
            "status": pa.array(["open", "shipped", "returned"]).take(below(3)),
        }
    )


def _parts(rows: int, version: Version) -> Iterator[pa.Table]:
    """A Ledger gains 1% of rows. In a Snapshot, of every 400 rows two change, one goes and one is new."""
    for start in range(0, rows, _PART):
        part = records(start, min(_PART, rows - start))
        if version == "Snapshot":
            place = pc.subtract(part["id"], pc.multiply(pc.divide(part["id"], 400), 400))
            changed = pc.is_in(place, pa.array([100, 300]))
            values = pc.add(part[COLUMN], changed.cast(pa.int64()))
            part = part.set_column(part.schema.get_field_index(COLUMN), COLUMN, values).filter(pc.not_equal(place, 0))
        yield part
    if version != "base":
        yield records(rows, rows // (100 if version == "Ledger" else 400))
