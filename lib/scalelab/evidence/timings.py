"""Reads a table of timings by worker count. Where a header can mean two things, both readings are kept."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from itertools import product, zip_longest
from typing import Any, NamedTuple

from scalelab.evidence import headers
from scalelab.evidence.cells import Row, amount, column_mark, decimal_mark, splits
from scalelab.evidence.files import Unreadable
from scalelab.evidence.record import Evidence, printable

MOST_BYTES, HEADER_WITHIN_ROWS = 2**20, 40
COUNT = re.compile(  # such as "8", "1,024", "4.0", "2 x 8", "4 GPUs" or "2× V100"
    r"(?:(\d{1,5}) ?(?:nodes? ?)?[x×*] ?(?=\d{1,2}(?: |$)))?"
    r"(\d{1,3}(?:[ ,.'’]\d{3}){1,2}|\d{1,7})(?:[.,]0{1,2})?(?: ?[x×].*| ?\(?[A-Za-z]{2}.*| [A-Z]\d.*)?"
)
PREFERENCE = ("samples", "epoch", "step", "time")
SUMMARY = re.compile(r"(?:total|sum|mean|average|avg|median|note|source)\b|#", re.IGNORECASE)


class Run(NamedTuple):
    row: Row
    workers: int
    per_s: float  # of whatever the column measures
    numbers: dict[str, float]  # batch sizes and the like, by role


def _count(cell: str) -> int | None:
    if not (found := COUNT.fullmatch(re.sub(r"^(?:single|one)\b", "1", cell, flags=re.IGNORECASE))):
        return None
    return int(found[1] or 1) * int(re.sub(r"\D", "", found[2])) or None


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _transposed(rows: list[Row]) -> list[Row]:
    """For a table with a column for each worker count."""
    for at, row in enumerate(rows[:HEADER_WITHIN_ROWS]):
        counts = [cell for cell in row.cells if _count(cell)]
        named = all(re.search("gpu", cell, re.IGNORECASE) for cell in counts)
        if len(counts) > 1 and (named or any(headers.role(cell) in ("gpus", "workers", "total") for cell in row.cells)):
            columns = [
                list(each) for each in zip_longest(*(each.cells for each in rows[at:]), fillvalue="") if any(each)
            ]
            columns[0][0] = "gpus"
            return [Row(row.line, " | ".join(cells), cells) for cells in columns]
    return []


def read(text: str) -> Evidence | None:
    """None if nothing in the text looks like such a table."""
    lacking = ""
    for turn, (delimiter, rows) in product((list, _transposed), list(splits(text))):
        table = turn(rows)
        for at, header in enumerate(table[:HEADER_WITHIN_ROWS]):
            body = [row for row in table[at + 1 :] if row.cells != header.cells]
            roles = _roles(header, body)
            if not {"total", "gpus", "workers", "nodes"} & roles.keys() or len(header.cells) < 2:
                continue
            if (column := _measure_column(header, body, roles)) is None:
                lacking = lacking or f"Line {header.line} names no step time, it/s, samples/s or epoch time"
                continue
            return _evidence(header, body, roles, column, delimiter)
    if lacking:
        raise Unreadable(f"It looks like a timing table. {lacking}. Use a header such as seconds_per_step.")
    return None


def _roles(header: Row, body: list[Row]) -> dict[str, int]:
    roles: dict[str, int] = {}
    for column, name in enumerate(header.cells[:200]):
        role = headers.role(name[:200])
        if role in ("gpus", "workers", "total", "nodes") and not any(_count(_cell(row, column)) for row in body[:20]):
            continue  # such as a GPU's name
        roles.setdefault(role, column)
    if "gpus" not in roles:  # a column such as "Setup", whose cells say "2 GPUs"
        for column in range(min(len(header.cells), 200)):
            cells = [_cell(row, column) for row in body[:2]]
            if not _count(header.cells[column]) and cells and all(_count(c) and "gpu" in c.lower() for c in cells):
                roles["gpus"] = column
    return roles


def _measure_column(header: Row, body: list[Row], roles: dict[str, int]) -> int | None:
    found = []
    for column, name in enumerate(header.cells[:200]):
        cell = next((cell for row in body if re.match(r"[~≈+-]? ?[.,]?\d", cell := _cell(row, column))), None)
        if cell is None or headers.role(name) not in ("", "setting") or column == roles.get("gpus"):
            continue
        try:
            unit = (amount(cell, decimal_mark([cell]) or ".", 0) or (0, ""))[1]
        except Unreadable:
            unit = ""
        if meaning := headers.measure(name, unit.strip(":")):
            found.append((PREFERENCE.index(meaning.quantity), meaning.per_worker, column))
    return min(found)[2] if found else None


def _workers(body: list[Row], roles: dict[str, int]) -> Callable[[Row], int | None]:
    def of(role: str) -> Callable[[Row], int | None]:
        return lambda row: _count(_cell(row, roles[role]))

    if "total" in roles:
        return of("total")
    if "nodes" in roles and "per node" in roles:
        return lambda row: (of("nodes")(row) or 0) * (of("per node")(row) or 0) or None
    role = next(role for role in ("gpus", "workers", "nodes") if role in roles)
    if "nodes" in roles and role != "nodes":
        pairs = {(of("nodes")(row), of(role)(row)) for row in body if of(role)(row)}
        if len({gpus for _, gpus in pairs}) < len(pairs):
            raise Unreadable("Its GPU count may be for each node or for all. Name it gpus_per_node or total_gpus.")
    return of(role)


def _runs(
    header: Row, body: list[Row], roles: dict[str, int], column: int, delimiter: str
) -> tuple[list[Run], Any, list[Row]]:
    workers_of, runs, left_out, meanings = _workers(body, roles), [], [], set()
    body = [row for row in body if not SUMMARY.match(next(cell for cell in row.cells if cell))]
    counted = [row for row in body if workers_of(row)]
    table_mark = decimal_mark([cell for row in counted for cell in row.cells if re.fullmatch(r"[\d.,]+", cell)])
    mark = column_mark([(row.line, _cell(row, column)) for row in counted], table_mark, delimiter)
    for row in body:
        if not (workers := workers_of(row)):
            if re.match(r"\d", _cell(row, column)) and len(row.cells) >= len(header.cells) and delimiter != " ":
                raise Unreadable(f"Line {row.line} has a timing but no worker count: “{printable(row.text, 60)}”.")
            continue
        if any(row.cells[len(header.cells) :]) or (len(row.cells) < len(header.cells) and delimiter.strip(" ") == ""):
            raise Unreadable(f"Line {row.line} has {len(row.cells)} cells, and the header {len(header.cells)}.")
        if (found := amount(_cell(row, column), mark, row.line)) is None:
            left_out.append(row)
            continue
        meaning = headers.measure(header.cells[column], found[1].strip(":"))
        if not meaning or not 1e-12 < found[0] < 1e15:
            raise Unreadable(f"On line {row.line}, “{printable(_cell(row, column), 40)}” is not a time or a rate.")
        meanings.add((meaning.quantity, found[1] == ":"))
        per_s = found[0] / meaning.unit_s if meaning.is_rate else 1 / (found[0] * meaning.unit_s)
        runs.append(Run(row, workers, per_s * (workers if meaning.per_worker else 1), _numbers(row, roles)))
    if len(meanings) > 1:
        raise Unreadable(f"The column “{printable(header.cells[column], 40)}” mixes units that cannot be compared.")
    if len({run.workers for run in runs}) < 2:
        raise Unreadable("It is a timing table, but has timings for fewer than two worker counts.")
    return runs, meanings.pop()[0], left_out


def _numbers(row: Row, roles: dict[str, int]) -> dict[str, float]:
    numbers = {}
    for role in {"global batch", "worker batch", "batch", "accumulation"} & roles.keys():
        if not re.fullmatch(r"[\d ,.'’]+", cell := _cell(row, roles[role])) or not (count := _count(cell)):
            raise Unreadable(f"On line {row.line}, the {role} “{printable(cell, 40)}” is not a whole number.")
        numbers[role] = float(count)
    if "speed-up" in roles and (said := re.match(r"\d{1,6}(?:[.,]\d+)?", _cell(row, roles["speed-up"]))):
        numbers["speed-up"] = float(said[0].replace(",", "."))
    return numbers


def _series(runs: list[Run], header: Row, column: int) -> dict[str, list[Run]]:
    """Rows with the same worker count are repeats, unless a column of words or a setting tells them apart."""
    keys = []
    for at, name in enumerate(header.cells[:200]):
        role, seen = headers.role(name), defaultdict(set)
        for run in runs:
            seen[run.workers].add(_cell(run.row, at))
        in_words = any(re.match(r"[^\W\d]", cell) for cells in seen.values() for cell in cells)
        tells = "batch" in role or role in ("accumulation", "setting", "workers") or (in_words and role != "repeat")
        if at != column and tells and any(len(cells) > 1 for cells in seen.values()):
            keys.append(at)
    series = defaultdict(list)
    for run in runs:
        cells = [(header.cells[at], _cell(run.row, at)) for at in keys]
        series[printable(", ".join(f"{n} {c}" if c[:1].isdigit() else c for n, c in cells if c), 80)].append(run)
    least = min(run.workers for run in runs)
    firsts = [[run for run in each if run.workers == least] for each in series.values()]
    shared = next(each for each in firsts if each) if sum(map(bool, firsts)) == 1 else []  # one baseline for all
    whole = {name: each if any(r.workers == least for r in each) else shared + each for name, each in series.items()}
    return {name: each for name, each in whole.items() if len({run.workers for run in each}) > 1}


def _readings(quantity: str, roles: dict[str, int]) -> dict[str, Callable[[Run], float]]:
    """For each thing that the headers may mean, the samples in one unit of what was measured."""
    if quantity in ("samples", "epoch"):
        return {"": lambda run: 1}
    ways: dict[str, Callable[[Run], float]]
    if "global batch" in roles:
        ways = {"": lambda run: run.numbers["global batch"]}
    elif "worker batch" in roles:
        ways = {"": lambda run: run.numbers["worker batch"] * run.workers}
    elif "batch" in roles:
        ways = {
            "the batch is global": lambda run: run.numbers["batch"],
            "the batch is per GPU": lambda run: run.numbers["batch"] * run.workers,
        }
    else:
        ways = {"the global batch is fixed": lambda run: 1, "the batch per GPU is fixed": lambda run: run.workers}
    if "accumulation" in roles and "global batch" not in roles:
        ways = {
            " and ".join(filter(None, [name, f"a step is {'one micro-batch' if micro else 'one update'}"])): (
                lambda run, way=way, micro=micro: way(run) * (1 if micro else run.numbers["accumulation"])  # type: ignore[misc]
            )
            for name, way in ways.items()
            for micro in (False, True)
        }
    if quantity == "time":
        per_step = {" and ".join(filter(None, ["the time is per step", name])): way for name, way in ways.items()}
        return {"the time is for an epoch": lambda run: 1} | per_step
    return ways


def _evidence(header: Row, body: list[Row], roles: dict[str, int], column: int, delimiter: str) -> Evidence:
    runs, quantity, left_out = _runs(header, body, roles, column, delimiter)
    described, quotes = [], {"header": (header.line, printable(header.text))}
    for name, own in _series(runs, header, column).items():
        by_count: dict[int, list[Run]] = defaultdict(list)
        for run in sorted(own, key=lambda run: run.workers):
            by_count[run.workers].append(run)
        curves: dict[tuple[float, ...], str] = {}
        for meaning, size in _readings(quantity, roles).items():
            rates = [1 / statistics.fmean(1 / (run.per_s * size(run)) for run in each) for each in by_count.values()]
            curves.setdefault(tuple(float(f"{rate / rates[0]:.9g}") for rate in rates), meaning)
        counts, (first, *_, last) = list(by_count), by_count.values()
        speedup = next(iter(curves))[-1] if len({curve[-1] for curve in curves}) == 1 else None
        described.append(
            {
                "name": name,
                "workers": counts,
                "speedup": speedup,
                "efficiency": speedup and speedup * counts[0] / counts[-1],
                "readings": [{"if": meaning, "speedups": list(curve)} for curve, meaning in curves.items()],
                "steps_per_s_ratio": last[0].per_s / first[0].per_s if quantity == "step" else None,
                "stated_speedup": last[0].numbers.get("speed-up"),
            }
        )
        quotes |= {
            f"{end} {name}": (run.row.line, printable(run.row.text))
            for end, run in [("first", first[0]), ("last", last[0])]
        }
    if not described:
        raise Unreadable("It is a timing table, but no two rows differ in the worker count alone.")
    if left_out:
        quotes["left out"] = left_out[0].line, printable(left_out[0].text)
    only = described[0] if len(described) == 1 else {}
    facts = {
        "speedup": only.get("speedup"),
        "efficiency": only.get("efficiency"),
        "rows": len(runs),
        "rows_left_out": len(left_out),
        "measure": quantity,
        "series": described,
    }
    return Evidence(kind="timings", facts=facts, quotes=quotes, details={"has_batch": "batch" in roles})
