import json
import shutil
import signal

import pytest

from airflow_odf.cli.main import main
from tests.support import ROOT


class Odf:
    """The `odf` command in this process, with a store and storage of its own and a copy of the example."""

    def __init__(self, home, capsys):
        self.home, self.folder, self._capsys = home, home / "manifests", capsys
        shutil.copytree(ROOT / "dags" / "odf", self.folder)

    def __call__(self, *arguments, code=0):
        self._capsys.readouterr()
        returned = main(list(map(str, arguments)))
        self.out, self.err = self._capsys.readouterr()
        assert returned == code, self.out + self.err
        return self.out

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "-o", "json", code=code))

    def run(self, flow, *arguments, code=0):
        return self.json("run", self.folder, flow, *arguments, code=code)


@pytest.fixture
def odf(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW__ODF__STORE_URL", f"sqlite:///{tmp_path}/store.db")
    monkeypatch.setenv("AIRFLOW__ODF__STORAGE_URL", str(tmp_path / "datasets"))
    handler = signal.getsignal(signal.SIGTERM)
    yield Odf(tmp_path, capsys)
    signal.signal(signal.SIGTERM, handler)
