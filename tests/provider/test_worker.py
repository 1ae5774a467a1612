"""Reporting while Airflow's API server or database is away."""

from types import SimpleNamespace

import pytest
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time.comms import ErrorResponse

from airflow_odf.errors import OdfError
from airflow_odf.provider.worker import send_report
from airflow_odf.tasks.report import DatasetChange, Intent, TaskReport


def test_an_outage_stops_a_commit_but_does_not_fail_one_that_has_landed(monkeypatch):
    def away(**_):
        raise AirflowRuntimeError(ErrorResponse(error=ErrorType.API_SERVER_ERROR))

    monkeypatch.setattr(BaseXCom, "set", away)
    context = {"ti": SimpleNamespace(dag_id="d", run_id="r", task_id="t", get_dagrun_state=lambda *_: "running")}
    change = DatasetChange(did="did", new_head="head")
    with pytest.raises(OdfError) as caught:
        send_report(context, TaskReport(intent=Intent(change=change)))
    assert (caught.value.kind, caught.value.recoverable) == ("AirflowUnavailable", True)
    send_report(context, TaskReport(intent=Intent(change=change), change=change))
