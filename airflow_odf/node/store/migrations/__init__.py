"""Alembic migrations. The store runs them itself when it is first opened."""

from __future__ import annotations

from pathlib import Path

import sqlalchemy as sa

from airflow_odf.errors import OdfError

# Kept by hand, so that opening an up-to-date store does not import Alembic. A test compares it with the scripts.
LATEST = "0001"
# Airflow's own migrations use `alembic_version` in the same database.
VERSION_TABLE = "odf_alembic_version"


def stored_version(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE)))


def upgrade(connection: sa.Connection) -> None:
    """Bring the store to ``LATEST`` inside the caller's transaction."""
    from alembic import command
    from alembic.config import Config

    if (version := stored_version(connection)) and version > LATEST:
        raise OdfError(
            f"The store has format {version}, written by a newer airflow-odf; this one reads up to {LATEST}. "
            "Upgrade the package on this host.",
            kind="StoreTooNew",
        )
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, "head")
