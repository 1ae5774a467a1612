"""An ordinary Airflow DAG that has a flow bring a dataset up to date, and then reads it. Trigger it by hand."""

from airflow.sdk import dag, task

from airflow_odf import OdfHook, OdfTriggerFlowOperator


@dag(schedule=None, tags=["example"], doc_md=__doc__)
def fridge_summary():
    @task
    def warmest():
        readings = OdfHook().read_state("fridge.readings")
        peaks = readings.group_by("fridge").aggregate([("celsius", "max")])
        return {row["fridge"]: row["celsius_max"] for row in peaks.to_pylist()}

    OdfTriggerFlowOperator(task_id="ingest", flow="ingest-readings", poll_interval=2) >> warmest()


fridge_summary()
