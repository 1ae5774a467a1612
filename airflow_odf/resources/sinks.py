"""The WebhookEndpoint spec."""

from __future__ import annotations

from pydantic import Field

from airflow_odf.resources.base import Model
from airflow_odf.resources.config import Secret
from airflow_odf.resources.scalars import HttpUrl


class WebhookEndpointSpec(Model):
    """Where WebhookCall tasks post. With a `secret`, each request is signed."""

    url: HttpUrl = Field(repr=False)
    secret: Secret | None = None
