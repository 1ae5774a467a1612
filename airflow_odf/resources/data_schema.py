"""The ODF type system, in which datasets and readers declare their columns."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from airflow_odf.resources.base import ByKind, Model
from airflow_odf.resources.faults import invalid, quote
from airflow_odf.resources.scalars import Count, NotBoolean, Text

TimeUnit = Literal["Second", "Millisecond", "Microsecond", "Nanosecond"]


class PrimitiveType(Model):
    """A type without parameters."""

    kind: Literal[
        "Bool", "String", "Date", "Null",
        "Int8", "Int16", "Int32", "Int64",
        "UInt8", "UInt16", "UInt32", "UInt64",
        "Float16", "Float32", "Float64",
    ]  # fmt: skip


class BinaryType(Model):
    kind: Literal["Binary"] = "Binary"
    fixed_length: Count | None = None


class DecimalType(Model):
    """An exact number of `precision` digits, `scale` of them after the point."""

    kind: Literal["Decimal"] = "Decimal"
    precision: Annotated[int, Field(ge=1, le=76), NotBoolean]
    scale: Annotated[int, Field(ge=-128, le=127), NotBoolean]

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.scale > self.precision:
            raise invalid(f"{self.scale} exceeds the precision, {self.precision}; are they swapped?", "scale")
        return self


class TimestampType(Model):
    kind: Literal["Timestamp"] = "Timestamp"
    unit: TimeUnit = "Millisecond"
    timezone: Text = "UTC"


class TimeType(Model):
    kind: Literal["Time"] = "Time"
    unit: TimeUnit = "Millisecond"


class DurationType(Model):
    kind: Literal["Duration"] = "Duration"
    unit: TimeUnit = "Millisecond"


class OptionType(Model):
    """The only type that admits nulls."""

    kind: Literal["Option"] = "Option"
    inner: DataType


class ListType(Model):
    kind: Literal["List"] = "List"
    item_type: DataType
    fixed_length: Count | None = None


class MapType(Model):
    kind: Literal["Map"] = "Map"
    key_type: DataType
    value_type: DataType
    keys_sorted: bool | None = None


class StructType(Model):
    kind: Literal["Struct"] = "Struct"
    fields: DataFields


DataType = Annotated[
    PrimitiveType
    | BinaryType
    | DecimalType
    | TimestampType
    | TimeType
    | DurationType
    | OptionType
    | ListType
    | MapType
    | StructType,
    ByKind(bare=True),
]


class DataField(Model):
    name: Text
    type: DataType
    extra: dict[str, Any] | None = None


def _check_names_unique(fields: tuple[DataField, ...]) -> tuple[DataField, ...]:
    seen = set()
    for index, field in enumerate(fields):
        if field.name in seen:
            raise invalid(f"there is already a column named {quote(field.name)}; rename one", index, "name")
        seen.add(field.name)
    return fields


DataFields = Annotated[tuple[DataField, ...], AfterValidator(_check_names_unique)]


class DataSchema(Model):
    """Named and typed columns, in order."""

    fields: DataFields
    extra: dict[str, Any] | None = None
