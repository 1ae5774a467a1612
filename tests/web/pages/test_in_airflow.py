"""Each page and button, in a browser, inside the UI of a running Airflow."""

import re

import pytest
from playwright.sync_api import expect

from tests.provider.manifests import ONCE, dataset, derivative, flow, source, task
from tests.support.airflow import unique_name

PLAIN_DAG = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

with DAG("{name}", schedule=None):
    EmptyOperator(task_id="nothing")
"""


@pytest.fixture(scope="module")
def u(airflow):
    u = unique_name()
    airflow.write(f"{u}/{u}-1.csv", "41\n42\n")
    airflow.write(
        f"{u}/all.yaml",
        source(u),
        dataset(f"{u}-raw"),
        derivative(f"{u}-made", f"{u}-raw"),
        flow(f"{u}-load", f"{u}-raw", task("Ingest", source=u), triggers=ONCE),
        flow(f"{u}-check", f"{u}-raw", task("Verify")),
        flow(f"{u}-asked", f"{u}-raw", task("Verify")),
    )
    airflow.write_dag(f"{u}.py", PLAIN_DAG.format(name=f"{u}-plain"))
    airflow.flow_runs(airflow.wait_for_dag(f"{u}-load__"))
    return u


@pytest.fixture
def tab(airflow, browse):
    return browse(airflow.url, airflow.token())


def frame_of(tab):
    return tab.frame_locator("iframe[title=ODF]")


def odf_tab(tab):
    """Airflow's menu has a link of the same name."""
    return tab.locator("a[href*='/plugin/odf-']").filter(has_text="ODF")


def test_the_menu_leads_to_flows_whose_buttons_work_and_whose_rows_update(airflow, u, tab):
    odf, name = frame_of(tab), f"{u}-check"
    dag_id = airflow.wait_for_dag(f"{name}__")
    tab.goto(airflow.url)
    tab.get_by_role("link", name="ODF").click()
    odf.get_by_role("searchbox").fill(name)
    expect(odf.locator("#flows strong")).to_have_text([name])
    expect(tab).to_have_url(f"{airflow.url}/plugin/odf/odf/flows?q={name}")

    for button, health in (("Pause", "Paused"), ("Resume", "Healthy")):
        odf.get_by_label(f"{button} {name}").click()
        expect(odf.locator("#flows .badge")).to_have_text(health)
        airflow.wait(lambda p=button == "Pause": airflow.api(f"/dags/{dag_id}")["is_paused"] == p, "Airflow's switch")

    odf.get_by_label(f"Trigger {name}").click()
    odf.locator(".mark.success").click()
    expect(odf.locator("#task-verify")).to_contain_text("2 records are intact")
    expect(odf.locator("main")).to_contain_text("Triggered by admin")
    odf.get_by_role("link", name=name, exact=True).click()
    odf.get_by_role("heading", name="Manifest").click()
    expect(odf.locator("#manifest pre")).to_contain_text("kind: Verify")

    [run] = airflow.flow_runs(dag_id)
    odf.get_by_label(f"Dag run of {run.name}").click()
    expect(tab).to_have_url(f"{airflow.url}/dags/{dag_id}/runs/{run.dag_run_id}")
    odf_tab(tab).click()
    expect(odf.locator("#task-verify")).to_contain_text("VerifyPlan")


def test_lineage_leads_to_a_dataset_its_block_to_the_log_and_the_task_back(airflow, u, tab):
    odf = frame_of(tab)
    tab.goto(f"{airflow.url}/plugin/odf/odf/flows?q={u}")
    odf.get_by_role("link", name="Datasets").click()
    odf.get_by_placeholder("Search datasets").fill(f"{u}-made")
    expect(odf.locator("#datasets strong")).to_have_text([f"{u}-made"])
    odf.locator("#lineage").get_by_role("link", name=f"Dataset:{u}-raw").click()
    expect(odf.locator("#rows td:last-child")).to_have_text(["42", "41"])

    odf.locator("#blocks").get_by_role("link", name="Log").first.click()
    expect(tab).to_have_url(re.compile(r"/runs/odf__[-0-9a-f]+/tasks/ingest$"))
    expect(tab.get_by_text("2 records").first).to_be_visible()
    odf_tab(tab).click()
    expect(odf.locator("#task-ingest")).to_contain_text("2 new records, offsets 0-1")

    tab.get_by_role("link", name="Details").click()
    expect(tab.get_by_role("link", name="FlowRun", exact=True)).to_be_visible()
    details = tab.url
    tab.get_by_role("link", name="Dataset", exact=True).click()
    expect(odf.locator("h1")).to_have_text(f"{u}-raw")
    tab.goto(details)
    tab.get_by_role("link", name="FlowRun", exact=True).click()
    expect(odf.locator("#task-ingest")).to_contain_text("IngestPlan")


def test_the_tab_of_a_request_leads_to_the_run_that_served_it(airflow, u, tab):
    odf, dag_id = frame_of(tab), airflow.wait_for_dag(f"{u}-asked__")
    airflow.trigger(dag_id, dag_run_id="by_hand")
    tab.goto(f"{airflow.url}/dags/{dag_id}/runs/by_hand")
    odf_tab(tab).click()
    odf.get_by_role("link", name="The run below").click()
    [run] = airflow.flow_runs(dag_id)
    expect(tab).to_have_url(f"{airflow.url}/dags/{dag_id}/runs/{run.dag_run_id}")

    tab.goto(f"{airflow.url}/dags/{dag_id}")
    odf_tab(tab).click()
    expect(odf.locator("#runs .badge")).to_have_text(["Success"])
    odf.get_by_role("link", name=f"{u}-raw").click()
    expect(tab).to_have_url(f"{airflow.url}/plugin/odf/odf/datasets/node/{u}-raw")
    expect(odf.locator("#verification")).to_contain_text("Intact")


def test_the_tab_of_another_dag_says_so_and_follows_airflows_theme(airflow, u, tab):
    odf, dag_id = frame_of(tab), airflow.wait_for_dag(f"{u}-plain")
    tab.goto(f"{airflow.url}/dags/{dag_id}")
    odf_tab(tab).click()
    expect(odf.locator("h1")).to_have_text("This Dag does not come from an ODF flow")
    expect(odf.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")

    tab.get_by_role("button", name="User").click()
    tab.get_by_role("menuitem", name="Appearance").click()
    tab.get_by_role("menuitemradio", name="Dark Mode").click()
    expect(odf.locator("html")).to_have_css("color-scheme", "dark")
    expect(odf.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_viewer_has_no_buttons_and_sees_which_manifests_fail_to_load(airflow, u, browse):
    tab = browse(airflow.url, airflow.token("viewer"))
    odf = frame_of(tab)
    tab.goto(f"{airflow.url}/plugin/odf/odf/flows?q={u}")
    expect(odf.locator("#flows strong")).to_have_count(3)
    expect(odf.locator("main button")).to_have_count(0)

    broken = airflow.write(f"{u}/broken.yaml", "spec: [<b>")
    try:
        expect(odf.locator("#manifest-errors")).to_contain_text(f"{u}/broken.yaml:1: error")
        assert str(airflow.folder) not in odf.locator("#manifest-errors").text_content()
    finally:
        broken.unlink()
