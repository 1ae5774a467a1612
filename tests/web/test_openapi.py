"""Schemathesis, from the OpenAPI document that the server gives, with the store on Postgres, which is the stricter."""

import json
from contextlib import closing

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.accounts import flow, manifest, root, source
from tests.support.api_server import Api

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
BOUNDED = settings(max_examples=20, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
# Everything has one name, so that made-up requests get past the look-up.
MANIFESTS = [
    root("x"),
    source("x"),
    flow("x", "x", {"kind": "Ingest", "source": "x"}),
    manifest("SecretSet", "x", secrets={"key": "value"}),
    manifest("Group", "x", members=["User:alice"]),
]


@pytest.fixture
def stocked(api, postgres, tmp_path):
    with closing(Api(api.server, tmp_path, store_url=postgres.new_database())) as api:
        api.apply(MANIFESTS)
        api.append("x", 1)
        yield api


def test_no_request_gives_a_server_error_and_replies_are_as_described(stocked):
    document = stocked.request("GET", "/openapi.json").json()
    assert document["servers"] == [{"url": "/odf"}]
    schema = schemathesis.openapi.from_dict(document)
    [activation] = stocked.caller().trigger("x")
    head = stocked.dataset("x").head()
    real = {"name": "x", "account": "node", "type": "Dataset", "id": activation["id"], "folder": "blocks", "hash": head}
    options = {"base_url": f"{stocked.url}/odf", "headers": {"Authorization": f"Bearer {stocked.token('admin')}"}}
    operations = sorted((result.ok() for result in schema.get_all_operations()), key=lambda o: o.method == "delete")
    succeeded = set()

    @BOUNDED
    @given(data=st.data())
    def fuzz(operation, data):
        case = data.draw(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
        if data.draw(st.booleans()):
            case.path_parameters = {name: real[name] for name in case.path_parameters}
        # Airflow's router does not hand a path with a line break to a plugin, and answers 404 in its own shape.
        assume("%0A" not in case.formatted_path and "\n" not in case.formatted_path)
        if case.call_and_validate(checks=CHECKS, **options).status_code < 300:
            succeeded.add(operation.label)

    for operation in operations:
        # Made-up bodies are hardly ever manifests or records.
        body = {"apply": MANIFESTS, "push": [{"n": 1}]}.get(operation.path.rpartition("/")[2])
        parameters = {name: value for name, value in real.items() if f"{{{name}}}" in operation.path}
        content = {"body": body, "media_type": "application/json"} if body else {}
        if operation.method != "delete":
            plain = operation.Case(path_parameters=parameters, **content)
            assert plain.call_and_validate(checks=CHECKS, **options).status_code < 300, operation.label
        fuzz(operation)
    assert len(succeeded) > len(operations) / 2


ODD = st.sampled_from(["\0", "a\0", "\ud800", "", "x" * 5000, 10**30, -1, 1e400, None, True, [], {"\0": "\0"}, [[]]])


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))
    yield path


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def test_no_damaged_manifest_gives_a_server_error(stocked):
    extras = {"labels": {"team": "ops"}, "annotations": {"note": "text"}}
    originals = [
        *(item | {"headers": item["headers"] | extras} for item in MANIFESTS),
        manifest("VariableSet", "x", variables={"key": "value"}),
        manifest("User", "alice", displayName="Alice"),
        manifest("Task", "x", kind="Reset", target="x", ref="head"),
    ]

    @settings(BOUNDED, max_examples=150)
    @given(st.sampled_from([(item, path) for item in originals for path in leaves(item)]), ODD)
    def fuzz(place, value):
        reply = stocked.request("POST", "/apply", data=json.dumps(replaced(*place, value)))
        assert reply.status_code < 500

    fuzz()
    for type_ in ("Dataset", "Source", "Flow", "SecretSet", "VariableSet", "Group", "User", "Task"):
        assert stocked.request("GET", f"/resources/{type_}").ok
