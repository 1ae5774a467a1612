"""dlt on its fast path: fed Arrow batches, which it does not normalise row by row, and writing Parquet to a folder."""

from __future__ import annotations

from pathlib import Path

import dlt
import pyarrow.csv as csv
import pyarrow.parquet as pq

from benchmarks.jobs import Stopwatch
from benchmarks.jobs.totals import COLUMN, totals


def append(watch: Stopwatch, source: str, work: str) -> dict[str, int]:
    with watch.timing():
        destination = dlt.destinations.filesystem(f"{work}/out")
        pipeline = dlt.pipeline("bench", f"{work}/pipelines", destination=destination, dataset_name="bench")
        batches = (batch for batch in csv.open_csv(source))
        pipeline.run(batches, table_name="events", write_disposition="append", loader_file_format="parquet")
    return totals(pq.read_table(file, columns=[COLUMN]) for file in Path(work, "out/bench/events").glob("*.parquet"))
