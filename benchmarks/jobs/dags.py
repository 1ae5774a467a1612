"""Parsing DAGs with Airflow's own DagBag."""

from __future__ import annotations

from pathlib import Path

from airflow.dag_processing.dagbag import DagBag

from benchmarks.jobs import Stopwatch


def folder(watch: Stopwatch, path: str) -> dict[str, object]:
    with watch.timing():
        bag = DagBag(dag_folder=Path(path))
    return _facts(bag)


def bundle(watch: Stopwatch, *, first: bool) -> dict[str, object]:
    """One refresh of the bundle and one parse of its stubs. The ``first`` refresh also applies the manifests."""
    from airflow_odf.provider.bundle import OdfBundle

    odf = OdfBundle(name="odf")
    odf.initialize()
    if not first:
        odf.refresh()
    with watch.timing():
        odf.refresh()
        bag = DagBag(dag_folder=odf.path)
    return _facts(bag)


def _facts(bag: DagBag) -> dict[str, object]:
    dags = bag.dags.values()
    edges = sum(len(task.downstream_task_ids) for dag in dags for task in dag.tasks)
    return {
        "dags": len(dags),
        "tasks": sum(len(dag.tasks) for dag in dags),
        "edges": edges,
        "errors": bag.import_errors,
    }
