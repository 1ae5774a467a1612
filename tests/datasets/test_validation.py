import pytest

from airflow_odf.datasets.blocks import Block, DataSlice
from airflow_odf.datasets.dataset import Dataset
from airflow_odf.datasets.errors import InvalidChain
from airflow_odf.datasets.evolution import evolution_problems, schema_of
from airflow_odf.datasets.identifiers import hash_bytes
from airflow_odf.datasets.state import ChainState
from airflow_odf.datasets.storage import LocalStorage
from airflow_odf.datasets.validation import advance
from tests.support import corpus

A, B = (f"did:odf:fed01{digit * 64}" for digit in "ab")
H1, H2 = hash_bytes(b"1"), hash_bytes(b"2")
ROOT = {"kind": "Seed", "datasetId": A, "datasetKind": "Root"}
DERIVATIVE = {**ROOT, "datasetKind": "Derivative"}
INFO = {"kind": "SetInfo"}
INT, TEXT = {"kind": "Int64"}, {"kind": "String"}
SOURCE = {"read": {"kind": "Csv"}, "merge": {"kind": "Append"}}
POLLING = {"kind": "SetPollingSource", "fetch": {"kind": "Url", "url": "u"}, **SOURCE}
PUSH = {"kind": "AddPushSource", "sourceName": "s", **SOURCE}
STATE = {"sourceName": "s", "kind": "k", "value": "v"}


def option(inner):
    return {"kind": "Option", "inner": inner}


def fields(**types):
    return {"fields": [{"name": name, "type": type_} for name, type_ in types.items()]}


def schema(**types):
    return {"kind": "SetDataSchema", "schema": fields(**types)}


def add(*offsets, **rest):
    return {"kind": "AddData", **({"newData": DataSlice(H1, H1, *offsets, 1).to_json()} if offsets else {}), **rest}


def transform(*inputs, **sql):
    entries = [{"datasetRef": did, "alias": "t"} for did in inputs]
    return {
        "kind": "SetTransform",
        "inputs": entries,
        "transform": {"kind": "Sql", "engine": "e", **(sql or {"queries": [{"query": "q"}]})},
    }


def run(did=A, **read):
    return {"kind": "ExecuteTransform", "queryInputs": [{"datasetId": did, **read}], "newWatermark": 1}


def chain(*events, **last):
    state = ChainState()
    for number, event in enumerate(events):
        link = {"system_time": 10, "prev_hash": state.head, "sequence": number}
        state = advance(state, Block.build(event, **link | (last if number == len(events) - 1 else {})))
    return state


TYPED = [ROOT, schema(a=INT)]
DERIVED = [DERIVATIVE, transform(A)]
STARTED = [*DERIVED, run(newBlockHash=H1, newOffset=0)]

BROKEN = [
    ("must be a Seed", [INFO]),
    ("must be a Seed", [ROOT, ROOT]),
    ("no SetDataSchema", [ROOT, add(0, 0)]),
    ("start at 1, not at 0", [*TYPED, add(1, 1)]),
    ("prevOffset is None", [*TYPED, add(0, 0), add(1, 1)]),
    ("prevOffset is 0", [*TYPED, add(0, 0, prevOffset=0)]),
    ("end before they start", [*TYPED, add(0, 0), add(1, 0, prevOffset=0)]),
    ("watermark is absent or before", [*TYPED, add(newWatermark=5), add(0, 0)]),
    ("watermark is absent or before", [*TYPED, add(newWatermark=5), add(0, 0, newWatermark=4)]),
    ("prevCheckpoint", [*TYPED, add(newCheckpoint={"physicalHash": H1, "size": 1}), add(0, 0)]),
    ("prevCheckpoint", [*TYPED, add(0, 0, prevCheckpoint=H1)]),
    ("changes nothing", [ROOT, add()]),
    ("changes nothing", [ROOT, add(newSourceState=STATE), add(newSourceState=STATE)]),
    ("only a root", [DERIVATIVE, add(newWatermark=1)]),
    ("only a derivative", [ROOT, transform(A), run()]),
    ("no SetTransform", [DERIVATIVE, run()]),
    ("not those of the SetTransform", [*DERIVED, run(B)]),
    ("does not continue", [*DERIVED, run(prevBlockHash=H1)]),
    ("does not continue", [*STARTED, run(prevBlockHash=H1, newBlockHash=H2)]),
    ("newBlockHash equal", [*STARTED, run(prevBlockHash=H1, prevOffset=0, newBlockHash=H1)]),
    ("newOffset equal", [*STARTED, run(prevBlockHash=H1, prevOffset=0, newBlockHash=H2, newOffset=0)]),
    ("without a newBlockHash", [*DERIVED, run(newOffset=0)]),
    ("changes nothing", [*STARTED, run(prevBlockHash=H1, prevOffset=0)]),
    ("no inputs", [DERIVATIVE, transform()]),
    ("by id", [DERIVATIVE, transform("name")]),
    ("twice", [DERIVATIVE, transform(A, A)]),
    ("no alias", [DERIVATIVE, {**transform(A), "inputs": [{"datasetRef": A}]}]),
    ("list of `queries`", [DERIVATIVE, transform(A, query="q")]),
    ("needs an alias", [DERIVATIVE, transform(A, queries=[{"query": "q"}, {"query": "q"}])]),
    ("needs an alias", [DERIVATIVE, transform(A, queries=[{"alias": "a", "query": "q"}])]),
    ("list of `queries`", [ROOT, {**PUSH, "preprocess": {"kind": "Sql", "engine": "e"}}]),
    ("has a push source", [ROOT, PUSH, POLLING]),
    ("has a polling source", [ROOT, POLLING, PUSH]),
    ("repeats the current source", [ROOT, PUSH, PUSH]),
    ("chainId or nodeUrl", [ROOT, {**POLLING, "fetch": {"kind": "EthereumLogs"}}]),
    ("both ddlSchema and schema", [ROOT, {**PUSH, "read": {"kind": "Csv", "ddlSchema": [], "schema": fields()}}]),
    ("no polling source", [ROOT, {"kind": "DisablePollingSource"}]),
    ("no push source", [ROOT, {"kind": "DisablePushSource", "sourceName": "s"}]),
    ("exactly one", [ROOT, {"kind": "SetDataSchema"}]),
    ("repeats the current schema", [*TYPED, schema(a=INT)]),
    ("'a' would be removed", [*TYPED, schema(b=option(INT))]),
    ("'b' must be optional", [*TYPED, schema(a=INT, b=INT)]),
    ("from Int64 to String", [*TYPED, schema(a=TEXT)]),
    ("would become optional", [*TYPED, schema(a=option(INT))]),
    ("would become required", [ROOT, schema(a=option(INT)), schema(a=INT)]),
    ("'s.x' would be removed", [ROOT, *(schema(s={"kind": "Struct", **f}) for f in (fields(x=INT), fields()))]),
]


@pytest.mark.parametrize(("rule", "events"), BROKEN, ids=[rule for rule, _ in BROKEN])
def test_a_block_that_breaks_a_rule_is_named_with_the_rule(rule, events):
    with pytest.raises(InvalidChain, match=rule) as caught:
        chain(*events)
    assert f"number {len(events) - 1}" in str(caught.value)
    assert caught.value.details["blockHash"] in str(caught.value)


@pytest.mark.parametrize(
    ("link", "rule"),
    [({"prev_hash": H1}, "previous block"), ({"sequence": 2}, "must be 1"), ({"system_time": 9}, "system time")],
)
def test_a_block_must_link_to_the_one_before(link, rule):
    with pytest.raises(InvalidChain, match=rule):
        chain(ROOT, INFO, **link)


def test_a_root_keeps_its_position_through_blocks_without_data():
    other = {**STATE, "sourceName": "other"}
    state = chain(
        *TYPED,
        add(0, 0, newSourceState=STATE),
        schema(b=option(TEXT), a=INT),
        add(prevOffset=0, newWatermark=-5, newSourceState=other),
        add(1, 4, prevOffset=0, newWatermark=-5),
    )
    assert (state.last_offset, state.watermark, state.source_states) == (4, -5, {"s": STATE, "other": other})


def test_a_derivative_keeps_its_position_in_an_input_that_did_not_move():
    idle = {**run(prevBlockHash=H1, prevOffset=0), "newWatermark": 2}
    assert chain(*STARTED, idle).consumed == {A: (H1, 0)}
    assert chain(
        *STARTED, idle, run(prevBlockHash=H1, prevOffset=0, newBlockHash=H2) | {"newWatermark": 2}
    ).consumed == {A: (H2, 0)}


def test_optionality_may_change_only_after_a_raw_arrow_schema():
    raw = Dataset(LocalStorage(corpus("kamu-datasets", "vessels.gps"))).state().events["SetDataSchema"]
    converted = schema_of(raw)
    tightened = {"fields": [{"name": "offset", "type": INT}, *converted["fields"][1:]]}
    assert evolution_problems(raw, tightened) == []
    assert evolution_problems({"schema": converted}, tightened) == ["column 'offset' would become required"]
    assert evolution_problems(raw, {"fields": converted["fields"][1:]}) == ["column 'offset' would be removed"]
