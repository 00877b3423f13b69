"""Reads the rows of timing tables as runs, and those as series."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from scalelab.answers.harmless import printable
from scalelab.explain import columns, headers, series
from scalelab.explain.cells import Row, amount, card, column_mark, count, decimal_mark, unit_of, words
from scalelab.explain.columns import Column
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import BATCHES, SHARING
from scalelab.explain.record import Evidence, Labels, Line, Numbers, Series, quoted
from scalelab.explain.series import Run, Runs
from scalelab.explain.tables import PLAIN_NUMBER, WORDY, Table
from scalelab.explain.typed import is_name
from scalelab.results.words import times

DISAGREE = 1.3  # two measures of one run, such as its rate and its epochs with their evaluations, differ less
SIZES = (*BATCHES, *SHARING, "accumulation", "steps", "epochs", "samples", "speed-up")
WHOLE_STEP = ("global batch", "accumulation")
NOT_MEASURED = r"(?i)\b(?:crashed|failed|killed|projected|estimated?|est\.|expected|extrapolated|ideal)\b"
ALL_SHARE = r"(?i)\b(?:tp|(?:tensor|model|sequence)[ _-]?parallel\w*)\b[ =]{0,3}([1-9]\d{0,5})?"
COUNTING = r"(?i)^(?:\d{1,3}|single|one)\b ?[x×]?|\b\d+ ?[x×] ?(?:\d{1,3}\b)?|\b\d* ?(?:gpu|node)s?\b|[(),]"


def _rows(table: Table) -> Iterator[tuple[Row, str]]:
    """Those with a count, each with the title above it."""
    width = len(table.header.cells)
    section = ""
    for row in table.body:
        if table.workers(row):
            if any(row.cells[width:]) or (len(row.cells) < width and not table.delimiter.strip(" ")):
                raise Unreadable(f"Line {row.line} has {len(row.cells)} cells, and the header {width}.")
            yield row, section
        elif (
            len(row.cells) >= width
            and any(map(PLAIN_NUMBER.fullmatch, row.cells))
            and table.delimiter != " "
            and not re.search(WORDY, row.text)
        ):
            raise Unreadable(f"Line {row.line} has a number but no clear worker count: “{printable(row.text, 60)}”.")
        elif is_name(title := " ".join(row.cells).strip()):
            section = title


def _runs(table: Table, column: Column, per: str) -> tuple[Runs, str]:
    """The runs, and what was measured of them."""
    cells = [(row.line, row.cell(column.at)) for row, _ in _rows(table)]
    table_mark = decimal_mark([cell for row in table.body for cell in row.cells if PLAIN_NUMBER.fullmatch(cell)])
    mark = column_mark(cells, table_mark)
    labels = dict.fromkeys(table.header.cells, "")
    runs = []
    meanings = set()
    for row, section in _rows(table):
        cell = row.cell(column.at)
        workers = table.workers(row)
        value = None if re.search(NOT_MEASURED, " ".join(row.cells)) else amount(cell, mark, row.line)
        if value is None:
            continue
        meaning = headers.measure(column.header, unit_of(cell) or column.unit)
        if not meaning or not 1e-12 < value < 1e15:
            raise Unreadable(f"On line {row.line}, “{printable(cell, 40)}” is not a time or a rate.")
        numbers = _numbers(table, row)
        quantity, per_s = _in_all(meaning, value, numbers)
        if quantity == "samples":
            per_s *= {"worker": workers, "node": numbers["nodes"], "": 1}[meaning.per or per]
        elif quantity != "epoch" and "pipeline parallel" in table.roles and not table.roles.keys() & WHOLE_STEP:
            raise Unreadable("A pipeline's step holds several micro-batches. Add a column global_batch, or samples/s.")
        if not per_s:
            raise Unreadable(f"“{column.title}” is for each node, but no column counts the nodes.")
        meanings.add((quantity, ":" in cell))  # 35:20 may be hours or minutes, so it compares only with its kind
        source = table.across[column.at - 1] if table.across else row
        labels |= _labels(table, row, column) | {"section": section}
        runs.append(Run(source.line, workers, per_s, numbers, dict(labels)))
    if len(meanings) > 1:
        raise Unreadable(f"The column “{column.title}” mixes units that cannot be compared.")
    sizes = {(run.workers, run.numbers["nodes"]) for run in runs}
    if len(dict(sizes)) < len(sizes) and not table.roles.keys() & {"total", "per node"}:
        raise Unreadable("Its GPU count may be for each node or for all. Name it gpus_per_node or total_gpus.")
    if len(dict(sizes)) < 2:
        raise Unreadable(f"The table on line {table.header.line} has timings for fewer than two worker counts.")
    return runs, meanings.pop()[0]


def _in_all(meaning: headers.Measure, value: float, numbers: Numbers) -> tuple[str, float]:
    """The quantity and its rate, where other columns give a run's length or an epoch's."""
    per_s = meaning.per_s(value)
    if meaning.is_total and "steps" in numbers and "epochs" not in numbers:
        return "step", per_s * numbers["steps"]
    if meaning.is_total:
        per_s *= numbers.get("epochs", 1)
    if "samples" in numbers and meaning.quantity == "epoch":
        return "samples", per_s * numbers["samples"]
    return meaning.quantity, per_s


def _numbers(table: Table, row: Row) -> Numbers:
    """A cell that holds no number is left out, as if the table did not say."""
    workers = table.workers(row)
    said = next((said.numbers for _, said in table.captions if said.numbers), {})
    overruled = BATCHES if table.roles.keys() & BATCHES else ()
    numbers = {"accumulation": 1.0} | {role: said[role] for role in said.keys() - overruled}
    for role, at in table.roles.items():
        cell = row.cell(at)
        with suppress(Unreadable):
            size = count(cell) if "x" in cell[:-1] else amount(cell, decimal_mark([cell]) or ".", row.line)
            if size and size < 1e15 and role in SIZES:
                numbers[role] = size
    named = re.search(ALL_SHARE, row.text)
    numbers["sharing"] = math.prod(numbers.get(role, 1) for role in SHARING)
    if named and not table.roles.keys() & SHARING:
        numbers["sharing"] = int(named[1] or workers)
    numbers["nodes"] = table.count(row, "nodes") or workers / (table.count(row, "per node") or math.inf)
    if table.counted == "processes":  # each may train a model of its own
        numbers["weak"] = 1
    return numbers


def _labels(table: Table, row: Row, column: Column) -> Labels:
    labels = {}
    cards = [""]
    for at, name in enumerate(table.header.cells):
        cell = row.cell(at)
        is_merged = not cell and headers.role(name) == "identity"  # with the cell above, whose label stays
        if is_merged or at == column.at or headers.measure(name):
            continue
        has_letters = re.search("[a-zA-Z]", cell)
        if has_letters or headers.role(name) == "gpus":
            cards.append(card(cell))
        if has_letters and (at == table.roles.get("gpus") or card(cell)):  # what is left of "2 GPUs (DDP)"
            labels[name] = " ".join(re.sub(COUNTING, " ", cell).split())
        else:
            labels[name] = "" if at == table.counter else cell
    return labels | {"gpu type ": max(cards)}


def _series(table: Table, column: Column) -> dict[str, Series]:
    is_total = re.search("(?i)total|global|aggregate", column.title)
    per = "" if is_total else headers.whose(words(table.measure))
    runs, quantity = _runs(table, column, per)
    may_number = len(runs) > 2 and all(run.workers == at for at, run in enumerate(runs, 1))
    if may_number and re.fullmatch("gpu|rank|device|card", table.counted) and runs[1].per_s < 1.3 * runs[0].per_s:
        raise Unreadable(f"Line {table.header.line} may number the GPUs, or count them. If it counts, name it gpus.")
    found = series.find(
        runs,
        quantity,
        column=column.title,
        may_count_loaders=table.counted in ("workers", "num workers"),
        may_be_per_gpu=column.meaning.quantity == "samples" and not (is_total or per or column.meaning.per),
    )
    return {each.name: each for each in found}


def _check_agreement(own: Series, their: Series) -> None:
    """A rate that grows while the epoch stays as long is for one GPU, or of ranks that all read the same samples."""
    if (
        own.workers == their.workers
        and own.speedup
        and their.speedup
        and not 1 / DISAGREE < their.speedup / own.speedup < DISAGREE
    ):
        raise Unreadable(
            f"Its columns disagree: “{own.column}” gives a speed-up of {times(own.speedup)}, and "
            f"“{their.column}” of {times(their.speedup)}. Choose one with `column`."
        )


def _in_table(table: Table, wanted: str | None, title: str) -> Iterator[Series]:
    chosen = columns.chosen(table, wanted)
    for best, *others in chosen:
        checks = []
        for other in others:
            with suppress(Unreadable):
                checks.append(_series(table, other))
        for name, each in _series(table, best).items():
            for check in checks:
                _check_agreement(each, check.get(name, each))
            each.name = printable(", ".join(filter(None, [title, best.name if len(chosen) > 1 else "", name])))
            yield each


def read(tables: list[Table], wanted: str | None) -> Iterator[Evidence]:
    """One for all the tables that can be read, and one for each that cannot."""
    timed = list(filter(columns.candidates, tables))
    titles = [next((said.name for _, said in table.captions if said.name), "") for table in timed]
    described = []
    evidence = Evidence(kind="timings")
    rows: dict[Any, Line] = {}
    for table, title in zip(timed, titles, strict=True):
        name = title if title and titles.count(title) == 1 else f"the table on line {table.header.line}"
        try:
            found = list(_in_table(table, wanted, name if len(timed) > 1 else ""))
        except Unreadable as reason:
            yield Evidence(kind="unknown", error=str(reason))
            continue
        described += found
        rows |= {row.line: row.quote for row in table.across or filter(table.workers, table.body)}
        for each in found:
            lines = {"header": table.header.quote, "first": rows[each.runs[0]], "last": rows[each.runs[-1]]}
            if table.captions:
                lines["caption"] = table.captions[0][0]
            evidence.quotes |= {f"{topic} {each.name}": quoted(*line) for topic, line in lines.items()}
    left_out = set(rows).difference(*(each.runs for each in described))
    if left_out:
        evidence.quotes["left out"] = quoted(*rows[min(left_out)])
    if described:
        evidence.facts = series.facts(described) | {"rows": len(rows), "rows_left_out": len(left_out)}
        yield evidence
