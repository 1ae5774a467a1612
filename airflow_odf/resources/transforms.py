"""The SQL of a derivative dataset or of a Source's preprocess step."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import model_validator

from airflow_odf.resources.base import ByKind, Model
from airflow_odf.resources.faults import invalid
from airflow_odf.resources.scalars import Text

INCREMENTAL_ENGINE = "datafusion"
RECOMPUTE_ENGINE = "datafusion-recompute"


class SqlQueryStep(Model):
    """A step with an `alias` is a view for later steps. The last step has none, and is the output."""

    alias: Text | None = None
    query: Text


class TemporalTable(Model):
    name: Text
    primary_key: tuple[Text, ...]


class SqlTransform(Model):
    """One `query`, or several `queries` that build on each other."""

    kind: Literal["Sql"] = "Sql"
    engine: Text
    version: str | None = None
    query: Text | None = None
    queries: tuple[SqlQueryStep, ...] | None = None
    temporal_tables: tuple[TemporalTable, ...] | None = None

    @property
    def steps(self) -> tuple[SqlQueryStep, ...]:
        return (SqlQueryStep(query=self.query),) if self.query else self.queries or ()

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if bool(self.query) == bool(self.queries):
            raise invalid("give either `query` or `queries`")
        *views, output = self.steps
        if output.alias is not None:
            raise invalid("the last query is the output; remove its `alias`", "queries", len(views), "alias")
        aliases = set()
        for index, view in enumerate(views):
            if view.alias is None or view.alias in aliases:
                raise invalid("each query but the last needs an `alias` of its own", "queries", index)
            aliases.add(view.alias)
        return self


Transform = Annotated[SqlTransform, ByKind()]
