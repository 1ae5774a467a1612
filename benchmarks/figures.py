"""What a benchmark reports, and the table of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Figure(NamedTuple):
    """A row of the table. One without a target is there for context."""

    work: str
    ours: str
    against: str = ""
    ratio: str = ""
    target: str = ""
    met: bool | None = None


def ratio(work: str, ours: float, peer: str, theirs: float, *, at_most: float | None = None, unit: str = "s") -> Figure:
    figure = Figure(work, _amount(ours, unit), f"{peer}, {_amount(theirs, unit)}", f"{ours / theirs:.2f}x")
    return figure if at_most is None else figure._replace(target=f"at most {at_most:g}x", met=ours <= at_most * theirs)


def bounded(work: str, ours: float, unit: str, *, under: float) -> Figure:
    return Figure(work, _amount(ours, unit), target=f"under {under:,g} {unit}", met=ours < under)


def count(number: int) -> str:
    return f"{number // 10**6}M" if number % 10**6 == 0 else f"{number:,}"


def table(figures: Iterable[Figure]) -> str:
    """In Markdown, as docs/performance.md has it."""
    verdicts = {True: "met", False: "**missed**", None: ""}
    rows = [("Work", "Ours", "Against", "Ratio", "Target", "Result")]
    rows += [(*figure[:-1], verdicts[figure.met]) for figure in figures]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _amount(value: float, unit: str) -> str:
    return f"{value:,.{0 if value >= 20 else 2}f} {unit}"
