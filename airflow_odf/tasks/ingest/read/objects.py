"""Arrow columns from JSON-like objects, and the inference of their schema."""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import accumulate, chain
from types import NoneType
from typing import Any

import msgspec
import pyarrow as pa

from airflow_odf.datasets.schemas import TIMESTAMP
from airflow_odf.tasks.ingest.errors import TooLarge, UnreadableData
from airflow_odf.tasks.ingest.read import text, values
from airflow_odf.tasks.ingest.read.cells import BadValue, loose, respell, shown
from airflow_odf.tasks.ingest.read.columns import Column, Expected, Origin, changed_type, no_value, nothing, type_name
from airflow_odf.tasks.ingest.read.json_syntax import Record

log = logging.getLogger(__name__)

MAX_FIELDS = 10_000

# Names the place of the value at an index, for messages.
Where = Callable[[int], str]

_KINDS = {bool: "Bool", int: "Int64", Decimal: "Float64", str: "String", list: "List", dict: "Struct"}
_EXACT_IN_FLOAT = 2**53
_ENCODER = msgspec.json.Encoder(decimal_format="number")


def as_json(value: Any) -> str:
    return _ENCODER.encode(value).decode()


def read(records: Callable[[], Iterator[Record]], expected: Expected, unit: str = "line") -> pa.RecordBatchReader:
    """Without a declared schema ``records`` is called twice, so that a key which first appears late is not lost.

    :param unit: what ``Record.line`` counts
    """
    if expected.declared is not None:
        fields, origins = list(expected.declared), dict.fromkeys(expected.declared.names, Origin.DECLARED)
    else:
        shape = _Shape("")
        for rows, where in _batches(records(), unit):
            shape.see(rows, where)
        if not shape.kinds:
            return nothing(expected)
        fields, origins = _infer(shape, expected)
        if not fields:
            raise UnreadableData("its records hold no values.")

    schema = pa.schema(fields)
    builders = [_Builder(target, target.name, origins[target.name], expected) for target in fields]
    builder = _Fields("", builders, is_declared=expected.declared is not None)
    arrays = (builder.build(rows, where) for rows, where in _batches(records(), unit))
    return pa.RecordBatchReader.from_batches(schema, (pa.RecordBatch.from_arrays(a, schema=schema) for a in arrays))


def _batches(records: Iterator[Record], unit: str) -> Iterator[tuple[list[Any], Where]]:
    def batch(rows: list[Any], lines: list[int]) -> tuple[list[Any], Where]:
        return rows, lambda index: f"{unit} {lines[index]:,}"

    rows, lines, size = [], [], 0
    for value, line, length in records:
        if type(value) is not dict:
            advice = " If the file is one array of records, set `read.kind: Json`." if type(value) is list else ""
            raise UnreadableData(f"{unit} {line:,}: a record must be an object, not {shown(as_json(value))}.{advice}")
        rows.append(value)
        lines.append(line)
        size += length
        if size >= text.BLOCK_SIZE:
            yield batch(rows, lines)
            rows, lines, size = [], [], 0
    if rows:
        yield batch(rows, lines)


def _flatten(groups: list[Any], where: Where) -> tuple[list[Any], list[int], Where]:
    """The items of all lists, the offset of each list, and the place of each item."""
    offsets = [0, *accumulate(len(group or ()) for group in groups)]
    items = list(chain.from_iterable(filter(None, groups)))
    return items, offsets, lambda index: where(bisect_right(offsets, index) - 1)


def _keys(rows: list[Any]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(filter(None, rows))))


@dataclass
class _Shape:
    """All that has been seen at one path. ``kinds`` gives the first place and value of each Python type."""

    path: str
    kinds: dict[type, tuple[str, Any]] = field(default_factory=dict)
    fields: dict[str, _Shape] = field(default_factory=dict)
    item: _Shape | None = None
    lowest: int = 0
    highest: int = 0

    def see(self, column: list[Any], where: Where) -> None:
        types = list(map(type, column))
        present = [kind for kind in dict.fromkeys(types) if kind is not NoneType]
        for kind in present:
            index = types.index(kind)
            self.kinds.setdefault(kind, (where(index), column[index]))
        if int in present:
            integers = [value for value in column if type(value) is int]
            self.lowest, self.highest = min(self.lowest, *integers), max(self.highest, *integers)
        if list in present:
            items, _, place = _flatten([value if type(value) is list else None for value in column], where)
            self.item = self.item or _Shape(f"{self.path}[]")
            self.item.see(items, place)
        if dict in present:
            rows = [value if type(value) is dict else {} for value in column]
            keys = _keys(rows)
            if len(self.fields.keys() | keys) > MAX_FIELDS:
                raise TooLarge(
                    f"{f'column {self.path!r}' if self.path else 'the file'} has more than {MAX_FIELDS:,} different "
                    "keys. Declare `read.schema`, with a Map or a String for objects whose keys are data."
                )
            for key in keys:
                child = self.fields.setdefault(key, _Shape(f"{self.path}.{key}".removeprefix(".")))
                child.see([row.get(key) for row in rows], where)

    def data_type(self, known: pa.DataType | None, storable: bool) -> pa.DataType:
        """The inferred type, or the dataset's if the values are of its kind.

        :param storable: keep a list of objects as JSON text, since ODF defines no hash for one
        """
        kinds = set(self.kinds)
        if known is not None:
            for kind, (place, value) in self.kinds.items():
                if kind not in _kinds_of(known):
                    raise changed_type(place, self.path, known, _KINDS[kind], _text(value))
        elif len(kinds) > 1 and kinds != {int, Decimal}:
            (one, (here, _)), *_, (other, (there, value)) = self.kinds.items()
            raise UnreadableData(
                f"{there}, column '{self.path}': {shown(_text(value))} is {_KINDS[other]}, but {here} has "
                f"{_KINDS[one]}. Declare `read.schema` with the type that both should have, such as String."
            )

        if self.item and (known is None or pa.types.is_list(known)):
            if storable and known is None and self._holds_objects:
                return pa.string()
            return pa.list_(self.item.data_type(known and known.value_type, storable))
        if dict in kinds and (known is None or pa.types.is_struct(known)):
            old = {child.name: child.type for child in known or ()}
            new = {name: child.data_type(old.get(name), storable) for name, child in self.fields.items()}
            # Parquet has no struct without fields.
            return pa.struct(old | new) if old or new else pa.string()
        return known if known is not None else self._scalar_type(kinds)

    @property
    def _holds_objects(self) -> bool:
        return dict in self.kinds or bool(self.item and self.item._holds_objects)

    def _scalar_type(self, kinds: set[Any]) -> pa.DataType:
        largest = max(-self.lowest - 1, self.highest)
        if kinds == {int} and largest < 2**63:
            return pa.int64()
        if kinds == {int} and largest < 10**38 - 1:
            return pa.decimal128(38, 0)
        if Decimal in kinds and largest <= _EXACT_IN_FLOAT:
            return pa.float64()
        return pa.bool_() if kinds == {bool} else pa.string()


def _text(value: Any) -> Any:
    return value if type(value) is str else as_json(value)


def _kinds_of(data_type: pa.DataType) -> tuple[type, ...]:
    if pa.types.is_struct(data_type) or pa.types.is_map(data_type):
        return (dict,)
    if pa.types.is_nested(data_type):
        return (list,)
    if pa.types.is_boolean(data_type):
        return (bool,)
    if values.is_number(data_type):
        # JSON has no exact numbers, so amounts and 64-bit ids often travel as strings.
        return (int, Decimal, str)
    if values.is_text(data_type):
        return (str, dict, list)
    return (str, int, Decimal)


def _infer(shape: _Shape, expected: Expected) -> tuple[list[pa.Field], dict[str, Origin]]:
    fields, origins = [], {}
    spelling = expected.spelling
    for key, name in respell(shape.fields, expected.names).items():
        child, known = shape.fields[key], expected.known.get(name)
        if known is None and not child.kinds and expected.is_direct:
            # Its type is still unknown, and the dataset can gain the column when it has a value.
            continue
        is_new_event_time = known is None and name == expected.event_time
        data_type = child.data_type(TIMESTAMP if is_new_event_time else known, expected.is_direct)
        if known is None and set(child.kinds) == {str}:
            # Text becomes a time only where the Source names a format, and the column's first value has it.
            sample = child.kinds[str][1]
            for time_format, moment in ((spelling.date_format, pa.date32()), (spelling.timestamp_format, TIMESTAMP)):
                if time_format and not time_format.startswith("epoch") and values.fits(sample, moment, spelling):
                    data_type = moment
                    break
        fields.append(pa.field(name, data_type))
        origins[name] = Origin.INFERRED if known is None else Origin.DATASET
    return fields, origins


class _Fields:
    """Builds the columns of a record or a struct."""

    def __init__(self, path: str, builders: list[_Builder], *, is_declared: bool) -> None:
        self._path = path
        self._is_declared = is_declared
        self._builders = builders
        self._ignored: set[str] = set()

    def build(self, rows: list[Any], where: Where) -> list[pa.Array]:
        names, keys = [builder.field.name for builder in self._builders], _keys(rows)
        strange = set(keys).difference(names)
        if self._is_declared and keys and not self._path and not set(map(loose, keys)) & set(map(loose, names)):
            raise UnreadableData(
                f"{where(0)}: the records have none of the columns of `read.schema`, but {shown(', '.join(keys))}. "
                "The server may have answered with an error; check also `read.subPath`."
            )
        copies: dict[str, list[str]] = {}
        for key in sorted(strange):
            name = respell([key], names)[key]
            if name != key:
                copies.setdefault(name, []).append(key)
            elif self._is_declared and key not in self._ignored and len(self._ignored) < 20:
                self._ignored.add(key)
                log.warning("Leaving out the key '%s%s', which read.schema does not declare", self._path, key)

        def column(name: str) -> list[Any]:
            if name not in copies:
                return [row.get(name) if row else None for row in rows]
            spellings = [name, *copies[name]]
            return [next((row[key] for key in spellings if key in row), None) if row else None for row in rows]

        return [builder.build(column(builder.field.name), where, rows) for builder in self._builders]


class _Builder:
    """Builds one column, or one level of a nested one."""

    def __init__(self, target: pa.Field, path: str, origin: Origin, expected: Expected) -> None:
        self.field = target
        self._path = path
        self._origin = origin
        data_type = target.type

        def child(inner: pa.Field, suffix: str) -> _Builder:
            return _Builder(inner, path + suffix, origin, expected)

        if pa.types.is_struct(data_type):
            builders = [child(inner, f".{inner.name}") for inner in data_type]
            self._fields = _Fields(f"{path}.", builders, is_declared=origin is Origin.DECLARED)
        elif pa.types.is_map(data_type):
            self._parts = [child(data_type.key_field, "{key}"), child(data_type.item_field, "{}")]
        elif pa.types.is_nested(data_type):
            self._parts = [child(data_type.value_field, "[]")]
        else:
            self._column = Column(target.with_name(path), origin, expected)

    def build(self, column: list[Any], where: Where, parents: list[Any] | None = None) -> pa.Array:
        """:param parents: the structs that hold the values; a null one needs none"""
        array = (self._nested if pa.types.is_nested(self.field.type) else self._scalars)(column, where)
        if array.null_count and not self.field.nullable:
            for index, is_null in enumerate(array.is_null().to_pylist()):
                if is_null and (parents is None or parents[index] is not None):
                    raise no_value(where(index), self._path)
        return array

    def _nested(self, column: list[Any], where: Where) -> pa.Array:
        data_type = self.field.type
        size = data_type.list_size if pa.types.is_fixed_size_list(data_type) else None
        (kind,) = _kinds_of(data_type)
        for index, value in enumerate(column):
            if value is not None and (type(value) is not kind or (size is not None and len(value) != size)):
                raise UnreadableData(
                    f"{where(index)}, column '{self._path}': {shown(_text(value))} is not a valid "
                    f"{type_name(data_type)}."
                )
        mask = pa.array([value is None for value in column], pa.bool_())
        if pa.types.is_struct(data_type):
            return pa.StructArray.from_arrays(self._fields.build(column, where), fields=list(data_type), mask=mask)
        items, offsets, place = _flatten(column, where)
        starts, first = pa.array(offsets, pa.int32()), self._parts[0].build(items, place)
        if pa.types.is_map(data_type):
            second = self._parts[1].build([item for value in column if value for item in value.values()], place)
            return pa.MapArray.from_arrays(starts, first, second, type=data_type, mask=mask)
        return pa.ListArray.from_arrays(starts, first, type=pa.list_(data_type.value_field), mask=mask).cast(data_type)

    def _scalars(self, column: list[Any], where: Where) -> pa.Array:
        data_type, kinds = self.field.type, set(map(type, column)) - {NoneType}
        if kinds == {bool} and pa.types.is_boolean(data_type):
            return pa.array(column, data_type)
        try:
            if kinds <= {str}:
                texts = column
            elif kinds <= {int, Decimal}:
                texts = [None if value is None else str(value) for value in column]
            else:
                texts = [None if value is None else _text(value) for value in column]
            strings = pa.array(texts, pa.string())
        except UnicodeEncodeError as error:
            index = next(index for index, value in enumerate(column) if repr(error.object)[1:-1] in repr(value))
            raise UnreadableData(f"{where(index)}, column '{self._path}': it has half of a surrogate pair.") from None
        try:
            if str not in kinds and values.is_number(data_type):
                return self._column.parse_json_numbers(strings)
            return self._column.parse(strings)
        except BadValue as bad:
            raise self._column.fault(where(bad.index), texts[bad.index], bad) from None
