"""The grammar of typed lines, which docs/explain.md gives in full. A line matches it whole, or is not read."""

import re

from msgspec import Struct

from scalelab.explain.cells import GPU_TYPE, SENTENCE
from scalelab.explain.headers import WORK
from scalelab.explain.record import Numbers
from scalelab.explain.units import PER, SPEED, TIME, VALUE, Speed

MARKUP = r"^\s*(?:[-*+•]|#+|\d\.)\s+|[*`]|[\s.:]+$"
NAME = r"[\w.+-]+(?: [\w.+-]+){0,2}"
TITLE = rf"\s*(?:#+ {NAME}|\**{NAME}\**:\**)\s*"
NO_NAME = rf"(?i)\b(?:per|each|batch|bs|gpus?|nodes?|ideal|projected|estimated?)\b|{SPEED}"
GPUS = rf"(?: ?x? ?gpus?|(?: ?x ?| )(?:nvidia |tesla |[rg]tx ?)*{GPU_TYPE}(?:[ -]\d+ ?gb)?(?: gpus?)?)"
COUNT = (
    rf"(?i)(?:(?P<nodes>[1-9]\d{{0,3}})(?: nodes?)? ?x ?|(?P<each>[1-9]\d{{0,3}}) nodes? with )?"
    rf"(?:(?P<count>[1-9]\d{{0,4}})|one|single)(?:{GPUS}|(?P<machines> nodes?))(?(each) each)"
)
TIMING = (
    rf"(?i): ?[~≈]?(?:(?P<time>(?:{VALUE} ?{TIME} ?){{1,3}}|\d+:\d\d:\d\d)(?P<of>{PER}{WORK})?"
    rf"|(?P<rate>{VALUE}) ?(?P<unit>{SPEED}))(?=,| ?\(|$)"
)
# What each item sets, with N for its number. One without a number sets it to 1, which says only that it did not change.
ITEMS = {
    "worker batch": r"batch N per (?:gpu|device)|per.gpu batch N|batch per (?:gpu|device) N|weak scaling",
    "global batch": r"(?:global|total) batch N|strong scaling",
    "batch": "batch N",
    "weak": "weak scaling",
    "shared": r"(?:with )?(?:tensor|model) parallel(?:ism)?",
}
MEASURE = (
    rf"(?:(?:throughput|rates|numbers)(?: below| above)?(?: is| are)?|{SPEED})?"
    r"(?:(?:^| )per (?:gpu|device|node))?"
    rf"|{WORK} time|time(?:{PER}| for \d+ ){WORK}"
)


class TypedLine(Struct):
    """With no count, it is a caption: it holds for the runs or the table below it."""

    workers: int = 0
    unit: str = ""  # "gpus" or "machines"
    nodes: int = 1
    name: str = ""
    numbers: Numbers = {}
    measure: str = ""  # as a table's header would say it
    speed: Speed | None = None


def is_name(text: str) -> bool:
    return bool(re.fullmatch(NAME, text)) and not (SENTENCE.search(text) or re.search(NO_NAME, text))


def read(line: str) -> TypedLine | None:
    text = " ".join(re.sub(MARKUP, "", line[:300]).replace("×", "x").split())
    said = TypedLine()
    count = re.match(COUNT, text)
    if count:
        said.nodes = int(count["nodes"] or count["each"] or 1)
        said.workers = int(count["count"] or 1) * said.nodes
        said.unit = "machines" if count["machines"] else "gpus"
        text = text[count.end() :]
        timing = re.search(TIMING, text)
        if timing:
            said.speed = Speed("", timing["time"] or timing["rate"], timing["of"] or timing["unit"] or "")
            text = text.replace(timing[0], "", 1)
    for item in filter(None, re.split(r", | ?[()]", text)):
        form = re.sub(r"(?: ?[:=] ?| )[1-9]\d{0,6}", " N", re.sub(r"batch size|\bbs\b", "batch", item.lower()))
        sizes = {role: int(re.sub(r"\D", "", item) or 1) for role in ITEMS if re.fullmatch(ITEMS[role], form)}
        if sizes:
            said.numbers |= sizes
        elif said.unit == "gpus" and re.fullmatch(r"(?i)[1-9]\d{0,3} nodes?", item):
            said.nodes = int(item.split()[0])
        elif re.fullmatch(MEASURE, item, re.I):
            said.measure += f" {item}"
        elif is_name(item) and (f"({item})" in text if count else re.fullmatch(TITLE, line)):
            said.name = item
        else:
            return None
    return said if count or text else None
