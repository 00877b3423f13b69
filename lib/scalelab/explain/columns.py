"""Chooses the columns of a table that hold its timings, by their headers and the table's captions."""

import re
from collections import defaultdict
from typing import NamedTuple

from scalelab.answers.harmless import printable
from scalelab.explain import headers
from scalelab.explain.cells import unit_of, words
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import PREFERENCE, Measure
from scalelab.explain.tables import Table

NO_TIMING = r"(?i)loss|acc|mem|util|score|power|price|\$|%"


class Column(NamedTuple):
    at: int
    title: str
    header: str  # with what the caption adds
    unit: str  # of a cell that has none
    meaning: Measure
    by_header: bool


def candidates(table: Table) -> list[Column]:
    """A caption gives the measure if no header does, as above columns that are named after models."""
    columns = []
    for at, name in enumerate(table.header.cells):
        cell = next((row.cell(at) for row in table.body if re.match(r"[~≈+-]? ?[.,]?\d", row.cell(at))), "")
        unit = unit_of(cell)
        own = headers.measure(name, unit)
        header = name if own and own.quantity != "time" and not own.is_total else f"{name} {table.measure}"
        meaning = headers.measure(header, unit)
        is_free = cell and headers.role(name) in ("", "setting") and at != table.counter
        if is_free and meaning and (own or not re.search(NO_TIMING, name + cell)):
            usual = "" if re.search(rf"\b{headers.TIME}\b", words(header)) else unit
            columns.append(Column(at, printable(name), header, usual, meaning, bool(own)))
    return [each for each in columns if each.by_header] or columns


def _without(pattern: str, columns: list[Column]) -> list[Column]:
    return [each for each in columns if not re.search(pattern, words(each.title))]


def chosen(table: Table, wanted: str | None) -> dict[str, list[Column]]:
    """By the name of each series, the columns that measure it, the best first."""
    timings = candidates(table)
    titles = ", ".join(f"“{each.title}”" for each in timings)
    if wanted:
        alike = [each for each in timings if wanted.lower() in each.title.lower()]
        alike = [each for each in alike if len(each.title) == len(wanted)] or alike
        if len(alike) != 1:
            raise Unreadable(f"`column` must name one of the timings of line {table.header.line}: {titles}.")
        return {"": alike}
    timings = _without(headers.NOT_THE_WHOLE, timings)
    if not timings:
        raise Unreadable(f"No column looks like measured training: {titles}. Choose one with `column`.")
    timings = _without(headers.ASIDE, timings) or timings
    timings.sort(key=lambda each: (PREFERENCE.index(each.meaning.quantity), bool(each.meaning.per)))
    named = defaultdict(list)
    for each in timings:
        named[headers.series_name(each.title)].append(each)
    return named
