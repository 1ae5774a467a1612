"""Starting a task, waking a downstream one, and idling: on a real Airflow, beside hand-written DAGs."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import psutil
import sqlalchemy as sa

from airflow_odf.cli.local_airflow import LocalAirflow
from benchmarks import manifests
from benchmarks.figures import Figure, bounded, ratio
from benchmarks.jobs.controller import has_due_bindings
from benchmarks.lab import Call, Lab, WrongResult, note
from tests.support import eventually, free_port
from tests.support.airflow import Airflow
from tests.support.postgres import find_programs, running_postgres

NAMES = ("latency", "start", "idle")

_INGEST, _TRANSFORM, _VERIFY = "odf.ingest__events", "odf.transform__derived", "odf.verify__events"
_FEW = 10
_PER_FILE = 1000
_IDLE_SECONDS = 30
_TIMEOUT = 1800

_CONFIG = {
    # Parsing is measured by itself. Here it would take the processor from whichever side happened to be running.
    "dag_processor": {"min_file_process_interval": "3600", "dag_file_processor_timeout": "600"},
    "core": {"dagbag_import_timeout": "600"},
}

# Bare operators are the cheapest tasks that reach a worker. PythonOperator and `@task` import more.
_HAND_WRITTEN = """\
import time
from pathlib import Path

from airflow.sdk import DAG, Asset, BaseOperator


class Nothing(BaseOperator):
    def execute(self, context):
        self.log.info("Starting nothing")


class Commit(BaseOperator):
    def execute(self, context):
        self.log.info("Starting to wait")
        time.sleep(float(Path({delay!r}).read_text()))
        Path({head!r}).write_text("new")


with DAG("empty"):
    Nothing(task_id="work")
with DAG("producer"):
    Commit(task_id="work", outlets=[Asset("plain")])
with DAG("consumer", schedule=[Asset("plain")]):
    Nothing(task_id="work")
"""


class _Task(NamedTuple):
    """When a task instance was queued, was running, began its own work, and ended."""

    queued: float
    running: float
    working: float
    ended: float


def run(lab: Lab, names: Collection[str]) -> Iterator[Figure]:
    """The named benchmarks share one Airflow, which first has few bindings and then many."""
    # On SQLite, Airflow's own processes lock each other out while thousands of DAGs are stored.
    if not find_programs():
        raise WrongResult("Postgres is not installed; Debian and conda-forge have it as postgresql")
    with lab.workplace() as home, running_postgres() as postgres:
        url = postgres.new_database()
        database, odf = {"sql_alchemy_conn": url}, {"store_url": url, "allow_commands": "True"}
        local = LocalAirflow(Path(home), free_port(), config={**_CONFIG, "database": database, "odf": odf})
        local.configure()
        site = _Site(local, sa.create_engine(url))
        try:
            site.start()
            if "latency" in names:
                yield _latency(lab, site)
            if "start" in names:
                yield from _start(lab, site)
            if "start" in names or "idle" in names:
                site.grow(max(_FEW, lab.scaled(10_000)))
            if "start" in names:
                yield from _start(lab, site)
        finally:
            local.stop()
        if "idle" in names:
            yield from _idle(lab, site)


def _latency(lab: Lab, site: _Site) -> Figure:
    # A task starts on a turn of the scheduler, which takes one each second. Commits are spread evenly over that second.
    rounds = 3 * lab.repeats
    pairs = [(site.wake_ours(turn / rounds), site.wake_theirs(turn / rounds)) for turn in range(rounds)]
    ours, theirs = _summarize(pairs, "commit to running", mean)
    return ratio("From a commit to the downstream task running", ours, "Airflow's assets", theirs, at_most=1)


def _start(lab: Lab, site: _Site) -> Iterator[Figure]:
    pairs = [(site.run(_VERIFY), site.run("empty")) for _ in range(2 * lab.repeats)]
    ours, theirs = _summarize([[task.working - task.queued for task in pair] for pair in pairs], "queued to working")
    work = f"Start of one task, {site.bindings:,} bindings"
    yield ratio(work, ours * 1000, "an empty task", theirs * 1000, at_most=1.25, unit="ms")
    ours, theirs = _summarize([[task.ended - task.queued for task in pair] for pair in pairs], "queued to ended")
    yield ratio("The same, to the end of a small Verify", ours * 1000, "an empty task", theirs * 1000, unit="ms")


def _idle(lab: Lab, site: _Site) -> Iterator[Figure]:
    before = site.count_runs()
    call = Call({"seconds": _IDLE_SECONDS}, {"bindings": site.bindings}, site.local.environment)
    sample = lab.run("controller:idle", call)
    note(f"  idle: {sample}")
    work = f"Idle controller, {site.bindings:,} bindings: share of a core"
    yield bounded(work, 100 * sample.cpu / sample.wall, "%", under=5)
    rate, allowed = sample.facts["requests"] / sample.wall, sample.facts["allowed"]
    if not rate:
        raise WrongResult("the controller never looked at storage")
    # The controller spends its allowance once a turn, so the window can catch a turn more or less.
    within = sample.facts["requests"] <= allowed * (sample.wall + 1)
    yield Figure("The same: storage requests", f"{rate:.0f} a second", target=f"at most {allowed:g}", met=within)
    created = site.count_runs() - before + site.count_unasked_runs()
    yield Figure("The same: runs without new data", str(created), target="none", met=not created)


def _summarize(pairs: list[Any], what: str, average: Callable[..., float] = median) -> tuple[float, float]:
    ours, theirs = zip(*pairs, strict=True)
    for name, values in (("ours", ours), ("hand-written", theirs)):
        note(f"  {what}, {name}: {average(values):.3f} s ({min(values):.3f} to {max(values):.3f} in {len(values)})")
    return average(ours), average(theirs)


class _Site:
    """An Airflow with a small pipeline of ours, its hand-written twin, and derivatives that wait for data."""

    def __init__(self, local: LocalAirflow, database: sa.Engine) -> None:
        self.local = local
        self._database = database
        self.bindings = 0
        self._airflow = Airflow(local.home)
        self._delay, self._their_head = local.home / "delay", local.home / "head"
        self._commits = 0
        self._asked = 0

    def start(self) -> None:
        note("  starting Airflow")
        pause = {"kind": "Pipe", "command": ["sh", "-c", 'sleep "$(cat "$0")" && cat', str(self._delay)]}
        steps = {"ingress": {"kind": "FilesGlob", "path": "*.csv"}, "read": {"kind": "Csv", "header": True}}
        self._airflow.write(
            "pipeline.yaml",
            manifests.root("events"),
            manifests.root("quiet"),
            manifests.derivative("derived", "events"),
            manifests.resource("Source", "files", prepare=[pause], **steps),
            manifests.flow("ingest", "Dataset:events", {"kind": "Ingest", "source": "files"}),
            manifests.flow("transform", "Dataset:derived", {"kind": "Transform"}, trigger="InputsUpdated"),
            manifests.flow("verify", "Dataset:events", {"kind": "Verify"}),
            manifests.flow("wait", "Dataset:waiting-%", {"kind": "Transform"}, trigger="InputsUpdated"),
        )
        self._airflow.write_dag("plain.py", _HAND_WRITTEN.format(delay=str(self._delay), head=str(self._their_head)))
        self._write_waiting(_FEW)
        self.local.start()
        # Nothing here defers.
        self.local.stop("triggerer")
        self._await_dags(_FEW)
        self.wake_ours(0)
        self.wake_theirs(0)

    def grow(self, bindings: int) -> None:
        self._write_waiting(bindings)
        self._await_dags(bindings)

    def _await_dags(self, bindings: int) -> None:
        began = time.monotonic()
        parsed = "SELECT count(DISTINCT dag_id) FROM serialized_dag"

        def are_parsed() -> bool:
            if errors := self._query("SELECT stacktrace FROM import_error"):
                raise WrongResult(f"Airflow shows an import error: {errors[0][0]}")
            return self._query(parsed) == [(bindings + 3,)]

        self._wait(are_parsed, f"{bindings:,} DAGs", every=2)
        note(f"  {bindings:,} bindings are DAGs after {time.monotonic() - began:.0f} s")
        self._wait(self._is_done_parsing, "the DAG processor to rest")
        self._wait(lambda: not has_due_bindings(self._airflow.node), "the controller to evaluate them", every=0.5)
        self.bindings = bindings

    def run(self, dag_id: str) -> _Task:
        done = len(self._ended(dag_id))
        self._asked += 1
        if dag_id.startswith("odf."):
            self._airflow.node.caller().trigger(dag_id.removeprefix("odf.").partition("__")[0])
        else:
            self._airflow.trigger(dag_id)
        return self._task(dag_id, done)

    def wake_ours(self, delay: float) -> float:
        self._commits += 1
        self._airflow.write(f"{self._commits:04}.csv", f"id\n{self._commits}\n")
        head = self.local.home / "odf/datasets/node/events/refs/head"
        latency = self._wake(_INGEST, head, _TRANSFORM, delay)
        if len(ids := self._airflow.column("derived", "id")) != self._commits:
            raise WrongResult(f"after {self._commits} commits the derivative has {ids}")
        return latency

    def wake_theirs(self, delay: float) -> float:
        return self._wake("producer", self._their_head, "consumer", delay)

    def count_runs(self) -> int:
        with self._airflow.node.store.read() as tx:
            waiting = tx.runs.count_unfinished().get("waiting", 0)
        return waiting + self._query("SELECT count(*) FROM dag_run")[0][0]

    def count_unasked_runs(self) -> int:
        """Since Airflow started, those that neither a trigger nor a commit accounts for."""
        return self.count_runs() - self._asked

    def _wake(self, upstream: str, head: Path, downstream: str, delay: float) -> float:
        self._delay.write_text(str(delay))
        done = len(self._ended(downstream))
        self.run(upstream)
        self._asked += 1
        return self._task(downstream, done).running - head.stat().st_mtime

    def _is_done_parsing(self) -> bool:
        process = psutil.Process(self.local.processes["dag-processor"].pid)
        before = sum(process.cpu_times()[:4])
        time.sleep(2)
        return sum(process.cpu_times()[:4]) - before < 0.3 and not process.children()

    def _write_waiting(self, bindings: int) -> None:
        waiting = [json.dumps(manifests.derivative(f"waiting-{number}", "quiet")) for number in range(bindings - 3)]
        for start in range(0, len(waiting), _PER_FILE):
            self._airflow.write(f"waiting-{start}.yaml", "\n---\n".join(waiting[start : start + _PER_FILE]))

    def _task(self, dag_id: str, index: int) -> _Task:
        run_id, state, *times = self._wait(lambda: self._ended(dag_id)[index:], f"a run of {dag_id}")[0]
        [log] = (self.local.home / "logs" / f"dag_id={dag_id}" / f"run_id={run_id}").rglob("*.log")
        if state != "success":
            raise WrongResult(f"the task of {dag_id} ended as {state}:\n{log.read_text()[-3000:]}")
        lines = map(json.loads, log.read_text().splitlines())
        queued, running, ended = map(datetime.timestamp, times)
        working = [line["timestamp"] for line in lines if line["event"].startswith("Starting ")]
        if len(working) != 1:
            raise WrongResult(f"the log of {dag_id} does not show when its work began:\n{log.read_text()[-3000:]}")
        return _Task(queued, running, datetime.fromisoformat(working[0]).timestamp(), ended)

    def _ended(self, dag_id: str) -> list[Any]:
        return self._query(
            "SELECT run_id, state, queued_dttm, start_date, end_date FROM task_instance "
            "WHERE dag_id = :dag_id AND end_date IS NOT NULL ORDER BY end_date",
            dag_id=dag_id,
        )

    def _query(self, sql: str, **parameters: str) -> list[Any]:
        # Asking the REST API instead would keep busy the server that tasks depend on.
        with self._database.connect() as connection:
            return [tuple(row) for row in connection.execute(sa.text(sql), parameters)]

    def _wait(self, check: Callable[[], Any], what: str, every: float = 0.1) -> Any:
        return eventually(lambda: self.local.check() or check(), what, timeout=_TIMEOUT, every=every)
