"""What the routes for resources and flows do, and how they fail."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
import yaml

from airflow_odf.provider.internals import Log, create_session
from tests.support import free_port
from tests.support.accounts import as_text, flow, manifest, root, source
from tests.support.api_server import Api


def failure(reply, status, kind):
    """The message of a reply that must be this error, in the one shape that all have."""
    body = reply.json()
    assert (reply.status_code, body["kind"]) == (status, kind), body
    assert (
        {"kind", "message", "recoverable"} <= body.keys() <= {"kind", "message", "recoverable", "details", "problems"}
    )
    return body["message"]


def names(api, user="admin", **query):
    return [
        item["headers"]["name"] for item in api.request("GET", "/resources/dataset", user, params=query).json()["items"]
    ]


@pytest.mark.parametrize("encode", [yaml.safe_dump_all, json.dumps], ids=["yaml", "json"])
def test_apply_takes_yaml_and_json_and_a_dry_run_changes_nothing(api, encode):
    def apply(path):
        reply = api.request("POST", path, "alice", data=encode([root("orders"), flow("check", "orders")]))
        return [(item["account"], item["name"], item["result"]) for item in reply.json()]

    created = [("alice", "orders", "created"), ("alice", "check", "created")]
    assert apply("/apply?dryRun=true") == created
    assert "did you mean `dryRun`" in failure(
        api.request("POST", "/apply?dry_run=true", data=as_text(root("x"))), 400, "Invalid"
    )
    assert names(api) == []
    assert apply("/apply") == created
    assert {result for *_, result in apply("/apply")} == {"unchanged"}


def test_one_bad_manifest_applies_none_and_is_found_by_its_line(api):
    bad = flow("check", "orders", triggers=[{"kind": "Manual", "cooldwon": "5m"}])
    text = yaml.safe_dump_all([root("orders"), bad])
    reply = api.request("POST", "/apply", data=text)
    failure(reply, 400, "Rejected")
    [problem] = reply.json()["problems"]
    assert "cooldwon" in text.splitlines()[problem["line"] - 1]
    twice = as_text(root("orders"), root("alice/orders"))
    assert "same name" in failure(api.request("POST", "/apply", "alice", data=twice), 400, "Rejected")
    assert names(api) == []


def test_lists_filter_and_page(api):
    api.apply([root(f"alice/d{n}", even=n % 2 == 0) for n in range(5)], root("bob/other"))
    api.request("DELETE", "/resources/Dataset/d4", "alice")
    assert names(api) == ["d0", "d1", "d2", "d3", "other"]
    assert names(api, account="bob") == names(api, "bob") == names(api, name="o%") == ["other"]
    assert names(api, labels='{"even": true}', deleted=True) == ["d0", "d2", "d4"]
    pages, after = [], None
    while not pages or after:
        page = api.request("GET", "/resources/Dataset", "alice", params={"limit": 2, "after": after}).json()
        pages.append([item["headers"]["name"] for item in page["items"]])
        after = page["next"]
    assert pages == [["d0", "d1"], ["d2", "d3"]]
    failure(api.request("GET", "/resources/Dataset/d4", "alice"), 404, "NotFound")
    assert api.request("GET", "/resources/Dataset/d4?deleted=true", "alice").json()["status"]["phase"] == "Deleted"


def test_what_get_returns_can_be_applied_and_keeps_its_secret(api):
    api.request("POST", "/apply", "alice", data=as_text(manifest("SecretSet", "keys", secrets={"key": "open-sesame"})))
    reply = api.request("GET", "/resources/SecretSet/keys", "alice")
    assert "open-sesame" not in reply.text
    assert [item["result"] for item in api.request("POST", "/apply", "alice", data=reply.text).json()] == ["unchanged"]
    assert b"open-sesame" not in b"".join(path.read_bytes() for path in api.home.glob("store.db*"))


def test_a_login_that_is_no_name_gets_an_account_that_is_one(api):
    account = api.request("GET", "/status", "../Erin@example.com").json()["account"]
    assert account.startswith("erin-example-com-")
    api.request("POST", "/apply", "../Erin@example.com", data=as_text(root("orders")))
    assert api.caller().dataset(f"{account}/orders").storage.url == f"{api.settings.storage_url}{account}/orders/"
    assert names(api, account) == []


def test_writes_are_in_airflows_audit_log(api, unique):
    api.request("POST", "/apply", unique, data=as_text(root("orders"), flow("check", "orders")))
    for path in ("/apply?dryRun=true", "/flows/check/trigger", "/flows/absent/trigger"):
        api.request("POST", path, unique, data=as_text(root("other")))
    with create_session() as session:
        lines = [
            (line.event, json.loads(line.extra)) for line in session.query(Log).filter_by(owner=unique).order_by(Log.id)
        ]
    assert lines == [
        ("odf_apply", {"resources": [f"Dataset:{unique}/orders", f"Flow:{unique}/check"]}),
        ("odf_trigger", {"flow": "check", "target": None}),
    ]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "kind", "says"),
    [
        ("GET", "/nothing", None, 404, "NotFound", "no such route"),
        ("PUT", "/apply", None, 405, "MethodNotAllowed", "Not Allowed"),
        ("GET", "/resources/Datset", None, 400, "InvalidManifest", "Dataset"),
        ("GET", "/resources/Dataset?limit=0", None, 400, "Invalid", "query limit"),
        ("GET", "/resources/Dataset?labels=a", None, 400, "Invalid", "not JSON"),
        ("GET", "/resources/Dataset?name=a*", None, 400, "InvalidManifest", "`%`"),
        ("GET", "/resources/Dataset/order", None, 404, "NotFound", "Did you mean `orders`"),
        ("GET", "/flows/check/why?target=other", None, 404, "NotFound", "no target"),
        ("POST", "/flows/check/pause?taget=orders", None, 400, "Invalid", "did you mean `target`"),
        ("POST", "/apply", b"", 400, "Invalid", "no manifest"),
        ("POST", "/apply", b"\xff", 400, "Invalid", "UTF-8"),
        ("POST", "/apply", b'{"$schema": "\\ud800"}', 400, "Rejected", "Nothing was applied"),
        ("POST", "/apply", as_text(root("orders", changed=True)), 409, "Rejected", "manifest folder, which wins"),
        ("DELETE", "/resources/Dataset/orders", None, 409, "Conflict", "manifest folder"),
    ],
)
def test_failures_have_one_shape(api, method, path, body, status, kind, says):
    api.write_folder(root("orders"), flow("check", "orders"))
    assert says in failure(api.request(method, path, data=body), status, kind)


def test_a_bug_has_that_shape_too_and_tells_nothing(api, monkeypatch):
    monkeypatch.setattr("airflow_odf.node.caller.Caller.search", lambda *_, **__: {}["a-secret"])
    assert "a-secret" not in failure(api.request("GET", "/resources/Dataset"), 500, "InternalError")


def test_sizes_are_capped_whether_or_not_they_are_declared(api, tmp_path):
    with closing(Api(api.server, tmp_path / "small", max_request_size=1000, max_push_size=2000)) as small:
        small.apply(source("feed"))
        for path, fits, setting in (
            ("/apply", as_text(root("orders")).ljust(1000).encode(), "max_request_size"),
            ("/sources/feed/push", b"1\n" * 1000, "max_push_size"),
        ):
            for body in (fits + b"\n", iter([fits, b"\n"])):
                assert setting in failure(small.request("POST", path, data=body), 413, "TooLarge")
            assert small.request("POST", path, data=iter([fits])).ok


def test_a_store_that_is_down_is_503_and_is_not_named(api, tmp_path):
    port = free_port()
    with closing(Api(api.server, tmp_path, store_url=f"postgresql+psycopg2://odf@127.0.0.1:{port}/odf")) as down:
        for path, user in (("/status", "admin"), ("/datasets/node/orders/refs/head", None)):
            reply = down.request("GET", path, user)
            assert str(port) not in failure(reply, 503, "StoreUnavailable")
            assert reply.json()["recoverable"]
    del api.server.odf.state.node
    assert "odf doctor" in failure(api.request("GET", "/status"), 503, "InvalidSetting")


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from airflow import plugins_manager as p; p._get_plugins()", "airflow_odf.web.app"),
        ("from airflow_odf.web.app import create_app; create_app().openapi()", "pyarrow datafusion boto3"),
    ],
)
def test_plugin_loading_stays_light(code, absent):
    probe = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout.split()
    assert "airflow_odf.provider.names" in loaded
    assert not {"pyarrow", *absent.split()} & set(loaded)
