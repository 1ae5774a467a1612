"""Applying a batch of manifests to the store."""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from airflow_odf.errors import OdfError
from airflow_odf.node import acceptance, events, linking, secrets
from airflow_odf.node.authorization import RESERVED_GROUPS, authorizer
from airflow_odf.node.catalog import Catalog
from airflow_odf.node.errors import Conflict, Forbidden, Invalid
from airflow_odf.node.principal import Principal
from airflow_odf.node.resource import API, CONTROLLER, FOLDER, WORK_TYPES, Identity, Resource
from airflow_odf.node.spawning import spawn_standalone
from airflow_odf.node.store.transaction import Transaction
from airflow_odf.resources.auth import Action
from airflow_odf.resources.base import walk
from airflow_odf.resources.config import Secret
from airflow_odf.resources.loading import Document, Problem
from airflow_odf.resources.scalars import is_name
from airflow_odf.resources.schemas import ACCOUNT_TYPES
from airflow_odf.resources.support import unsupported_fields

Effect = Literal["created", "configured", "unchanged"]
_CONTENT = ("name", "labels", "annotations", "owner_references", "raw_spec", "secrets")


@dataclass(frozen=True)
class Provenance:
    """Where manifests come from. Those of a folder are recorded with paths relative to it."""

    origin: str
    folder: Path | None = None
    # The files are on the node's own disk, so their relative paths mean something.
    local: bool = True

    def file(self, document: Document) -> str | None:
        if self.folder is not None:
            return document.path.relative_to(self.folder).as_posix()
        return str(document.path.absolute()) if self.local else None


@dataclass
class Outcome:
    """``refusals`` holds the error behind each problem that has one."""

    applied: list[tuple[Identity, Effect]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    refusals: list[OdfError] = field(default_factory=list)
    # The ids of the definitions that were written.
    edited: set[str] = field(default_factory=set)


@dataclass
class _Change:
    document: Document
    new: Resource
    old: Resource | None

    @property
    def effect(self) -> Effect:
        if self.old is None:
            return "created"
        return "unchanged" if self.new.generation == self.old.generation else "configured"


class Batch:
    """Applies the manifests that can be applied. For all or nothing, roll back if the outcome has problems."""

    def __init__(self, tx: Transaction, principal: Principal, default_account: str) -> None:
        self._tx = tx
        self._catalog = tx.catalog
        self._rights = authorizer(self._catalog)
        self._principal = replace(principal, signed_in=False)
        self._default_account = default_account
        self._locations = {resource.location for resource in self._catalog.by_id.values()}
        self._outcome = Outcome()
        self._work: list[_Change] = []

    def apply(self, documents: Iterable[tuple[Document, Provenance]]) -> Outcome:
        """The caller links afterwards, then calls ``start_work``."""
        changes = []
        for document, provenance in documents:
            try:
                if self._is_supported(document) and (change := self._propose(document, provenance)):
                    changes.append(change)
            except OdfError as error:
                self._refuse(document, error)
        changes, proposed = self._vet(changes)
        self._work = [change for change in changes if change.new.type in WORK_TYPES]
        for change in changes:
            self._outcome.applied.append((change.new.identity, change.effect))
            if change.new.type not in WORK_TYPES:
                self._write(change, linking.settled(change.new, proposed, self._tx.now))
        for change in changes:
            if change.effect != "unchanged" and change.new.type not in WORK_TYPES:
                events.resource_applied(self._tx, change.new)
        self._add_reserved_groups(changes, proposed)
        return self._outcome

    def start_work(self) -> None:
        """Standalone runs and tasks come last, when all that they refer to is in place."""
        for change in self._work:
            self._write(change, change.new)
            if change.old is None:
                self._tx.resources.set_tombstone(change.new.key, _digest(change.new))
                spawn_standalone(self._tx, change.new)

    def _is_supported(self, document: Document) -> bool:
        kept = {
            ("spec", *path, "contentEncoding")
            for path, value in walk(document.manifest.spec)
            if isinstance(value, Secret) and value.to_json() == secrets.REDACTED
        }
        faults = [fault for fault in unsupported_fields(document.manifest) if fault.path not in kept]
        self._outcome.problems += [document.problem(fault.message, fault.path) for fault in faults]
        return not faults

    def _propose(self, document: Document, provenance: Provenance) -> _Change | None:
        manifest, now = document.manifest, self._tx.now
        headers = manifest.headers
        account = headers.name if manifest.type in ACCOUNT_TYPES else headers.account or self._default_account
        wanted = Identity(
            id=headers.id or str(uuid.uuid4()), type=manifest.type, account=account.lower(), name=headers.name
        )
        old = self._existing(wanted, by_id=headers.id is not None)
        acceptance.check_rights(self._rights, self._principal, wanted, old)

        stored = secrets.decrypt(old, self._tx.settings.fernet_keys)
        raw_spec, values = secrets.redact(manifest.type, manifest.spec.to_json(), stored)
        base = old or Resource(**vars(wanted), raw_spec={}, created_at=now, updated_at=now, origin=provenance.origin)
        new = replace(
            base,
            name=headers.name,
            did=raw_spec.get("did") or (base.did if manifest.type == "Dataset" else None),
            labels=manifest.labels,
            annotations=headers.annotations,
            owner_references=[owner.to_json() for owner in headers.owner_references],
            raw_spec=raw_spec,
            secrets=base.secrets
            if values == stored and values
            else secrets.encrypt(values, self._tx.settings.fernet_keys),
            # Applying again is how a reference gets over the deletion of what it pointed at.
            pins={key: id_ for key, id_ in base.pins.items() if id_ in self._catalog.by_id},
        )
        if old is None:
            if manifest.type in WORK_TYPES and self._has_run(new):
                self._outcome.applied.append((wanted, "unchanged"))
                return None
            new = replace(new, location=self._location(new))
        elif self._differs(new, old):
            if old.from_folder and not provenance.origin.startswith(FOLDER):
                raise Conflict(f"{old.ref} comes from {old.file} in the manifest folder, which wins. Edit it there.")
            new = replace(new, generation=old.generation + 1, applier=self._principal)
        elif old.type in WORK_TYPES or provenance.origin == API or (old.origin == FOLDER != provenance.origin):
            # Saying the same from elsewhere takes nothing over.
            kept = replace(old, pins=new.pins, applier=self._principal)
            return _Change(document, kept if new.pins != old.pins and not old.from_folder else old, old)
        else:
            new = replace(
                new, raw_spec=old.raw_spec, secrets=secrets.rotated(old, self._tx.settings.fernet_keys) or old.secrets
            )
        file = provenance.file(document)
        return _Change(
            document, replace(new, origin=provenance.origin, file=file, applier=self._principal, broken_edit=None), old
        )

    def _existing(self, wanted: Identity, *, by_id: bool) -> Resource | None:
        resources = self._tx.resources
        if wanted.type in ACCOUNT_TYPES:
            named = self._catalog.account(wanted.name)
        elif wanted.type in WORK_TYPES:
            named = resources.named(wanted.key)
        else:
            named = self._catalog.named(wanted.type, wanted.account, wanted.name)
        found = resources.get(wanted.id) if by_id else named
        if found is None and named is None:
            return None
        # Who may not edit what is in the way learns nothing about it.
        for other in filter(None, (found, named)):
            if not self._rights.allows(self._principal, Action.EDIT, other):
                raise Forbidden(f"{self._principal} may not Edit {wanted.ref}, or give it this id.")
        if named and (found is None or found.id != named.id):
            raise Conflict(
                f"The name of {named.ref} is taken by the resource {named.id}. Remove `id`, or pick another name."
            )
        assert found is not None
        if (found.type, found.account) != (wanted.type, wanted.account):
            raise Conflict(f"{found.ref} cannot become {wanted.ref}: a resource keeps its type and its account.")
        return None if found.deleted_at else found

    def _differs(self, new: Resource, old: Resource) -> bool:
        if new.raw_spec != old.raw_spec and new.spec.model_dump() == old.spec.model_dump():
            # A default that is written out equals one that is left out.
            new = replace(new, raw_spec=old.raw_spec)
        return any(getattr(new, name) != getattr(old, name) for name in _CONTENT)

    def _has_run(self, work: Resource) -> bool:
        digest = self._tx.resources.tombstone(work.key)
        if digest not in (None, _digest(work)):
            raise Conflict(f"{work.ref} has already run, with another spec. To run this one, give it a new name.")
        return digest is not None

    def _location(self, new: Resource) -> str | None:
        """A dataset that was renamed keeps its folder, so the next one to take its old name needs another."""
        if new.type == "Dataset":
            base = f"{new.account}/{new.name}".lower()
            candidates = (base, f"{base}_{new.id[:8]}")
        elif new.type == "Source":
            candidates = (self._tx.resources.tombstone(new.key) or new.id, str(uuid.uuid4()))
        else:
            return None
        location = next(candidate for candidate in candidates if candidate not in self._locations)
        self._locations.add(location)
        return location

    def _vet(self, changes: list[_Change]) -> tuple[list[_Change], Catalog]:
        """Check the changes against each other. Refusing one may undo another, so go on until none is refused."""
        while True:
            proposed = self._catalog.including(c.new for c in changes if c.new.type not in WORK_TYPES)
            accepted = []
            for change in changes:
                new = (
                    replace(change.new, pins=linking.pinned(change.new, proposed))
                    if change.new != change.old
                    else change.new
                )
                try:
                    if change.effect != "unchanged" or (change.old and new.pins != change.old.pins):
                        acceptance.check_change(self._rights, proposed, self._tx.settings, new, change.old)
                        if cycle := acceptance.find_cycle(proposed, new):
                            path = " -> ".join(map(proposed.describe, cycle))
                            raise Invalid(f"References may not form a cycle, as in {path}. Remove one of them.")
                    accepted.append((change, new))
                except OdfError as error:
                    self._refuse(change.document, error)
            if len(accepted) == len(changes):
                return [_Change(change.document, new, change.old) for change, new in accepted], proposed
            changes = [change for change, _ in accepted]

    def _write(self, change: _Change, resource: Resource) -> None:
        if resource == change.old:
            return
        if change.old is None:
            # A manifest that brings its own id may come back after it was deleted.
            if change.document.manifest.headers.id:
                self._tx.resources.forget(resource.id)
            self._tx.resources.add(resource)
        else:
            self._tx.resources.save(resource)
        self._outcome.edited.add(resource.id)

    def _add_reserved_groups(self, changes: list[_Change], proposed: Catalog) -> None:
        now = self._tx.now
        creator = [str(self._principal)] if self._principal.type == "User" and is_name(self._principal.name) else []
        for organization in (c.new for c in changes if c.old is None and c.new.type == "Organization"):
            for name in RESERVED_GROUPS:
                if proposed.named("Group", organization.account, name) is None:
                    group = Resource(
                        id=str(uuid.uuid4()),
                        type="Group",
                        account=organization.account,
                        name=name,
                        raw_spec={"members": creator if name == "admins" else []},
                        created_at=now,
                        updated_at=now,
                        origin=CONTROLLER,
                    )
                    self._tx.resources.add(group)

    def _refuse(self, document: Document, error: OdfError) -> None:
        self._outcome.problems.append(document.problem(str(error)))
        self._outcome.refusals.append(error)


def _digest(work: Resource) -> str:
    return hashlib.sha256(json.dumps(work.raw_spec, sort_keys=True).encode()).hexdigest()
