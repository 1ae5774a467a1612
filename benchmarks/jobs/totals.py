"""The check that every data job ends with: how many rows it left, and the sum of one column."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

COLUMN = "quantity"


def totals(batches: Iterable[pa.RecordBatch | pa.Table]) -> dict[str, int]:
    """A record whose ``op`` retracts a row, or is the first half of a correction, counts against both."""
    rows = total = 0
    for batch in batches:
        signs = pa.array([1, -1, -1, 1]).take(batch["op"]) if "op" in batch.schema.names else pa.repeat(1, len(batch))
        rows += pc.sum(signs, min_count=0).as_py()
        total += pc.sum(pc.multiply(signs, batch[COLUMN]), min_count=0).as_py()
    return {"rows": rows, "sum": total}
