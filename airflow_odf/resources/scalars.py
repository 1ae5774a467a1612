"""Names, identifiers, durations, sizes and times."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

from airflow_odf.resources.faults import invalid, quote

MAX_NAME_LENGTH = 250
NAME_PATTERN = r"[A-Za-z0-9]+(?:[.-][A-Za-z0-9]+)*"
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_NAME = re.compile(NAME_PATTERN)
_DID = re.compile(r"did:odf:f[0-9a-f]{68}|did:odf:z[1-9A-Za-z]{40,60}|did:(?!odf:)[a-z0-9]+:[\w.:%-]{1,200}", re.ASCII)

_SECOND = 10**9
_NANOSECONDS = {
    "y": 31_556_926 * _SECOND,
    "w": 7 * 86_400 * _SECOND,
    "d": 86_400 * _SECOND,
    "h": 3_600 * _SECOND,
    "min": 60 * _SECOND,
    "ms": 10**6,
    "m": 60 * _SECOND,
    "s": _SECOND,
    "us": 1_000,
    "ns": 1,
}
_DURATION_PART = re.compile(rf"([0-9]{{1,20}})({'|'.join(_NANOSECONDS)})")
_DURATION_PATTERN = rf"\s*(?:[0-9]+\s*(?:{'|'.join(_NANOSECONDS)})\s*)+"
_SIZE_PATTERN = r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([KMGTPkmgtp])([Ii])?)?[Bb]?"
_MAX_INT = 2**63 - 1


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_LENGTH and _NAME.fullmatch(text) is not None


def check_name(text: str) -> str:
    if is_name(text):
        return text
    if len(text) > MAX_NAME_LENGTH:
        raise invalid(f"a name has at most {MAX_NAME_LENGTH} characters; shorten it")
    mended = re.sub(r"[^A-Za-z0-9.]+|\.{2,}", "-", text).strip(".-")
    advice = f"; try `{mended}`" if is_name(mended) else ""
    raise invalid(f"{quote(text)} is not a valid name: use letters and digits, joined by single `.` or `-`{advice}")


def _check_id(text: str) -> str:
    if not UUID.fullmatch(text):
        raise invalid(f"{quote(text)} is not a UUID; ids are given by the node, so leave it out or use a name")
    return text.lower()


def _check_did(text: str) -> str:
    if not _DID.fullmatch(text):
        raise invalid(f"{quote(text)} is not a DID; a dataset's is `did:odf:fed01` and 64 hex digits")
    return text


def parse_duration(value: Any) -> timedelta:
    """Read ``1h30m`` and the like. What is finer than a microsecond is dropped."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value
    text = "".join(value.split()) if isinstance(value, str) and len(value) <= 200 else ""
    if not text or _DURATION_PART.sub("", text):
        raise invalid(
            f"{quote(value)} is not a duration; write whole numbers with units (ms, s, m, h, d, w, y), "
            "such as `30s` or `1h30m`"
        )
    total = sum(int(number) * _NANOSECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    if total > 100 * _NANOSECONDS["y"]:
        raise invalid(f"{quote(value)} is too long; the longest duration is `100y`")
    return timedelta(microseconds=total // 1_000)


def format_duration(duration: timedelta) -> str:
    rest = duration // timedelta(microseconds=1) * 1_000
    text = ""
    for unit in ("d", "h", "m", "s", "ms", "us"):
        count, rest = divmod(rest, _NANOSECONDS[unit])
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def parse_byte_size(value: Any) -> int:
    """Read a number of bytes, ``100MB`` (powers of 1000) or ``1.5GiB`` (powers of 1024)."""
    readable = isinstance(value, str) or (isinstance(value, int) and abs(value) <= _MAX_INT)
    if not readable or not (match := re.fullmatch(_SIZE_PATTERN, str(value).strip())):
        raise invalid("not a size; write a number of bytes, or a number with a unit such as `100MB` or `1.5GiB`")
    number, prefix, binary = match.groups()
    power = "KMGTP".index(prefix.upper()) + 1 if prefix else 0
    size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if size > _MAX_INT:
        raise invalid(f"{quote(value)} is too large; a size must be below `8192PiB`")
    return size


def format_byte_size(size: int) -> str:
    """The shortest exact spelling."""
    spellings = [f"{size}B"]
    for power, prefix in enumerate("KMGTP", 1):
        for unit, suffix in ((1024**power, "iB"), (1000**power, "B")):
            if size and size % unit == 0:
                spellings.append(f"{size // unit}{prefix}{suffix}")
    return min(spellings, key=len)


def format_time(time: datetime) -> str:
    """RFC 3339 in UTC. A time without a zone is taken as UTC."""
    if time.tzinfo is not None:
        time = time.astimezone(UTC).replace(tzinfo=None)
    return f"{time.isoformat()}Z"


def url_with(*schemes: str) -> Callable[[str], str]:
    """A check of a URL. Its message omits the URL, which may hold a key."""

    def check(url: str) -> str:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not url.isprintable():
            raise invalid(f"expected a URL with a host that starts with {' or '.join(f'`{s}://`' for s in schemes)}")
        return url

    return check


def _check_header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise invalid("not an HTTP header name; write the name alone, without a colon or spaces")
    return name


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise invalid("expected a whole number, found a boolean")
    return value


def _check_positive(value: Any) -> Any:
    if not value:
        raise invalid("must be more than zero")
    return value


Positive = AfterValidator(_check_positive)
NotBoolean = BeforeValidator(_refuse_boolean)

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, le=_MAX_INT), NotBoolean]
Name = Annotated[str, AfterValidator(check_name), WithJsonSchema({"type": "string", "pattern": f"^{NAME_PATTERN}$"})]
ResourceId = Annotated[str, AfterValidator(_check_id)]
Did = Annotated[str, AfterValidator(_check_did)]
HeaderName = Annotated[str, AfterValidator(_check_header_name)]
HttpUrl = Annotated[str, AfterValidator(url_with("https", "http"))]
Duration = Annotated[
    timedelta,
    PlainValidator(parse_duration),
    PlainSerializer(format_duration, when_used="json"),
    WithJsonSchema({"type": "string", "pattern": f"^{_DURATION_PATTERN}$", "examples": ["30s", "1h30m"]}),
]
ByteSize = Annotated[
    int,
    PlainValidator(parse_byte_size),
    PlainSerializer(format_byte_size, when_used="json"),
    WithJsonSchema({"type": ["string", "integer"], "pattern": f"^{_SIZE_PATTERN}$", "examples": ["100MiB"]}),
]
