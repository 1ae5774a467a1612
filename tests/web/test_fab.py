"""Identity and permissions under the FAB auth manager, on an API server of its own."""

import subprocess
import sys
from contextlib import closing, suppress

import pytest
import requests

from airflow_odf.cli.local_airflow import LocalAirflow
from airflow_odf.node.caller import Rejected
from airflow_odf.node.errors import Forbidden, NotFound, Unauthenticated
from airflow_odf.provider.client import Client
from airflow_odf.resources.loading import load_text
from tests.support import eventually, free_port
from tests.support.accounts import Installation, as_text, flow, root, source
from tests.support.simulation import condition

FAB = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"
# A user of each stock role, who is named after it, and `narrow`, whose role has only the DAG that is given.
SET_UP = """
import sys
from airflow.models.dag import DagModel
from airflow.models.dagbundle import DagBundleModel
from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder
from airflow.utils.db import upgradedb
from airflow.utils.session import create_session

upgradedb()
with create_session() as session:
    session.add(DagBundleModel(name="odf"))
    session.flush()
    session.add(DagModel(dag_id=sys.argv[1], bundle_name="odf"))
with get_application_builder() as builder:
    security = builder.sm
    security.sync_roles()
    narrow = security.add_role("Narrow")
    dag = f"DAG:{sys.argv[1]}"
    for action, resource in [("read", dag), ("edit", dag), *((a, "DAG Runs") for a in ("read", "create", "edit"))]:
        security.add_permission_to_role(narrow, security.create_permission(f"can_{action}", resource))
    for role in ("Admin", "Op", "User", "Viewer", "Public", "Narrow"):
        name = role.lower()
        security.add_user(name, name, name, f"{name}@example.com", security.find_role(role), password=name)
"""


@pytest.fixture(scope="module")
def sign_in(tmp_path_factory):
    home = tmp_path_factory.mktemp("fab")
    with closing(Installation(home)) as site:
        for name in ("near", "far"):
            site.apply(root(name), source(name), flow(name, name, {"kind": "Ingest", "source": name}))
        [near] = site.caller().targets("near")
    odf = {name: getattr(site.settings, name) for name in ("store_url", "storage_url")}
    local = LocalAirflow(home, free_port(), config={"core": {"auth_manager": FAB}, "odf": odf})
    local.configure()
    command = [sys.executable, "-c", SET_UP, near["dagId"]]
    done = subprocess.run(command, env=local.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    def answers():
        local.check()
        with suppress(requests.ConnectionError):
            return requests.get(f"{local.url}/api/v2/version", timeout=120).ok

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            local.spawn("api-server", "api-server", "--apps", "core")
            eventually(answers, "the API server", timeout=300, every=0.5)
            yield lambda name: Client(local.url, login=name, password=name)
        finally:
            local.stop()


def allowed(call, *arguments):
    try:
        call(*arguments)
    except (Forbidden, NotFound):
        return False
    except Rejected as error:
        if error.cause is not Forbidden:
            raise
        return False
    return True


def loaded(*manifests):
    return load_text(as_text(*manifests), "manifests.yaml")


@pytest.mark.parametrize(
    ("role", "reads", "writes", "administers"),
    [
        ("admin", True, True, True),
        ("op", True, True, False),
        ("user", True, True, False),
        ("viewer", True, False, False),
        ("public", False, False, False),
    ],
)
def test_the_stock_roles(sign_in, role, reads, writes, administers):
    client = sign_in(role)
    assert {allowed(client.get, "Flow", "far"), allowed(client.dataset, "far")} == {reads}
    assert {
        allowed(client.trigger, "far"),
        allowed(client.pause, "far"),
        allowed(client.resume, "far"),
        allowed(client.push, "far", b"1\n"),
        allowed(client.apply, loaded(root(f"{role}/own"))),
        allowed(client.delete, "Dataset", f"{role}/own"),
    } == {writes}
    assert allowed(client.apply, loaded(root("someone/else"))) == administers
    assert not reads or client.status()["admin"] == administers


def test_a_role_for_one_dag_reaches_only_that_dag(sign_in):
    admin, narrow = sign_in("admin"), sign_in("narrow")
    for name in ("near", "far"):
        [activation] = admin.trigger(name)
        run = condition(admin.get("Flow", name), "FlowStatus")["recentRuns"][0]["flowRun"]
        assert {
            allowed(narrow.trigger, name),
            allowed(narrow.pause, name),
            allowed(narrow.resume, name),
            allowed(narrow.push, name, b"1\n"),
            allowed(narrow.activation, activation["id"]),
            allowed(narrow.get, "FlowRun", run["id"]),
            run["id"] in [item["headers"]["id"] for item in narrow.search("FlowRun")["items"]],
            bool(narrow.targets(name)),
            bool(narrow.why(name)["targets"]),
            allowed(narrow.delete, "FlowRun", run["id"]),
        } == {name == "near"}
    assert allowed(narrow.apply, loaded(root("own")))


def test_nobody_gets_in_without_a_login(sign_in):
    for client in (sign_in("nobody"), Client(sign_in("admin").url)):
        with pytest.raises(Unauthenticated):
            client.status()
