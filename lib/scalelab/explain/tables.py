"""Finds the tables of timings by worker count in a text, each with its captions."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, filterfalse, groupby, islice, product, takewhile
from typing import NamedTuple

from msgspec import Struct

from scalelab.explain import headers, typed
from scalelab.explain.cells import FOREIGN, SENTENCE, count, gpu_type, split, words
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import COUNTS
from scalelab.explain.record import Line, Numbers

DELIMITERS = ("\t", "|", ";", ",", "  ", " ")
RULE_BAR = r"[│┃║]|\|\|(?=(?:[^|]+\|\|)*$)"  # as rich draws it, and as Jira marks a header
NO_RULE = r"[^\W_]|```|~~~"  # nor an empty row
HEADER_WITHIN_LINES = 400
MOST_COLUMNS = 200
MOST_GAP_ROWS = 3
BAR_OR_FENCE = r":\d\d\s*[<•]\s*[\d?]|^```|^~~~"
NO_HEADER = r"[a-zA-Z)]:(?: |$)|\||(?<!\S)[\d.,:]+(?!\S)"  # of words with single spaces between them
COUNTS_ACROSS = rf"(?i)^\W*{headers.NUM}n?(?:{headers.WORKER}(?:e?s)?|world.size)\W*$|\\ ?gpus"
# Several words before a number or after its unit, or a sentence's punctuation. Brackets may hold anything.
WORDY = SENTENCE.pattern + (
    r"|(?-i:^[^(]*?(?:[a-zA-Z]{2} [a-z]+ [a-z\d]|\d \S+ (?!x |per |with |w/|each)[a-z]|\S: |[:?]$|\D\.$"
    r"|\d (?!hours?|nodes?|days?)[a-z]{4,} \d|DEVICES=))"
)
CLAUSE = r'[^"]*[a-zA-Z] [^"]*, |[^"]* [^"]*[a-zA-Z], '  # several words before a comma and a space
SUMMARY = r"(?i)\W*(?:total|sum|mean|average|avg|median|note|source)\b(?!.?gpus)|#(?! ?gpus)"
PLAIN_NUMBER = re.compile(r"[\d.,:]+")


class Row(NamedTuple):
    line: int
    text: str
    delimiter: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


Rows = list[Row]
Roles = dict[str, int]  # the column of each


class Table(Struct):
    header: Row
    body: Rows  # a row without a count may be the title of those below it
    roles: Roles
    across: Rows = []  # if it lies on its side, the real row of each column but the first
    # From its captions:
    measure: str = ""  # what they add to the headers
    numbers: Numbers = {}
    title: str = ""
    caption: Line | None = None  # the nearest

    @property
    def counter(self) -> int:
        """The column that counts the workers."""
        return next(self.roles[role] for role in COUNTS if role in self.roles)

    @property
    def counted(self) -> str:
        return words(self.header.cells[self.counter])

    @property
    def last(self) -> int:
        return (self.across or self.body)[-1].line

    def count(self, row: Row, role: str) -> int:
        return count(row.cell(self.roles[role]), role == "nodes") if role in self.roles else 0

    def workers(self, row: Row) -> int:
        if self.roles.keys() & {"total", "nodes", "per node"} == {"nodes", "per node"}:
            return self.count(row, "nodes") * self.count(row, "per node")
        return next(self.count(row, role) for role in COUNTS if role in self.roles)


def find(text: str) -> tuple[list[Table], str]:
    """The tables in their order, and the text with their rows left empty."""
    lines = dict(enumerate(text.split("\n"), 1))
    kept = [(number, re.sub(RULE_BAR, "|", line)) for number, line in lines.items() if re.search(NO_RULE, line)]
    blocks = groupby(kept, _is_foreign)
    tables = [table for is_foreign, block in blocks if not is_foreign for table in _in_block(list(block))]
    above = 1
    for table in tables:
        below = range(len(lines), table.last, -1) if len(tables) == 1 else []
        for number in (*below, *range(above, table.header.line)):
            _add_caption(table, number, lines[number])
        lines |= {row.line: "" for row in (table.header, *table.body, *table.across)}
        above = table.last
    return tables, "\n".join(lines.values())


def _add_caption(table: Table, number: int, text: str) -> None:
    """The nearest comes last."""
    if "workers" in table.counted and re.search("(?i)loader.? workers", text):
        raise Unreadable(f"By line {number}, it counts a DataLoader's workers, which is no scaling over GPUs.")
    caption = typed.read(text)
    if caption and not caption.workers:
        table.measure = f"{caption.measure} {table.measure}"
        table.numbers = caption.numbers or table.numbers
        table.title = caption.name or table.title
        table.caption = number, text


def _is_foreign(line: Line) -> bool:
    text = line[1]
    return len(text) > 4000 or bool(
        re.search(FOREIGN, text) or (re.search(BAR_OR_FENCE, text) and not SENTENCE.search(text))
    )


def _in_block(lines: list[Line]) -> Iterator[Table]:
    """Each line is tried as a header, under each delimiter."""
    ways = [
        [Row(number, text, delimiter, split(text, delimiter)) for number, text in lines]
        for delimiter in DELIMITERS
        if any(delimiter in text for _, text in lines)
    ]
    start = lines[0][0]
    for at, finder, rows in product(range(len(lines)), (_upright, _on_its_side), ways):
        header = rows[at]
        if start <= header.line < start + HEADER_WITHIN_LINES and 1 < len(header.cells) <= MOST_COLUMNS:
            below = filterfalse(partial(_is_prose, header=header), rows[at + 1 :])
            table = finder(header, below)
            if table:
                yield table
                start = table.last + 1


def _is_prose(row: Row, header: Row) -> bool:
    """A row may have a remark, but then it fits the header and has a cell that is only a number."""
    fits = len(row.cells) == len(header.cells)
    has_cells = row.delimiter != " "
    has_number = has_cells and any(map(PLAIN_NUMBER.fullmatch, row.cells))
    if not fits and not has_number and re.search(r"[a-z].*\d|\d.*[a-z]", row.text):
        return True
    if row.delimiter == "," and ", " not in header.text and re.match(CLAUSE, row.text):
        return True
    parts = row.cells if fits and has_cells else [row.text]
    if fits and has_number:  # unless the comma of "gave 1,800" made that cell
        parts = re.findall(r"^[^,;|\t]*\d(?=,\d)|(?<=\d,)\d+ \S*/\S* .*", row.text) if row.delimiter == "," else []
    return any(re.search(WORDY, part) for part in parts)


def _upright(header: Row, below: Iterator[Row]) -> Table | None:
    signs = SENTENCE.findall(header.text)
    if signs[1:] or (header.delimiter == " " and (signs or re.search(NO_HEADER, header.text))):
        return None
    first = list(islice(below, 20))
    if first and first[0].cells[0] == "0" and len(first[0].cells) == len(header.cells) + 1:
        header.cells.insert(0, "")  # over the index of a printed DataFrame
    roles = _roles(header, first)
    body = _body(header, chain(first, below), roles) if roles else []
    return Table(header, body, roles) if body else None


def _body(header: Row, below: Iterator[Row], roles: Roles) -> Rows:
    body: Rows = []
    titles: Rows = []  # the rows without data since the last with
    for row in below:
        is_again = row.cells == header.cells
        if (is_again and body and row.line == body[-1].line + 1) or re.match(SUMMARY, row.text):
            continue
        is_header = set(map(headers.role, row.cells)) & set(COUNTS) and row.cells[1:] and not any(map(count, row.cells))
        if is_header or is_again or len(titles) > MOST_GAP_ROWS:
            break
        titles.append(row)
        has_number = len(row.cells) == len(header.cells) and re.search(r"\d", row.text)
        if has_number or any(count(row.cell(roles[role]), True) for role in roles.keys() & COUNTS):
            body += titles
            titles = []
    return body


def _roles(header: Row, body: Rows) -> Roles:
    """Nothing, if no column counts workers."""
    roles: Roles = {}
    for column, name in enumerate(header.cells):
        role = "" if re.search(r"^\W*\d|[:= ]\d+\W*$", name) else headers.role(name)
        if role not in COUNTS or any(count(row.cell(column), role == "nodes") for row in body):  # or a GPU's name
            roles.setdefault(role, column)
    if body[1:] and not re.search(r"(?i)\d\s*(?:gpu|[x×])|:", header.text):
        for column in range(len(header.cells)):  # such as "Setup", whose cells say "2 GPUs"
            if all(_counts_gpus(row.cell(column)) for row in body[:2]):
                roles.setdefault("gpus", column)
    return roles if roles.keys() & COUNTS and sum(map(_counts_gpus, header.cells)) < 2 else {}


def _counts_gpus(cell: str) -> bool:
    return bool(count(cell) and ("gpu" in cell.lower() or gpu_type(cell)))


def _on_its_side(top: Row, below: Iterator[Row]) -> Table | None:
    """For a table with a column for each worker count. The cells before those name a row."""
    columns = [column for column, cell in enumerate(top.cells) if count(cell)]
    if len(columns) < 2 or _is_prose(top, top) or ":" in top.text:
        return None
    start = columns[0]
    corner = " ".join(top.cells[:start])
    if not re.search(COUNTS_ACROSS, corner) and not all(_counts_gpus(top.cells[column]) for column in columns):
        return None
    across = list(takewhile(lambda row: len(row.cells) == len(top.cells), below))
    if not across or _counts_gpus(across[0].cell(start)):
        return None
    header = top._replace(cells=["gpus", *(" ".join(row.cells[:start]).strip() for row in across)])
    body = [top._replace(cells=[row.cells[column] for row in (top, *across)]) for column in columns]
    return Table(header, body, _roles(header, body), across, f"{corner} {top.cells[start].partition('(')[2]}")
