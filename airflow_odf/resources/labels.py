"""Labels: the registered ones have a URL as their key and a checked value; any other is kept as written."""

from __future__ import annotations

from typing import Any

from airflow_odf.resources.base import choose
from airflow_odf.resources.faults import invalid
from airflow_odf.resources.schemas import ALLOW_ANONYMOUS_READ, ALLOW_PUBLIC_READ, DATASET_KIND, short_name

DATASET_KINDS = ("Root", "Derivative")
AUTH_ATTRIBUTES = (ALLOW_PUBLIC_READ, ALLOW_ANONYMOUS_READ)
REGISTERED_LABELS = {url.rpartition("/")[2].lower(): url for url in (DATASET_KIND, *AUTH_ATTRIBUTES)}


def label_key(key: str) -> str:
    return REGISTERED_LABELS.get((short_name(key) or key).lower(), key)


def expand_labels(labels: dict[str, Any]) -> dict[str, Any]:
    expanded = {}
    for written, value in labels.items():
        key = label_key(written)
        if key in expanded:
            raise invalid("this label is given twice, in two spellings; keep one", written)
        if key in AUTH_ATTRIBUTES and not isinstance(value, bool):
            raise invalid("expected `true` or `false`, without quotes", written)
        expanded[key] = choose(value, DATASET_KINDS, written) if key == DATASET_KIND else value
    return expanded
