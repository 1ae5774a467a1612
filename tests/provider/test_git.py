"""The manifest folder in Airflow's git bundle, on an Airflow whose Postgres also holds the store."""

import json
import shutil
import subprocess

from airflow_odf.provider.names import BUNDLE_CLASS
from tests.provider.manifests import ONCE, dataset, flow, source, task
from tests.support import missing
from tests.support.airflow import running_airflow, write_atomically


def test_pushed_manifests_and_their_data_are_applied_and_run(tmp_path, postgres):
    if not shutil.which("git"):
        missing("git is not installed")
    repo = tmp_path / "repo"

    def git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", "-C", repo, *identity, *arguments], check=True, capture_output=True)

    def push(name, rows):
        write_atomically(repo / "pipelines" / f"{name}-1.csv", rows)
        ingest = flow(name, name, task("Ingest", source=name), triggers=ONCE)
        write_atomically(repo / "pipelines" / f"{name}.yaml", dataset(name), source(name), ingest)
        git("add", ".")
        git("commit", "-m", f"Add {name}")

    repo.mkdir()
    git("init", "--initial-branch=main")
    push("first", "1\n")
    bundles = [
        {"name": "odf", "classpath": BUNDLE_CLASS, "kwargs": {"refresh_interval": 1}},
        {
            "name": "repo",
            "classpath": "airflow.providers.git.bundles.git.GitDagBundle",
            "kwargs": {"repo_url": str(repo), "tracking_ref": "main", "refresh_interval": 2},
        },
    ]
    config = {
        "dag_processor": {"dag_bundle_config_list": json.dumps(bundles)},
        "database": {"sql_alchemy_conn": postgres.new_database()},
        "odf": {"folder_bundle": "repo", "folder": "pipelines"},
    }
    with running_airflow(tmp_path / "home", config) as airflow:
        assert airflow.flow_runs("odf.first__first")[0].outcome == "Success"
        git("rm", "pipelines/first.yaml")
        push("second", "2\n")
        assert airflow.flow_runs("odf.second__second")[0].outcome == "Success"
        assert (airflow.column("first"), airflow.column("second")) == ([1], [2])
        assert [flow["headers"]["name"] for flow in airflow.odf_json("get", "flows")] == ["second"]
