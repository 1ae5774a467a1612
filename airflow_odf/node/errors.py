"""Why the node refused a request. The REST API maps each class to a status code."""

from __future__ import annotations

from airflow_odf.errors import OdfError


class NotFound(OdfError):
    """No such resource, or none that the caller may see."""


class Unauthenticated(OdfError):
    """The request came without a valid login."""


class Forbidden(OdfError):
    """The principal lacks an action on an object."""


class Conflict(OdfError):
    """The request is well formed, but the present state does not allow it."""


class Invalid(OdfError):
    """A manifest or an argument can never be accepted as it is."""


class StoreUnavailable(OdfError):
    """The store cannot be reached, or stayed locked for too long."""

    recoverable = True


class LeaseLost(OdfError):
    """Another controller leads now, so this one's write was not made."""
