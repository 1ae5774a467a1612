"""Which schema may replace which. Schemas here are ODF DataSchemas in JSON spelling."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from airflow_odf.datasets.blocks import Event

Json = dict[str, Any]


def schema_of(event: Event) -> Json:
    """The DataSchema of a SetDataSchema event, in whichever encoding it came."""
    if "schema" in event:
        return dict(event["schema"])
    # Only chains from before kamu 0.248 get here, so others are read without loading pyarrow.
    from airflow_odf.datasets import schemas

    return schemas.from_arrow(schemas.read_raw_arrow(event["rawArrowSchema"]))


def explicit(value: Any) -> Any:
    """A schema or type with its defaults written out. Releases of kamu disagree on what an absent unit means."""
    if isinstance(value, list | tuple):
        return [explicit(item) for item in value]
    if not isinstance(value, dict):
        return value
    filled = {key: item if key == "extra" else explicit(item) for key, item in value.items()}
    if filled.get("kind") in ("Duration", "Time", "Timestamp"):
        filled.setdefault("unit", "Millisecond")
    if filled.get("kind") == "Timestamp":
        filled.setdefault("timezone", "UTC")
    return filled


def evolution_problems(current: Event, new: Json) -> list[str]:
    """Why ``new`` may not replace the schema of the SetDataSchema ``current``; empty if it may."""
    # What a raw Arrow schema says about nulls was never enforced.
    strict = "schema" in current
    return list(_field_problems(explicit(schema_of(current))["fields"], explicit(new)["fields"], "", strict))


def unwrap(type_: Json) -> tuple[Json, bool]:
    """A type without its Option, and whether it had one."""
    return (type_["inner"], True) if type_["kind"] == "Option" else (type_, False)


def describe(type_: Json) -> str:
    """A type as users read it, such as ``Option<Decimal(10, 2)>``."""
    nested = [describe(item) for item in type_.values() if isinstance(item, dict)]
    nested += [f"{field['name']}: {describe(field['type'])}" for field in type_.get("fields", ())]
    plain = [str(item) for key, item in type_.items() if key != "kind" and not isinstance(item, dict | list)]
    return (
        str(type_["kind"]) + (f"<{', '.join(nested)}>" if nested else "") + (f"({', '.join(plain)})" if plain else "")
    )


def _field_problems(old: list[Json], new: list[Json], prefix: str, strict: bool) -> Iterator[str]:
    added = {field["name"]: field["type"] for field in new}
    for field in old:
        path = prefix + field["name"]
        if field["name"] in added:
            yield from _type_problems(field["type"], added.pop(field["name"]), path, strict)
        else:
            yield f"column '{path}' would be removed"
    for name, type_ in added.items():
        if type_["kind"] != "Option":
            yield f"new column '{prefix}{name}' must be optional, since earlier records lack it"


def _type_problems(old: Json, new: Json, path: str, strict: bool) -> Iterator[str]:
    (old, was_optional), (new, is_optional) = unwrap(old), unwrap(new)
    if strict and was_optional != is_optional:
        yield f"column '{path}' would become {'optional' if is_optional else 'required'}"
    if old["kind"] == new["kind"] == "Struct":
        yield from _field_problems(old["fields"], new["fields"], f"{path}.", strict)
    elif old["kind"] == new["kind"] == "List" and old.get("fixedLength") == new.get("fixedLength"):
        yield from _type_problems(old["itemType"], new["itemType"], f"{path}[]", strict)
    elif old != new:
        yield f"column '{path}' would change from {describe(old)} to {describe(new)}"
