"""The application that the plugin mounts under ``/odf`` in Airflow's API server."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from airflow_odf.errors import OdfError
from airflow_odf.node.node import Node
from airflow_odf.provider.config import load_settings
from airflow_odf.provider.service import running_controller
from airflow_odf.web import data, errors, rest
from airflow_odf.web.limits import SizeLimit
from airflow_odf.web.pages import routes as pages

log = logging.getLogger(__name__)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    try:
        app.state.node = Node(load_settings())
    except OdfError as error:
        # A wrong `[odf]` option must not take Airflow's own API and pages down with it.
        log.error("The ODF controller is not running: %s", error)
        yield
        return
    with running_controller(app.state.node):
        yield


def create_app() -> FastAPI:
    # FastAPI's own OpenAPI route would be anonymous, and its documentation pages load scripts from a CDN.
    app = FastAPI(title="Open Data Fabric", version="1", lifespan=_lifespan, openapi_url=None)
    errors.install(app)
    app.add_middleware(SizeLimit)
    app.include_router(rest.router)
    app.include_router(data.router)
    app.include_router(pages.router)
    return app
