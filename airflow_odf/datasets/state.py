"""All that a writer needs to know about a chain, as a fold over its blocks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_odf.datasets.blocks import DATA_EVENTS, Block, Event

# The state is cached at every block whose sequence number is a multiple of this.
STRIDE = 32


class Vocabulary(NamedTuple):
    """The names of the system columns, in their order."""

    offset: str = "offset"
    op: str = "op"
    system_time: str = "system_time"
    event_time: str = "event_time"

    @classmethod
    def of(cls, event: Event) -> Vocabulary:
        keys = ("offsetColumn", "operationTypeColumn", "systemTimeColumn", "eventTimeColumn")
        return cls(*(event.get(key, default) for key, default in zip(keys, cls(), strict=True)))


@dataclass(frozen=True)
class ChainState:
    """A chain as of the block ``head``. ``ChainState()`` is the chain that does not exist yet."""

    head: str | None = None
    sequence: int = -1
    system_time: int | None = None
    # The newest event of each kind.
    events: dict[str, Event] = field(default_factory=dict)
    # The newest SourceState ({"sourceName", "kind", "value"}) and the AddPushSource in force, by source name.
    source_states: dict[str, dict[str, str]] = field(default_factory=dict)
    push_sources: dict[str, Event] = field(default_factory=dict)
    # Hashes by sequence number: the last STRIDE blocks, the last STRIDE multiples of STRIDE, of STRIDE², and so on.
    # Any ancestor is therefore a few cached states away.
    trail: dict[int, str] = field(default_factory=dict, repr=False)
    # The block before the newest SetTransform, whose state has the query before that.
    before_transform: str | None = None

    def after(self, block: Block) -> ChainState:
        """The state once ``block`` is appended. It checks nothing: see ``validation``."""
        event = block.event
        events = {**self.events, block.kind: event}
        source_states, push_sources = self.source_states, self.push_sources
        if source_state := event.get("newSourceState"):
            source_states = {**source_states, source_state["sourceName"]: source_state}
        if block.kind == "AddPushSource":
            push_sources = {**push_sources, event["sourceName"]: event}
        elif block.kind == "DisablePushSource":
            push_sources = {name: source for name, source in push_sources.items() if name != event["sourceName"]}
        elif block.kind == "DisablePollingSource":
            events.pop("SetPollingSource", None)

        trail = {**self.trail, block.sequence: block.hash}
        span = STRIDE
        while span < block.sequence:
            if (expired := block.sequence - span) % span:
                trail.pop(expired, None)
            span *= STRIDE
        before_transform = block.prev_hash if block.kind == "SetTransform" else self.before_transform
        return ChainState(
            block.hash, block.sequence, block.system_time, events, source_states, push_sources, trail, before_transform
        )

    @property
    def exists(self) -> bool:
        return self.head is not None

    @property
    def did(self) -> str:
        """The dataset's id. Like ``kind`` and ``seed``, it needs a chain that exists."""
        return str(self.events["Seed"]["datasetId"])

    @property
    def kind(self) -> str:
        """``Root`` or ``Derivative``."""
        return str(self.events["Seed"]["datasetKind"])

    @property
    def seed(self) -> str:
        """The hash of the first block."""
        return self.trail[0]

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.events.get("SetVocab", {}))

    @property
    def has_schema(self) -> bool:
        return "SetDataSchema" in self.events

    @property
    def transform(self) -> Event | None:
        return self.events.get("SetTransform")

    @property
    def last_data_event(self) -> Event:
        """The newest AddData or ExecuteTransform; empty if there is none."""
        return next((self.events[kind] for kind in DATA_EVENTS if kind in self.events), {})

    @property
    def last_offset(self) -> int | None:
        event = self.last_data_event
        offset: int | None = (
            event["newData"]["offsetInterval"]["end"] if "newData" in event else event.get("prevOffset")
        )
        return offset

    @property
    def next_offset(self) -> int:
        """The offset of the next record, which is also the number of records."""
        return 0 if self.last_offset is None else self.last_offset + 1

    @property
    def watermark(self) -> int | None:
        return self.last_data_event.get("newWatermark")

    @property
    def checkpoint(self) -> dict[str, Any] | None:
        return self.last_data_event.get("newCheckpoint")

    @property
    def consumed(self) -> dict[str, tuple[str | None, int | None]]:
        """The last block and offset that a derivative has read of each input, by the input's id."""
        return {
            read["datasetId"]: (
                read.get("newBlockHash", read.get("prevBlockHash")),
                read.get("newOffset", read.get("prevOffset")),
            )
            for read in self.events.get("ExecuteTransform", {}).get("queryInputs", ())
        }
