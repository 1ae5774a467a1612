"""`odf doctor`, `odf demo` and `airflow odf`."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import requests

from airflow_odf.cli.main import main
from tests.support import eventually, free_port

ODF = str(Path(sys.executable).with_name("odf"))


def doctor(environment):
    command = [sys.executable, "-m", "airflow", "odf", "doctor", "-o", "json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.returncode, {found["check"]: found for found in json.loads(done.stdout) if found["status"] == "error"}


def test_doctor_passes_a_working_airflow_and_names_a_missing_pool(airflow):
    code, errors = doctor({**airflow.local.environment, "AIRFLOW__ODF__POOLS": "Verify=default_pool,Ingest=absent"})
    assert (code, list(errors)) == (1, ["pools"])
    assert errors["pools"]["fix"].startswith("airflow pools set absent ")
    assert airflow.odf("doctor").stdout.count("ok ") == 7


def test_doctor_prints_the_fixes_for_an_airflow_that_was_never_set_up(tmp_path):
    (tmp_path / "file").touch()
    environment = {**os.environ, "AIRFLOW_HOME": str(tmp_path), "AIRFLOW__ODF__STORAGE_URL": str(tmp_path / "file")}
    code, errors = doctor(environment)
    assert (code, set(errors)) == (1, {"bundle", "controller", "storage", "pools"})
    assert "airflow db migrate" in errors["pools"]["fix"]
    assert str(tmp_path / "file") in errors["storage"]["message"]

    name, _, value = shlex.split(errors["bundle"]["fix"].splitlines()[-1])[0].partition("=")
    assert [bundle["name"] for bundle in json.loads(value)] == ["dags-folder", "odf"]
    assert "needs one ODF bundle" not in doctor({**environment, name: value})[1]["bundle"]["message"]


def test_the_demo_refuses_a_folder_that_is_not_its_own(tmp_path, capsys):
    (tmp_path / "airflow.cfg").write_text("mine")
    assert main(["demo", "--home", str(tmp_path)]) == 1
    assert "--home" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_demo_runs_the_example_on_loopback_and_leaves_nothing_running(tmp_path):
    # Neither the user's own Airflow settings nor a PATH without the virtual environment may matter.
    environment = {
        **os.environ,
        "PATH": os.defpath,
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{tmp_path}/own.db",
    }
    command = [ODF, "demo", "--home", tmp_path / "demo", "--port", str(free_port())]
    with (
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as demo,
        requests.Session() as http,
    ):
        try:
            welcome = "".join(iter(lambda: demo.stdout.readline().replace("Press Ctrl-C to stop.\n", ""), ""))
            url, user, password = (
                re.search(rf"{label}: +(\S+)", welcome)[1] for label in ("URL", "Username", "Password")
            )
            http.trust_env = False
            token = http.post(f"{url}/auth/token", json={"username": user, "password": password}).json()["access_token"]
            http.headers["Authorization"] = f"Bearer {token}"
            runs = f"{url}/api/v2/dags/odf.find-excursions__fridge.excursions/dagRuns?state=success"
            eventually(lambda: http.get(runs).json().get("dag_runs"), "the example to run", timeout=240, every=1)

            children = psutil.Process(demo.pid).children(recursive=True)
            pids = {child.pid for child in children}
            listening = [one for one in psutil.net_connections() if one.pid in pids and one.status == "LISTEN"]
            assert {one.laddr.ip for one in listening} == {"127.0.0.1"}
        finally:
            demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    assert [child for child in psutil.wait_procs(children, 5)[1] if child.status() != psutil.STATUS_ZOMBIE] == []
    assert not (tmp_path / "own.db").exists()
