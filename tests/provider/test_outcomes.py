"""Flows that start by themselves on a real Airflow. All are applied at once and run side by side."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from airflow_odf.datasets.commit import Commit
from tests.provider.manifests import ONCE, dataset, derivative, flow, manifest, source, task
from tests.support.airflow import unique_name
from tests.support.network import Reply, http_server
from tests.support.orders import add_rows

KEY = "s3cr3t/b+c%d"
PASSWORD = "from-a-connection"


def outcomes(run):
    return {task.name: task.outcome.kind for task in run.tasks if task.outcome}


def answer(request):
    return Reply(403 if request.path.startswith("/private") else 200)


@pytest.fixture(scope="module")
def scene(airflow):
    u = unique_name()
    soon = datetime.now(UTC) + timedelta(minutes=1)
    airflow.api("/connections", "POST", json={"connection_id": u, "conn_type": "generic", "password": PASSWORD})
    for name, text in {"good-1": "1\n2\n", "good-2": "3\n", "bad-1": "not a number\0\n"}.items():
        airflow.write(f"{u}/{u}-{name}.csv", text)
    good, bad = {"source": f"{u}-good"}, {"source": f"{u}-bad"}
    mirror = {"url": (airflow.folder / u / "mirror").as_uri()}
    tolerated = {"onFailure": "Continue"}

    with http_server(answer) as server:
        private = {
            "kind": "Url",
            "url": server.url + "/private?key=${{ config.key }}&region=${{ config.region }}",
            "headers": [{"name": "X-Password", "value": "${{ config.password }}"}],
        }
        config = {key: f"SecretSet:{u}#{key}" for key in ("key", "password")} | {"region": f"VariableSet:{u}#region"}
        flows = {
            "kinds": [
                task("Ingest", **good),
                task("Transform", target=f"Dataset:{u}-derived"),
                task("Verify", target=f"Dataset:{u}-derived", replayTransform=True),
                task("SyncTo", destination=mirror),
                task("SyncFrom", target=f"Dataset:{u}-copy", source=mirror),
                task("Compaction", target=f"Dataset:{u}-copy"),
                task("GarbageCollection"),
                task("Reset", target=f"Dataset:{u}-derived"),
                task("WebhookCall", endpoint=u, payload='{"head": "${{ tasks.ingest.result.newBlockHash }}"}'),
            ],
            "breaks": [task("Compaction", onNoOp="Break", **tolerated), task("Ingest", **good, **tolerated)],
            "fails": [task("Ingest", **bad), task("Ingest", "next", **good, **tolerated)],
            "goes-on": [task("Ingest", **bad, **tolerated), task("Ingest", "next", **good)],
            "secret": [task("Ingest", source=f"{u}-private")],
        }
        airflow.write(
            f"{u}/all.yaml",
            *(source(f"{u}-{name}") for name in ("good", "bad")),
            source(f"{u}-private", private, config=config),
            manifest("SecretSet", u, secrets={"key": KEY, "password": {"connection": u, "field": "password"}}),
            manifest("VariableSet", u, variables={"region": "north"}),
            manifest("WebhookEndpoint", u, url=f"{server.url}/hook"),
            *(dataset(f"{u}-{name}") for name in (*flows, "copy", "outside", "cron")),
            *(flow(f"{u}-{name}", f"{u}-{name}", *tasks, triggers=ONCE) for name, tasks in flows.items()),
            derivative(f"{u}-derived", f"{u}-kinds"),
            derivative(f"{u}-follower", f"{u}-outside"),
            flow(f"{u}-follower", f"{u}-follower", task("Transform"), triggers=[{"kind": "InputsUpdated"}]),
            flow(
                f"{u}-outside",
                f"{u}-outside",
                task("WebhookCall", endpoint=u, payload="${{ trigger.event }}"),
                triggers=[{"kind": "Event", "events": {"type": "dataset.ref.updated"}}],
            ),
            flow(
                f"{u}-cron",
                f"{u}-cron",
                task("Ingest", **good),
                # Two minutes in a row, in case applying takes until after the first.
                triggers=[
                    {"kind": "Schedule", "cron": f"{tick.minute} {tick.hour} * * *"}
                    for tick in (soon, soon + timedelta(minutes=1))
                ],
            ),
        )

        def first_run(name):
            dag_id = airflow.wait_for_dag(f"{u}-{name}__")
            dag_run = airflow.wait_for_runs(dag_id)[0]
            return dag_run, airflow.task_states(dag_run), airflow.flow_runs(dag_id)[0]

        yield SimpleNamespace(name=u, server=server, first_run=first_run)
    airflow.write(f"{u}/all.yaml", dataset(u))


def test_a_no_op_with_break_ends_the_run_without_an_error(scene):
    dag_run, states, run = scene.first_run("breaks")
    assert (dag_run["state"], run.outcome, outcomes(run)) == ("success", "NoOp", {"compaction": "NoOp"})
    assert states.pop("compaction") == "success"
    assert set(states.values()) == {"skipped"}


def test_a_failure_fails_the_run_even_if_a_later_task_may_fail(scene):
    dag_run, states, run = scene.first_run("fails")
    assert (dag_run["state"], run.outcome, outcomes(run)) == ("failed", "Failed", {"ingest": "Failed"})
    assert (states["ingest"], states["next"], states["end"]) == ("failed", "upstream_failed", "upstream_failed")


def test_a_tolerated_failure_lets_the_run_go_on_and_succeed(airflow, scene):
    dag_run, states, run = scene.first_run("goes-on")
    assert (dag_run["state"], run.outcome) == ("success", "Success")
    assert outcomes(run) == {"ingest": "Failed", "next": "Success"}
    assert states == {"ingest": "failed", "ingest.continue": "success", "next": "success"}
    assert airflow.column(f"{scene.name}-goes-on") == [1, 2, 3]


def test_secrets_reach_the_server_and_nothing_that_people_can_read(airflow, scene):
    dag_run, _, run = scene.first_run("secret")
    [request] = [request for request in scene.server.requests if request.path.startswith("/private")]
    assert "s3cr3t" in request.path
    assert request.path.endswith("region=north")
    assert request.headers["X-Password"] == PASSWORD
    assert "403" in run.tasks[0].outcome.message

    visible = [dag_run, airflow.xcom(dag_run, "ingest"), airflow.api("/connections", params={"limit": 100})]
    text = json.dumps(visible) + run.model_dump_json() + airflow.logs()
    assert "403" in airflow.logs(dag_run["dag_id"])
    assert [secret for secret in (KEY, quote(KEY, safe=""), "s3cr3t", PASSWORD) if secret in text] == []


def test_another_writers_commit_is_an_asset_event_and_wakes_flows(airflow, scene):
    u = scene.name
    follower, notifier = airflow.wait_for_dag(f"{u}-follower__"), airflow.wait_for_dag(f"{u}-outside__")
    commit = Commit(airflow.dataset(f"{u}-outside"))
    add_rows(commit, [{"n": 7}, {"n": 8}])
    commit.publish()

    assert [cause.trigger["kind"] for cause in airflow.flow_runs(follower)[0].causes] == ["InputsUpdated"]
    assert airflow.column(f"{u}-follower") == [7, 8]
    assert [cause.trigger["kind"] for cause in airflow.flow_runs(notifier)[0].causes] == ["Event"]
    assert any(commit.state.head.encode() in request.body for request in scene.server.requests)
    [event] = airflow.wait(lambda: airflow.asset_events(f"odf://node/{u}-outside"), "an asset event")
    assert (event["extra"]["newHead"], event["extra"]["numRecords"]) == (commit.state.head, 2)


def test_each_kind_of_task_runs_and_each_commit_is_one_asset_event(airflow, scene):
    u = scene.name
    dag_run, states, run = scene.first_run("kinds")
    # Nothing is old enough to be garbage.
    assert states.pop("garbagecollection") == "skipped"
    assert (dag_run["state"], list(states.values())) == ("success", ["success"] * 8), airflow.logs(dag_run["dag_id"])
    assert (run.outcome, len(outcomes(run))) == ("Success", 9)
    assert [airflow.column(f"{u}-{name}") for name in ("kinds", "copy", "derived")] == [[1, 2, 3], [1, 2, 3], []]

    head = airflow.dataset(f"{u}-kinds").head()
    assert {"head": head} in [json.loads(request.body or "{}") for request in scene.server.requests]
    [event] = airflow.asset_events(f"odf://node/{u}-kinds")
    assert event["source_task_id"] == "ingest"
    extra = event["extra"]
    assert (extra["newHead"], extra["startOffset"], extra["endOffset"], extra["numRecords"]) == (head, 0, 2, 3)
    assert [event["extra"]["breaking"] for event in airflow.asset_events(f"odf://node/{u}-copy")] == [False, True]


def test_a_schedule_fires(airflow, scene):
    _, _, run = scene.first_run("cron")
    assert ([cause.trigger["kind"] for cause in run.causes], run.outcome) == (["Schedule"], "Success")
