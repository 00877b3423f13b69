"""The numbers and units of a speed, as logs print them and people type them."""

import re
from typing import NamedTuple

from scalelab.explain import headers
from scalelab.explain.cells import amount, unit_of, words
from scalelab.explain.headers import SAMPLE, WORK

VALUE = r"(?:\d{1,3}(?:[ ,.'’]\d{3}){1,3}|\d{1,7})(?:[.,]\d+)?(?:e[+-]?\d\d?)?(?![.,:]?\d)(?: ?(?-i:[kKM])\b)?"
TIME = r"(?:milliseconds?|msecs?|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h)"
PER = r"(?: ?/ ?|[ _]?per[ _]?)"
EACH = rf"(?:{PER}(?:gpu|device|card|rank|process|worker))?"
SPEED = rf"(?>(?:{WORK}{EACH}{PER}{TIME}{EACH}|{TIME}{PER}{WORK}|[ftw]ps)\b)"
IN_DOUBT = r"[1-9]\d?,\d{3}(?: ?s[a-z]*)? ?"  # 1,250 may be 1.25


class Speed(NamedTuple):
    """As it is written. The label or the unit says what it is of."""

    label: str
    value: str
    unit: str

    def parsed(self, line: int) -> tuple[headers.Measure, float] | None:
        """What it measures, and how many of those there are in a second."""
        value = amount(self.value, line) or 0
        meaning = headers.measure(self.label, words(f"{unit_of(self.value)} {self.unit}"))
        return (meaning, meaning.per_s(value)) if meaning and 1e-9 < value < 1e12 else None

    @property
    def is_in_doubt(self) -> bool:
        """Thousands are likely of samples or milliseconds, and not of steps or seconds."""
        is_large = rf"\b(?:{SAMPLE}|ms|throughput)\b"
        return bool(re.fullmatch(IN_DOUBT, self.value) and not re.search(is_large, words(" ".join(self))))
