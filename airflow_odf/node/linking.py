"""What follows from the definitions as a whole: pinned references, phases and bindings."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from airflow_odf.node import lifecycle
from airflow_odf.node.authorization import authorizer, is_implicit
from airflow_odf.node.catalog import Catalog
from airflow_odf.node.resource import Resource, pin_key
from airflow_odf.node.shapes import binding_dag_id
from airflow_odf.node.state import Binding
from airflow_odf.node.store.transaction import Transaction
from airflow_odf.node.triggers import DataTrigger
from airflow_odf.resources.manifest import schema_url

RECONCILIATION_ERROR = schema_url("ReconciliationError")


def pinned(resource: Resource, catalog: Catalog) -> dict[str, str]:
    """A pin lasts as long as its reference does, even if what it points at is deleted."""
    pins = {}
    for ref in (*resource.references, *resource.owners):
        key = pin_key(ref)
        if id_ := resource.pins.get(key) or ((found := catalog.lookup(ref, resource.account)) and found.id):
            pins[key] = id_
    return pins


def settled(resource: Resource, catalog: Catalog, now: datetime) -> Resource:
    """A definition with its pins and its phase brought up to date; the same object if they already are."""
    pins = pinned(resource, catalog)
    dangling = [
        ref for ref in resource.references if pins.get(pin_key(ref)) not in catalog.by_id and not is_implicit(ref)
    ]
    error = None
    if resource.broken_edit:
        error = {"code": "invalid-manifest", "message": resource.broken_edit}
    elif dangling:
        names = ", ".join(dict.fromkeys(str(ref).partition("#")[0] for ref in dangling))
        reused = any(pin_key(ref) in pins and catalog.lookup(ref, resource.account) for ref in dangling)
        remedy = (
            "Its name was reused: apply this manifest again to link it."
            if reused
            else "Declare it, or correct the name."
        )
        error = {"code": "unresolved-reference", "message": f"{names} does not exist. {remedy}"}
    fresh = error is None and resource.reconciled_generation != resource.generation
    updated = replace(
        resource,
        pins=pins,
        phase="Ready" if error is None else "Degraded" if resource.reconciled_generation else "Failed",
        conditions={RECONCILIATION_ERROR: error} if error else {},
        reconciled_generation=resource.generation if fresh else resource.reconciled_generation,
        reconciled_at=now if fresh else resource.reconciled_at,
    )
    return resource if updated == resource else updated


def link(tx: Transaction, edited: Collection[str] = ()) -> None:
    """Call after any change to the definitions. ``edited`` holds the ids of those that changed."""
    catalog = tx.catalog
    for resource in catalog.by_id.values():
        if (updated := settled(resource, catalog, tx.now)) is not resource:
            tx.resources.save(updated)
    _rebind(tx, edited)


def _rebind(tx: Transaction, edited: Collection[str]) -> None:
    catalog = tx.catalog
    wanted = [(flow, target) for flow in catalog.of_type("Flow") for target in authorizer(catalog).targets(flow)]
    wanted_ids = {(flow.id, target.id) for flow, target in wanted}
    existing = {(pair.flow_id, pair.target_id): pair.dag_id for pair in tx.bindings.pairs()}

    gone = {dag_id: ids for ids, dag_id in existing.items() if ids not in wanted_ids}
    tx.bindings.delete(gone)
    tx.activations.drop_unserved(gone)
    for dag_id in gone:
        # A run that has started is left to finish.
        if (run := tx.runs.current(dag_id)) and not run.dispatched:
            lifecycle.cancel(tx, run, "deleted")

    taken = set(existing.values()) - gone.keys()
    if edited:
        tx.bindings.wake(_affected(catalog, existing, gone, edited), tx.now)
    new = []
    for flow, target in wanted:
        if (flow.id, target.id) not in existing:
            taken.add(dag_id := binding_dag_id(catalog, flow, target, taken))
            new.append(
                Binding(
                    dag_id=dag_id,
                    flow_id=flow.id,
                    target_id=target.id,
                    bound_at=tx.now,
                    wake_at=tx.now,
                    paused=flow.paused,
                )
            )
    tx.bindings.add(*new)
    for flow_id in {binding.flow_id for binding in new} | {flow_id for flow_id, _ in gone.values()}:
        tx.resources.touch(flow_id)


def _affected(
    catalog: Catalog, existing: dict[tuple[str, str], str], gone: Collection[str], edited: Collection[str]
) -> list[str]:
    """The bindings whose triggers an edit may concern: an edited flow's, and any that watches data."""
    flows = {
        flow.id
        for flow in catalog.of_type("Flow")
        if flow.id in edited or any(isinstance(trigger, DataTrigger) for trigger in flow.spec.triggers)
    }
    return [dag_id for (flow_id, _), dag_id in existing.items() if flow_id in flows and dag_id not in gone]
