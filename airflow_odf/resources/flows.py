"""Flow and FlowRun specs."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator

from airflow_odf.resources.base import Model
from airflow_odf.resources.references import ResourceRef, ServiceAccountRef
from airflow_odf.resources.scalars import Count, Duration
from airflow_odf.resources.selectors import TargetSelector
from airflow_odf.resources.tasks import RetryPolicy, TaskList
from airflow_odf.resources.triggers import FlowTrigger


class RecentBindingsRetention(Model):
    """How many matched targets a flow's status lists."""

    max_bindings: Count | None = None


class RecentRunsRetention(Model):
    """How many runs a flow's status lists, and for how long."""

    max_runs: Count | None = None
    max_age: Duration | None = None


class FlowSpec(Model):
    """Runs `tasks` on each resource that `target` selects, whenever one of `triggers` fires."""

    renamed = {"steps": "tasks"}

    target: TargetSelector
    service_account: ServiceAccountRef | None = None
    triggers: tuple[FlowTrigger, ...]
    tasks: TaskList
    retry_policy: RetryPolicy | None = None
    recent_bindings_retention: RecentBindingsRetention | None = None
    recent_runs_retention: RecentRunsRetention | None = None


class FlowRunSpec(Model):
    """Runs `tasks` once, one after another."""

    renamed = {"steps": "tasks"}

    target: Annotated[ResourceRef, AfterValidator(lambda target: target.typed("Dataset"))] | None = None
    service_account: ServiceAccountRef | None = None
    tasks: TaskList
