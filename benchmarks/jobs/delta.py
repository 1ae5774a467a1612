"""deltalake, with its defaults."""

from __future__ import annotations

from typing import Any

import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake

from benchmarks.jobs import Stopwatch
from benchmarks.jobs.totals import COLUMN, totals


def create(watch: Stopwatch, source: str, work: str, commits: int) -> dict[str, int]:
    rows = pq.read_table(source)
    size = len(rows) // commits
    with watch.timing():
        write_deltalake(work, rows.slice(0, size))
        table = DeltaTable(work)
        for start in range(size, len(rows), size):
            write_deltalake(table, rows.slice(start, size), mode="append")
    return _facts(work)


def ledger(watch: Stopwatch, source: str, work: str) -> dict[str, int]:
    with watch.timing():
        _merge(source, work).when_not_matched_insert_all().execute()
    return _facts(work)


def snapshot(watch: Stopwatch, source: str, work: str) -> dict[str, int]:
    """Updates every match. Finding the rows that differ, as a Snapshot does, makes deltalake slower."""
    with watch.timing():
        merge = _merge(source, work).when_matched_update_all().when_not_matched_insert_all()
        merge.when_not_matched_by_source_delete().execute()
    return _facts(work)


def compact(watch: Stopwatch, work: str) -> dict[str, int]:
    with watch.timing():
        DeltaTable(work).optimize.compact()
    return _facts(work)


def _merge(source: str, work: str) -> Any:
    return DeltaTable(work).merge(pq.read_table(source), "s.id = t.id", source_alias="s", target_alias="t")


def _facts(work: str) -> dict[str, int]:
    files = DeltaTable(work).file_uris()
    return {**totals(pq.read_table(file, columns=[COLUMN]) for file in files), "files": len(files)}
