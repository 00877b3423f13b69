"""Finds the tables of timings by worker count in a text, each with its captions."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise, product, takewhile

from msgspec import Struct

from scalelab.explain import headers, typed
from scalelab.explain.cells import FOREIGN, SENTENCE, Row, Rows, card, count, splits, words
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import COUNTS
from scalelab.explain.record import Line

HEADER_WITHIN_ROWS, MOST_COLUMNS, MOST_GAP_ROWS, MOST_TABLES = 400, 200, 3, 100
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


Roles = dict[str, int]  # the column of each


class Table(Struct):
    header: Row
    body: Rows  # a row without a count may be the title of those below it
    roles: Roles
    delimiter: str
    across: Rows = []  # if it lies on its side, the real row of each column but the first
    captions: list[tuple[Line, typed.Typed]] = []  # the nearest first

    @property
    def counter(self) -> int:
        """The column that counts the workers."""
        return next(self.roles[role] for role in COUNTS if role in self.roles)

    @property
    def counted(self) -> str:
        return words(self.header.cells[self.counter])

    @property
    def measure(self) -> str:
        """What the captions add to the headers."""
        return " ".join(said.measure for _, said in self.captions)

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
    lines = text.split("\n")
    cuts = [at for at, line in enumerate(lines) if _is_foreign(line)]
    blocks = pairwise([-1, *cuts, len(lines)])
    found = (table for above, below in blocks for table in _in_block(lines[above + 1 : below], above + 2))
    tables = list(islice(found, MOST_TABLES + 1))
    if len(tables) > MOST_TABLES:
        raise Unreadable(f"It holds more than the limit of {MOST_TABLES} tables.")
    above = 0
    for table in tables:
        below = range(table.last, len(lines)) if len(tables) == 1 else []
        for at in (*reversed(range(above, table.header.line - 1)), *below):
            if "workers" in table.counted and re.search("(?i)loader.? workers", lines[at]):
                raise Unreadable(f"By line {at + 1}, it counts a DataLoader's workers, which is no scaling over GPUs.")
            said = typed.read(lines[at])
            if said and not said.workers:
                table.captions.append(((at + 1, lines[at]), said))
        for row in (table.header, *table.body, *table.across):
            lines[row.line - 1] = ""
        above = table.last
    return tables, "\n".join(lines)


def _is_foreign(line: str) -> bool:
    return len(line) > 4000 or bool(
        re.search(FOREIGN, line) or (re.search(BAR_OR_FENCE, line) and not SENTENCE.search(line))
    )


def _in_block(lines: list[str], first: int) -> Iterator[Table]:
    """Of the ways to split the lines, the one whose table begins first."""
    ways = list(splits(lines, first))
    done = 0
    while True:
        tried = [
            finder([row for row in rows if row.line > done], delimiter)
            for finder, (delimiter, rows) in product((_upright, _on_its_side), ways)
        ]
        table = min(filter(None, tried), key=lambda table: table.header.line, default=None)
        if not table:
            return
        yield table
        done = table.last


def _is_prose(row: Row, header: Row, delimiter: str) -> bool:
    """A row may have a remark, but then it fits the header and has a cell that is only a number."""
    fits = len(row.cells) == len(header.cells)
    has_number = delimiter != " " and any(map(PLAIN_NUMBER.fullmatch, row.cells))
    if not fits and not has_number and re.search(r"[a-z].*\d|\d.*[a-z]", row.text):
        return True
    if delimiter == "," and ", " not in header.text and re.match(CLAUSE, row.text):
        return True
    parts = row.cells if fits and delimiter != " " else [row.text]
    if fits and has_number:  # unless the comma of "gave 1,800" made that cell
        parts = re.findall(r"^[^,;|\t]*\d(?=,\d)|(?<=\d,)\d+ \S*/\S* .*", row.text) if delimiter == "," else []
    return any(re.search(WORDY, part) for part in parts)


def _below(header: Row, rows: Rows, delimiter: str) -> Iterator[Row]:
    return (row for row in rows if row.line > header.line and not _is_prose(row, header, delimiter))


def _upright(rows: Rows, delimiter: str) -> Table | None:
    for header in rows[:HEADER_WITHIN_ROWS]:
        signs = len(SENTENCE.findall(header.text))
        if not 2 <= len(header.cells) <= MOST_COLUMNS or signs > 1:
            continue
        if delimiter == " " and (signs or re.search(NO_HEADER, header.text)):
            continue
        first = list(islice(_below(header, rows, delimiter), 20))
        if first and first[0].cells[0] == "0" and len(first[0].cells) == len(header.cells) + 1:
            header.cells.insert(0, "")  # over the index of a printed DataFrame
        roles = _roles(header, first)
        if roles and (body := _body(header, _below(header, rows, delimiter), roles)):
            return Table(header, body, roles, delimiter)
    return None


def _body(header: Row, below: Iterator[Row], roles: Roles) -> Rows:
    body: Rows = []
    titles: Rows = []  # the rows without data since the last with
    for row in below:
        is_page_break = row.cells == header.cells and body and row.line == body[-1].line + 1
        if is_page_break or re.match(SUMMARY, row.text):
            continue
        is_header = set(map(headers.role, row.cells)) & set(COUNTS) and not any(map(count, row.cells))
        if (is_header and len(row.cells) > 1) or row.cells == header.cells or len(titles) > MOST_GAP_ROWS:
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
    if "workers" in roles and "gpus" in roles and re.fullmatch("(?i)gpu|card|device", header.cells[roles["gpus"]]):
        del roles["gpus"]  # it names the card, as in 3,090
    if len(body) > 1 and not re.search(r"(?i)\d\s*(?:gpu|[x×])|:", header.text):
        for column in range(len(header.cells)):  # such as "Setup", whose cells say "2 GPUs"
            if all(_counts_gpus(row.cell(column)) for row in body[:2]):
                roles.setdefault("gpus", column)
    return roles if roles.keys() & COUNTS and sum(map(_counts_gpus, header.cells)) < 2 else {}


def _counts_gpus(cell: str) -> bool:
    return bool(count(cell) and ("gpu" in cell.lower() or card(cell)))


def _on_its_side(rows: Rows, delimiter: str) -> Table | None:
    """For a table with a column for each worker count. The cells before those name a row."""
    for top in rows[:HEADER_WITHIN_ROWS]:
        columns = [column for column, cell in enumerate(top.cells[:MOST_COLUMNS]) if count(cell)]
        if len(columns) < 2 or _is_prose(top, top, delimiter) or ":" in top.text:
            continue
        start = columns[0]
        corner = " ".join(top.cells[:start])
        if not re.search(COUNTS_ACROSS, corner) and not all(_counts_gpus(top.cells[column]) for column in columns):
            continue
        alike = takewhile(lambda row: len(row.cells) == len(top.cells), _below(top, rows, delimiter))  # noqa: B023
        below = list(islice(alike, MOST_COLUMNS))
        if not below or _counts_gpus(below[0].cell(start)):
            continue
        header = top._replace(cells=["gpus", *(" ".join(row.cells[:start]).strip() for row in below)])
        body = [top._replace(cells=[row.cells[column] for row in (top, *below)]) for column in columns]
        caption = typed.Typed(measure=f"{corner} {top.cells[start].partition('(')[2]}")
        return Table(header, body, _roles(header._replace(text=""), body), delimiter, below, [(top.quote, caption)])
    return None
