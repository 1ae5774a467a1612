"""Manifests, as dicts."""

from __future__ import annotations

from typing import Any

from airflow_odf.resources.schemas import schema_url

Json = dict[str, Any]


def resource(type_: str, name: str, **spec: Any) -> Json:
    return {"$schema": schema_url(type_), "headers": {"name": name}, "spec": spec}


def root(name: str) -> Json:
    return resource("Dataset", name, kind="Root", metadata=[])


def derivative(name: str, of: str, query: str | None = None) -> Json:
    transform = {"kind": "Sql", "engine": "datafusion", "query": query or f"SELECT event_time, id FROM {of}"}
    metadata = [{"kind": "SetTransform", "inputs": [{"datasetRef": of}], "transform": transform}]
    return resource("Dataset", name, kind="Derivative", metadata=metadata)


def flow(name: str, target: str, *tasks: Json, trigger: str = "Manual") -> Json:
    return resource("Flow", name, target=target, triggers=[{"kind": trigger}], tasks=list(tasks))
