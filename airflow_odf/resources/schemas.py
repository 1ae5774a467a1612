"""The URLs that name resource types, conditions and labels."""

from __future__ import annotations

import re

from airflow_odf.resources.faults import closest, invalid, quote, suggest

BASE_URL = "https://opendatafabric.org/schemas"
VERSION = "v1alpha1"

_RESOURCES = {
    "flows": ("Flow", "FlowRun"),
    "tasks": ("Task",),
    "datasets": ("Dataset", "Projection"),
    "sources": ("Source",),
    "sinks": ("WebhookEndpoint",),
    "config": ("VariableSet", "SecretSet"),
    "storage": ("PersistentVolume",),
    "auth": ("Node", "User", "Organization", "ServiceAccount", "Group", "Policy", "PolicyBinding"),
}
_OTHERS = {
    "flows": ("FlowStatus", "FlowRunStatus", "FlowRunActivationCauses", "FlowRunRetry"),
    "tasks": ("TaskStatus", "TaskPlan", "TaskOutcome"),
    "datasets": ("DatasetKind", "AllowPublicRead", "AllowAnonymousRead"),
    "resources": ("Resource", "ResourceInput", "ReconciliationError"),
}
_CONTEXTS = {name: context for table in (_RESOURCES, _OTHERS) for context, names in table.items() for name in names}
_URL = re.compile(rf"{re.escape(BASE_URL)}/([a-z]+)/{VERSION}/(\w+)(?:\.json)?")

RESOURCE_TYPES = tuple(name for names in _RESOURCES.values() for name in names)
ACCOUNT_TYPES = ("Node", "User", "Organization")
_TYPES = {name.lower(): name for name in RESOURCE_TYPES} | {"webhooktarget": "WebhookEndpoint", "secret": "SecretSet"}


def schema_url(short_name: str) -> str:
    return f"{BASE_URL}/{_CONTEXTS[short_name]}/{VERSION}/{short_name}"


def short_name(url: str) -> str | None:
    """The last part of a schema URL, in its current or an older spelling; None for any other text."""
    if not (match := _URL.fullmatch(url)):
        return None
    context, name = match.groups()
    name = {"WebhookTarget": "WebhookEndpoint"}.get(name, name)
    contexts = [_CONTEXTS.get(name, context), *(["flows"] if name == "Task" else [])]
    return name if context in contexts or f"{context}s" in contexts else None


def resource_type(text: str) -> str:
    """The short name of the resource type that a short name or a URL stands for."""
    if found := _TYPES.get((short_name(text) or text).lower()):
        return found
    last = text.rpartition("/")[2].removesuffix(".json")
    if "/" in text and (match := closest(last, RESOURCE_TYPES)):
        raise invalid(f"{quote(text)} is not a resource type; did you mean `{schema_url(match)}`?")
    raise invalid(f"{quote(text)} is not a resource type; {suggest(last, RESOURCE_TYPES)}")


DATASET_KIND = schema_url("DatasetKind")
ALLOW_PUBLIC_READ = schema_url("AllowPublicRead")
ALLOW_ANONYMOUS_READ = schema_url("AllowAnonymousRead")
