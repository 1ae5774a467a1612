"""An ordinary Airflow DAG that wakes when a dataset gains records, and reads just those."""

from airflow.sdk import dag, task

from airflow_odf import OdfHook, dataset_asset

excursions = dataset_asset("fridge.excursions")


@dag(schedule=[excursions], tags=["example"], doc_md=__doc__)
def fridge_alerts():
    @task
    def report(triggering_asset_events=None):
        alerts = []
        for event in triggering_asset_events[excursions]:
            change = event.extra
            if not change.get("numRecords"):
                continue
            records = OdfHook().read(
                "fridge.excursions",
                start_offset=change["startOffset"],
                end_offset=change["endOffset"],
                head=change["newHead"],
            )
            alerts += [
                f"{row['fridge']} was {row['problem']} at {row['event_time']:%Y-%m-%d %H:%M}: {row['celsius']} degrees"
                for row in records.to_pylist()
            ]
        print(*alerts, sep="\n")
        return alerts

    report()


fridge_alerts()
