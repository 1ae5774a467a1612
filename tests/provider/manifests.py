"""Short ways to write the manifests that tests put in a real Airflow's folder."""

from airflow_odf.resources.schemas import schema_url


def manifest(type, name, **spec):
    return {"$schema": schema_url(type), "headers": {"name": name}, "spec": spec}


def dataset(name):
    return manifest("Dataset", name, kind="Root", metadata=[])


def derivative(name, of, query="select event_time, n from input"):
    transform = {"kind": "Sql", "engine": "datafusion", "query": query}
    event = {"kind": "SetTransform", "inputs": [{"datasetRef": of, "alias": "input"}], "transform": transform}
    return manifest("Dataset", name, kind="Derivative", metadata=[event])


def source(name, ingress=None, **spec):
    """Reads CSV with the one column `n`: by default from the files `<name>-*.csv` beside the manifest."""
    read = {"kind": "Csv", "schema": {"fields": [{"name": "n", "type": "Int64"}]}}
    return manifest(
        "Source", name, ingress=ingress or {"kind": "FilesGlob", "path": f"{name}-*.csv"}, read=read, **spec
    )


def flow(name, target, *tasks, triggers=({"kind": "Manual"},), **spec):
    target = {"type": "Dataset", "name": target}
    return manifest("Flow", name, target=target, triggers=list(triggers), tasks=list(tasks), **spec)


def task(kind, name=None, **fields):
    return {"kind": kind, "name": name or kind.lower(), **fields}


# An Interval fires as soon as its flow is applied, and this one not again while tests run.
ONCE = ({"kind": "Interval", "interval": "30d"},)
