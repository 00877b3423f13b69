"""Splits a table as people type, paste or export it, and reads the numbers in its cells."""

import csv
import math
import re
from collections.abc import Iterator
from functools import lru_cache

from scalelab.answers.harmless import printable
from scalelab.explain.files import Unreadable
from scalelab.explain.record import Line

NUMBER = re.compile(
    r"(?:\d{1,3}(?:[ '’_]\d{3})+(?!\d)(?:[.,]\d+)?|\d(?:[\d.,]*\d)?|[.,]\d+)(?:[eE][+-]?\d{1,2}(?!\d))?"
)
PRODUCT = r"(\d{1,5}) ?(?:nodes? ?)?[x×*] ?(\d{1,3})(?= ?gpu| |$)"
WHOLE = r"(\d{1,3}(?:[ ,.'’]\d{3}){1,2}|\d{1,7})(?:[.,]0{1,2})?(?: ?[x×(].*| ?[a-z]{2}.*| [a-z]\d.*)?$"
COUNT = rf"{PRODUCT}|(?!.*(?:each|per\b))(?:(?:|.*?\(|\D+ )(\d{{1,7}}) ?[x×]? ?gpus?\b|(?!\d+ ?node){WHOLE})"
COUNT_OF_NODES = f"{PRODUCT}|{WHOLE}"
DECORATION = r"""[*`]|^\s*=?["']|["']\s*$"""
# What a cell is turned into before its numbers are read. A lower-case m is minutes.
REWRITES = {
    r"\s*(?:±|\+/?-).*|\s+[(\[].*|^[~≈+]\s*|^#.*": "",  # a remark. "#DIV/0!" is a spreadsheet's way to say none
    r"^(?:(\d+):(?=\d\d:))?(\d+):(\d\d?(?:[.,]\d+)?)$": r"0\1h \2m \3s",
    r"(?<=\d) ?[kK](?![A-Za-z])": "e3",
    r"(?<=\d) ?M(?![A-Za-z])": "e6",
    r"(?<=\d) ?B(?![A-Za-z])": "e9",
}
# By decimal mark, the numbers that show it. "1,234" and "1.234" do not.
SHOWN_BY = {
    ".": r"\d+(?:,\d{3}){2,}|(?![1-9]\d{0,2}(?:\.\d{3})+$).*\.[^,]*",
    ",": r"\d+(?:\.\d{3}){2,}|(?![1-9]\d{0,2}(?:,\d{3})+$).*,[^.]*",
}
SECONDS = {"ns": 1e-9, "us": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
SPELLINGS = {
    r"micro ?sec(?:ond)?s?|usecs?": "us",
    r"milli ?sec(?:ond)?s?|msecs?|millis": "ms",
    r"sec(?:ond)?s?": "s",
    r"min(?:ute)?s?": "m",
    r"hours?|hrs?": "h",
    r"days?": "d",
    r"[fs]ps": "samples per s",
    r"[tw]ps": "tokens per s",
}
# The part of a GPU's name that tells it from others.
GPU_TYPE = (
    r"(?i:(?<![a-z\d.])|(?<=\dx)|(?<=[rg]tx))"
    r"((?i:[ahvp][1-9]00|g?[bh]200|a[2-6]000|a[134]0g?|l40?s?|t4|[kp][48]0|mi\d{3}x?|titan ?(?:xp?|v|rtx)?)"
    r"|[1-5]0[6-9]0(?i: ?ti)?)s?(?![A-Za-z\d]|[.,]\d)"
)
# Signs of a sentence. They only ever keep a line from being read.
SENTENCE = re.compile(
    r"(?i)(?<![\w/.-])(?:the(?! model:)|is|are|was|were|be|been|i|we|my|our|you|but|why|than|that|this|if|so|or|because"
    r"|not|never|only|just|about|maybe|\w+(?:ful|al|ab|ib|sad|ugh)ly|\w+n['’]t|(?:sh|w|c)ould|will|might|must|can|ha[sd]|have"
    r"|hop(?:e[sd]?|ing)|expect\w*|wish|want\w*|goal|target|claim\w*|says?|g[eo]ts?|g[ia]ves?|needs?|takes?|reach\w*)(?![\w/-])"
    r"|\w[?!](?:\s|$)"
)
# Lines of nvidia-smi, NCCL and the like, which are full of numbers that are no timings.
FOREIGN = (
    r"NCCL (?:INFO|WARN)|Pwr:Usage|Bus-Id|W */ *\d+W|[0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2}\.\d|Process name|D\\D"
    r"|pciBusID|GPU\d+\s+(?:X|GPU\d|NV\d|P[IXH][XB]|SYS|NODE)\b|utilization\.gpu|#.* sm |busbw|Self CPU"
    r"| Pid +\d+ on |^\s*[GC]PU\s+0\s|\btime\.time\(|=\w+\):$"
)


def split(line: str, delimiter: str) -> list[str]:
    if not delimiter.strip(" "):
        cells = re.split(f"{delimiter}+", line.strip())
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [" ".join(re.sub(DECORATION, "", cell).split()) for cell in cells]


def printed_tables(header: str, row: str, text: str) -> Iterator[tuple[Line, list[tuple[Line, re.Match[str]]]]]:
    """A program's own, each as its header and its rows. One ends at the first line with words that is no row."""
    for top in re.finditer(header, text):
        first = text.count("\n", 0, top.start()) + 1
        rows = []
        for number, line in enumerate(text[top.end() :].split("\n", 2000)[1:2000], first + 1):
            cells = re.fullmatch(row, line[:1000])
            if cells:
                rows.append(((number, line), cells))
            elif re.search(r"\w", line):
                break
        yield (first, top[0]), rows


@lru_cache(4096)
def words(text: str) -> str:
    """Lower-case words with single spaces, "per" for a slash, and time units in their short form."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text).lower().replace("/", " per ").replace("#", " num ")
    text = " ".join(re.findall(r"[^\W\d_]+", text))
    for spelling, short in SPELLINGS.items():
        text = re.sub(rf"\b(?:{spelling})\b", short, text)
    return text


def gpu_type(text: str) -> str:
    """Such as "A100" or "1080TI", if the text names one."""
    return next((name.upper().replace(" ", "") for name in re.findall(GPU_TYPE, text)), "")


def count(cell: str, of_nodes: bool = False) -> int:
    """The workers in a cell such as "8", "1,024", "4.0", "2 x 8", "2× V100" or "2 nodes (16 GPUs)", or 0."""
    cell = re.sub(r"^(?:single|one)\b", "1", cell[:100].lower())
    if re.match(GPU_TYPE, cell) or SENTENCE.search(cell.partition("(")[0]):
        return 0
    if re.fullmatch(r"\d(?:\.\d+)?e\+?0?\d", cell):
        return int(float(cell))
    factors = re.match(COUNT_OF_NODES if of_nodes else COUNT, cell)
    return math.prod(int(re.sub(r"\D", "", factor)) for factor in factors.groups() if factor) if factors else 0


def decimal_mark(text: str) -> str:
    """ "." or ",", if any number in the text shows which it is."""
    return next(
        (mark for number in NUMBER.findall(text) for mark in SHOWN_BY if re.fullmatch(SHOWN_BY[mark], number)), ""
    )


def column_mark(cells: list[tuple[int, str]], table_text: str = "") -> str:
    """The decimal mark for a column of (line, cell). Refuses to guess where the guess would change a ratio."""
    mark = decimal_mark(" ; ".join([*(cell for _, cell in cells), table_text]))
    numbers = [(line, number) for line, cell in cells for number in NUMBER.findall(cell)[:1]]
    plain = [to_float(number, ".", line) for line, number in numbers if not re.search("[.,]", number)]
    # Beside 950, nobody means 1,800 as 1.8; beside 2, nobody means 1.250 as 1250.
    for line, number in numbers:
        if plain and not mark and ("." if max(plain) >= 100 else ",") in number:
            raise Unreadable(f"On line {line}, “{number}” may be a fraction or thousands. Write it without doubt.")
    return mark or "."


def to_float(number: str, mark: str, line: int) -> float:
    digits = re.sub(r"[ '’_]", "", number)
    if not re.fullmatch(rf"(?:\d*|\d{{1,3}}(?:[^\d{mark}eE]\d{{3}})+)(?:[{mark}]\d+)?(?:[eE][+-]?\d+)?", digits):
        raise Unreadable(f"On line {line}, “{printable(number, 30)}” does not fit the other numbers' decimal mark.")
    return float(re.sub(rf"(?![{mark}])[.,]", "", digits).replace(",", "."))


def _plain(cell: str) -> str:
    for pattern, plain in REWRITES.items():
        cell = re.sub(pattern, plain, cell)
    return cell


def unit_of(cell: str) -> str:
    """A cell's own, which for a time such as 1:02:03 or 1h 30m is "s"."""
    _, *units = NUMBER.split(_plain(cell))
    return "s" if len(units) > 1 else words("".join(units))


def amount(cell: str, line: int, mark: str = "") -> float | None:
    """A cell's value, in its own unit. None if it has no number."""
    plain = _plain(cell)
    values = [to_float(number, mark or decimal_mark(cell) or ".", line) for number in NUMBER.findall(plain)]
    lead, *units = map(words, NUMBER.split(plain))
    if len(values) > 1 and SECONDS.keys() >= set(units) and not lead:
        return sum(value * SECONDS[unit] for value, unit in zip(values, units, strict=True))
    if values and (values[1:] or lead or re.search("(?<![eE])[-−<>%]", plain)):
        raise Unreadable(f"On line {line}, “{printable(cell, 40)}” is not one positive number.")
    return max(values, default=None)
