"""Moving a stored run on: starting, mirroring, cancelling and finishing it, and all that follows its end."""

from __future__ import annotations

from datetime import timedelta
from typing import Literal

from airflow_odf.node import events, retries, runs, triggers
from airflow_odf.node.admission import admit, writes
from airflow_odf.node.orchestrator import RunState
from airflow_odf.node.projection import save_run
from airflow_odf.node.spawning import spawn_retry
from airflow_odf.node.state import Binding, Run, RunTask, Stop
from airflow_odf.node.store.transaction import Transaction
from airflow_odf.tasks.order import WorkOrder
from airflow_odf.tasks.report import TaskOutcome

_OUTCOMES_KEPT = 10
_QUEUED = RunState("queued")


def datasets_written(tx: Transaction, run: Run) -> list[str]:
    """The ids of the datasets that the run would hold if it started now."""
    holder = tx.resources.require(run.id)
    specs = (task.parsed for task in run.tasks if not task.inherited)
    targets = (tx.catalog.resolve(spec.target, holder) for spec in specs if spec.target and writes(spec))
    return [target.id for target in targets if target]


def start(tx: Transaction, run: Run) -> WorkOrder:
    """Admit the run's tasks and let it hold the datasets that it writes."""
    order = admit(tx, run)
    run.dispatched, run.waiting_for, run.blocked_on = True, None, None
    run.order = None if run.local else order.to_json()
    runs.observe(run, _QUEUED, tx.now)
    save_run(tx, run)
    return order


def mirror(tx: Transaction, run: Run, seen: RunState) -> None:
    """Record what Airflow shows, without ending the run."""
    before = run.model_copy(deep=True)
    runs.observe(run, seen, tx.now)
    for task, earlier in zip(run.tasks, before.tasks, strict=True):
        if task.report != earlier.report and task.report and task.report.intent and task.target_id:
            head = tx.heads.of(task.target_id)
            head.intended, head.stale = (task.report.intent.change.new_head, run.lineage), True
            tx.heads.save(head)
    if run != before:
        save_run(tx, run)


def cancel(tx: Transaction, run: Run, why: Literal["deleted", "aborted", "frozen"]) -> None:
    """A run that Airflow has is ended by the controller, which must first stop it there."""
    # Deleting a frozen run is final, whereas freezing a deleted one must not bring its causes back.
    run.cancel = why if why == "deleted" else run.cancel or why
    if run.dispatched:
        save_run(tx, run)
    else:
        finish(tx, run, _QUEUED)


def finish(tx: Transaction, run: Run, seen: RunState) -> None:
    if task := runs.current_task(run):
        runs.finish_task(task, TaskOutcome.cancelled(), tx.now)
    run.status, run.outcome, run.finished_at = "Finished", runs.outcome_of(run), tx.now
    run.order = run.waiting_for = run.blocked_on = None
    save_run(tx, run)
    _release(tx, run, seen)

    binding = tx.bindings.get(run.dag_id)
    if binding and (binding.flow_id, binding.target_id) != (run.flow_id, run.target_id):
        # The name was reused. The new binding only had to wait for its DAG to be free.
        tx.bindings.wake([binding.dag_id], tx.now)
        binding = None
    failed = runs.failed_task(run) if run.outcome == "Failed" else None
    decision = (
        _after_failure(tx, run, failed, seen) if failed and not run.local and (binding or not run.flow_id) else None
    )
    message = failed.outcome.message if failed and failed.outcome else None
    events.run_finished(tx, run, message, will_retry=isinstance(decision, retries.Retry))
    if binding:
        _update_binding(tx, binding, run, decision)


def _after_failure(tx: Transaction, run: Run, failed: RunTask, seen: RunState) -> retries.Retry | retries.GiveUp | None:
    decision: retries.Retry | retries.GiveUp | None
    if runs.was_cut_short(run, seen):
        # Nothing went wrong with this task, so it needs no policy and uses up no attempt.
        decision, failures = retries.Retry(timedelta(0)), run.failures
    else:
        decision, failures = retries.decide(failed, run.failures), (*run.failures, failed.name)
    if isinstance(decision, retries.Retry):
        spawn_retry(tx, run, failed, tx.now + decision.delay, failures)
    return decision


def _update_binding(tx: Transaction, binding: Binding, run: Run, decision: object) -> None:
    assert run.outcome is not None
    binding.last_outcomes = [run.outcome, *binding.last_outcomes][:_OUTCOMES_KEPT]
    flow = tx.catalog.by_id[binding.flow_id]
    if run.outcome in ("Success", "NoOp"):
        binding.stop = None
    # A flow that was edited during the run may have been mended.
    elif isinstance(decision, retries.GiveUp) and run.flow_generation == flow.generation:
        owed = [cause for cause in (*(binding.stop.causes if binding.stop else ()), *run.causes) if not cause.manual]
        binding.stop = Stop(reason=decision.reason, flow_generation=flow.generation, causes=triggers.bounded(owed))
        events.flow_stopped(tx, run, decision.reason)
    elif run.cancel == "frozen":
        binding.pending = triggers.bounded([*run.causes, *binding.pending])
        tx.activations.assign(run.activation_ids, None)
    binding.wake_at = tx.now
    tx.bindings.save(binding)


def _release(tx: Transaction, run: Run, seen: RunState) -> None:
    """Note what the run did to its datasets, and let in the writers that waited for them."""
    for task in run.tasks:
        if task.inherited or task.target_id not in tx.catalog.by_id or task.outcome is None:
            continue
        assert task.target_id is not None
        change = task.report and task.report.change
        verified = task.spec["kind"] == "Verify" and (
            task.outcome.kind == "Success" or task.outcome.recoverable is False
        )
        if not (change or verified):
            continue
        head = tx.heads.of(task.target_id)
        if verified:
            head.verified_at, head.verification = task.updated_at, task.outcome
        if change:
            tx.commits.add(task.id, run.id, task.target_id, change)
            # Airflow emits the asset event of a task that succeeds. The controller emits the rest.
            if not run.local and task.name in seen.tasks and seen.tasks[task.name].state == "success":
                head.announced_by_task = change.new_head
        tx.heads.save(head)
    for dataset_id in run.writes if run.dispatched else ():
        if dataset_id in tx.catalog.by_id:
            tx.heads.hint(dataset_id)
        for waiting in tx.runs.blocked_on(dataset_id):
            waiting.wake_at = tx.now
            tx.runs.save(waiting)
