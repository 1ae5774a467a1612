"""An Airflow plugin, copied into the test Airflow, that makes a task die or hang at the swap of a dataset's head.

Writing `before`, `after` or `hang` to `$AIRFLOW_HOME/faults/<dag id>` arms it for the next task of that DAG.
"""

import os
import signal
import time
from pathlib import Path

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin


class Saboteur:
    @hookimpl
    def on_task_instance_running(self, previous_state, task_instance):
        marker = Path(os.environ["AIRFLOW_HOME"], "faults", task_instance.dag_id)
        if not marker.exists() or not task_instance.run_id.startswith("odf__"):
            return
        from airflow_odf.datasets.commit import Commit

        fault, swap = marker.read_text(), Commit._swap
        marker.unlink()

        def faulty_swap(commit):
            if fault == "after":
                swap(commit)
            if fault == "hang":
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL)

        Commit._swap = faulty_swap


class FaultsPlugin(AirflowPlugin):
    name = "faults"
    listeners = (Saboteur(),)
