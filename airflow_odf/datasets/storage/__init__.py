"""Where datasets are kept: a local folder or a prefix in an S3 bucket, behind one interface."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import unquote, urlsplit

from airflow_odf.datasets.errors import StorageError
from airflow_odf.datasets.storage.base import Entry, Storage
from airflow_odf.datasets.storage.local import LocalStorage
from airflow_odf.datasets.storage.s3 import S3Access, S3Storage

__all__ = ["Entry", "LocalStorage", "S3Access", "S3Storage", "Storage", "storage_at"]


def storage_at(url: str, access: S3Access | None = None) -> Storage:
    """The storage at a path, a ``file://`` URL or an ``s3://`` URL. Nothing is touched until it is used."""
    if "://" not in url:
        return LocalStorage(Path(url))
    parts = urlsplit(url)
    if parts.scheme == "file" and parts.netloc in ("", "localhost"):
        return LocalStorage(Path(unquote(parts.path)))
    if parts.scheme == "s3" and parts.netloc and "@" not in parts.netloc:
        return S3Storage(parts.netloc, unquote(parts.path), access or S3Access())
    shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    raise StorageError(
        f"{shown} is not a storage location: use a path, file:///path or s3://bucket/prefix, without credentials",
        kind="InvalidStorageUrl",
        recoverable=False,
    )
