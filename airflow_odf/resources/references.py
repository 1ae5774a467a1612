"""References from one resource to another, or to one value of a set."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from airflow_odf.resources.base import Model, walk
from airflow_odf.resources.faults import FieldPath, InvalidManifest, faults_of, invalid
from airflow_odf.resources.scalars import UUID, Did, Name, ResourceId, Text
from airflow_odf.resources.schemas import resource_type


def _account_name(value: Any) -> Any:
    """Reduce an account handle, as the node prints it, to its name."""
    name = value.get("name") if isinstance(value, dict) else value
    if name is None or (isinstance(name, str) and name.startswith("did:")):
        raise invalid("give the account by its name")
    return name


AccountName = Annotated[Name, BeforeValidator(_account_name)]
TypeName = Annotated[str, AfterValidator(resource_type)]


def split_short_form(text: str) -> dict[str, str]:
    """The fields of ``[Type:]`` followed by ``[account/]name``, a UUID or a DID."""
    fields = {}
    if ":" in text and not text.startswith("did:"):
        fields["type"], _, text = text.partition(":")
    if text.startswith("did:"):
        return {**fields, "did": text}
    if UUID.fullmatch(text):
        return {**fields, "id": text}
    if "/" in text:
        fields["account"], _, text = text.partition("/")
    return {**fields, "name": text}


class Identifier(Model):
    """The fields that references and selectors share. The wire form is the short form, unless that would lose some."""

    short_form = {"type": "string"}

    type: TypeName | None = None
    account: AccountName | None = None
    id: ResourceId | None = None
    did: Did | None = None
    name: str | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, str | int | float) and not isinstance(data, bool):
            return split_short_form(str(data))
        return data

    @classmethod
    def parse(cls, text: str | dict[str, Any], default_type: str | None = None) -> Self:
        """Read a short or long form, or raise ``InvalidManifest``."""
        try:
            parsed = cls.model_validate(text)
        except ValidationError as error:
            raise InvalidManifest(*(fault._replace(path=()) for fault in faults_of(error))) from None
        return parsed.typed(default_type) if default_type else parsed

    def typed(self, default_type: str) -> Self:
        return self if self.type else self.model_copy(update={"type": default_type})

    def __str__(self) -> str:
        name = self.name and (f"{self.account}/{self.name}" if self.account else self.name)
        return ":".join(filter(None, (self.type, name or self.id or self.did)))

    @model_serializer(mode="wrap")
    def _shorten(self, long_form: SerializerFunctionWrapHandler) -> Any:
        given = {name: value for name, value in self.__dict__.items() if value not in (None, {})}
        return str(self) if self.expand(str(self)) == given else long_form(self)


class ResourceRef(Identifier):
    """A resource, by id, by DID or by name. Without `account`, a name is looked up in the referrer's account."""

    name: Name | None = None

    @model_validator(mode="after")
    def _check_identified(self) -> Self:
        if not (self.name or self.id or self.did):
            raise invalid("a reference needs a `name`, an `id` or a `did`")
        return self


class ValueRef(ResourceRef):
    """One value of a SecretSet or a VariableSet: `SecretSet:name#key`."""

    path: Text

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        reference, _, path = str(data).partition("#")
        fields = split_short_form(reference)
        # A secret may have been pasted here, so nothing is echoed unless it is clearly a reference.
        if not path or not fields.get("type", "").lower().startswith(("secret", "variable")):
            raise invalid(
                "expected a reference such as `SecretSet:name#key` or `VariableSet:name#key`; "
                "keep the value itself in that set"
            )
        return {**fields, "path": path}

    @model_validator(mode="after")
    def _check_set(self) -> Self:
        if self.type not in ("SecretSet", "VariableSet"):
            raise invalid("a value comes from a `SecretSet` or a `VariableSet`; give one as its `type`")
        return self

    def __str__(self) -> str:
        return f"{super().__str__()}#{self.path}"


def of_type(expected: str) -> AfterValidator:
    """Annotates a reference or selector whose field implies its type."""

    def check(identifier: Identifier) -> Identifier:
        if identifier.type not in (None, expected):
            raise invalid(f"must refer to a {expected}, not to a {identifier.type}; write `{expected}:<name>`")
        return identifier.typed(expected)

    return AfterValidator(check)


def _check_typed(reference: ResourceRef) -> ResourceRef:
    if reference.type is None and not (reference.id or reference.did):
        raise invalid(f"say what type of resource this is, as in `Dataset:{reference}`")
    return reference


TypedRef = Annotated[ResourceRef, AfterValidator(_check_typed)]
DatasetRef = Annotated[ResourceRef, of_type("Dataset")]
SourceRef = Annotated[ResourceRef, of_type("Source")]
ServiceAccountRef = Annotated[ResourceRef, of_type("ServiceAccount")]


class Referrer(Model):
    """A model that spells one reference in fields of its own."""

    @property
    def ref(self) -> ResourceRef:
        raise NotImplementedError


def located_references(value: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, ResourceRef]]:
    """Every reference at any depth, with its path in the wire form."""
    for where, item in walk(value, path):
        reference = item.ref if isinstance(item, Referrer) else item
        if isinstance(reference, ResourceRef):
            yield where, reference


def references_in(model: object) -> Iterator[ResourceRef]:
    """Every reference at any depth. Selectors are not references."""
    return (reference for _, reference in located_references(model))
