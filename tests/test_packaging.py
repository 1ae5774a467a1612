"""The package as users install it, outside the checkout. Its dependencies are borrowed from this environment."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, missing


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    # By way of the source distribution, so that both are complete.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        missing("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_package_runs_its_example_and_its_starter(source, tmp_path):
    venv.create(tmp_path / "venv")
    python, odf = (tmp_path / "venv" / "bin" / name for name in ("python", "odf"))
    site = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = ("install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed")
    run(python, "-m", "pip", *install, source(tmp_path / "dist"), cwd=tmp_path)

    options = {"cwd": tmp_path, "env": {**os.environ, "AIRFLOW_HOME": str(tmp_path / "home")}}
    find = "from airflow_odf.cli.demo import example_folder; print(example_folder())"
    example = Path(run(python, "-c", find, **options).strip())
    assert example.is_relative_to(site)
    run(odf, "run", example / "odf", "ingest-readings", **options)
    assert json.loads(run(odf, "verify", "fridge.readings", "-o", "json", **options))["numRecords"] == 48
    run(odf, "init", "shop", **options)
    run(odf, "validate", "--strict", "shop", **options)

    shipped = {path.relative_to(site) for path in (site / "airflow_odf").rglob("*")}
    data = {
        path.relative_to(ROOT) for pattern in ("py.typed", "*.html") for path in ROOT.glob(f"airflow_odf/**/{pattern}")
    }
    assert data <= shipped
