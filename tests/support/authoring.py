"""Manifests as text, for tests of what reads them."""

import yaml

from airflow_odf.resources.schemas import schema_url


def wire(type_name, name, spec, **headers):
    return {"$schema": schema_url(type_name), "headers": {"name": name, **headers}, "spec": spec}


def text_of(*manifests):
    return yaml.safe_dump_all(manifests, sort_keys=False)


def flow_of(*tasks, name="nightly", target="orders", triggers=(), account=None, **spec):
    headers = {"account": account} if account else {}
    return wire("Flow", name, {"target": target, "triggers": list(triggers), "tasks": list(tasks), **spec}, **headers)


def root_of(name="orders", columns=None, **headers):
    fields = [{"name": column, "type": type_} for column, type_ in (columns or {}).items()]
    metadata = [{"kind": "SetDataSchema", "schema": {"fields": fields}}] if columns else []
    return wire("Dataset", name, {"kind": "Root", "metadata": metadata}, **headers)


def derivative_of(name, query, *inputs, engine="datafusion", **headers):
    event = {
        "kind": "SetTransform",
        "inputs": [{"datasetRef": dataset} for dataset in inputs],
        "transform": {"kind": "Sql", "engine": engine, "query": query},
    }
    return wire("Dataset", name, {"kind": "Derivative", "metadata": [event]}, **headers)


def source_of(name="feed", **spec):
    return wire("Source", name, {"read": {"kind": "Csv"}, **spec})
