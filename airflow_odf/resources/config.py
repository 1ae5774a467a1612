"""SecretSet and VariableSet specs."""

from __future__ import annotations

import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from airflow_odf.resources.base import Model
from airflow_odf.resources.faults import invalid
from airflow_odf.resources.scalars import Text

_CONNECTION_FIELD = re.compile(r"password|login|host|port|schema|extra\..+")
_SECRET_FIELDS = {"value", "contentEncoding", "content_encoding", "connection", "field", "variable"}
_SECRET_FORMS = "give the secret as quoted text, as `value`, as `connection` and `field`, or as `variable`"
_SCALAR = {"type": ["string", "number", "boolean"]}


class Secret(Model):
    """A value that is written here, or kept in one field of an Airflow Connection or in an Airflow Variable."""

    short_form = _SCALAR

    value: str | None = Field(default=None, repr=False)
    content_encoding: Text | None = None
    connection: Text | None = None
    field: Text | None = None
    variable: Text | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {"value": data}
        # An unquoted `{p4ss}` reads as a mapping, so an unknown key may be the secret and is not named.
        if not data.keys() <= _SECRET_FIELDS:
            raise invalid(f"has an unknown field; {_SECRET_FORMS}")
        return data

    @model_validator(mode="after")
    def _check_one_origin(self) -> Self:
        if [self.value, self.connection, self.variable].count(None) != 2:
            raise invalid(_SECRET_FORMS)
        if (self.connection is None) != (self.field is None):
            raise invalid("`connection` and `field` go together, as in `{connection: my_api, field: password}`")
        if self.field is not None and not _CONNECTION_FIELD.fullmatch(self.field):
            raise invalid("expected one of: password, login, host, port, schema, extra.<key>", "field")
        if self.content_encoding is not None and self.value is None:
            raise invalid("applies only to `value`; remove it", "contentEncoding")
        return self


class SecretSetSpec(Model):
    """Secrets by key. Others refer to one as `SecretSet:name#key`."""

    secrets: dict[Text, Secret]

    @classmethod
    def expand(cls, data: Any) -> Any:
        secrets = data.get("secrets") if isinstance(data, dict) else None
        # In `{token: ab,cd}`, the end of the secret reads as a key without a value, so that key is not named.
        for number, secret in enumerate(secrets.values() if isinstance(secrets, dict) else (), 1):
            if secret is None:
                raise invalid(f"entry {number} has no value; {_SECRET_FORMS}", "secrets")
        return data


def _unwrap(variable: Any) -> Any:
    value = variable["value"] if isinstance(variable, dict) and variable.keys() == {"value"} else variable
    return str(value).lower() if isinstance(value, bool) else value


_LONG_VARIABLE = {"type": "object", "properties": {"value": _SCALAR}, "required": ["value"]}
Variable = Annotated[str, BeforeValidator(_unwrap), WithJsonSchema({"anyOf": [_SCALAR, _LONG_VARIABLE]})]


class VariableSetSpec(Model):
    """Text values by key. Others refer to one as `VariableSet:name#key`."""

    variables: dict[Text, Variable]
