"""One unit of work on the store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from airflow_odf.node.catalog import Catalog
from airflow_odf.node.store import tables
from airflow_odf.node.store.records import Activations, Bindings, Commits, Events, Heads, Runs
from airflow_odf.node.store.resources import Resources
from airflow_odf.settings import Settings


@dataclass
class CatalogCache:
    """The newest committed catalog that this process has loaded."""

    catalog: Catalog | None = None


class Transaction:
    """The store's records, the catalog and the time, as of one moment."""

    def __init__(self, connection: sa.Connection, settings: Settings, now: datetime, cache: CatalogCache) -> None:
        self.connection = connection
        self.settings = settings
        self.now = now
        self.resources = Resources(connection, now)
        self.bindings = Bindings(connection)
        self.runs = Runs(connection)
        self.heads = Heads(connection)
        self.events = Events(connection)
        self.commits = Commits(connection)
        self.activations = Activations(connection)
        self._cache = cache
        self._catalog: Catalog | None = None

    @property
    def catalog(self) -> Catalog:
        """The live definitions, with this transaction's own changes."""
        own_revision = self.resources.revision
        if self._catalog is None or own_revision not in (None, self._catalog.revision):
            node_id, revision = self.connection.execute(sa.select(tables.node.c.id, tables.node.c.revision)).one()
            base = self._catalog or self._cache.catalog
            if base is not None and (base.node_id != node_id or base.revision > revision):
                base = None
            if base is None or base.revision != revision:
                definitions = self.resources.definitions(base.by_id if base else {}, base.revision if base else 0)
                base = Catalog(definitions, node_id, revision, self.settings.default_account)
            self._catalog = base
            # What this transaction changed may yet be rolled back.
            if own_revision is None:
                self._cache.catalog = base
        self.resources.seal_revision()
        return self._catalog

    def leader(self) -> str | None:
        """The controller whose lease has not expired."""
        node = tables.node.c
        return self.connection.scalar(sa.select(node.leader).where(node.lease_expires_at > self.now))

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the writes made inside if they end in an exception. They must not change a definition."""
        with self.connection.begin_nested():
            yield
