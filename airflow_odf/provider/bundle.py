"""The DAG bundle that presents ODF flows to Airflow."""

from __future__ import annotations

import logging
import os
import zlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.dag_processing.bundles.base import BaseDagBundle
from airflow.sdk import get_parsing_context

from airflow_odf.provider import stubs

if TYPE_CHECKING:
    from airflow_odf.node.node import Node
    from airflow_odf.provider.folder import ManifestFolder

log = logging.getLogger(__name__)


class OdfBundle(BaseDagBundle):
    """Applies the manifest folder to the store, and holds a DAG for each flow and target that the store then has.

    On a worker it holds only the task that is starting, and reaches neither the folder nor the store.

    :param refresh_interval: seconds between looks at the folder and the store
    """

    def __init__(self, *, refresh_interval: int = 5, **kwargs: Any) -> None:
        super().__init__(refresh_interval=refresh_interval, **kwargs)
        context = get_parsing_context()
        self._starting_dag = context.dag_id if context.task_id else None
        # By default all Airflows on a machine, and all users whom tasks run as, share `base_dir`.
        home = zlib.crc32(os.fsencode(os.environ.get("AIRFLOW_HOME", "")))
        self._path = self.base_dir / (f"worker-{os.getuid()}" if self._starting_dag else f"dags-{home:08x}")
        # Rendering thousands of DAGs every few seconds, only to find them unchanged, would keep a core busy.
        self._written: object = None

    @property
    def path(self) -> Path:
        return self._path

    def get_current_version(self) -> None:
        return None

    def initialize(self) -> None:
        if self._starting_dag:
            stubs.write_worker_stub(self.path, self._starting_dag)
        else:
            self.path.mkdir(parents=True, exist_ok=True)
        super().initialize()

    def refresh(self) -> None:
        from airflow_odf.provider.config import InvalidSetting

        with self.lock():
            try:
                with self._folder.current():
                    problems = self._node.apply_folder()
                shapes = self._node.shapes()
            except Exception as error:
                # An empty bundle would make Airflow retire every DAG that it knows; a failed refresh does not.
                if not stubs.has_dag_stubs(self.path) and not isinstance(error, InvalidSetting):
                    raise
                log.exception("Could not refresh the ODF bundle; its DAGs stay as they are")
                stubs.write_outage_stub(self.path, f"ODF manifests are not being applied; run `odf doctor`.\n{error}")
                return
            if self._written == (shapes, problems, stubs.fingerprint(self.path)):
                return
            changed = stubs.write_stubs(self.path, shapes, problems, self._folder.settings.folder)
            self._written = (shapes, problems, stubs.fingerprint(self.path))
        if changed:
            self._parse_soon(changed)

    @cached_property
    def _folder(self) -> ManifestFolder:
        from airflow_odf.provider.config import load_settings
        from airflow_odf.provider.folder import ManifestFolder

        return ManifestFolder(load_settings())

    @cached_property
    def _node(self) -> Node:
        from airflow_odf.node.node import Node

        return Node(self._folder.settings)

    def _parse_soon(self, names: list[str]) -> None:
        """Put changed stubs at the front of the DAG processor's queue, where it puts new ones by itself."""
        from sqlalchemy import select
        from sqlalchemy.exc import SQLAlchemyError

        from airflow_odf.provider.internals import DagPriorityParsingRequest as Request
        from airflow_odf.provider.internals import create_session

        try:
            with create_session(scoped=False) as session:
                asked = set(session.scalars(select(Request.relative_fileloc).where(Request.bundle_name == self.name)))
                session.add_all(Request(self.name, name) for name in names if name not in asked)
        except SQLAlchemyError as error:
            log.warning("Changed ODF DAGs wait for their regular turn to be parsed: %s", error)
