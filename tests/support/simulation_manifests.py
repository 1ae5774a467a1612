"""Short ways to write manifests for a simulated node."""

from airflow_odf.resources.schemas import schema_url

INGEST = {"kind": "Ingest", "name": "ingest", "source": "feed"}
TRANSFORM = {"kind": "Transform", "name": "transform"}
VERIFY = {"kind": "Verify", "name": "verify"}
COMPACT = {"kind": "Compaction", "name": "compact"}
# It finds a new row every time.
PULL = {"kind": "SyncFrom", "name": "pull", "source": {"url": "https://remote.example/dataset"}}
NOTIFY = {"kind": "WebhookCall", "name": "notify", "endpoint": "chat"}


def manifest(type_, name, spec, **headers):
    return {"$schema": schema_url(type_), "headers": {"name": name, **headers}, "spec": spec}


def root(name, **headers):
    return manifest("Dataset", name, {"kind": "Root", "metadata": []}, **headers)


def derivative(name, *inputs, **headers):
    event = {
        "kind": "SetTransform",
        "inputs": [{"datasetRef": input_} for input_ in inputs],
        "transform": {"kind": "Sql", "engine": "datafusion", "query": f'select * from "{inputs[0]}"'},
    }
    return manifest("Dataset", name, {"kind": "Derivative", "metadata": [event]}, **headers)


def polled(name="feed"):
    return manifest("Source", name, {"ingress": {"kind": "FilesGlob", "path": "*.csv"}, "read": {"kind": "Csv"}})


def pushed(name="feed"):
    return manifest("Source", name, {"ingress": {"kind": "RestEndpoint"}, "read": {"kind": "Csv"}})


def endpoint(name="chat", **spec):
    return manifest("WebhookEndpoint", name, {"url": "https://chat.example/hook", **spec})


def flow(name, target, triggers=(), tasks=(VERIFY,), headers=None, **spec):
    """`target` is a selector, or a pattern of dataset names."""
    target = {"type": "Dataset", "name": target} if isinstance(target, str) else target
    spec = {"target": target, "triggers": list(triggers), "tasks": list(tasks), **spec}
    return manifest("Flow", name, spec, **(headers or {}))


def trigger(kind, **options):
    return {"kind": kind, **options}


def on_event(type_, filters=None, **options):
    return trigger("Event", events={"type": type_, **(filters or {})}, **options)
