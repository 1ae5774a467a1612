"""The floor: CSV to snappy Parquet with pyarrow's defaults. No system columns, hashes, metadata or fsync."""

from __future__ import annotations

import pyarrow.csv as csv
import pyarrow.parquet as pq

from benchmarks.jobs import Stopwatch
from benchmarks.jobs.totals import COLUMN, totals


def streamed(watch: Stopwatch, source: str, work: str) -> dict[str, int]:
    with watch.timing(), csv.open_csv(source) as rows, pq.ParquetWriter(f"{work}/out.parquet", rows.schema) as writer:
        for batch in rows:
            writer.write_batch(batch)
    return totals([pq.read_table(f"{work}/out.parquet", columns=[COLUMN])])


def whole(watch: Stopwatch, source: str, work: str) -> dict[str, int]:
    with watch.timing():
        pq.write_table(csv.read_csv(source), f"{work}/out.parquet")
    return totals([pq.read_table(f"{work}/out.parquet", columns=[COLUMN])])
