"""The base of every error that this package raises on purpose."""

from __future__ import annotations

from typing import Any


class OdfError(Exception):
    """A failure whose message tells a user what is wrong, where, and how to fix it.

    A task that raises one ends with a ``Failed`` outcome, which takes its fields from here.

    :param kind: the ``kind`` of the outcome's TaskError; defaults to the class name
    :param recoverable: whether trying again, unchanged, could succeed; defaults to the class attribute
    :param details: further TaskError fields, in wire spelling
    """

    recoverable: bool = False

    def __init__(
        self,
        message: str,
        *,
        kind: str | None = None,
        recoverable: bool | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind or type(self).__name__
        self.details = details or {}
        if recoverable is not None:
            self.recoverable = recoverable
