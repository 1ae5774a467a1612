"""The controller by itself, on the store and the Airflow database of a home whose Airflow is stopped."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from airflow_odf.datasets.storage.local import LocalStorage
from airflow_odf.node.node import Node
from benchmarks.jobs import Stopwatch

_SETTLING_TIMEOUT = 600
_WARM_UP = 4


def idle(watch: Stopwatch, seconds: float) -> dict[str, Any]:
    # Importing Airflow writes to its home, so the process that only asks `has_due_bindings` must not.
    from airflow_odf.provider.config import load_settings
    from airflow_odf.provider.service import running_controller

    settings = load_settings()
    # The first look at each dataset is recorded in the store. That is not idling, so it is hurried through.
    hurried = Node(replace(settings, storage_poll_rate=10_000))
    with running_controller(hurried):
        deadline = time.monotonic() + _SETTLING_TIMEOUT
        while has_due_bindings(hurried) or _unseen(hurried):
            if time.monotonic() > deadline:
                raise TimeoutError("the controller has not looked at every dataset")
            time.sleep(1)

    requests: list[str] = []
    for name in ("read", "stat", "list", "write"):
        setattr(LocalStorage, name, _counted(getattr(LocalStorage, name), requests))
    node = Node(settings)
    with running_controller(node):
        time.sleep(_WARM_UP)
        requests.clear()
        with watch.timing():
            time.sleep(seconds)
        made = len(requests)
    with node.store.read() as tx:
        return {"bindings": len(tx.bindings.pairs()), "requests": made, "allowed": settings.storage_poll_rate}


def has_due_bindings(node: Node) -> bool:
    with node.store.read() as tx:
        return bool(tx.bindings.due(tx.now, 1))


def _unseen(node: Node) -> int:
    with node.store.read() as tx:
        ids = [dataset.id for dataset in tx.catalog.of_type("Dataset")]
        return len(ids) - sum(head.observed and not head.stale for head in tx.heads.many(ids))


def _counted(method: Callable[..., Any], requests: list[str]) -> Callable[..., Any]:
    def counting(*arguments: Any, **options: Any) -> Any:
        requests.append(method.__name__)
        return method(*arguments, **options)

    return counting
