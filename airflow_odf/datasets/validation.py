"""The rules by which one block may follow another. Commits, transfers and Verify all apply them through ``advance``."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from airflow_odf.datasets.blocks import Block, Event
from airflow_odf.datasets.errors import IncompatibleSchema, InvalidChain, InvalidIdentifier
from airflow_odf.datasets.evolution import evolution_problems
from airflow_odf.datasets.identifiers import parse_did
from airflow_odf.datasets.state import ChainState


def advance(state: ChainState, block: Block) -> ChainState:
    """The state after ``block``. Raises InvalidChain, naming the block and the rule, if it may not come next."""
    problem = next(_link(state, block), None)
    if problem is None and block.kind in _RULES:
        problem = next(_RULES[block.kind](state, block.event), None)
    if problem is not None:
        raise InvalidChain(
            f"block {block.hash} ({block.kind}, number {block.sequence}) is invalid: {problem}",
            details={"blockHash": block.hash},
        )
    return state.after(block)


def has_effect(state: ChainState, event: Event) -> bool:
    """Whether an AddData or ExecuteTransform says anything new. One that does not may not be appended."""
    if "newData" in event:
        return True
    previous = state.last_data_event
    carried = ("newCheckpoint", "newWatermark", "newSourceState")
    if not any(name in event for name in carried):
        return False
    return any(event.get(name) != previous.get(name) for name in carried) or any(
        "newBlockHash" in read for read in event.get("queryInputs", ())
    )


def _link(state: ChainState, block: Block) -> Iterator[str]:
    if (block.kind == "Seed") == state.exists:
        yield "the first block, and no other, must be a Seed"
    if block.prev_hash != state.head:
        yield f"its previous block is {block.prev_hash}, not {state.head}"
    if block.sequence != state.sequence + 1:
        yield f"its sequence number must be {state.sequence + 1}"
    if state.system_time is not None and block.system_time < state.system_time:
        yield "its system time is before the previous block's"


def _data(state: ChainState, event: Event) -> Iterator[str]:
    if event.get("prevOffset") != state.last_offset:
        yield f"prevOffset is {event.get('prevOffset')}, but the last offset is {state.last_offset}"
    if "newData" in event:
        interval = event["newData"]["offsetInterval"]
        if interval["start"] != state.next_offset:
            yield f"its offsets start at {interval['start']}, not at {state.next_offset}"
        if interval["end"] < interval["start"]:
            yield "its offsets end before they start"
        if not state.has_schema:
            yield "it has data, but no SetDataSchema came before it"
    if state.watermark is not None and event.get("newWatermark", state.watermark - 1) < state.watermark:
        yield "its watermark is absent or before the previous one"
    if event.get("prevCheckpoint") != (state.checkpoint or {}).get("physicalHash"):
        yield "prevCheckpoint is not the previous checkpoint"
    if not has_effect(state, event):
        yield "it has no data and changes nothing"


def _add_data(state: ChainState, event: Event) -> Iterator[str]:
    if state.kind != "Root":
        yield "only a root dataset may have AddData"
    yield from _data(state, event)


def _execute_transform(state: ChainState, event: Event) -> Iterator[str]:
    if state.kind != "Derivative":
        yield "only a derivative dataset may have ExecuteTransform"
    if state.transform is None:
        yield "no SetTransform came before it"
        return
    declared = [parse_did(entry["datasetRef"]) for entry in state.transform["inputs"]]
    if [read["datasetId"] for read in event["queryInputs"]] != declared:
        yield "its inputs are not those of the SetTransform, in their order"
    consumed = state.consumed
    for read in event["queryInputs"]:
        did = read["datasetId"]
        if (read.get("prevBlockHash"), read.get("prevOffset")) != consumed.get(did, (None, None)):
            yield f"input {did} does not continue where the previous ExecuteTransform stopped"
        for name in ("BlockHash", "Offset"):
            if f"new{name}" in read and read[f"new{name}"] == read.get(f"prev{name}"):
                yield f"input {did} has a new{name} equal to its prev{name}"
        if "newOffset" in read and "newBlockHash" not in read:
            yield f"input {did} has a newOffset without a newBlockHash"
    yield from _data(state, event)


def _sql(transform: Event) -> Iterator[str]:
    steps = transform.get("queries")
    if "query" in transform or not steps:
        yield "its SQL must be stored as a non-empty list of `queries`"
    elif "alias" in steps[-1] or not all("alias" in step for step in steps[:-1]):
        yield "every query but the last needs an alias, and the last may not have one"


def _set_transform(state: ChainState, event: Event) -> Iterator[str]:
    inputs = event["inputs"]
    if not inputs:
        yield "it has no inputs"
    if not all("alias" in entry for entry in inputs):
        yield "an input has no alias"
    try:
        if len({parse_did(entry["datasetRef"]) for entry in inputs}) != len(inputs):
            yield "it lists one input twice"
    except InvalidIdentifier as error:
        yield f"inputs must be given by id, and {error}"
    yield from _sql(event["transform"])


def _source(event: Event) -> Iterator[str]:
    if "ddlSchema" in event["read"] and "schema" in event["read"]:
        yield "its read step has both ddlSchema and schema"
    if "preprocess" in event:
        yield from _sql(event["preprocess"])


def _set_polling_source(state: ChainState, event: Event) -> Iterator[str]:
    if state.push_sources:
        yield "the dataset has a push source"
    if event["fetch"]["kind"] == "EthereumLogs" and not event["fetch"].keys() & {"chainId", "nodeUrl"}:
        yield "an EthereumLogs fetch needs chainId or nodeUrl"
    yield from _source(event)


def _add_push_source(state: ChainState, event: Event) -> Iterator[str]:
    if "SetPollingSource" in state.events:
        yield "the dataset has a polling source"
    if state.push_sources.get(event["sourceName"]) == event:
        yield "it repeats the current source of that name"
    yield from _source(event)


def _disable_polling_source(state: ChainState, event: Event) -> Iterator[str]:
    if "SetPollingSource" not in state.events:
        yield "the dataset has no polling source"


def _disable_push_source(state: ChainState, event: Event) -> Iterator[str]:
    if event["sourceName"] not in state.push_sources:
        yield "the dataset has no push source of that name"


def _set_data_schema(state: ChainState, event: Event) -> Iterator[str]:
    if ("schema" in event) == ("rawArrowSchema" in event):
        yield "it must have exactly one of schema and rawArrowSchema"
    current = state.events.get("SetDataSchema")
    if current is None or "schema" not in event:
        return
    if event == current:
        yield "it repeats the current schema"
    try:
        yield from evolution_problems(current, event["schema"])
    except IncompatibleSchema as error:
        yield str(error)


_RULES: dict[str, Callable[[ChainState, Event], Iterator[str]]] = {
    "AddData": _add_data,
    "ExecuteTransform": _execute_transform,
    "SetTransform": _set_transform,
    "SetPollingSource": _set_polling_source,
    "AddPushSource": _add_push_source,
    "DisablePollingSource": _disable_polling_source,
    "DisablePushSource": _disable_push_source,
    "SetDataSchema": _set_data_schema,
}
