"""Retries, killed workers and broken manifests on a real Airflow."""

from types import SimpleNamespace

import pytest

from tests.provider.manifests import ONCE, dataset, derivative, flow, manifest, source, task
from tests.support.airflow import unique_name
from tests.support.network import Reply, http_server


@pytest.fixture(scope="module")
def scene(airflow):
    u = unique_name()
    retries = {"triggers": ONCE, "retryPolicy": {"maxAttempts": 3, "minDelay": "1s"}}
    ingest = task("Ingest", source=u, onNoOp="Break")
    airflow.write(f"{u}/{u}-1.csv", "1\n2\n")
    with http_server(lambda request: Reply(503 if len(server.requests) == 1 else 200)) as server:
        manifests = [
            source(u),
            manifest("WebhookEndpoint", u, url=server.url),
            dataset(f"{u}-flaky"),
            flow(f"{u}-flaky", f"{u}-flaky", ingest, task("WebhookCall", endpoint=u), **retries),
        ]
        for when in ("before", "after"):
            name = f"{u}-{when}"
            airflow.sabotage(f"odf.{name}__{name}", when)
            manifests += [
                dataset(name),
                flow(name, name, ingest, **retries),
                derivative(f"{name}-next", name),
                flow(f"{name}-next", f"{name}-next", task("Transform"), triggers=[{"kind": "InputsUpdated"}]),
            ]
        airflow.write(f"{u}/all.yaml", *manifests)
        yield SimpleNamespace(name=u, server=server)


def test_a_broken_file_is_an_import_error_and_the_other_flows_go_on(airflow, scene):
    u = scene.name
    broken = airflow.write(f"{u}/broken.yaml", "headers:\n  name: broken\nspec:\n  tasks: [{kind: Verify}\n")
    [error] = airflow.wait(lambda: airflow.import_errors(f"{u}/broken.yaml"), "an import error")
    assert any(f"broken.yaml:{line}: error:" in error for line in (4, 5))
    assert airflow.wait_for_runs(airflow.wait_for_dag(f"{u}-flaky__"))
    broken.unlink()
    airflow.wait(lambda: not airflow.import_errors(f"{u}/broken.yaml"), "the import error to go")


def test_a_retry_is_a_new_run_that_resumes_at_the_failed_task(airflow, scene):
    dag_id = airflow.wait_for_dag(f"{scene.name}-flaky__")
    first, second = airflow.flow_runs(dag_id, 2)
    assert (first.outcome, second.outcome, second.retry_of.id) == ("Failed", "Success", first.id)
    assert [(run["state"], airflow.task_states(run)) for run in airflow.wait_for_runs(dag_id, 2)] == [
        ("failed", {"ingest": "success", "webhookcall": "failed"}),
        ("success", {"ingest": "skipped", "webhookcall": "success"}),
    ]
    assert len(scene.server.requests) == 2


@pytest.mark.parametrize(("when", "outcomes"), [("before", ["Failed", "Success"]), ("after", ["Success"])])
def test_rows_land_once_and_wake_others_when_a_worker_is_killed_at_the_swap(airflow, scene, when, outcomes):
    name = f"{scene.name}-{when}"
    dag_id = airflow.wait_for_dag(f"{name}__")
    assert airflow.flow_runs(airflow.wait_for_dag(f"{name}-next__"))[0].outcome == "Success"
    assert airflow.column(name) == airflow.column(f"{name}-next") == [1, 2]
    assert [run.outcome for run in airflow.flow_runs(dag_id, len(outcomes))] == outcomes
    states = [{"Failed": "failed", "Success": "success"}[outcome] for outcome in outcomes]
    airflow.wait(lambda: [run["state"] for run in airflow.runs(dag_id)] == states, "Airflow to agree")
    [event] = airflow.wait(lambda: airflow.asset_events(f"odf://node/{name}"), "an asset event")
    assert event["extra"]["numRecords"] == 2
