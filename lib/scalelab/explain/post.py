"""Quotes the timings that stand in lines which were not read, and asks for them as typed lines."""

import re

from scalelab.explain.cells import GPU_TYPE
from scalelab.explain.record import Evidence, quoted
from scalelab.explain.units import SPEED, TIME
from scalelab.results.findings import Finding

# These only choose what is quoted.
A_TIME = rf"(?:\d ?{TIME}|\d:\d\d|\b(?:an|one|two|three|four|five|ten|half) (?:hour|minute|second)s?)\b"
A_RUN = rf"gpu|\bcards?\b|\bnodes?\b|\bepochs?\b|\bsteps?\b|\biter|\bbatch|\bprocess(?:es)?\b|{GPU_TYPE}"
TIMING = (
    rf"(?i)\d ?k? ?{SPEED}|{SPEED}\W{{0,3}}\d|^(?=.*{A_TIME})(?=.*(?:{A_RUN}))(?!.*(?:nccl|error|%.*%|\d\d:\d\d:\d\d))"
    r"|^(?=.*(?:throughput|rates?|numbers|figures|/s\b).*\b(?:per|each) (?:gpu|device|card|node))"
    r"|^(?=.*\b(?:is|are|we|i)\b).*(?:batch.{0,16} per (?:gpu|device)|tensor parallel|weak scaling)"
    r"|^\W*\d+ ?gpus?[:,;].*\d"
)
MOST_QUOTES = 8
FORM = (
    "Fill in these lines with what you measured, add them to the file, and explain it again. "
    "“Global batch 128”, “900 samples/s” and “12 min per epoch” will do too.\n"
    "Batch __ per GPU\n1 GPU: __ s per step\n__ GPUs: __ s per step"
)


def note(post: Evidence, number: int, text: str) -> None:
    """Of a line that was not read."""
    timing = len(post.quotes) < MOST_QUOTES and re.search(TIMING, text[:2000])
    if timing:
        start = timing.start() - 100
        post.quotes[str(number)] = quoted(number, f"…{text[start:]}" if start > 0 else text)


def finding(post: Evidence, has_series: bool) -> Finding:
    if has_series:
        message = "These lines were not read, because they are no program's output, table or typed line."
        remedy = "If they matter, retype them, as in “4 GPUs: 0.8 s per step” or “Throughput per GPU”."
        return post.finding("rows-left-out", "warning", message, remedy, *post.quotes)
    message = "No speed-up can be given yet. Timings are not read from sentences, or from lines of an unknown form."
    return post.finding("needs-numbers", "warning", message, FORM, *post.quotes)
