"""Keeping the store in line with a manifest folder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from airflow_odf.node import deletion, linking
from airflow_odf.node.apply import Batch, Provenance
from airflow_odf.node.locations import origin_of
from airflow_odf.node.principal import NODE
from airflow_odf.node.resource import name_key
from airflow_odf.node.store.transaction import Transaction
from airflow_odf.resources.files import find_files
from airflow_odf.resources.loading import Identity, Loaded, Problem


def fingerprint(folder: Path) -> list[object]:
    """Differs whenever reading the folder might give something else."""
    marks: list[object] = []
    for found in find_files([folder]):
        try:
            status = found.path.stat()
            marks.append((found.path, bool(found.error), status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError:
            marks.append(found.path)
    return marks


def apply_folder(tx: Transaction, folder: Path, loaded: Loaded, *, prune: bool) -> list[Problem]:
    """Apply each good manifest. A bad one leaves its last good generation running, and says so in its status."""
    provenance = Provenance(origin_of(tx.settings, folder), folder)
    default_account = tx.catalog.default_account
    batch = Batch(tx, NODE, default_account)
    outcome = batch.apply((document, provenance) for document in loaded.documents)
    problems = loaded.problems + outcome.problems
    errors = [problem for problem in problems if problem.severity == "error"]

    def key(identity: Identity) -> str:
        return name_key(identity[0], identity[1] or default_account, identity[2])

    applied = {resource.id for resource, _ in outcome.applied}
    own = [r for r in tx.catalog.by_id.values() if r.origin == provenance.origin]
    absent = [r for r in (*own, *tx.resources.live_work(provenance.origin)) if r.id not in applied]
    by_key = {key(problem.identity): problem for problem in reversed(errors) if problem.identity}
    by_file = {problem.path: problem for problem in reversed(errors)}
    changed = bool(outcome.edited)
    for resource in own:
        problem = by_key.get(resource.key) or by_file.get(folder / (resource.file or ""))
        if resource.id not in applied and resource.broken_edit != (message := problem and _brief(problem, folder)):
            tx.resources.save(replace(resource, broken_edit=message))
            changed = True
    # What looks removed may only be in a file that cannot be read, or in a folder that is not mounted.
    if prune and loaded.documents and not any(problem.severity == "error" for problem in loaded.problems):
        refused_ids = {document.manifest.headers.id for document in loaded.documents}
        if removed := [r for r in absent if r.key not in by_key and r.id not in refused_ids]:
            outcome.edited |= {resource.id for resource in deletion.delete(tx, removed)}
            changed = True
    if changed:
        linking.link(tx, outcome.edited)
    batch.start_work()
    return problems


def _brief(problem: Problem, folder: Path) -> str:
    return str(problem).removeprefix(f"{folder}/")
