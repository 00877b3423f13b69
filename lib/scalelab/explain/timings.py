"""Finds the tables of timings by worker count in a text, and reads their rows."""

import re
from collections.abc import Callable
from itertools import product, zip_longest
from typing import NamedTuple

from scalelab.explain import headers, series
from scalelab.explain.cells import Row, amount, column_mark, count, decimal_mark, splits, words
from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Line, printable
from scalelab.explain.series import Run

MOST_BYTES, HEADER_WITHIN_ROWS, MOST_COLUMNS = 2**20, 40, 200
COUNTS = ("total", "gpus", "workers", "nodes")
PREFERENCE = ("samples", "epoch", "step", "time")
SUMMARY = re.compile(r"(?:total|sum|mean|average|avg|median|note|source)\b|#", re.IGNORECASE)


class Table(NamedTuple):
    header: Row
    body: list[Row]
    roles: dict[str, int]
    measures: list[int]  # the columns with timings, the best first


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _transposed(rows: list[Row]) -> list[Row]:
    """For a table with a column for each worker count."""
    for at, row in enumerate(rows[:HEADER_WITHIN_ROWS]):
        counts = [cell for cell in row.cells[:MOST_COLUMNS] if count(cell)]
        named = all("gpu" in cell.lower() for cell in counts) or any(headers.role(c) in COUNTS for c in row.cells[:2])
        if len(counts) > 1 and named:
            across = zip_longest(*(each.cells[:MOST_COLUMNS] for each in rows[at : at + MOST_COLUMNS]), fillvalue="")
            columns = [list(each) for each in across if any(each)]
            columns[0][0] = "gpus"
            return [Row(row.line, " | ".join(cells), cells) for cells in columns]
    return []


def read(text: str) -> Evidence | None:
    """None if nothing in the text looks like such a table."""
    lacking = 0
    for on_its_side, (delimiter, rows) in product((False, True), list(splits(text))):
        rows = _transposed(rows) if on_its_side else rows
        for at, header in enumerate(rows[:HEADER_WITHIN_ROWS]):
            if (first := _table(header, rows[at + 1 : at + 21])) and first.measures:
                return _evidence(_tables(rows[at:]), delimiter)
            lacking = lacking or (header.line if first else 0)
    if lacking:
        raise Unreadable(
            f"It looks like a timing table. Line {lacking} names no step time, it/s, samples/s or epoch time. "
            "Use a header such as seconds_per_step."
        )
    return None


def _tables(rows: list[Row]) -> list[Table]:
    """A new one begins at each further header. A header that only repeats, as at a page break, begins none."""
    parts = [[rows[0]]]
    for row in rows[1:]:
        names_counts = len(row.cells) > 1 and any(headers.role(cell) in COUNTS for cell in row.cells[:MOST_COLUMNS])
        if row.cells == parts[-1][0].cells or (names_counts and not any(map(count, row.cells))):
            parts.append([])
        parts[-1].append(row)
    tables: list[Table] = []
    for header, *body in parts:
        if (table := _table(header, body)) and table.measures:
            same = tables and tables[-1].header.cells == header.cells
            workers = _workers(table)
            if same and not set(map(workers, table.body)) & set(map(workers, tables[-1].body)) - {None}:
                tables[-1].body.extend(table.body)
            else:
                tables.append(table)
    return tables


def _table(header: Row, body: list[Row]) -> Table | None:
    if not 2 <= len(header.cells) <= MOST_COLUMNS:
        return None
    if all(len(row.cells) == len(header.cells) + 1 and row.cells[0] == str(at) for at, row in enumerate(body)):
        body = [row._replace(cells=row.cells[1:]) for row in body]  # the index of a printed DataFrame
    roles: dict[str, int] = {}
    for column, name in enumerate(header.cells):
        role = headers.role(name)
        if role not in COUNTS or any(
            count(_cell(row, column), role == "nodes") for row in body[:20]
        ):  # or a GPU's name
            roles.setdefault(role, column)
    for column, name in enumerate(header.cells):  # a column such as "Setup", whose cells say "2 GPUs"
        cells = [_cell(row, column) for row in body[:2]]
        if not count(name) and cells and all(count(cell) and "gpu" in cell.lower() for cell in cells):
            roles.setdefault("gpus", column)
    return Table(header, body, roles, _measures(header, body, roles)) if roles.keys() & COUNTS else None


def _measures(header: Row, body: list[Row], roles: dict[str, int]) -> list[int]:
    found = []
    for column, name in enumerate(header.cells):
        cell = next((cell for row in body if re.match(r"[~≈+-]? ?[.,]?\d", cell := _cell(row, column))), None)
        if cell is None or headers.role(name) not in ("", "setting") or column == roles.get("gpus"):
            continue
        try:
            unit = (amount(cell, decimal_mark([cell]) or ".", 0) or (0, ""))[1]
        except Unreadable:
            unit = ""
        if meaning := headers.measure(name, unit.strip(":")):
            found.append((PREFERENCE.index(meaning.quantity), meaning.per_worker, column))
    return [column for *_, column in sorted(found)]


def _workers(table: Table) -> Callable[[Row], int | None]:
    def of(role: str) -> Callable[[Row], int | None]:
        return lambda row: count(_cell(row, table.roles[role]), role == "nodes")

    if (role := next(role for role in COUNTS if role in table.roles)) == "total" or "nodes" not in table.roles:
        return of(role)
    if "per node" in table.roles:
        return lambda row: (of("nodes")(row) or 0) * (of("per node")(row) or 0) or None
    pairs = {(of("nodes")(row), of(role)(row)) for row in table.body if of(role)(row)}
    if len({gpus for _, gpus in pairs}) < len(pairs):
        raise Unreadable("Its GPU count may be for each node or for all. Name it gpus_per_node or total_gpus.")
    return of(role)


def _runs(table: Table, delimiter: str) -> tuple[list[Run], str, list[Row]]:
    """The runs, what was measured of them, and the rows without a timing."""
    header, column, workers_of = table.header, table.measures[0], _workers(table)
    body = [row for row in table.body if not SUMMARY.match(next((cell for cell in row.cells if cell), ""))]
    counted = [row for row in body if workers_of(row)]
    table_mark = decimal_mark([cell for row in counted for cell in row.cells if re.fullmatch(r"[\d.,]+", cell)])
    mark = column_mark([(row.line, _cell(row, column)) for row in counted], table_mark, delimiter)
    runs, left_out, meanings = [], [], set()
    for row in body:
        if not (workers := workers_of(row)):
            if re.match(r"\d", _cell(row, column)) and len(row.cells) >= len(header.cells) and delimiter != " ":
                raise Unreadable(
                    f"Line {row.line} has a timing but no clear worker count: “{printable(row.text, 60)}”."
                )
            continue
        if any(row.cells[len(header.cells) :]) or (len(row.cells) < len(header.cells) and not delimiter.strip(" ")):
            raise Unreadable(f"Line {row.line} has {len(row.cells)} cells, and the header {len(header.cells)}.")
        if (found := amount(_cell(row, column), mark, row.line)) is None:
            left_out.append(row)
            continue
        meaning = headers.measure(header.cells[column], found[1].strip(":"))
        if not meaning or not 1e-12 < found[0] < 1e15:
            raise Unreadable(f"On line {row.line}, “{printable(_cell(row, column), 40)}” is not a time or a rate.")
        quantity = meaning.quantity
        if meaning.is_total and table.roles.keys() & {"steps", "epochs"}:
            quantity = "epoch" if "epochs" in table.roles else "step"
        meanings.add((quantity, found[1] == ":"))
        per_s = found[0] / meaning.unit_s if meaning.is_rate else 1 / (found[0] * meaning.unit_s)
        if meaning.is_total:
            per_s *= _whole(row, table, f"{quantity}s")
        numbers = _numbers(row, table, with_batch=quantity in ("step", "time"))
        runs.append(Run(row, workers, per_s * (workers if meaning.per_worker else 1), numbers, _labels(row, table)))
    if len(meanings) > 1:
        raise Unreadable(f"The column “{printable(header.cells[column], 40)}” mixes units that cannot be compared.")
    if len({run.workers for run in runs}) < 2:
        raise Unreadable(f"The table on line {header.line} has timings for fewer than two worker counts.")
    return runs, meanings.pop()[0], left_out


def _whole(row: Row, table: Table, role: str) -> float:
    """A batch size or the like. It is 1 if there is no such column, or an accumulation is left blank."""
    if role not in table.roles or ((cell := _cell(row, table.roles[role])) in "-–" and role == "accumulation"):
        return 1
    found = count(cell) if re.fullmatch(r"[\d ,.'’x×*]+", cell) else (amount(cell, ".", row.line) or (0, ""))[0]
    if not found or not 1 <= found < 1e15:
        raise Unreadable(f"On line {row.line}, the {role} “{printable(cell, 40)}” is not a whole number.")
    return found


def _numbers(row: Row, table: Table, with_batch: bool) -> dict[str, float]:
    batches = [role for role in ("global batch", "worker batch", "batch") if role in table.roles]
    numbers = {role: _whole(row, table, role) for role in (*batches[:1], "accumulation") if with_batch}
    if "speed-up" in table.roles and (said := re.match(r"\d{1,6}(?:[.,]\d+)?", _cell(row, table.roles["speed-up"]))):
        numbers["speed-up"] = float(said[0].replace(",", "."))
    return numbers


def _labels(row: Row, table: Table) -> dict[str, str]:
    labels = {name: _cell(row, at) for at, name in enumerate(table.header.cells) if at not in table.measures}
    if "gpus" in table.roles:  # what the cell says beside the count, as in "2 GPUs (DDP)"
        name = table.header.cells[table.roles["gpus"]]
        counting = r"(?i)\b(?:\d+|single|one) ?[x×]? ?(?:\d+ ?)?(?:gpus?\b|nodes?\b)?|[(),.]"
        labels[name] = " ".join(re.sub(counting, " ", labels[name]).split())
    return labels


def _evidence(tables: list[Table], delimiter: str) -> Evidence:
    described, rows, left_out = [], 0, list[Row]()
    quotes: dict[str, Line] = {}
    for table in tables:
        runs, quantity, empty = _runs(table, delimiter)
        groups = series.group(runs)
        used = {id(run) for each in groups.values() for run in each}
        rows, left_out = rows + len(runs), left_out + empty + [run.row for run in runs if id(run) not in used]
        for name, own in groups.items():
            name = ", ".join(filter(None, [f"the table on line {table.header.line}" if len(tables) > 1 else "", name]))
            column = printable(table.header.cells[table.measures[0]], 40)
            described.append(series.describe(own, quantity, table.roles) | {"name": name, "column": column})
            counter = next(role for role in COUNTS if role in table.roles)
            if words(table.header.cells[table.roles[counter]]) == "num workers":
                described[-1]["may_count_loaders"] = True
            ends = [pick(own, key=lambda run: run.workers).row for pick in (min, max)]
            for topic, row in zip(("header", "first", "last"), (table.header, *ends), strict=True):
                quotes[f"{topic} {name}"] = row.line, printable(row.text)
    if not described:
        raise Unreadable("It is a timing table, but no two rows differ in the worker count alone.")
    if left_out:
        quotes["left out"] = left_out[0].line, printable(left_out[0].text)
    only = described[0] if len(described) == 1 else {}
    facts = {"speedup": only.get("speedup"), "efficiency": only.get("efficiency"), "rows": rows}
    facts |= {"rows_left_out": len(left_out), "series": described}
    return Evidence(kind="timings", facts=facts, quotes=quotes)
