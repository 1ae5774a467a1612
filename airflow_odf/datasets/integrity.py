"""Checking a stored dataset against its own hashes. Nothing here writes, and nothing trusts the cache."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from airflow_odf.datasets.blocks import Block, DataSlice
from airflow_odf.datasets.dataset import HEAD, Dataset
from airflow_odf.datasets.errors import DatasetNotFound, IncompatibleSchema
from airflow_odf.datasets.identifiers import hash_file
from airflow_odf.datasets.logical_hash import LogicalHasher
from airflow_odf.datasets.reader import open_slice, prefetched, read_rows
from airflow_odf.datasets.state import ChainState
from airflow_odf.datasets.validation import advance
from airflow_odf.datasets.writer import counts_from

log = logging.getLogger(__name__)

# Below this many rows, handing a batch to other threads costs more than it saves.
_PARALLEL_ROWS = 8192


@dataclass(frozen=True)
class Verified:
    """What was checked and found intact."""

    state: ChainState
    blocks: int
    slices: int
    checkpoints: int
    records: int
    size: int


def verify_dataset(
    dataset: Dataset, head: str | None = None, on_progress: Callable[[str], None] = lambda message: None
) -> Verified:
    """Check the rules of the chain, both hashes and the offsets of every slice, and every checkpoint.

    The first fault raises an OdfError that names the block or file, in its message and in its details.
    """
    head = head or dataset.head()
    if head is None:
        raise DatasetNotFound(f"there is no dataset at {dataset.storage.url}: it has no {HEAD}")
    blocks: list[Block] = []
    for block in dataset.walk(head):
        blocks.append(block)
        on_progress(f"Read {len(blocks):,} of {blocks[0].sequence + 1:,} blocks")

    state = ChainState()
    slices: list[tuple[DataSlice, str]] = []
    checkpoints: set[tuple[str, int]] = set()
    for block in reversed(blocks):
        state = advance(state, block)
        if data := block.slice:
            slices.append((data, state.vocabulary.offset))
        checkpoints |= {(key, size) for key, size in block.files.items() if key.startswith("checkpoints/")}

    files = prefetched(dataset, [data for data, _ in slices])
    with ThreadPoolExecutor(min(8, pa.cpu_count()), "odf-verify") as pool, closing(files):
        for number, ((data, content), (_, offset_column)) in enumerate(zip(files, slices, strict=True), 1):
            _verify_slice(dataset, data, content, offset_column, pool)
            on_progress(f"Checked {number:,} of {len(slices):,} slices")
    for key, size in sorted(checkpoints):
        _verify_checkpoint(dataset, key, size)

    size = sum(data.size for data, _ in slices) + sum(size for _, size in checkpoints)
    return Verified(state, len(blocks), len(slices), len(checkpoints), state.next_offset, size)


def _verify_slice(dataset: Dataset, data: DataSlice, content: bytes | None, offset_column: str, pool: Executor) -> None:
    with open_slice(dataset, data, content, check_hash=True, pool=pool) as file:
        schema = file.schema_arrow
        if schema.names.count(offset_column) != 1:
            raise dataset.corrupt(data.key, f"it has no column '{offset_column}'")
        try:
            hasher = LogicalHasher(schema)
        except IncompatibleSchema as error:
            raise dataset.corrupt(data.key, str(error)) from error

        position, doubtful = data.start, False
        running: list[Future[None]] = []
        for batch in read_rows(file, 0, data.num_records):
            if not counts_from(batch.column(offset_column), position):
                raise dataset.corrupt(data.key, f"its offsets are not {data.start} to {data.end}, as its block records")
            position += len(batch)
            doubtful = doubtful or any(map(_has_nulls_at_two_levels, batch.columns))
            for job in running:
                job.result()
            if len(batch) < _PARALLEL_ROWS:
                hasher.update(batch)
            else:
                running = [pool.submit(job) for job in hasher.jobs(batch)]
        for job in running:
            job.result()
        written_in_rust = (file.metadata.created_by or "").startswith(("parquet-rs", "datafusion"))

    if hasher.digest() != data.logical_hash:
        if not (doubtful and written_in_rust):
            raise dataset.corrupt(data.key, "its records do not match its logical hash")
        log.warning(
            "Only the physical hash of %s could be checked: kamu's logical hash of a struct is not reproducible "
            "when both the struct and one of its fields have nulls",
            data.key,
        )


def _has_nulls_at_two_levels(column: pa.Array, under_nulls: bool = False) -> bool:
    if under_nulls and column.null_count:
        return True
    return pa.types.is_struct(column.type) and any(
        _has_nulls_at_two_levels(column.field(index), under_nulls or column.null_count > 0)
        for index in range(column.type.num_fields)
    )


def _verify_checkpoint(dataset: Dataset, key: str, size: int) -> None:
    with dataset.storage.local_copy(key) as path:
        if path is None:
            raise dataset.missing(key)
        if path.stat().st_size != size or key != f"checkpoints/{hash_file(path)}":
            raise dataset.corrupt(key, "its content does not match its size and hash")
