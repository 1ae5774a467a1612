"""Accounts, groups, policies and their bindings."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_serializer, model_validator

from airflow_odf.resources.base import ByKind, Model, choose
from airflow_odf.resources.config import Secret
from airflow_odf.resources.faults import closest, invalid, quote, suggest
from airflow_odf.resources.references import ResourceRef, TypedRef, of_type
from airflow_odf.resources.scalars import Did, Text
from airflow_odf.resources.schemas import BASE_URL, VERSION

PRINCIPAL_TYPES = ("User", "ServiceAccount", "Node")
RESERVED_ACCOUNT_NAMES = ("node", "admin", "admins", "root", "system", "authenticated", "anonymous", "everyone")

_AUDIENCES = ("Authenticated", "Anonymous", "Everyone")
_SUBJECT_FORMS = (
    "write `User:name`, `ServiceAccount:account/name`, `Node:name`, `Group:account/name`, "
    "`Authenticated:*`, `Anonymous:*` or `Everyone:*`"
)


def _action(context: str, name: str) -> str:
    return f"{BASE_URL}/{context}/{VERSION}/actions/{name}"


class Action(StrEnum):
    """What a policy can allow."""

    CREATE = _action("resources", "Create")
    LIST = _action("resources", "List")
    VIEW = _action("resources", "View")
    EDIT = _action("resources", "Edit")
    DELETE = _action("resources", "Delete")
    ADD_LABEL = _action("resources", "AddLabel")
    REMOVE_LABEL = _action("resources", "RemoveLabel")
    BIND_POLICY = _action("auth", "BindPolicy")
    READ = _action("datasets", "Read")
    WRITE = _action("datasets", "Write")
    ALTER_HISTORY = _action("datasets", "AlterHistory")
    DECRYPT = _action("config", "Decrypt")

    @property
    def short_name(self) -> str:
        return self.rpartition("/")[2]


def _read_action(url: Any) -> Action:
    by_name = {action.short_name: action for action in Action}
    name = str(url).rpartition("/")[2]
    if (action := by_name.get(name)) and url in (action, action.replace(f"s/{VERSION}", f"/{VERSION}")):
        return action
    advice = f"did you mean `{by_name[match]}`?" if (match := closest(name, by_name)) else suggest(None, by_name)
    raise invalid(f"{quote(url)} is not the URL of an action; {advice}")


class AccountSpec(Model):
    display_name: str | None = None


class UserSpec(AccountSpec):
    """A person, who can act and own resources."""

    did: Did | None = None
    email: str | None = None
    avatar_url: str | None = None
    password: Secret | None = None
    disabled: bool = False


class OrganizationSpec(AccountSpec):
    """Owns resources. The members of its `admins` group act for it."""

    avatar_url: str | None = None
    disabled: bool = False


class ServiceAccountSpec(AccountSpec):
    """A principal that has only the rights that bindings give it."""

    disabled: bool = False


class NodeSpec(AccountSpec):
    """An ODF node."""

    did: Did | None = None


class Subject(Model):
    """A principal, a group, or a whole audience such as `Authenticated:*`."""

    short_form = {"type": "string"}

    kind: Literal["Principal", "Group", "Authenticated", "Anonymous", "Everyone"]
    ref: ResourceRef | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, str):
            if (audience := data.removesuffix(":*").capitalize()) in _AUDIENCES:
                return {"kind": audience}
            kind, ref = "Resource", ResourceRef.parse(data)
        elif isinstance(data, dict) and "ref" not in data:
            kind = choose(data.get("kind", "Resource"), ("Principal", "Group", *_AUDIENCES, "Resource"), "kind")
            if kind in _AUDIENCES:
                return data
            ref = ResourceRef.parse({key: value for key, value in data.items() if key != "kind"})
        else:
            return data
        if kind == "Resource":
            kind = "Group" if ref.type == "Group" else "Principal"
        return {"kind": kind, "ref": ref.typed("Group") if kind == "Group" else ref}

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.ref is None:
            valid = self.kind in _AUDIENCES
        elif self.kind == "Principal":
            valid = self.ref.type in PRINCIPAL_TYPES or (self.ref.type is None and self.ref.name is None)
        else:
            valid = self.kind == self.ref.type == "Group"
        if not valid:
            raise invalid(f"not a subject; {_SUBJECT_FORMS}")
        return self

    @model_serializer
    def _flatten(self) -> Any:
        written: Any = self.ref.to_json() if self.ref else str(self)
        return {"kind": self.kind, **written} if isinstance(written, dict) else written

    def __str__(self) -> str:
        return str(self.ref) if self.ref else f"{self.kind}:*"


def _check_member(subject: Subject) -> Subject:
    if subject.ref is None:
        raise invalid(f"a member is a principal or a group; bind a policy to `{subject}` directly")
    return subject


class GroupSpec(Model):
    """Principals and other groups. Membership is transitive."""

    members: tuple[Annotated[Subject, AfterValidator(_check_member)], ...] = ()


class GenericPolicy(Model):
    """Allows `actions` wherever a binding applies it."""

    kind: Literal["Generic"] = "Generic"
    actions: tuple[Annotated[Action, BeforeValidator(_read_action)], ...]


class CedarPolicy(Model):
    """A policy in the Cedar language. This node cannot evaluate it."""

    kind: Literal["Cedar"] = "Cedar"
    body: Text


PolicySpec = Annotated[GenericPolicy | CedarPolicy, ByKind()]


class PolicyBindingSpec(Model):
    """Gives `subject` the actions of `policy` on one `object`."""

    policy: Annotated[ResourceRef, of_type("Policy")]
    subject: Subject
    object: TypedRef
