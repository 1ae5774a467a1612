"""The example in `dags/`, exactly as it ships, on a real Airflow."""

import shutil

import pytest

from airflow_odf.cli.demo import example_folder
from tests.provider.manifests import ONCE, dataset, flow, source, task

INGEST = "odf.ingest-readings__fridge.readings"
TRANSFORM = "odf.find-excursions__fridge.excursions"


@pytest.fixture(scope="module")
def example(airflow):
    # The hand-written DAGs go first: a DAG is woken only by events that come after Airflow has parsed it.
    for path in example_folder().glob("*.py"):
        airflow.write_dag(path.name, path.read_text())
        airflow.wait_for_dag(path.stem)
    staged = shutil.copytree(example_folder() / "odf", airflow.home / "example")
    folder = staged.rename(airflow.folder / "example")
    yield folder
    shutil.rmtree(folder)


def working_runs(airflow, dag_id, count):
    """The FlowRuns that did something. The example polls every minute, so others may come between them."""

    def found():
        runs = [run for run in airflow.flow_runs(dag_id) if run.outcome != "NoOp"]
        return runs if len(runs) >= count else None

    return airflow.wait(found, f"{count} runs of {dag_id} with work to do")


def test_the_example_runs_by_itself_and_follows_new_files_and_datasets(airflow, example):
    assert [run.outcome for run in working_runs(airflow, TRANSFORM, 1)] == ["Success"]
    assert len(airflow.column("fridge.readings", "celsius")) == 48
    query = 'select fridge, celsius, problem from "fridge.excursions" order by event_time'
    assert [tuple(row.values()) for row in airflow.odf_json("sql", query)] == [
        ("dispensary", 8.6, "too warm"),
        ("dispensary", 9.4, "too warm"),
        ("storeroom", 1.5, "too cold"),
    ]
    assert airflow.dag_ids("odf.audit__") == ["odf.audit__fridge.excursions", "odf.audit__fridge.readings"]

    rows = ["2026-03-02T15:00:00Z,dispensary,9.4", "2026-03-04T00:00:00Z,clinic,4.9", "2026-03-04T03:00:00Z,clinic,11"]
    airflow.write("example/data/readings-2026-03-04.csv", "\n".join(["event_time,fridge,celsius", *rows]))
    airflow.write("example/doors.yaml", dataset("fridge.doors"))
    airflow.trigger(INGEST)
    second = working_runs(airflow, TRANSFORM, 2)[1]
    assert second.tasks[0].report.plan["queryInputs"][0]["offsetInterval"] == {"start": 48, "end": 49}
    assert airflow.column("fridge.excursions", "celsius") == [8.6, 9.4, 1.5, 11]
    assert airflow.wait_for_dag("odf.audit__fridge.doors")

    dag_runs = []
    for dag_id in (TRANSFORM, INGEST):
        dag_runs += (finished := airflow.wait_for_runs(dag_id, 2))
        airflow.flow_runs(dag_id, len(finished))
    listed = {f"odf__{run['headers']['id']}": run for run in airflow.odf_json("get", "flowruns", "--deleted")}
    for dag_run in dag_runs:
        conditions = {
            url.rpartition("/")[2]: v for url, v in listed[dag_run["dag_run_id"]]["status"]["conditions"].items()
        }
        status = conditions["FlowRunStatus"]
        assert (status["status"], dag_run["state"]) == ("Finished", "success")
        shown = {"Success": "success", "NoOp": "skipped"}
        assert {one["name"]: shown[one["outcome"]["kind"]] for one in status["tasks"]} == airflow.task_states(dag_run)
    assert airflow.api(f"/dags/{INGEST}/dagVersions")["total_entries"] == 1


def test_hand_written_dags_are_woken_by_a_dataset_and_can_run_a_flow(airflow, example):
    [alert, *_] = airflow.wait_for_runs("fridge_alerts")
    assert (alert["run_type"], alert["state"]) == ("asset_triggered", "success"), airflow.logs("fridge_alerts")
    assert airflow.xcom(alert, "report", "return_value")[:3] == [
        "dispensary was too warm at 2026-03-02 12:00: 8.6 degrees",
        "dispensary was too warm at 2026-03-02 15:00: 9.4 degrees",
        "storeroom was too cold at 2026-03-03 03:00: 1.5 degrees",
    ]
    airflow.trigger("fridge_summary")
    [summary] = airflow.wait_for_runs("fridge_summary")
    assert summary["state"] == "success", airflow.logs("fridge_summary")
    assert airflow.xcom(summary, "warmest", "return_value")["dispensary"] == 9.4


def test_polling_an_unchanged_file_wakes_nobody_and_only_break_spares_the_next_task(airflow, unique):
    u = unique
    airflow.write(f"{u}/{u}-1.csv", "1\n")
    behaviours = {"Continue": ["NoOp", "Success"], "Break": ["NoOp"]}
    airflow.write(
        f"{u}/all.yaml",
        source(u),
        dataset(u),
        *(flow(f"{u}-{name}", u, task("Ingest", source=u, onNoOp=name), task("Verify")) for name in behaviours),
        flow(f"{u}-first", u, task("Ingest", source=u), triggers=ONCE),
    )
    airflow.flow_runs(airflow.wait_for_dag(f"{u}-first__"))
    dag_ids = {name: airflow.wait_for_dag(f"{u}-{name.lower()}__") for name in behaviours}
    for dag_id in dag_ids.values():
        airflow.trigger(dag_id)
    for name, dag_id in dag_ids.items():
        assert [one.outcome.kind for one in airflow.flow_runs(dag_id)[0].tasks if one.outcome] == behaviours[name]
        assert airflow.wait_for_runs(dag_id)[0]["state"] == "success"
    assert len(airflow.asset_events(f"odf://node/{u}")) == 1
