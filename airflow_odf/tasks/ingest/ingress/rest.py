"""The ``RestEndpoint`` ingress: drains a push buffer."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from pydantic import TypeAdapter

from airflow_odf.resources.sources import BaseRead, ReadStep, SnapshotMerge
from airflow_odf.tasks.ingest import admission, buffer
from airflow_odf.tasks.ingest.errors import InvalidSource
from airflow_odf.tasks.ingest.files import write
from airflow_odf.tasks.ingest.ingress.base import Delivery, Fetch, State
from airflow_odf.tasks.ingest.rows import Part

_STEPS: TypeAdapter[BaseRead] = TypeAdapter(ReadStep)
_MAX_PARTS = 5_000


def deliveries(fetch: Fetch, ingress: object) -> Iterator[Delivery]:
    context, source = fetch.context, fetch.source
    if source.buffer is None:
        raise InvalidSource(f"Source {source.label} takes pushes, but the work order gives it no buffer.")
    state = fetch.previous_value(buffer.STATE_KIND)
    consumer = buffer.Consumer(context.storage(source.buffer), source, context.target.id, state)

    def commit(parts: list[Part], moment: datetime | None, position: int) -> Iterator[Delivery]:
        state = State(buffer.STATE_KIND, consumer.state_at(position))
        yield Delivery(parts, state, moment, position == consumer.end, partial(consumer.claim, position))
        consumer.release(position, admission.columns_of(fetch.reader()))

    # Pushes share a commit, unless each is a whole snapshot or they differ in the event time that they were given.
    parts: list[Part] = []
    moment, position = None, consumer.position
    for entry, batch, dropped in consumer.batches():
        shares = batch.event_time == moment and not isinstance(source.spec.merge, SnapshotMerge)
        if parts and (not shares or len(parts) == _MAX_PARTS):
            yield from commit(parts, moment, position)
            parts = []
        # What is left of a snapshot would retract the rest of it.
        skip = 0 if isinstance(source.spec.merge, SnapshotMerge) else dropped
        step = _STEPS.validate_python(batch.read)
        parts.append(Part(write(batch.body, context.scratch), "the pushed data", step, skip))
        moment, position = batch.event_time, entry.end

    # Even without records the cursor moves to the end, or a Source trigger would go on counting those that are gone.
    if consumer.position < consumer.end:
        yield from commit(parts, moment, consumer.end)
    else:
        consumer.release(consumer.end, admission.columns_of(fetch.reader()))
    consumer.sweep(context.settings)
