import fcntl
import os
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from botocore.exceptions import ConnectionClosedError

from airflow_odf.datasets.errors import StorageError
from airflow_odf.datasets.storage import LocalStorage, s3, storage_at
from tests.support import free_port
from tests.support.storages import keys


def test_a_missing_file_is_not_an_error(storage):
    assert (storage.read("a/b"), storage.stat("a/b"), storage.touch("a/b"), keys(storage)) == (None, None, False, set())
    with storage.local_copy("a/b") as path:
        assert path is None
    storage.delete("a/b")


def test_files_are_written_read_and_deleted(storage, tmp_path):
    (tmp_path / "mine").write_bytes(b"content")
    storage.put_file("data/a b+c%é", tmp_path / "mine")
    storage.write_many({"blocks/1": b"one", "blocks/2": b""})
    storage.write("blocks/1", b"uno")
    assert (storage.read("blocks/1"), storage.read("blocks/1", 2), storage.read("blocks/2", 9)) == (b"uno", b"un", b"")
    with storage.local_copy("data/a b+c%é") as path:
        assert path.read_bytes() == (tmp_path / "mine").read_bytes()
    storage.delete("blocks/1")
    assert [entry[:2] for entry in storage.list()] == [("blocks/2", 0), ("data/a b+c%é", 7)]
    assert list(storage.list()) == list(storage.stat_many(["blocks/2", "data/a b+c%é"]))


def test_listings_are_ordered_paged_and_stay_in_their_folder(storage, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE_SIZE", 3)
    names = [f"data/{number:02}" for number in range(10)]
    storage.write_many(dict.fromkeys([*reversed(names), "data2/x", "dat"], b""))
    assert [entry.key for entry in storage.list("data")] == names
    assert [entry.key for entry in storage.list("data/", after="data/03")] == names[4:]


def test_a_swap_needs_the_expected_content(storage):
    assert not storage.swap("refs/head", b"old", b"new")
    assert storage.read("refs/head") is None
    assert storage.create("refs/head", b"one")
    assert not storage.create("refs/head", b"one")
    assert not storage.swap("refs/head", b"on", b"two")
    assert storage.swap("refs/head", b"one", b"two")
    assert storage.read("refs/head") == b"two"


def test_of_racing_writers_exactly_one_wins(storage):
    barrier = threading.Barrier(6)

    def race(expected, new):
        barrier.wait()
        return storage.swap("refs/head", expected, new)

    with ThreadPoolExecutor(6) as pool:
        for turn in range(12):
            bids = [f"{turn} {writer}".encode() for writer in range(6)]
            won = list(pool.map(race, [storage.read("refs/head")] * 6, bids))
            assert won.count(True) == 1
            assert storage.read("refs/head") == bids[won.index(True)]


def test_a_file_touched_since_it_was_listed_is_spared(storage):
    storage.write_many({"data/kept": b"x", "data/gone": b"x"})
    listed = max(entry.modified for entry in storage.list())
    # S3 keeps whole seconds.
    time.sleep(1.05 if storage.url.startswith("s3") else 0.02)
    assert storage.touch("data/kept")
    assert [storage.delete(key, unless_modified_after=listed) for key in ("data/kept", "data/gone")] == [False, True]
    assert (keys(storage), storage.read("data/kept")) == ({"data/kept"}, b"x")


@pytest.mark.parametrize("key", ["../outside", "/absolute", "a/../../b", "", ".lock"])
def test_keys_cannot_leave_the_root(storage, key):
    with pytest.raises(StorageError, match="not a storage key"):
        storage.write(key, b"")


@pytest.mark.parametrize("url", ["gs://bucket/x", "s3:///x", "file://relative/x", "s3://user:hunter2@bucket/x"])
def test_other_urls_are_refused_without_echoing_credentials(url):
    with pytest.raises(StorageError, match="not a storage location") as caught:
        storage_at(url)
    assert "hunter2" not in str(caught.value)


def test_a_writer_killed_inside_the_lock_leaves_it_free(tmp_path):
    script = """
import sys, time
from airflow_odf.datasets.storage import LocalStorage, storage_at
LocalStorage._place = lambda *_: print("locked", flush=True) or time.sleep(60)
storage_at(sys.argv[1]).swap("refs/head", None, b"dead")
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"locked\n"
        with (tmp_path / ".lock").open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        writer.kill()
    storage = LocalStorage(tmp_path)
    assert storage.swap("refs/head", None, b"alive")
    assert (storage.discard_unfinished(before=0), storage.discard_unfinished(before=time.time())) == (0, 4)


def test_a_file_is_synced_before_its_rename_and_its_folder_after(tmp_path, monkeypatch):
    storage, synced = LocalStorage(tmp_path), []
    storage.write("refs/head", b"old")
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, storage.read("refs/head"))))
    storage.swap("refs/head", b"old", b"new")
    assert synced == [(storage.path("refs/head").stat().st_ino, b"old"), (storage.path("refs").stat().st_ino, b"new")]


def test_a_large_file_is_uploaded_in_parts(minio, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "_PART_SIZE", 5 * 2**20)
    content, storage = random.Random(0).randbytes(6 * 2**20), storage_at(minio.new_url(), minio.access)
    (tmp_path / "large").write_bytes(content)
    storage.put_file("data/large", tmp_path / "large")
    assert minio.client.head_object(Bucket=minio.bucket, Key=storage.prefix + "data/large")["ETag"].endswith('-2"')
    assert storage.read("data/large") == content


@pytest.mark.parametrize("expected", [None, b"old"])
@pytest.mark.parametrize("lost_replies", [1, 99])
def test_a_conditional_write_whose_reply_was_lost_still_wins(minio, monkeypatch, expected, lost_replies):
    storage, replies = storage_at(minio.new_url(), minio.access), []
    if expected:
        storage.write("refs/head", expected)
    session = storage.client._endpoint.http_session
    send = session.send

    def lossy(request):
        reply = send(request)
        if request.method == "PUT":
            replies.append(reply.status_code)
            if len(replies) <= lost_replies:
                raise ConnectionClosedError(endpoint_url=request.url)
        return reply

    monkeypatch.setattr(session, "send", lossy)
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    assert storage.swap("refs/head", expected, b"new")
    assert replies[:2] == [200, 412]


def test_ambient_credentials_are_used_only_where_allowed(minio, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    url, keyless = minio.new_url(), replace(minio.access, access_key=None, secret_key=None)
    storage_at(url, keyless).write("file", b"private")
    with pytest.raises(StorageError) as caught:
        storage_at(url, replace(keyless, ambient_credentials=False)).read("file")
    assert (caught.value.kind, caught.value.recoverable) == ("AccessDenied", False)


def test_only_failures_that_may_pass_are_recoverable(minio, monkeypatch, tmp_path):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    (tmp_path / "file").touch()
    for url, changes, message, recoverable in [
        (minio.new_url(), {"secret_key": "wrong"}, "check the keys", False),
        (minio.new_url(), {"secret_key": None}, "both an access key and a secret key", False),
        ("s3://no-such-bucket/x", {}, "create the bucket", False),
        (minio.new_url(), {"endpoint": f"http://127.0.0.1:{free_port()}"}, "Could not connect", True),
    ]:
        storage = storage_at(url, replace(minio.access, **changes))
        for request in (lambda s: s.read("refs/head"), lambda s: s.put_file("data/x", tmp_path / "file")):
            with pytest.raises(StorageError, match=message) as caught:
                request(storage)
            assert caught.value.recoverable == recoverable


def test_a_server_that_never_answers_times_out(minio, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        access = replace(minio.access, endpoint=f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
        with pytest.raises(StorageError, match="timeout") as caught:
            storage_at("s3://bucket/x", access).read("refs/head")
    assert caught.value.recoverable
