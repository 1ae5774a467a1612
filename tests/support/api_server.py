"""Airflow's real API server in this process, with the simple auth manager and without a controller.

The `api` fixture gives each test a node of its own behind it: an `Installation` that also takes requests.
"""

import json
import secrets
import socket
import threading
from contextlib import closing, contextmanager

import pytest
import requests

from tests.support import eventually
from tests.support.accounts import Installation

ROLES = {"admin": "admin", "operator": "op", "viewer": "viewer", "roleless": None}
PASSWORD = "correct-horse"


class ApiServer:
    def __init__(self, url, app):
        self.url = url
        self.odf = next(route.app for route in app.routes if getattr(route, "path", "") == "/odf")
        self._manager = app.state.auth_manager

    def token(self, user, role=None, **options):
        """Anyone who is not in ROLES has Airflow's role `user`."""
        from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser

        login = SimpleAuthManagerUser(username=user, role=role or ROLES.get(user, "user"))
        return self._manager.generate_jwt(login, **options)


class Api(Installation):
    def __init__(self, server, home, **settings):
        super().__init__(home, **settings)
        self.server, self.url, self.token = server, server.url, server.token
        server.odf.state.node = self.node

    def request(self, method, path, user="admin", *, role=None, headers=None, **options):
        """`path` is below the REST API's root. `user=None` is nobody."""
        login = {"Authorization": f"Bearer {self.token(user, role)}"} if user else {}
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method, f"{self.url}/odf/api/v1{path}", headers=login | (headers or {}), timeout=120, **options
            )

    def client(self, user="admin"):
        from airflow_odf.provider.client import Client

        return Client(self.url, self.token(user))


@contextmanager
def _serving(app):
    import uvicorn

    # The lifespan would start a controller.
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            eventually(lambda: server.started, "the API server to start", every=0.02)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    passwords = tmp_path_factory.mktemp("api-server") / "passwords.json"
    passwords.write_text(json.dumps({"alice": PASSWORD}))

    from airflow import models, settings
    from airflow.api_fastapi.app import create_app
    from airflow.configuration import conf
    from airflow.models.base import Base

    conf.set("api_auth", "jwt_secret", secrets.token_hex(32))
    conf.set("core", "simple_auth_manager_users", "alice:user")
    conf.set("core", "simple_auth_manager_passwords_file", str(passwords))
    models.import_all_models()
    Base.metadata.create_all(settings.engine)
    app = create_app("core")
    # A line of the access log is written after its reply, and so would often fall between two tests.
    app.user_middleware = [item for item in app.user_middleware if item.cls.__name__ != "HttpAccessLogMiddleware"]
    with _serving(app) as url:
        yield ApiServer(url, app)


@pytest.fixture
def api(api_server, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with closing(Api(api_server, tmp_path)) as api:
        yield api
