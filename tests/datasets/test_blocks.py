import json
import random
import re
import struct
from datetime import UTC, datetime

import flatbuffers
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_odf.datasets import codec, times
from airflow_odf.datasets.blocks import Block
from airflow_odf.datasets.errors import InvalidBlock, InvalidIdentifier
from airflow_odf.datasets.identifiers import hash_bytes, new_did, parse_did, parse_hash
from airflow_odf.datasets.tables import ENUMS, TABLES, UNIONS, variant_table
from tests.support import corpus


def vectors(name):
    return json.loads(corpus("vectors", name).read_text())


def nanos(text):
    whole, _, fraction = text.removesuffix("Z").partition(".")
    return times.from_datetime(datetime.fromisoformat(whole + "Z")) + int(fraction.ljust(9, "0"))


def build(value, version):
    event = dict(value["event"])
    if "newWatermark" in event:
        event["newWatermark"] = nanos(event["newWatermark"])
    block = Block.build(
        event,
        system_time=nanos(value["systemTime"]),
        prev_hash=value.get("prevBlockHash"),
        sequence=value["sequenceNumber"],
        version=version,
    )
    assert block.event == event
    assert nanos(times.format_nanos(block.system_time)) == nanos(value["systemTime"])
    return block


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("file", ["blocks.json", "blocks-derived.json"])
def test_known_blocks_are_reproduced_byte_for_byte(file, version):
    known = vectors(file)["vectors"]
    assert len(known) >= 5
    for vector in known:
        block, expected = build(vector["block"], version), vector[f"v{version}"]
        assert (block.data.hex(), block.hash) == (expected["bytesHex"], expected["hash"]), vector["name"]


def test_blocks_written_by_kamu_are_reproduced_byte_for_byte():
    files = [(d["dataset"], block) for d in vectors("real-blocks.json")["datasets"] for block in d["blocks"]]
    assert len(files) == 12
    for dataset, known in files:
        stored = corpus("kamu-datasets", dataset, "blocks", known["hash"]).read_bytes()
        assert build(known["block"], 2) == Block.decode(stored)


def test_every_spelling_of_an_identifier_gives_the_canonical_one():
    for vector in vectors("identifiers.json")["vectors"]:
        if "didOdf" in vector:
            assert {parse_did(vector[form]) for form in ("didOdf", "didOdfBase58", "didKey")} == {vector["didOdf"]}
        else:
            forms = [vector[form] for form in ("base16", "base16Upper", "base58btc") if form in vector]
            assert {parse_hash(form) for form in forms} == {vector["base16"]}
        if "inputUtf8" in vector:
            assert hash_bytes(vector["inputUtf8"].encode()) == vector["base16"]


@pytest.mark.parametrize("text", ["", "f", "f1620ab", "../refs/head", "z0OIl", "f1620" + "0" * 64 + "\n", "z" * 200])
def test_malformed_identifiers_are_refused(text):
    with pytest.raises(InvalidIdentifier):
        parse_hash(text)
    with pytest.raises(InvalidIdentifier):
        parse_did("did:odf:" + text)


@given(st.datetimes(timezones=st.just(UTC)))
def test_times_agree_with_the_standard_calendar(moment):
    value = times.from_datetime(moment)
    assert times.to_parts(value)[:2] == (moment.year, moment.timetuple().tm_yday)
    assert datetime.fromisoformat(times.format_nanos(value)) == times.to_datetime(value) == moment


def random_value(rng, type_, depth=0):
    if type_ in UNIONS:
        variant = rng.choice(UNIONS[type_] if depth < 6 or type_ != "DataType" else ["Bool", "Decimal"])
        return {"kind": variant, **random_value(rng, variant_table(type_, variant), depth + 1)}
    if type_ == "ExtraAttributes":
        return {"b": [1, "é"], "a": {"x": None}}
    if type_ == "PrepStepWrapper":
        return random_value(rng, "PrepStep")
    if type_ in TABLES:
        return {
            field.name: [random_value(rng, field.type, depth + 1) for _ in range(rng.randrange(3))]
            if field.vector
            else random_value(rng, field.type, depth + 1)
            for field in TABLES[type_]
            if not field.optional or rng.random() < 0.6
        }
    choices = {
        "str": ["", "text", "é\0"],
        "bool": [False, True],
        "time": [0, -1, 1_700_000_000_123_456_789, -(10**21), 10**21],
        "hash": [hash_bytes(b"")],
        "did": ["did:odf:fed01" + "ab" * 32],
        "base64": ["", "AAEC"],
        "u64": [0, 1, 2**64 - 1],
    }
    return rng.choice(ENUMS[type_][1] if type_ in ENUMS else choices.get(type_, [0, 7]))


def random_block(rng):
    return Block.build(random_value(rng, "MetadataEvent"), system_time=5, prev_hash=hash_bytes(b""), sequence=1)


def test_any_event_survives_a_round_trip():
    rng = random.Random(1)
    for _ in range(500):
        event, time = random_value(rng, "MetadataEvent"), random_value(rng, "time")
        block = Block.build(event, system_time=time, prev_hash=None, sequence=0, version=rng.choice([2, 3]))
        assert (block.event, block.system_time) == (event, time)


def test_damaged_bytes_decode_or_raise_invalid_block():
    rng, refused = random.Random(2), 0
    for _ in range(150):
        original = random_block(rng).data
        for _ in range(60):
            data = bytearray(original)
            for _ in range(rng.choice([1, 1, 2, 8])):
                position = rng.randrange(len(data))
                patch = rng.choice([rng.randbytes(1), b"\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\0"])
                data[position : position + len(patch)] = patch
            try:
                Block.decode(bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data))
            except InvalidBlock:
                refused += 1
    assert 4000 < refused < 9000


def nested_maps(levels, shared):
    """A DataField whose type is a Map of Maps. Sharing each level between key and value doubles the decoded size."""
    builder, tags = flatbuffers.Builder(0), {name: number for number, name in enumerate(UNIONS["DataType"], 1)}
    name = builder.CreateString("x")
    builder.StartObject(0)
    inner = leaf = (tags["Bool"], builder.EndObject())
    for _ in range(levels):
        builder.StartObject(4)
        for slot, (tag, table) in ((0, inner), (2, inner if shared else leaf)):
            builder.PrependUint8Slot(slot, tag, 0)
            builder.PrependUOffsetTRelativeSlot(slot + 1, table, 0)
        inner = (tags["Map"], builder.EndObject())
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(0, name, 0)
    builder.PrependUint8Slot(1, inner[0], 0)
    builder.PrependUOffsetTRelativeSlot(2, inner[1], 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def test_small_buffers_cannot_describe_huge_or_deep_values():
    assert codec.decode("DataField", nested_maps(3, shared=True))["type"]["kind"] == "Map"
    with pytest.raises(InvalidBlock, match="more than it can hold"):
        codec.decode("DataField", nested_maps(80, shared=True))
    with pytest.raises(InvalidBlock, match="nested too deeply"):
        codec.decode("DataField", nested_maps(2000, shared=False))


def test_other_manifest_versions_are_named():
    data = bytearray(random_block(random.Random(3)).data)
    struct.pack_into("<i", data, data.index(struct.pack("<iq", 3, 0x400000)), 1)
    with pytest.raises(InvalidBlock, match="version 1 cannot be read"):
        Block.decode(bytes(data))


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"kind": "SetInfo", "descripton": "x"}, "SetInfo has no field descripton"),
        ({"kind": "Seed", "datasetKind": "Root"}, "Seed needs datasetId"),
        ({"kind": "Seed", "datasetId": new_did(), "datasetKind": "Leaf"}, "Leaf"),
        ({"kind": "AddData", "prevOffset": -1}, "cannot be written"),
        ({"kind": "Nothing"}, "no kind of MetadataEvent"),
    ],
)
def test_a_value_that_does_not_fit_is_not_written(event, message):
    with pytest.raises(InvalidBlock, match=re.escape(message)):
        Block.build(event, system_time=0, prev_hash=None, sequence=0)
