import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.testclient import TestClient

from airflow_odf.web import errors
from tests.support import free_port


def test_losing_airflows_database_asks_the_client_to_try_again():
    app, port = FastAPI(), free_port()
    errors.install(app)

    @app.get("/")
    def check_token():
        sa.create_engine(f"postgresql+psycopg2://odf@127.0.0.1:{port}/airflow").connect()

    reply = TestClient(app).get("/")
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
    assert (reply.json()["kind"], reply.json()["recoverable"]) == ("StoreUnavailable", True)
    assert str(port) not in reply.text
