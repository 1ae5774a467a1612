"""Parsing many DAGs, each from a YAML file of its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks import manifests
from benchmarks.figures import Figure, ratio
from benchmarks.lab import Call, Lab, Side

_TASKS = ("Compaction", "GarbageCollection", "Verify")

_FACTORY_DAG = """\
# An Airflow DAG file.
from dagfactory import load_yaml_dags

load_yaml_dags(globals_dict=globals(), dags_folder={folder!r})
"""

_LOOP_DAG = """\
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

for number in range({dags}):
    with DAG(f"dag_{{number}}"):
        EmptyOperator(task_id="a") >> EmptyOperator(task_id="b") >> EmptyOperator(task_id="c")
"""


def parse(lab: Lab) -> Iterator[Figure]:
    dags = lab.scaled(1000)
    sides = {
        "ours": Side("dags:bundle", partial(_odf, first=False), dags),
        "ours, the first time": Side("dags:bundle", partial(_odf, first=True), dags),
        "dag-factory": Side("dags:folder", _dag_factory, dags, is_peer=True),
        "Python loop": Side("dags:folder", _loop, dags),
    }
    ours, first, factory, loop = lab.compare(sides, repeats=3)
    yield ratio(f"Parse {dags:,} DAGs of 3 tasks: CPU", ours.cpu, "dag-factory", factory.cpu, at_most=0.3)
    yield ratio("The same", ours.cpu, "a Python loop", loop.cpu)
    yield ratio("The same, and validate and store the manifests", first.cpu, "dag-factory", factory.cpu)


def _odf(dags: int, work: Path, *, first: bool) -> Call:
    (folder := work / "dags" / "odf").mkdir(parents=True)
    for name in (f"d{number}" for number in range(dags)):
        flow = manifests.flow(f"tidy-{name}", f"Dataset:{name}", *({"kind": kind} for kind in _TASKS))
        (folder / f"{name}.yaml").write_text(yaml.safe_dump_all([manifests.root(name), flow]))
    environment = {"AIRFLOW_HOME": str(work), "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": str(work / "bundles")}
    return Call({"first": first}, _expected(dags), environment)


def _dag_factory(dags: int, work: Path) -> Call:
    (folder := work / "yaml").mkdir()
    empty = {"operator": "airflow.providers.standard.operators.empty.EmptyOperator"}
    tasks = {_TASKS[0]: dict(empty), **{name: {**empty, "dependencies": [last]} for last, name in pairwise(_TASKS)}}
    for number in range(dags):
        dag = {"default_args": {"start_date": "2026-01-01"}, "schedule": None, "tasks": tasks}
        (folder / f"d{number}.yaml").write_text(yaml.safe_dump({f"dag_{number}": dag}))
    return _dag_file(work, _FACTORY_DAG.format(folder=str(folder)), dags)


def _loop(dags: int, work: Path) -> Call:
    return _dag_file(work, _LOOP_DAG.format(dags=dags), dags)


def _dag_file(work: Path, source: str, dags: int) -> Call:
    (work / "dags.py").write_text(source)
    # A slow machine must not make a side fail.
    return Call({"path": str(work / "dags.py")}, _expected(dags), {"AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "0"})


def _expected(dags: int) -> dict[str, object]:
    return {"dags": dags, "tasks": 3 * dags, "edges": 2 * dags, "errors": {}}
