"""What is timed. Each job runs in a process of its own, in our environment or in the peers'."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Stopwatch:
    """A job does its work inside ``timing``, and afterwards returns facts that show whether it did it right."""

    @contextmanager
    def timing(self) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        self.reading = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "peak": _peak_bytes()}


def _peak_bytes() -> int:
    # Not `ru_maxrss`, which starts at the size of the parent process.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
