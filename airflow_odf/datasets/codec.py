"""FlatBuffers to and from plain values, by the tables in ``tables.py``.

A table is a dict in ODF's JSON spelling, without its absent fields; a union adds ``kind``. Times are integer
nanoseconds, hashes and ids are text, a raw Arrow schema is base64, and ``extra`` is the JSON object itself.
"""

from __future__ import annotations

import base64
import json
import struct
from typing import Any

import flatbuffers

from airflow_odf.datasets import times
from airflow_odf.datasets.errors import InvalidBlock, InvalidIdentifier
from airflow_odf.datasets.identifiers import parse_did, parse_hash
from airflow_odf.datasets.tables import ENUMS, TABLES, UNIONS, Field, variant_table

_MAX_DEPTH = 100
_MAX_SLOTS = max(field.slot + 2 for fields in TABLES.values() for field in fields)
_TIME = struct.Struct("<iHxxII")
_SCALARS = {
    name: struct.Struct("<" + code)
    for name, code in {
        "bool": "?",
        "u8": "B",
        "i16": "h",
        "u16": "H",
        "i32": "i",
        "u32": "I",
        "i64": "q",
        "u64": "Q",
    }.items()
}
_MALFORMED = (ValueError, TypeError, struct.error, RecursionError, InvalidIdentifier)


def encode(table: str, value: dict[str, Any], *, time_alignment: int = 4) -> bytes:
    """The bytes that kamu writes for this value. Block hashes depend on every choice of order and padding here."""
    writer = _Writer(time_alignment)
    try:
        writer.builder.Finish(writer.table(table, value, 0))
    except _MALFORMED as error:
        raise InvalidBlock(f"cannot be written as a metadata block: {error}") from error
    return bytes(writer.builder.Output())


def decode(table: str, data: bytes) -> dict[str, Any]:
    """Read untrusted bytes, in time and memory proportional to their length."""
    reader = _Reader(data)
    try:
        value: dict[str, Any] = reader.table(table, reader.follow(0), 0)
    except _MALFORMED as error:
        raise InvalidBlock(f"not a metadata block: {error}") from error
    return value


class _Writer:
    def __init__(self, time_alignment: int) -> None:
        self.builder = flatbuffers.Builder(512)
        self._time_alignment = time_alignment

    def table(self, name: str, value: Any, depth: int) -> int:
        if name == "ExtraAttributes":
            text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
            value = {"entries": text}
        elif name == "PrepStepWrapper":
            value = {"value": value}
        fields = TABLES[name]
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if unknown := value.keys() - {field.name for field in fields}:
            raise ValueError(f"{name} has no field {min(unknown)}")
        if absent := [field.name for field in fields if not field.optional and value.get(field.name) is None]:
            raise ValueError(f"{name} needs {absent[0]}")

        present = [(field, value[field.name]) for field in fields if value.get(field.name) is not None]
        offsets = {field.name: self._child(field, item, depth) for field, item in present if not _is_inline(field)}
        self.builder.StartObject(2 * len(fields))
        for field, item in present:
            if _is_inline(field):
                self._inline(field, item)
            elif field.type in UNIONS:
                self.builder.PrependUint8Slot(field.slot, UNIONS[field.type].index(item["kind"]) + 1, 0)
                self.builder.PrependUOffsetTRelativeSlot(field.slot + 1, offsets[field.name], 0)
            else:
                self.builder.PrependUOffsetTRelativeSlot(field.slot, offsets[field.name], 0)
        return int(self.builder.EndObject())

    def _child(self, field: Field, value: Any, depth: int) -> int:
        if not field.vector:
            return self._object(field.type, value, depth)
        items = [self._object(field.type, item, depth) for item in value]
        self.builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            self.builder.PrependUOffsetTRelative(item)
        return int(self.builder.EndVector())

    def _object(self, type_: str, value: Any, depth: int) -> int:
        if type_ in TABLES:
            return self.table(type_, value, depth + 1)
        if type_ in UNIONS:
            fields = dict(value)
            variant = fields.pop("kind", None)
            if variant not in UNIONS[type_]:
                raise ValueError(f"{variant!r} is no kind of {type_}")
            return self.table(variant_table(type_, variant), fields, depth + 1)
        if type_ == "str":
            return int(self.builder.CreateString(value))
        if type_ == "hash":
            value = bytes.fromhex(parse_hash(value).removeprefix("f"))
        elif type_ == "did":
            value = bytes.fromhex(parse_did(value).removeprefix("did:odf:f"))
        elif type_ == "base64":
            value = base64.b64decode(value)
        return int(self.builder.CreateByteVector(value))

    def _inline(self, field: Field, value: Any) -> None:
        if field.type == "time":
            packed, alignment = _TIME.pack(*times.to_parts(value)), self._time_alignment
        else:
            scalar, names = ENUMS.get(field.type, (field.type, None))
            number = value if names is None else names.index(value)
            if number == 0 and not field.optional:
                return
            packed = _SCALARS[scalar].pack(number)
            alignment = len(packed)
        builder = self.builder
        builder.Prep(alignment, len(packed))
        builder.head -= len(packed)
        builder.Bytes[builder.head : builder.head + len(packed)] = packed
        builder.Slot(field.slot)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        # Offsets may point at one object many times, so a small buffer could describe a huge value.
        self._budget = 4 * len(data) + 4096

    def follow(self, position: int) -> int:
        return position + self._number("u32", position)

    def table(self, name: str, position: int, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        self._spend(16)
        vtable = position - self._number("i32", position)
        slots = min(max(self._number("u16", vtable) - 4, 0) // 2, _MAX_SLOTS)
        places = [position + at if at else None for at in struct.unpack_from(f"<{slots}H", self._data, vtable + 4)]
        places += [None] * (_MAX_SLOTS - slots)

        value: dict[str, Any] = {}
        for field in TABLES[name]:
            at = places[field.slot]
            if at is None and field.optional:
                continue
            if field.type in UNIONS:
                item = self._union(field.type, at, places[field.slot + 1], depth)
            elif _is_inline(field):
                item = self._inline(field, at)
            else:
                item = None if at is None else self._child(field, self.follow(at), depth)
            if item is not None:
                value[field.name] = item
            elif not field.optional:
                raise ValueError(f"{name} lacks {field.name}")
        if name == "ExtraAttributes":
            return _attributes(value["entries"])
        return value["value"] if name == "PrepStepWrapper" else value

    def _union(self, union: str, tag_at: int | None, value_at: int | None, depth: int) -> dict[str, Any] | None:
        tag = 0 if tag_at is None else self._number("u8", tag_at)
        if tag == 0:
            return None
        if tag > len(UNIONS[union]) or value_at is None:
            raise ValueError(f"{union} number {tag} is unknown or has no value")
        variant = UNIONS[union][tag - 1]
        return {"kind": variant, **self.table(variant_table(union, variant), self.follow(value_at), depth + 1)}

    def _child(self, field: Field, position: int, depth: int) -> Any:
        if not field.vector:
            return self._object(field.type, position, depth)
        count = self._number("u32", position)
        self._spend(4 * count)
        return [self._object(field.type, self.follow(position + 4 + 4 * i), depth) for i in range(count)]

    def _object(self, type_: str, position: int, depth: int) -> Any:
        if type_ in TABLES:
            return self.table(type_, position, depth + 1)
        length = self._number("u32", position)
        self._spend(length)
        content = self._data[position + 4 : position + 4 + length]
        if len(content) != length:
            raise ValueError("it is cut short")
        if type_ == "str":
            return content.decode()
        if type_ == "hash":
            return parse_hash("f" + content.hex())
        if type_ == "did":
            return parse_did("did:odf:f" + content.hex())
        return base64.b64encode(content).decode() if type_ == "base64" else content

    def _inline(self, field: Field, position: int | None) -> Any:
        if position is None and field.type == "time":
            return None
        if position is not None and field.type == "time":
            year, day, seconds, nanos = _TIME.unpack_from(self._data, position)
            moment = times.from_parts(year, day, seconds, nanos)
            if times.to_parts(moment) != (year, day, seconds, nanos):
                raise ValueError(f"{field.name} is not a time")
            return moment
        scalar, names = ENUMS.get(field.type, (field.type, None))
        number = 0 if position is None else self._number(scalar, position)
        if names is not None and not 0 <= number < len(names):
            raise ValueError(f"{field.type} number {number} is unknown")
        return number if names is None else names[number]

    def _number(self, scalar: str, position: int) -> int:
        layout = _SCALARS[scalar]
        if not 0 <= position <= len(self._data) - layout.size:
            raise ValueError("an offset points outside it")
        number: int = layout.unpack_from(self._data, position)[0]
        return number

    def _spend(self, amount: int) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise ValueError("it describes more than it can hold")


def _is_inline(field: Field) -> bool:
    return field.type in _SCALARS or field.type in ENUMS or field.type == "time"


def _attributes(text: str) -> dict[str, Any]:
    attributes = json.loads(text)
    if not isinstance(attributes, dict):
        raise ValueError("extra attributes are not a JSON object")
    level: list[Any] = [attributes]
    for _ in range(_MAX_DEPTH):
        containers = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for container in containers for item in container if isinstance(item, dict | list)]
        if not level:
            return attributes
    raise ValueError("extra attributes are nested too deeply")
