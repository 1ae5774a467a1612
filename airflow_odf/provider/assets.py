"""Datasets as Airflow assets, for hand-written DAGs."""

from __future__ import annotations

from airflow.configuration import conf
from airflow.sdk import Asset

from airflow_odf.errors import OdfError
from airflow_odf.provider.info import DEFAULTS
from airflow_odf.provider.names import asset_uri


def dataset_asset(name: str) -> Asset:
    """The asset that gets an event at each commit to a dataset, for a DAG's ``schedule``.

    :param name: ``name`` or ``account/name``, spelled as in the dataset's manifest
    """
    parts = name.removeprefix("Dataset:").split("/")
    if len(parts) > 2 or not all(parts) or any(mark in part for part in parts for mark in ":% "):
        raise OdfError(f"{name!r} is not the name of one dataset; write `name` or `account/name`", kind="InvalidName")
    default = conf.get("odf", "default_account", fallback="").strip() or DEFAULTS["default_account"]
    account, dataset = [default, *parts][-2:]
    return Asset(asset_uri(f"{account.lower()}/{dataset}"))
