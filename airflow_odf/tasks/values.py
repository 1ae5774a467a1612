"""Secrets and variables: turning a work order's pointers into values, and keeping those out of all that is shown."""

from __future__ import annotations

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from airflow_odf.datasets.identifiers import is_identifier
from airflow_odf.datasets.storage import S3Access, S3Storage, Storage, storage_at
from airflow_odf.errors import OdfError
from airflow_odf.settings import Settings
from airflow_odf.tasks.order import StorageLocation, ValuePointer

# A shorter secret is hidden only where it stands alone, or no message could be read.
_SHORTEST_IN_WORDS = 4


class ValueNotFound(OdfError):
    """A connection, one of its fields, or a variable does not exist."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Connection:
    """The fields of an Airflow Connection."""

    login: str | None = None
    password: str | None = None
    host: str | None = None
    port: int | str | None = None
    schema: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)


class Resolver(ABC):
    """Looks values up and remembers the secret ones. A subclass says where connections and variables come from."""

    # Airflow answers "not found" also when its API server, its database or a secrets backend is away.
    hides_outages = False

    def __init__(self) -> None:
        self._secrets: frozenset[str] = frozenset()

    @abstractmethod
    def get_connection(self, conn_id: str) -> Connection | None: ...

    @abstractmethod
    def get_variable(self, key: str) -> str | None: ...

    @abstractmethod
    def mask(self, text: str) -> None:
        """Keep exactly this text out of the host's logs."""

    def resolve(self, pointer: ValuePointer, *, secret: bool = True) -> str:
        value = self._variable(pointer.variable) if pointer.variable is not None else self._field(pointer)
        if secret:
            self.hide(value)
        return value

    def hide(self, secret: str) -> None:
        """Mask a secret from now on: as it is, and as URLs, JSON and Python's error messages would spell it."""
        forms = {secret, secret.strip(), unquote(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1]}
        # `requests` leaves reserved characters as they are, and `%` too if it starts an escape.
        reserved = "!#$&'()*+,/:;=?@[]"
        forms |= {quote_plus(secret), *(quote(secret, safe) for safe in ("", "/", reserved, reserved + "%"))}
        forms |= {re.sub("%[0-9A-F]{2}", lambda escape: escape[0].lower(), form) for form in forms}
        new = {form for form in forms if form.strip()} - self._secrets
        self._secrets |= new
        for form in sorted(new, key=len, reverse=True):
            self.mask(form)

    def redact(self, text: str) -> str:
        """The text with ``***`` for every secret resolved so far."""
        # A secret such as 1234 turns up in a hash by chance.
        if not self._secrets or (is_identifier(text) and text not in self._secrets):
            return text
        patterns = (
            re.escape(secret) if len(secret) >= _SHORTEST_IN_WORDS else rf"(?<!\w){re.escape(secret)}(?!\w)"
            for secret in sorted(self._secrets, key=len, reverse=True)
        )
        return re.sub("|".join(patterns), "***", text)

    def s3_access(self, location: StorageLocation, timeout: float = 60) -> S3Access:
        """The location's own keys, endpoint and region; else its connection's, read as Airflow's AWS hooks do."""
        connection = self._connection(location.conn_id) if location.conn_id else Connection()
        extra = connection.extra
        if location.access_key or location.secret_key:
            pointers = (location.access_key, location.secret_key)
            access_key, secret_key = (self.resolve(pointer) if pointer else None for pointer in pointers)
            token = None
        elif extra.get("role_arn") or extra.get("profile_name"):
            raise OdfError(
                f"connection '{location.conn_id}' sets role_arn or profile_name, which dataset storage does not use; "
                "give it keys, or set AWS_ROLE_ARN or AWS_PROFILE for Airflow's processes",
                kind="UnsupportedConnection",
            )
        else:
            access_key = connection.login or extra.get("aws_access_key_id")
            secret_key = connection.password or extra.get("aws_secret_access_key")
            token = extra.get("aws_session_token")
            for secret in filter(None, (secret_key, token)):
                self.hide(secret)
        endpoint = extra.get("service_config", {}).get("s3", {}).get("endpoint_url") or extra.get("endpoint_url")
        return S3Access(
            endpoint=location.endpoint or endpoint,
            region=location.region or extra.get("region_name"),
            access_key=access_key,
            secret_key=secret_key,
            session_token=token,
            ambient_credentials=location.ambient_credentials,
            timeout=timeout,
        )

    def _connection(self, conn_id: str) -> Connection:
        connection = self.get_connection(conn_id)
        if connection is None:
            raise self._absent(f"connection '{conn_id}'", f"AIRFLOW_CONN_{conn_id.upper()}")
        return connection

    def _variable(self, key: str) -> str:
        value = self.get_variable(key)
        if value is None:
            raise self._absent(f"variable '{key}'", f"AIRFLOW_VAR_{key.upper()}")
        return value

    def _absent(self, what: str, variable: str) -> ValueNotFound:
        doubt = ". If it exists, Airflow could not look it up just now" if self.hides_outages else ""
        message = f"there is no Airflow {what}; create it, or set {variable}{doubt}"
        return ValueNotFound(message, recoverable=self.hides_outages)

    def _field(self, pointer: ValuePointer) -> str:
        connection, name = self._connection(pointer.connection or ""), pointer.field or "password"
        fields = {f"extra.{key}": value for key, value in connection.extra.items()} | vars(connection)
        value = fields.get(name)
        if value is None:
            raise ValueNotFound(f"the Airflow connection '{pointer.connection}' has no {name}; set it there")
        return value if isinstance(value, str) else json.dumps(value)


class LocalResolver(Resolver):
    """For use without Airflow: inline values, then ``AIRFLOW_CONN_*`` and ``AIRFLOW_VAR_*``.

    :param inline: values by connection id and key; a pointer reaches one as the field ``extra.<key>``
    """

    def __init__(
        self, inline: Mapping[str, Mapping[str, str]] | None = None, environ: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self._inline = inline or {}
        self._environ = os.environ if environ is None else environ

    def get_connection(self, conn_id: str) -> Connection | None:
        if conn_id in self._inline:
            return Connection(extra=self._inline[conn_id])
        name = f"AIRFLOW_CONN_{conn_id.upper()}"
        text = self._environ.get(name, "").strip()
        if not text:
            return None
        try:
            return _from_json(text) if text.startswith("{") else _from_uri(text)
        except (ValueError, TypeError):
            # The cause would quote a part of the text.
            raise OdfError(
                f"{name} is neither a connection URI nor JSON; in a URI, percent-encode the login and password",
                kind="InvalidConnection",
            ) from None

    def get_variable(self, key: str) -> str | None:
        return self._environ.get(f"AIRFLOW_VAR_{key.upper()}")

    def mask(self, text: str) -> None:
        """There is no host; tasks pass what they log through ``redact``."""


def open_storage(
    location: StorageLocation, resolver: Resolver, settings: Settings | None = None, *, timeout: float | None = None
) -> Storage:
    """``settings`` supply the time-out, and the hosts that a volume's endpoint may name."""
    settings = settings or Settings(folder=Path(), store_url="", storage_url="")
    if not location.url.lower().startswith("s3://"):
        return storage_at(location.url)
    return open_bucket(location, resolver.s3_access(location, timeout or settings.network_timeout), settings)


def open_bucket(location: StorageLocation, access: S3Access, settings: Settings) -> Storage:
    """``open_storage`` for a caller that has resolved the access already."""
    storage = storage_at(location.url, access)
    if location.endpoint and isinstance(storage, S3Storage):
        # This endpoint comes from a manifest, unlike a connection's. The guard's HTTP client is slow to import.
        from airflow_odf.tasks.buckets import GuardedBucket

        return GuardedBucket(storage.bucket, storage.prefix, storage.access, settings)
    return storage


def _from_json(text: str) -> Connection:
    fields = json.loads(text)
    extra = fields.get("extra") or {}
    plain = {name: fields.get(name) for name in ("login", "password", "host", "port", "schema")}
    return Connection(**plain, extra=dict(json.loads(extra) if isinstance(extra, str) else extra))


def _from_uri(text: str) -> Connection:
    # Airflow allows a protocol after the connection's type, as in http://https://example.com.
    parts = re.fullmatch(r"[^:/]+://(?:([a-z][a-z0-9+.-]*)://)?(.*)", text, re.DOTALL)
    if parts is None:
        raise ValueError("no scheme")
    uri = urlsplit("//" + parts[2])
    host = unquote(re.sub(r":\d*$", "", uri.netloc.rpartition("@")[2]))
    query = dict(parse_qsl(uri.query, keep_blank_values=True))
    return Connection(
        login=unquote(uri.username or "") or None,
        password=unquote(uri.password or "") or None,
        host=f"{parts[1]}://{host}" if parts[1] else host or None,
        port=uri.port,
        schema=unquote(uri.path[1:]) or None,
        extra=dict(json.loads(query["__extra__"])) if "__extra__" in query else query,
    )
