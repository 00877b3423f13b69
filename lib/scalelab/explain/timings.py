"""Reads the rows of timing tables as runs, and those as series."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from scalelab.explain import columns, headers, series
from scalelab.explain.cells import Row, amount, card, column_mark, count, decimal_mark, unit_of, words
from scalelab.explain.columns import Column
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import BATCHES, SHARING
from scalelab.explain.record import Evidence, Line, Quotes, Series, printable, quoted
from scalelab.explain.series import Run
from scalelab.explain.tables import PLAIN_NUMBER, Table
from scalelab.explain.typed import is_name
from scalelab.results.words import times

DISAGREE = 1.3  # two measures of one run, such as its rate and its epochs with their evaluations, differ less
MERGED = ("identity", *BATCHES)  # a blank in these is the cell above, as where cells were merged
SUMMARY = re.compile(r"(?i)\W*(?:total|sum|mean|average|avg|median|note|source)\b|#")
NOT_MEASURED = re.compile(r"(?i)\b(?:crashed|failed|killed|projected|estimated?|est\.|expected|extrapolated|ideal)\b")
ALL_SHARE = re.compile(r"(?i)\b(?:tp|(?:tensor|model|sequence)[ _-]?parallel\w*)\b[ =]{0,3}([1-9]\d{0,5})?")
COUNTING = re.compile(r"(?i)^(?:\d{1,3}|single|one)\b ?[x×]?|\b\d+ ?[x×] ?(?:\d{1,3}\b)?|\b\d* ?(?:gpu|node)s?\b|[(),]")


class Found(NamedTuple):
    series: Series
    runs: list[Run]


def _rows(table: Table, column: Column) -> Iterator[tuple[Row, str]]:
    """Those with a count, each with the title above it."""
    width, section = len(table.header.cells), ""
    merged = [at for at, name in enumerate(table.header.cells) if headers.role(name) in MERGED]
    above = table.body[0]
    for row in table.body:
        if SUMMARY.match(row.text):
            continue
        if table.workers(row):
            if any(row.cells[width:]) or (len(row.cells) < width and not table.delimiter.strip(" ")):
                raise Unreadable(f"Line {row.line} has {len(row.cells)} cells, and the header {width}.")
            for at in merged:
                row.cells[at : at + 1] = [row.cell(at) or above.cell(at)]
            above = row
            yield row, section
        elif re.match(r"\d", row.cell(column.at)) and len(row.cells) >= width and table.delimiter != " ":
            raise Unreadable(f"Line {row.line} has a timing but no clear worker count: “{printable(row.text, 60)}”.")
        elif is_name(title := " ".join(filter(None, row.cells))):
            section = title


def _runs(table: Table, column: Column) -> tuple[list[Run], str]:
    """The runs, and what was measured of them."""
    rows = list(_rows(table, column))
    sizes = {(table.workers(row), table.count(row, "nodes")) for row, _ in rows}
    if len(dict(sizes)) < len(sizes) and table.counter != "total" and "per node" not in table.roles:
        raise Unreadable("Its GPU count may be for each node or for all. Name it gpus_per_node or total_gpus.")
    table_mark = decimal_mark([cell for row, _ in rows for cell in row.cells if PLAIN_NUMBER.fullmatch(cell)])
    cells = [(row.line, row.cell(column.at)) for row, _ in rows]
    mark = column_mark(cells, table_mark, table.delimiter)
    has_short = any(cell.count(":") == 1 for _, cell in cells)  # 35:20 compares only with other such times
    runs, meanings = [], set()
    for row, section in rows:
        cell = row.cell(column.at)
        value = None if NOT_MEASURED.search(" ".join(row.cells)) else amount(cell, mark, row.line)
        if value is None:
            continue
        unit = unit_of(cell)
        meaning = headers.measure(column.header, unit) if unit else column.meaning
        if not meaning or not 1e-12 < value < 1e15:
            raise Unreadable(f"On line {row.line}, “{printable(cell, 40)}” is not a time or a rate.")
        quantity, per_s = _in_all(table, row, meaning, value)
        meanings.add((quantity, has_short and ":" in cell))
        numbers = _numbers(table, row, with_batch=quantity in ("step", "time"))
        per = _whose(table, column) if quantity == "samples" else ""
        if per == "node" and "nodes" not in numbers:
            raise Unreadable(f"“{column.title}” is for each node, but no column counts the nodes.")
        per_s *= {"worker": table.workers(row), "node": numbers.get("nodes", 1), "": 1}[per]
        labels = _labels(table, row, column) | {"section": section}
        source = table.across[column.at - 1] if table.across else row
        runs.append(Run(source.quote, table.workers(row), per_s, numbers, labels))
    if len(meanings) > 1:
        raise Unreadable(f"The column “{column.title}” mixes units that cannot be compared.")
    if len({run.workers for run in runs}) < 2:
        raise Unreadable(f"The table on line {table.header.line} has timings for fewer than two worker counts.")
    return runs, meanings.pop()[0]


def _whose(table: Table, column: Column) -> str:
    """ "worker" or "node", if a rate is not the whole job's."""
    if column.meaning.per or re.search("(?i)total|global|aggregate", column.title):
        return column.meaning.per
    return headers.whose(words(" ".join(said.measure for _, said in table.captions)))


def _in_all(table: Table, row: Row, meaning: headers.Measure, value: float) -> tuple[str, float]:
    """The quantity and its rate, where other columns give a run's length or an epoch's."""
    quantity: str = meaning.quantity
    per_s = meaning.per_s(value)
    if meaning.is_total and table.roles.keys() & {"steps", "epochs"}:
        quantity = "epoch" if "epochs" in table.roles else "step"
        per_s *= _whole(table, row, f"{quantity}s")
    if "samples" in table.roles and quantity == "epoch":
        return "samples", per_s * _whole(table, row, "samples")
    return quantity, per_s


def _whole(table: Table, row: Row, role: str) -> float:
    """A batch size or the like. A blank that is no batch is 1."""
    cell = row.cell(table.roles[role])
    if cell in "-–" and role not in BATCHES:
        return 1
    found = count(cell) if re.fullmatch(r"[\d ,.'’x×*]+", cell) else amount(cell, ".", row.line)
    if not found or not 1 <= found < 1e15:
        raise Unreadable(f"On line {row.line}, the {role} “{printable(cell, 40)}” is not a whole number.")
    return found


def _numbers(table: Table, row: Row, with_batch: bool) -> dict[str, float]:
    roles, workers = table.roles.keys(), table.workers(row)
    numbers = dict(next((said.numbers for _, said in table.captions if said.numbers), {}))
    if roles & BATCHES:
        numbers = {role: numbers[role] for role in numbers.keys() - BATCHES}
    if with_batch:
        numbers |= {role: _whole(table, row, role) for role in roles & {*BATCHES, "accumulation"}}
    if named := ALL_SHARE.search(row.text):
        numbers["sharing"] = int(named[1] or workers)
    if roles & SHARING:
        numbers.pop("shared", None)
        numbers["sharing"] = math.prod(_whole(table, row, role) for role in roles & SHARING)
    if with_batch and "pipeline parallel" in roles and not numbers.keys() & {"global batch", "accumulation"}:
        raise Unreadable("A pipeline's step holds several micro-batches. Add a column global_batch, or samples/s.")
    if roles & {"nodes", "per node"}:
        numbers["nodes"] = table.count(row, "nodes") or workers / (table.count(row, "per node") or workers)
    if "speed-up" in roles and (stated := re.match(r"\d{1,6}(?:[.,]\d+)?", row.cell(table.roles["speed-up"]))):
        numbers["speed-up"] = float(stated[0].replace(",", "."))
    if _counted(table) == "processes":  # each may train a model of its own
        numbers["weak"] = 1
    return numbers


def _counted(table: Table) -> str:
    return words(table.header.cells[table.roles[table.counter]])


def _labels(table: Table, row: Row, column: Column) -> dict[str, str]:
    labels, cards = {}, [""]
    for at, name in enumerate(table.header.cells):
        cell = row.cell(at)
        if at == column.at or headers.measure(name):
            continue
        has_letters = re.search("[a-zA-Z]", cell)
        if has_letters or headers.role(name) == "gpus":
            cards.append(card(cell))
        if has_letters and (at == table.roles.get("gpus") or card(cell)):  # what is left of "2 GPUs (DDP)"
            cell = " ".join(COUNTING.sub(" ", cell).split())
        labels[name] = "" if at == table.roles[table.counter] and count(cell) else cell
    return labels | {"gpu type ": max(cards)}


def _series(table: Table, column: Column) -> dict[str, Found]:
    runs, quantity = _runs(table, column)
    counted, counts = _counted(table), [run.workers for run in runs]
    may_number = re.fullmatch("gpu|rank|device|card", counted) and counts == list(range(1, max(3, len(counts)) + 1))
    if may_number and runs[1].per_s < 1.3 * runs[0].per_s:
        raise Unreadable(f"Line {table.header.line} may number the GPUs, or count them. If it counts, name it gpus.")
    may_count_loaders = counted in ("workers", "num workers")
    if may_count_loaders and "loaders" in runs[0].numbers:
        raise Unreadable(f"The table on line {table.header.line} counts a DataLoader's workers, and not GPUs.")
    is_stated = _whose(table, column) or "total" in column.header.lower()
    found = {name: Found(series.describe(name, own, quantity), own) for name, own in series.group(runs).items()}
    for each, _ in found.values():
        each.column = column.title
        each.may_count_loaders = may_count_loaders
        each.may_be_per_gpu = column.meaning.quantity == "samples" and not is_stated
    return found


def _agreed(table: Table, best: Column, *others: Column) -> list[Found]:
    """A rate that grows while the epoch stays as long is for one GPU, or of ranks that all read the same samples."""
    found = _series(table, best)
    for other in others:
        try:
            theirs = _series(table, other)
        except Unreadable:
            continue
        for name in found.keys() & theirs:
            own, their = found[name].series, theirs[name].series
            is_alike = own.workers == their.workers
            if is_alike and own.speedup and their.speedup and not 1 / DISAGREE < their.speedup / own.speedup < DISAGREE:
                raise Unreadable(
                    f"Its columns disagree: “{own.column}” gives a speed-up of {times(own.speedup)}, and "
                    f"“{their.column}” of {times(their.speedup)}. Choose one with `column`."
                )
    return list(found.values())


def _in_table(table: Table, wanted: str | None, title: str) -> list[Found]:
    chosen = columns.chosen(table, wanted)
    found = []
    for alike in chosen:
        for each in _agreed(table, *alike):
            names = title, alike[0].name if len(chosen) > 1 else "", each.series.name
            each.series.name = printable(", ".join(filter(None, names)))
            found.append(each)
    return found


def read(tables: list[Table], wanted: str | None) -> Iterator[Evidence]:
    """One for all the tables that can be read, and one for each that cannot."""
    timed = [table for table in tables if columns.candidates(table)]
    titles = [next((said.name for _, said in table.captions if said.name), "") for table in timed]
    described, failures = [], []
    quotes: Quotes = {}
    rows: set[Line] = set()
    used: set[Line] = set()
    for table, title in zip(timed, titles, strict=True):
        name = title if title and titles.count(title) == 1 else f"the table on line {table.header.line}"
        try:
            found = _in_table(table, wanted, name if len(timed) > 1 else "")
        except Unreadable as reason:
            failures.append(str(reason))
            continue
        rows |= {row.quote for row in table.across or filter(table.workers, table.body)}
        for each, runs in found:
            described.append(each)
            used |= {run.source for run in runs}
            lines = {"header": table.header.quote, "first": runs[0].source, "last": runs[-1].source}
            if table.captions:
                lines["caption"] = table.captions[0][0]
            quotes |= {f"{topic} {each.name}": quoted(line) for topic, line in lines.items()}
    if rows - used:
        quotes["left out"] = quoted(min(rows - used))
    if described:
        facts = series.facts(described) | {"rows": len(rows), "rows_left_out": len(rows - used)}
        yield Evidence(kind="timings", facts=facts, quotes=quotes)
    yield from (Evidence(kind="unknown", error=error) for error in dict.fromkeys(failures))
