"""The tutorial, step by step as it is written, on the shared Airflow in place of `odf demo`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

BLOCK = re.compile(r"(?:Save this as `(?P<file>[^`]+)`:\s*)?```(?P<language>\w+)\n(?P<text>.*?)```", re.DOTALL)


def test_the_tutorial_leads_from_init_to_a_dag_that_a_derivative_wakes(airflow, tmp_path):
    (tmp_path / "odf-demo").symlink_to(airflow.home)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def shell(script):
        # The last line carries the one variable that the steps share.
        command = ["bash", "-ec", f'{script}\necho\necho "$AIRFLOW_HOME"']
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        if done.returncode == 0:
            environment["AIRFLOW_HOME"] = done.stdout.splitlines()[-1]
        return done

    def shows(script, expected):
        return set(expected.splitlines()) <= {line.rstrip() for line in shell(script).stdout.splitlines()}

    blocks = list(BLOCK.finditer((ROOT / "docs" / "tutorial.md").read_text()))
    try:
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            text = block["text"]
            if block["file"]:
                (tmp_path / block["file"]).write_text(text)
            elif block["language"] == "sh" and following and following["language"] == "text":
                # A reader would look again until Airflow has got that far.
                airflow.wait(lambda text=text, output=following["text"]: shows(text, output), f"the output of {text}")
            elif block["language"] == "sh" and text != "odf demo\n":
                done = shell(text)
                assert done.returncode == 0, done.stdout + done.stderr

        airflow.wait(lambda: "Thank you for order 1009!" in airflow.logs("thank_you"), "the hand-written DAG")
        assert {run["state"] for run in airflow.wait_for_runs("thank_you")} == {"success"}
    finally:
        shutil.rmtree(airflow.folder / "shop", ignore_errors=True)
