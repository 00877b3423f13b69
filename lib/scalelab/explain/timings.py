"""Reads the rows of timing tables as runs, and those as series."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from scalelab.answers.harmless import printable
from scalelab.explain import columns, headers, series
from scalelab.explain.cells import amount, column_mark, count, gpu_type, unit_of, words
from scalelab.explain.columns import Column
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import BATCHES, SHARING
from scalelab.explain.record import Evidence, Facts, Labels, Numbers, Series, attempt, quoted
from scalelab.explain.series import Runs, TimedRun
from scalelab.explain.tables import PLAIN_NUMBER, WORDY, Row, Table
from scalelab.explain.typed import is_name
from scalelab.results.words import times

DISAGREE = 1.3  # two measures of one run, such as its rate and its epochs with their evaluations, differ less
SIZES = (*BATCHES, *SHARING, "accumulation", "steps", "epochs", "samples", "speed-up")
ONE_COUNT = "has timings for fewer than two worker counts"
WHOLE_STEP = ("global batch", "accumulation")
NOT_MEASURED = r"(?i)\b(?:crashed|failed|killed|projected|estimated?|est\.|expected|extrapolated|ideal)\b"
ALL_SHARE = r"(?i)\b(?:tp|(?:tensor|model|sequence)[ _-]?parallel\w*)\b[ =]{0,3}([1-9]\d{0,5})?"
COUNTING = r"(?i)^(?:\d{1,3}|single|one)\b ?[x×]?|\b\d+ ?[x×] ?(?:\d{1,3}\b)?|\b\d* ?(?:gpu|node)s?\b|[(),]"


def _rows(table: Table) -> Iterator[tuple[Row, Labels]]:
    """Those with a count, each with its cells that may tell it from others, and the title above it."""
    width = len(table.header.cells)
    labels = dict.fromkeys([*table.header.cells, "section"], "")
    spellings: Labels = {}  # the first of each label
    for row in table.body:
        title = " ".join(row.cells).strip()
        is_short = len(row.cells) < width
        if table.workers(row):
            if any(row.cells[width:]) or (is_short and not row.delimiter.strip(" ")):
                raise Unreadable(f"Line {row.line} has {len(row.cells)} cells, and the header {width}.")
            own = _labels(table, row).items()
            labels = labels | {name: spellings.setdefault(cell.lower().rstrip("."), cell) for name, cell in own}
            yield row, labels
        elif not (is_short or row.delimiter == " " or re.search(WORDY, row.text)) and any(
            map(PLAIN_NUMBER.fullmatch, row.cells)
        ):
            raise Unreadable(f"Line {row.line} has a number but no clear worker count: “{printable(row.text, 60)}”.")
        elif is_name(title):
            labels = labels | {"section": title}


def _labels(table: Table, row: Row) -> Labels:
    labels = {"gpu type ": ""}
    for at, (name, cell) in enumerate(zip(table.header.cells, row.cells, strict=False)):
        role = headers.role(name)
        has_letters = re.search(r"(?i)(?!(?<=\d)e[+\d])[a-z]", cell)  # but an exponent's
        if headers.measure(name) or (role == "identity" and not cell):
            continue  # a blank is merged with the cell above, whose label stays
        if has_letters or role == "gpu":
            labels["gpu type "] = gpu_type(cell) or labels["gpu type "]
        if at == table.counter or (has_letters and gpu_type(cell)):  # what is left of "2 GPUs (DDP)"
            cell = " ".join(re.sub(COUNTING, " ", cell).split()) if has_letters else ""
        labels[name] = cell
    return labels


def _numbers(table: Table, row: Row, workers: int) -> Numbers:
    """A cell that holds no number is left out, as if the table did not say."""
    overruled = BATCHES if table.roles.keys() & BATCHES else ()
    numbers = {role: size for role, size in table.numbers.items() if role not in overruled}
    for role in table.roles.keys() & SIZES:
        cell = row.cell(table.roles[role])
        with suppress(Unreadable):
            size = count(cell) if "x" in cell[:-1] else amount(cell, row.line)
            if size and size < 1e15:
                numbers[role] = size
    named = re.search(ALL_SHARE, row.text)
    numbers["sharing"] = math.prod(numbers.get(role, 1) for role in SHARING)
    if named and not table.roles.keys() & SHARING:
        numbers["sharing"] = int(named[1] or workers)
    numbers["nodes"] = table.count(row, "nodes") or workers / (table.count(row, "per node") or math.inf)
    in_cell = re.match(r"(\d{1,5}) ?(?:nodes?|[x×] ?\d{1,2}\b)", row.cell(table.counter))  # as in 2x4
    numbers["nodes"] = numbers["nodes"] or (int(in_cell[1]) if in_cell else 0)
    if table.counted == "processes":  # each may train a model of its own
        numbers["weak"] = 1
    return numbers


def _runs(table: Table, column: Column, per: str) -> tuple[Runs, str]:
    """The runs, and what was measured of them."""
    plain = " ; ".join(cell for row in table.body for cell in row.cells if PLAIN_NUMBER.fullmatch(cell))
    mark = column_mark([(row.line, row.cell(column.at)) for row, _ in _rows(table)], plain)
    runs = []
    meanings = set()
    for row, labels in _rows(table):
        cell = row.cell(column.at)
        value = None if re.search(NOT_MEASURED, " ".join(row.cells)) else amount(cell, row.line, mark)
        if value is None:
            continue
        meaning = headers.measure(column.header, unit_of(cell) or column.unit)
        if not meaning or not 1e-12 < value < 1e15:
            raise Unreadable(f"On line {row.line}, “{printable(cell, 40)}” is not a time or a rate.")
        workers = table.workers(row)
        numbers = _numbers(table, row, workers)
        quantity, per_s = _in_all(meaning, meaning.per_s(value), numbers)
        if quantity == "samples":
            per_s *= {"worker": workers, "node": numbers["nodes"], "": 1}[meaning.per or per]
        elif quantity != "epoch" and "pipeline parallel" in table.roles and not table.roles.keys() & WHOLE_STEP:
            raise Unreadable("A pipeline's step holds several micro-batches. Add a column global_batch, or samples/s.")
        if not per_s:
            raise Unreadable(f"“{column.title}” is for each node, but no column counts the nodes.")
        meanings.add((quantity, ":" in cell))  # 35:20 may be hours or minutes, so it compares only with its kind
        source = table.across[column.at - 1] if table.across else row
        runs.append(TimedRun(source.line, workers, per_s, numbers, labels | {table.header.cells[column.at]: ""}))
    if len(meanings) > 1:
        raise Unreadable(f"The column “{column.title}” mixes units that cannot be compared.")
    sizes = {(run.workers, run.numbers["nodes"]) for run in runs}
    if len(dict(sizes)) < len(sizes) and not table.roles.keys() & {"total", "per node"}:
        raise Unreadable("Its GPU count may be for each node or for all. Name it gpus_per_node or total_gpus.")
    if len(dict(sizes)) < 2:
        raise Unreadable(f"The table on line {table.header.line} {ONE_COUNT}.")
    return runs, meanings.pop()[0]


def _in_all(meaning: headers.Measure, per_s: float, numbers: Numbers) -> tuple[str, float]:
    """The quantity and its rate, where other columns give a run's length or an epoch's."""
    if meaning.is_total and numbers.keys() & {"steps", "epochs"} == {"steps"}:
        return "step", per_s * numbers["steps"]
    if meaning.is_total:
        per_s *= numbers.get("epochs", 1)
    if meaning.quantity == "epoch" and "samples" in numbers:
        return "samples", per_s * numbers["samples"]
    return meaning.quantity, per_s


def _series(table: Table, column: Column) -> dict[str, Series]:
    is_total = re.search("(?i)total|global|aggregate", column.title)
    per = "" if is_total else headers.whose(words(table.measure))
    runs, quantity = _runs(table, column, per)
    may_number = runs[2:] and all(run.workers == at for at, run in enumerate(runs, 1))
    if may_number and re.fullmatch("gpu|rank|device|card", table.counted) and runs[1].per_s < 1.3 * runs[0].per_s:
        raise Unreadable(f"Line {table.header.line} may number the GPUs, or count them. If it counts, name it gpus.")
    return series.find(
        runs,
        quantity,
        column=column.title,
        may_count_loaders=table.counted in ("workers", "num workers"),
        may_be_per_gpu=column.meaning.quantity == "samples" and not (is_total or per or column.meaning.per),
    )


def _check_agreement(own: Series, their: Series) -> None:
    """A rate that grows while the epoch stays as long is for one GPU, or of ranks that all read the same samples."""
    ours = own.speedup
    theirs = own.workers == their.workers and their.speedup
    if ours and theirs and not 1 / DISAGREE < theirs / ours < DISAGREE:
        raise Unreadable(
            f"Its columns disagree: “{own.column}” gives a speed-up of {times(ours)}, and "
            f"“{their.column}” of {times(theirs)}. Choose one with `column`."
        )


def _in_table(table: Table, wanted: str | None, title: str) -> Iterator[Series]:
    chosen = columns.chosen(table, wanted)
    for column_name, (best, *others) in chosen.items():
        checks = []
        for other in others:
            with suppress(Unreadable):
                checks.append(_series(table, other))
        for name, each in _series(table, best).items():
            for check in checks:
                _check_agreement(each, check.get(name, each))
            each.name = printable(", ".join(filter(None, [title, column_name if len(chosen) > 1 else "", name])))
            yield each


def _evidence(table: Table, wanted: str | None, title: str) -> Iterator[Evidence]:
    described = list(_in_table(table, wanted, title))
    rows: dict[object, Row] = {row.line: row for row in table.across or filter(table.workers, table.body)}
    left_out = [row for row in rows.values() if not any(row.line in each.runs for each in described)]
    lines: Facts = {"left out": min(left_out, default=None)}
    for each in described:
        lines[f"caption {each.name}"] = table.caption
        lines[f"header {each.name}"] = table.header
        lines[f"first {each.name}"] = rows[each.runs[0]]
        lines[f"last {each.name}"] = rows[each.runs[-1]]
    facts = series.facts(described) | {"rows": len(rows), "rows_left_out": len(left_out)}
    quotes = {topic: quoted(*line[:2]) for topic, line in lines.items() if line}
    yield Evidence(kind="timings", facts=facts, quotes=quotes)


def read(tables: list[Table], wanted: str | None) -> Iterator[Evidence]:
    """One for each table of timings. Of several, each is named by its title, if that is its own."""
    timed = list(filter(columns.candidates, tables))
    titles = Counter(table.title for table in timed)
    for table in timed:
        title = table.title if table.title and titles[table.title] == 1 else f"the table on line {table.header.line}"
        yield from attempt(_evidence, table, wanted, title if timed[1:] else "")
