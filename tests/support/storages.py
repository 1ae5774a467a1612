"""Watching, interrupting and racing the requests that code under test makes to real storage."""

import itertools
import threading
from collections import Counter
from contextlib import contextmanager
from functools import wraps

import pytest

from airflow_odf.datasets.storage import LocalStorage, S3Storage

READS = ("read", "local_copy", "stat", "list")
WRITES = ("write", "write_many", "put_file", "swap", "touch", "delete")


class Crash(BaseException):
    """Stands for a process being killed: no handler of ordinary errors sees it."""


@contextmanager
def intercept(methods, hook):
    """Route calls of these Storage methods through `hook(method, storage, key, call)`, which returns `call()`."""
    inside = threading.local()

    def wrap(name, original):
        @wraps(original)
        def wrapper(storage, key="", *arguments, **keywords):
            # Only the outermost call counts, and the hook itself may use storage.
            if getattr(inside, "busy", False):
                return original(storage, key, *arguments, **keywords)
            inside.busy = True
            try:
                return hook(name, storage, key, lambda: original(storage, key, *arguments, **keywords))
            finally:
                inside.busy = False

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for kind in (LocalStorage, S3Storage):
            for name in methods:
                patch.setattr(kind, name, wrap(name, getattr(kind, name)))
            if "write_many" in methods:
                # One at a time, so that a hook can stop it halfway.
                patch.setattr(kind, "write_many", lambda storage, files: [storage.write(*f) for f in files.items()])
        yield


@contextmanager
def counting(methods=READS):
    """Yields a Counter of requests by the first part of their key."""
    counts = Counter()

    def count(method, storage, key, call):
        counts[str(key).partition("/")[0]] += 1
        return call()

    with intercept(methods, count):
        yield counts


@contextmanager
def crashing(after):
    """Let this many writes through, and crash on every later one."""
    writes = itertools.count()

    def crash(method, storage, key, call):
        if next(writes) >= after:
            raise Crash
        return call()

    with intercept(WRITES, crash):
        yield


@contextmanager
def just_before(method, action, key_prefix=""):
    """Run `action` once, when the first such request is about to be made."""
    pending = [action]

    def race(name, storage, key, call):
        if pending and key.startswith(key_prefix):
            pending.pop()()
        return call()

    with intercept([method], race):
        yield
    assert not pending, f"no {method} of {key_prefix}... was made"


def flip_byte(storage, key, position):
    content = bytearray(storage.read(key))
    content[position] ^= 1
    storage.write(key, bytes(content))


def keys(storage, folder=""):
    return {entry.key for entry in storage.list(folder)}
