"""The benchmarks that need no peer and no Airflow, at a size that shows only whether they still work."""

import subprocess
import sys

import pytest

from benchmarks.figures import bounded, ratio, table
from benchmarks.inputs import input_file
from benchmarks.lab import Call, Lab, WrongResult
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def test_the_command_prints_a_row_for_each_figure(tmp_path):
    options = ["--scale", "0.0001", "--repeats", "1", "--cache", tmp_path]
    command = [sys.executable, "-m", "benchmarks", "merge-memory", "history", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()[2:5]] == ["Ledger", "Snapshot", "Ingest"]


def test_a_job_that_leaves_other_rows_than_expected_gives_no_figure(tmp_path):
    lab = Lab(tmp_path, scale=1, repeats=1)
    source = input_file(lab, 400, "csv")
    call = Call({"source": str(source.path), "work": str(tmp_path)}, {**source.totals, "rows": 401})
    with pytest.raises(WrongResult, match="'rows': 400"):
        lab.run("arrow:streamed", call)


def test_a_miss_is_called_one_even_where_rounding_hides_it():
    rows = table([ratio("a", 1.001, "peer", 1, at_most=1), bounded("b", 399, "MB", under=400), ratio("c", 9, "x", 1)])
    assert [row.split("|")[-2].strip() for row in rows.splitlines()[2:]] == ["**missed**", "met", ""]
