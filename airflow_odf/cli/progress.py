"""A line on the terminal that says how far long work is."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

CLEAR_LINE = "\r\x1b[K"
_REDRAW = 0.1


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Gives a function that replaces the line. Without a terminal it shows nothing, so logs and pipes stay clean."""
    drawn_at = 0.0

    def show(message: str) -> None:
        nonlocal drawn_at
        if sys.stderr.isatty() and time.monotonic() - drawn_at >= _REDRAW:
            drawn_at = time.monotonic()
            print(
                f"{CLEAR_LINE}{message[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True
            )

    try:
        yield show
    finally:
        if drawn_at:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
