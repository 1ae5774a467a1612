"""One real MinIO for the whole test run, started by the first test that needs it."""

import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass

import pytest
import requests

from airflow_odf.datasets.storage import S3Access, S3Storage
from tests.support import eventually, free_port, missing


@dataclass(frozen=True)
class Minio:
    endpoint: str
    access_key: str = "odf-test-user"
    secret_key: str = "odf/test+secret%key"
    region: str = "us-east-1"
    bucket: str = "datasets"

    @property
    def access(self):
        return S3Access(
            endpoint=self.endpoint, region=self.region, access_key=self.access_key, secret_key=self.secret_key
        )

    @property
    def client(self):
        return S3Storage(self.bucket, "", self.access).client

    @property
    def connection(self):
        """The server as an Airflow AWS connection in JSON form."""
        extra = {"endpoint_url": self.endpoint, "region_name": self.region}
        return {"conn_type": "aws", "login": self.access_key, "password": self.secret_key, "extra": extra}

    def new_url(self):
        """A prefix that no other test uses, with a trailing slash."""
        return f"s3://{self.bucket}/{uuid.uuid4().hex}/"


def start_minio(server, folder):
    """The process of a `Minio` that is ready. Started again on the same folder, it has the same data."""
    program = shutil.which("minio")
    if program is None:
        missing("minio is not on PATH; conda-forge has it as minio-server")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_ROOT_USER": server.access_key,
        "MINIO_ROOT_PASSWORD": server.secret_key,
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
    }
    command = [program, "server", "--quiet", "--address", server.endpoint.removeprefix("http://"), str(folder / "data")]
    with (folder / "log").open("a") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        try:
            return requests.get(f"{server.endpoint}/minio/health/cluster", timeout=5).ok
        except requests.RequestException:
            return False

    try:
        eventually(ready, "MinIO to start")
    except BaseException:
        process.kill()
        raise
    return process


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = Minio(f"http://127.0.0.1:{free_port()}")
    with start_minio(server, tmp_path_factory.mktemp("minio")) as process:
        try:
            server.client.create_bucket(Bucket=server.bucket)
            yield server
        finally:
            process.kill()
