"""The PersistentVolume spec."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from airflow_odf.resources.base import Model
from airflow_odf.resources.faults import invalid
from airflow_odf.resources.references import ValueRef
from airflow_odf.resources.scalars import ByteSize, HttpUrl, Text


def _check_bucket(bucket: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII):
        raise invalid("write the bucket's name alone, without `s3://`; a folder in it goes in `prefix`")
    return bucket


def _check_prefix(prefix: str) -> str:
    if {".", ".."} & set(prefix.split("/")):
        raise invalid("must not have `.` or `..` as a part")
    return prefix


class VolumeCapacity(Model):
    storage: ByteSize | None = None


class VolumeCredentials(Model):
    access_key: ValueRef | None = None
    secret_key: ValueRef | None = None


class PersistentVolumeSpec(Model):
    """A bucket that datasets can name as their `volume`."""

    kind: Literal["S3"]
    bucket: Annotated[str, AfterValidator(_check_bucket)]
    endpoint: HttpUrl | None = None
    region: Text | None = None
    prefix: Annotated[str, AfterValidator(_check_prefix)] | None = None
    capacity: VolumeCapacity | None = None
    credentials: VolumeCredentials | None = None
