"""Reading and writing the controller's state."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from airflow_odf.node.state import Binding, Event, Head, Run, State
from airflow_odf.node.store import tables
from airflow_odf.tasks.report import DatasetChange

S = TypeVar("S", bound=State)


def _chunks(keys: Iterable[str], size: int = 500) -> Iterator[list[str]]:
    """Databases limit the parameters of one statement."""
    listed = list(keys)
    return (listed[start : start + size] for start in range(0, len(listed), size))


class _Records(Generic[S]):
    table: ClassVar[sa.Table]
    key: ClassVar[str]
    model: type[S]

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def get(self, key: str) -> S | None:
        return next(iter(self._where(self.table.c[self.key] == key)), None)

    def many(self, keys: Iterable[str]) -> list[S]:
        return [record for chunk in _chunks(keys) for record in self._where(self.table.c[self.key].in_(chunk))]

    def all(self) -> list[S]:
        return self._where()

    def add(self, *records: S) -> None:
        if records:
            self._connection.execute(self.table.insert(), [self._row(record) for record in records])

    def save(self, record: S) -> None:
        update = self.table.update().where(self.table.c[self.key] == getattr(record, self.key))
        if not self._connection.execute(update, self._row(record)).rowcount:
            self.add(record)

    def delete(self, keys: Iterable[str]) -> None:
        for chunk in _chunks(keys):
            self._connection.execute(self.table.delete().where(self.table.c[self.key].in_(chunk)))

    def _row(self, record: S) -> dict[str, Any]:
        indexed = {name: getattr(record, name) for name in self.table.c.keys() if name in self.model.model_fields}  # noqa: SIM118
        return indexed | self._derived(record) | {"state": record.model_dump_json()}

    def _derived(self, record: S) -> dict[str, Any]:
        return {}

    def _where(
        self, *conditions: sa.ColumnElement[bool], order: Iterable[Any] = (), limit: int | None = None, skip: int = 0
    ) -> list[S]:
        query = sa.select(self.table.c.state).where(*conditions).order_by(*order).limit(limit).offset(skip or None)
        return [self.model.model_validate_json(state) for state in self._connection.scalars(query).all()]


class Pair(NamedTuple):
    dag_id: str
    flow_id: str
    target_id: str


class Tally(NamedTuple):
    """How many bindings a flow has, and how many of them are paused, stopped, or either."""

    total: int = 0
    paused: int = 0
    stopped: int = 0
    halted: int = 0


class Bindings(_Records[Binding]):
    """The ``wake_at`` column, not the record's field, says when a binding is due: ``wake`` writes only the column."""

    table, key, model = tables.binding, "dag_id", Binding

    def pairs(self) -> list[Pair]:
        columns = self.table.c
        query = sa.select(columns.dag_id, columns.flow_id, columns.target_id).order_by(columns.dag_id)
        return [Pair(*row) for row in self._connection.execute(query)]

    def of_flow(self, flow_id: str, *, newest: int | None = None) -> list[Binding]:
        columns = self.table.c
        order = [columns.dag_id] if newest is None else [columns.bound_at.desc(), columns.dag_id]
        return self._where(columns.flow_id == flow_id, order=order, limit=newest)

    def of_target(self, target_id: str) -> list[Binding]:
        return self._where(self.table.c.target_id == target_id, order=[self.table.c.dag_id])

    def due(self, now: datetime, limit: int) -> list[Binding]:
        return self._where(self.table.c.wake_at <= now, order=[self.table.c.wake_at], limit=limit)

    def wake(self, dag_ids: Iterable[str], now: datetime) -> None:
        for chunk in _chunks(dag_ids):
            self._connection.execute(self.table.update().where(self.table.c.dag_id.in_(chunk)).values(wake_at=now))

    def keep(self, binding: Binding) -> None:
        """Save without changing when the binding is due."""
        row = self._row(binding)
        del row["wake_at"]
        self._connection.execute(self.table.update().where(self.table.c.dag_id == binding.dag_id), row)

    def pause_flags(self) -> dict[str, tuple[bool, bool]]:
        """``(paused, dag_paused)`` of each binding that has either."""
        columns = self.table.c
        flags = sa.select(columns.dag_id, columns.paused, columns.dag_paused)
        # Two queries, so that each can use its index.
        rows = (
            row for flag in (columns.paused, columns.dag_paused) for row in self._rows(flags.where(flag == sa.true()))
        )
        return {dag_id: (paused, dag_paused) for dag_id, paused, dag_paused in rows}

    def tallies(self, flow_id: str | None = None) -> dict[str, Tally]:
        columns = self.table.c
        flags = (columns.paused, columns.stopped, sa.or_(columns.paused, columns.stopped))
        query = sa.select(columns.flow_id, sa.func.count(), *(sa.func.count(sa.case((flag, 1))) for flag in flags))
        if flow_id is not None:
            query = query.where(columns.flow_id == flow_id)
        return {row[0]: Tally(*row[1:]) for row in self._rows(query.group_by(columns.flow_id))}

    def _rows(self, query: sa.Select[*tuple[Any, ...]]) -> Iterable[sa.Row[*tuple[Any, ...]]]:
        return self._connection.execute(query).all()

    def _derived(self, record: Binding) -> dict[str, Any]:
        return {"stopped": record.stop is not None}


class Runs(_Records[Run]):
    table, key, model = tables.run, "id", Run
    _unfinished = tables.run.c.stage.in_(("waiting", "dispatched", "local"))
    _scheduled = tables.run.c.stage.in_(("waiting", "dispatched"))

    def unfinished(self) -> list[Run]:
        return self._where(self._unfinished, order=[self.table.c.serial])

    def count_unfinished(self) -> dict[str, int]:
        """By stage."""
        query = sa.select(self.table.c.stage, sa.func.count()).where(self._unfinished).group_by(self.table.c.stage)
        return {stage: count for stage, count in self._connection.execute(query)}  # noqa: C416

    def current(self, dag_id: str) -> Run | None:
        """The DAG's one unfinished run."""
        return next(iter(self._where(self.table.c.dag_id == dag_id, self._scheduled)), None)

    def dispatched_flags(self) -> dict[str, bool]:
        """For each DAG with an unfinished run, whether that has been dispatched."""
        query = sa.select(self.table.c.dag_id, self.table.c.stage).where(self._scheduled)
        return {dag_id: stage == "dispatched" for dag_id, stage in self._connection.execute(query)}

    def due(self, stage: str, now: datetime, limit: int) -> list[Run]:
        columns = self.table.c
        return self._where(columns.stage == stage, columns.wake_at <= now, order=[columns.serial], limit=limit)

    def dispatched(self, after: str, limit: int) -> list[Run]:
        columns = self.table.c
        return self._where(columns.stage == "dispatched", columns.id > after, order=[columns.id], limit=limit)

    def blocked_on(self, dataset_id: str) -> list[Run]:
        return self._where(self.table.c.blocked_on == dataset_id)

    def writers(self) -> dict[str, str]:
        """The id of the run that holds each dataset."""
        columns = self.table.c
        query = sa.select(columns.id, columns.writes).where(columns.stage.in_(("dispatched", "local")))
        return {dataset_id: run_id for run_id, writes in self._connection.execute(query) for dataset_id in writes}

    def recent(
        self, *, flow_id: str | None = None, dag_id: str | None = None, limit: int | None, skip: int = 0
    ) -> list[Run]:
        """Newest first. With neither argument, the standalone runs."""
        columns = self.table.c
        scope = columns.flow_id == flow_id if dag_id is None else columns.dag_id == dag_id
        return self._where(scope, order=[columns.serial.desc()], limit=limit, skip=skip)

    def expired(self, finished_before: datetime) -> list[tuple[str, str | None]]:
        """The id and the flow of each run that finished before a time."""
        columns = self.table.c
        query = sa.select(columns.id, columns.flow_id).where(columns.finished_at <= finished_before)
        return [(run_id, flow_id) for run_id, flow_id in self._connection.execute(query)]

    def delete(self, keys: Iterable[str]) -> None:
        for chunk in _chunks(keys):
            for table in (tables.commit, tables.activation):
                self._connection.execute(table.delete().where(table.c.run_id.in_(chunk)))
            super().delete(chunk)

    def _derived(self, record: Run) -> dict[str, Any]:
        if record.status == "Finished":
            return {"stage": "finished"}
        return {"stage": "local" if record.local else "dispatched" if record.dispatched else "waiting"}


class Heads(_Records[Head]):
    table, key, model = tables.head, "resource_id", Head

    def of(self, resource_id: str) -> Head:
        return self.get(resource_id) or Head(resource_id=resource_id)

    def stale(self, limit: int) -> list[Head]:
        return self._where(self.table.c.stale == sa.true(), limit=limit)

    def hint(self, resource_id: str) -> None:
        """Have the controller read this head now."""
        head = self.of(resource_id)
        head.stale = True
        self.save(head)


class Events:
    """An outbox: an event is deleted by the transaction that delivers it."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def add(self, event: Event) -> None:
        self._connection.execute(tables.event.insert(), {"state": event.model_dump_json()})

    def any(self) -> bool:
        return self._connection.scalar(sa.select(tables.event.c.serial).limit(1)) is not None

    def take(self, limit: int) -> list[Event]:
        rows = self._connection.execute(sa.select(tables.event).order_by(tables.event.c.serial).limit(limit)).all()
        self._connection.execute(tables.event.delete().where(tables.event.c.serial.in_([row.serial for row in rows])))
        return [Event.model_validate_json(row.state) for row in rows]


class Commit(NamedTuple):
    """A task wrote the blocks after ``old_head`` up to ``new_head``."""

    task_id: str
    run_id: str
    dataset_id: str
    old_head: str | None
    new_head: str


class Commits:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def add(self, task_id: str, run_id: str, dataset_id: str, change: DatasetChange) -> None:
        commit = Commit(task_id, run_id, dataset_id, change.old_head, change.new_head)
        self._connection.execute(tables.commit.insert(), commit._asdict())

    def of_dataset(self, dataset_id: str) -> list[Commit]:
        """In the order of their runs."""
        query = sa.select(tables.commit).where(tables.commit.c.dataset_id == dataset_id)
        query = query.join(tables.run, tables.run.c.id == tables.commit.c.run_id).order_by(tables.run.c.serial)
        return [Commit(*row) for row in self._connection.execute(query)]


class Activation(NamedTuple):
    id: str
    dag_id: str
    flow_id: str
    run_id: str | None = None


class Activations:
    _table = tables.activation

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def get(self, id_: str) -> Activation | None:
        row = self._connection.execute(sa.select(self._table).where(self._table.c.id == id_)).first()
        return Activation(*row) if row else None

    def add(self, activation: Activation) -> None:
        self._connection.execute(self._table.insert(), activation._asdict())

    def assign(self, ids: Iterable[str], run_id: str | None) -> None:
        for chunk in _chunks(ids):
            self._connection.execute(self._table.update().where(self._table.c.id.in_(chunk)).values(run_id=run_id))

    def drop_unserved(self, dag_ids: Collection[str]) -> None:
        for chunk in _chunks(dag_ids):
            unserved = self._table.delete().where(self._table.c.dag_id.in_(chunk), self._table.c.run_id.is_(None))
            self._connection.execute(unserved)
