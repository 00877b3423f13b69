"""Chooses the columns of a table that hold its timings, by their headers and the table's captions."""

import re
from collections import defaultdict
from typing import NamedTuple

from scalelab.explain import headers
from scalelab.explain.cells import unit_of, words
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import PREFERENCE, Measure
from scalelab.explain.record import printable
from scalelab.explain.tables import Table

NO_TIMING = re.compile(r"(?i)loss|acc|mem|util|score|power|price|\$|%")
RANGE_END = re.compile(r"^m\b(?! per)")


class Column(NamedTuple):
    at: int
    title: str
    header: str  # with what the caption adds
    name: str  # of its series
    unit: str  # of a cell that has none
    meaning: Measure


def candidates(table: Table) -> list[Column]:
    """A caption gives the measure if no header does, as above columns that are named after models."""
    caption = f"for {table.header.cells[table.roles['counter']]}" if "counter" in table.roles else table.measure
    by_header, by_caption = [], []
    for at, name in enumerate(table.header.cells):
        cell = next((row.cell(at) for row in table.body if re.match(r"[~≈+-]? ?[.,]?\d", row.cell(at))), "")
        if not cell or headers.role(name) not in ("", "setting") or at == table.roles.get("gpus"):
            continue
        unit = unit_of(cell)
        own = headers.measure(name, unit)
        header = name if own and own.quantity != "time" and not own.is_total else f"{name} {caption}"
        meaning = headers.measure(header, unit)
        if meaning and (own or not NO_TIMING.search(name + cell)):
            usual = "" if re.search(rf"\b{headers.TIME}\b", words(header)) else unit
            column = Column(at, printable(name, 40), header, headers.series_name(name), usual, meaning)
            (by_header if own else by_caption).append(column)
    return by_header or by_caption


def _without(pattern: re.Pattern[str], columns: list[Column]) -> list[Column]:
    return [each for each in columns if not pattern.search(words(each.title))]


def chosen(table: Table, wanted: str | None) -> list[list[Column]]:
    """For each series, the columns that measure it, the best first."""
    found = candidates(table)
    titles = ", ".join(f"“{each.title}”" for each in found)
    if wanted:
        same = [each for each in found if wanted.lower() == table.header.cells[each.at].lower()]
        alike = same or [each for each in found if wanted.lower() in table.header.cells[each.at].lower()]
        if len(alike) != 1:
            raise Unreadable(f"`column` must name one of the timings of line {table.header.line}: {titles}.")
        return [alike]
    found = _without(headers.NOT_THE_WHOLE, found)
    if not found:
        raise Unreadable(f"No column looks like measured training: {titles}. Choose one with `column`.")
    for pattern in (headers.ASIDE, RANGE_END):
        found = _without(pattern, found) or found
    found.sort(key=lambda each: (PREFERENCE.index(each.meaning.quantity), bool(each.meaning.per)))
    named = defaultdict(list)
    for each in found:
        named[each.name.lower()].append(each)
    if len(named) == 2 and "" in named and len({each[0].meaning.quantity for each in named.values()}) == 2:
        return [found]  # as in "img/s (PyTorch)" and "epoch time"
    return sorted(named.values())
