"""Keeps the manifest folder up to date when it is part of another DAG bundle."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_odf.errors import OdfError
from airflow_odf.settings import Settings


class ManifestFolder:
    """This machine's copy of ``settings.folder``."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._fetched_at = 0.0
        self._bundle = None
        if settings.folder_bundle:
            from airflow_odf.provider.internals import get_bundle

            self._bundle = get_bundle(settings.folder_bundle)

    def fetch(self) -> None:
        """Make or update the copy, at most once in that bundle's own refresh interval."""
        bundle = self._bundle
        if bundle is None or (bundle.is_initialized and time.monotonic() < self._fetched_at + bundle.refresh_interval):
            return
        self._fetched_at = time.monotonic()
        try:
            if bundle.is_initialized:
                bundle.refresh()
            else:
                bundle.initialize()
        except Exception as error:
            raise OdfError(
                f"Could not fetch the DAG bundle {bundle.name!r}, which holds the manifest folder: {error}",
                kind="FolderUnavailable",
                recoverable=True,
            ) from error

    @contextmanager
    def current(self) -> Iterator[None]:
        """Fetch, then keep other processes from checking out another version while the folder is read."""
        self.fetch()
        if self._bundle is None:
            yield
        else:
            with self._bundle.lock():
                yield
