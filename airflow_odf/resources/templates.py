"""Templates: ``${{ config.since || '2020-01-01' }}``. They look values up and run no code."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from airflow_odf.errors import OdfError
from airflow_odf.resources.faults import invalid, quote

Lookup = Callable[[str], Any]

_TERM = re.compile(
    r"\s*+(?:'(?P<text>[^']*+)'|(?P<number>-?[0-9]++(?:\.[0-9]++)?)|(?P<path>[^\W0-9][\w.-]*+))\s*+(?P<end>\|\||\}\})"
)


class TemplateError(OdfError):
    """A template is malformed, or names a value that does not exist."""


class Placeholder(NamedTuple):
    """Dotted paths, of which the first that has a value wins, and the text to use when none has."""

    paths: tuple[str, ...]
    default: str | None


def parse(text: str, *, bare: bool = False) -> Iterator[str | Placeholder]:
    """Split a template into literal text and placeholders. With ``bare``, ``{{`` opens one as ``${{`` does."""
    opening = re.compile(r"\$?\{\{(?!\{)" if bare else r"\$\{\{")
    position = 0
    while start := opening.search(text, position):
        yield text[position : start.start()]
        position, paths, default, end = start.end(), [], None, ""
        while end != "}}":
            if not (term := _TERM.match(text, position)):
                # The text around it may hold a key, so the message gives only a position.
                raise TemplateError(
                    f"the placeholder at character {start.start() + 1} is malformed; write `${{{{ some.name }}}}`, "
                    "or `${{ some.name || 'default' }}`"
                )
            position, end = term.end(), term["end"]
            if default is None and term["path"]:
                paths.append(term["path"])
            elif default is None:
                default = term["number"] or term["text"]
        yield Placeholder(tuple(paths), default)
    yield text[position:]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def render(text: str, lookup: Lookup, *, bare: bool = False, convert: Callable[[Any], str] = as_text) -> str:
    """Fill in a template in one pass: inserted text is never scanned again.

    :param lookup: gives the value of a dotted path such as ``config.key``; raises ``KeyError`` if it has none
    :param bare: also accept ``{{ }}``, as webhook payloads do
    :param convert: turns a value into text; by default, all but text becomes JSON
    """
    return "".join(part if isinstance(part, str) else _fill(part, lookup, convert) for part in parse(text, bare=bare))


def _fill(placeholder: Placeholder, lookup: Lookup, convert: Callable[[Any], str]) -> str:
    for path in placeholder.paths:
        try:
            value = lookup(path)
        except KeyError:
            continue
        if value is not None or placeholder.default is None:
            return convert(value)
    if placeholder.default is None:
        names = " or ".join(map(quote, placeholder.paths))
        raise TemplateError(f"the template uses {names}, which has no value; define it, or add `|| 'a default'`")
    return placeholder.default


def lookup_in(values: Mapping[str, Any]) -> Lookup:
    """A look-up that walks nested mappings and lists. A key may itself contain dots."""

    def lookup(path: str) -> Any:
        value: Any = values
        rest = f"{path}."
        while rest:
            if isinstance(value, list | tuple):
                value = {str(index): item for index, item in enumerate(value)}
            keys = [key for key in value if rest.startswith(f"{key}.")] if isinstance(value, Mapping) else []
            if not keys:
                raise KeyError(path)
            key = max(keys, key=len)
            value, rest = value[key], rest[len(key) + 1 :]
        return value

    return lookup


def _well_formed(*, bare: bool) -> AfterValidator:
    def check(text: str) -> str:
        try:
            list(parse(text, bare=bare))
        except TemplateError as error:
            raise invalid(str(error)) from None
        return text

    return AfterValidator(check)


Template = Annotated[str, _well_formed(bare=False)]
PayloadTemplate = Annotated[str, _well_formed(bare=True)]
