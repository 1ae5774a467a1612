"""The small languages of a manifest: durations, sizes, references, selectors and templates."""

from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_odf.resources.faults import InvalidManifest
from airflow_odf.resources.references import ResourceRef, ValueRef
from airflow_odf.resources.scalars import (
    format_byte_size,
    format_duration,
    format_time,
    parse_byte_size,
    parse_duration,
)
from airflow_odf.resources.schemas import DATASET_KIND
from airflow_odf.resources.selectors import ResourceSelector, matches_filter
from airflow_odf.resources.templates import TemplateError, lookup_in, render

UUID = "c27331ce-ce88-4ff9-8c5a-4ce8107cc03f"
DID = "did:odf:fed01" + "ab" * 32


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map("".join)


@pytest.mark.parametrize(
    ("text", "seconds"), [("1h30m", 5400), ("5m 30s", 330), ("10min", 600), ("1y", 31_556_926), ("1w1ms", 604_800.001)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["", "5", 5, "1.5h", "-1s", "1H", "h", "1mo", "101y", "9" * 300 + "s", "11hs", None])
def test_malformed_durations_are_refused(text):
    with pytest.raises(InvalidManifest):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"), [(12, 12), ("12B", 12), ("100MiB", 100 * 2**20), ("10Gi", 10 * 2**30), ("1.5 kb", 1500)]
)
def test_sizes(text, size):
    assert parse_byte_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", -1, True, "1e3", "1iB", "9999PiB", "9" * 300, None])
def test_malformed_sizes_are_refused(text):
    with pytest.raises(InvalidManifest):
        parse_byte_size(text)


@given(st.timedeltas(timedelta(0), timedelta(days=36_000)), st.integers(0, 2**40), st.sampled_from([1, 1000, 2**20]))
def test_formatting_is_exact(duration, size, unit):
    assert parse_duration(format_duration(duration)) == duration
    assert parse_byte_size(format_byte_size(size * unit)) == size * unit


def test_times_are_written_in_utc():
    assert format_time(datetime(2026, 1, 1, 2, tzinfo=timezone(timedelta(hours=2)))) == "2026-01-01T00:00:00Z"


@given(made_of("1", "0", "9" * 19, ".", " ", "-", "m", "in", "s", "y", "P", "i", "B", "٣"))
def test_any_text_is_a_quantity_or_a_clean_error(text):
    with suppress(InvalidManifest):
        assert parse_duration(text) >= timedelta(0)
    with suppress(InvalidManifest):
        assert 0 <= parse_byte_size(text) < 2**63


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("orders", {"name": "orders"}),
        ("Source:acme/feed", {"type": "Source", "account": "acme", "name": "feed"}),
        (f"Flow:{UUID}", {"type": "Flow", "id": UUID}),
        (DID, {"did": DID}),
        (f"Dataset:{DID}", {"type": "Dataset", "did": DID}),
    ],
)
def test_short_references(text, fields):
    assert ResourceRef.parse(text) == ResourceRef(**fields)
    assert ResourceRef(**fields).to_json() == text


def test_a_name_that_looks_like_an_id_stays_a_name():
    assert ResourceRef(name=UUID).to_json() == {"name": UUID}


@given(made_of("Dataset", "SecretSet:", ":", "/", "#", "a", "-", ".", "%", "did:", " ", "\n", UUID, DID))
def test_any_text_is_a_reference_that_round_trips_or_a_clean_error(text):
    for model in (ResourceRef, ValueRef, ResourceSelector):
        try:
            parsed = model.parse(text)
        except InvalidManifest:
            continue
        assert model.model_validate(parsed.to_json()) == parsed


def like(pattern, name):
    if not pattern:
        return not name
    if pattern[0] == "%":
        return any(like(pattern[1:], name[start:]) for start in range(len(name) + 1))
    return bool(name) and pattern[0].lower() in ("_", name[0].lower()) and like(pattern[1:], name[1:])


@given(st.text("aB.%_", min_size=1, max_size=5), st.text("Ab.", max_size=5))
def test_name_patterns_agree_with_a_naive_like(pattern, name):
    assert ResourceSelector(name=pattern).matches(type="Dataset", name=name, labels={}) == like(pattern, name)


def test_a_pattern_that_would_backtrack_for_ever_is_answered():
    assert not ResourceSelector(name="%a" * 100 + "b").matches(type="Dataset", name="a" * 250, labels={})


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        ({"kind": "Root"}, True),
        ({"kind": "derivative"}, False),
        ({"labels": {"kind": "Root", "env": "prod"}}, True),
        ({"labels": {"kind": "sensor"}}, True),
        ({"labels": {"$not": {"env": "prod"}}}, False),
        ({"labels": {"$or": [{"name": "other"}, {"name": "ORDERS"}]}}, True),
        ({"labels": {"tier": True}}, False),
        ({"labels": {"absent": None}}, False),
        ({"type": "Source"}, False),
    ],
)
def test_label_filters(selector, matches):
    labels = {DATASET_KIND: "Root", "env": "prod", "tier": 1, "kind": "sensor"}
    assert ResourceSelector.parse(selector).matches(type="Dataset", name="orders", labels=labels) == matches


def test_event_types_match_in_any_letter_case():
    assert matches_filter({"type": "DATASET.REF.UPDATED"}, {"type": "dataset.ref.updated"})


VALUES = lookup_in({"config": {"a": "${{ config.b }}", "b": "x", "c.d": {"e": [1, None]}}})


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("${{config.a}}!", "${{ config.b }}!"),
        ("${{ config.z || config.b }} ${{ config.z || 'a }} b' }} ${{ z || 5 }}", "x a }} b 5"),
        ('{"v":{{ config.c.d }}}', '{"v":{"e":[1,null]}}'),
        ("{{ config.c.d.e.0 }}", "1"),
    ],
)
def test_templates(template, text):
    assert render(template, VALUES, bare=True) == text


@pytest.mark.parametrize("template", ["${{ config.z }}", "${{ }}", "${{ config.b", "${{ f() }}", "${{ " * 50])
def test_a_template_that_cannot_be_filled_is_an_error(template):
    with pytest.raises(TemplateError):
        render(template, VALUES)


@given(made_of("${{", "{{", "}}", "||", "'", " ", "config.b", ".", "1"))
def test_any_text_renders_or_is_a_clean_error(template):
    with suppress(TemplateError):
        assert render(template, VALUES) == template or "${{" in template
