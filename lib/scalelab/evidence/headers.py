"""What the header of a timing table's column means."""

import re
from typing import Literal, NamedTuple

from scalelab.evidence.cells import SECONDS, words

WORKER = r"(?:gpu|device|card|rank|worker|process|proc|replica|tpu|core|accelerator)"
STEP = r"(?:it|its|iters?|iterations?|steps?|batch|batches|minibatch|updates?)"
SAMPLE = (
    r"(?:samples?|images?|imgs?|im|examples?|tokens?|toks?|seqs?|sequences?|sentences?|frames?|words?|items?|clips?)"
)
TIME = rf"(?:{'|'.join(SECONDS)})"
NUM = r"(?:(?:n|num|no|nr|number|total|of) )*"
EACH = rf"\b(?:per|each) {WORKER}\b"

Quantity = Literal["samples", "epoch", "step", "time"]  # "time" does not say of what


class Measure(NamedTuple):
    """A column's values, times `unit_s` if they are times or over it if they are rates, are per second."""

    quantity: Quantity
    is_rate: bool
    unit_s: float
    per_worker: bool


# The first that matches names a column.
ROLES = {
    "per node": rf"{NUM}{WORKER}(?:e?s)? per (?:node|host|machine)",
    "total": rf"total {NUM}{WORKER}(?:e?s)?|{WORKER}(?:e?s)? total|world ?size|world",
    "gpus": rf"{NUM}n?(?:gpu|device|card|tpu|accelerator)s?(?: (?:count|num|used|n|number))?",
    "workers": rf"{NUM}n?{WORKER}(?:e?s)?(?: count)?|n",
    "nodes": rf"{NUM}n?(?:node|host|machine)s?(?: count)?",
    "accumulation": r".*\b(?:accum\w*|grad acc|gas)\b.*",
    "global batch": r"(?:global|total|effective|overall) (?:train )?(?:(?:mini ?)?batch ?(?:size)?|bs|bsz)|gbs"
    r"|(?:batch ?(?:size)?|bs) (?:global|total|effective)|samples per step",
    "worker batch": rf"(?:(?:per )?{WORKER}|local|micro) ?(?:train )?(?:batch ?(?:size)?|bs|bsz)|mbs"
    rf"|(?:(?:mini ?)?batch ?(?:size)?|bs|bsz) (?:(?:per|each) {WORKER}|local)",
    "batch": r"(?:train )?(?:mini ?)?batch ?(?:size)?|bs|bsz",
    "speed-up": r"speed ?up(?: x)?",
    "repeat": r"(?:run|seed|trial|repeat|rep|try|id|num|date|timestamp|notes?|comments?|remarks?)(?: (?:id|num|no))?",
    "setting": r".*\b(?:threads?|loader|dataloader|seq|length|resolution|lr)\b.*",
}


def role(header: str) -> str:
    text = words(header)
    return next((name for name, pattern in ROLES.items() if re.fullmatch(pattern, text)), "")


def measure(header: str, unit: str = "") -> Measure | None:
    """From a header and a cell's own unit, which wins."""
    text = words(header)
    if re.search(
        r"\b(?:std|stdev|dev|err|error|data|load\w*|comm\w*|forward|backward|fwd|bwd|eval|val|wait|cost)\b", text
    ):
        return None
    per_worker = bool(re.search(EACH, f"{text} {unit}"))
    text, unit = re.sub(EACH, "", text).strip(), re.sub(EACH, "", unit).strip()
    for source in (unit, text):
        rate = re.search(rf"\b(?:({SAMPLE})|({STEP})|epochs?) (?:per )?({TIME})\b", source)
        if rate and (" per " in rate[0] or (rate[1] and rate[3] == "s")):  # "step (s)" is a time; "samples_sec" is not
            return Measure("samples" if rate[1] else "step" if rate[2] else "epoch", True, SECONDS[rate[3]], per_worker)
        if found := re.search(rf"\b({TIME}) (?:per )?(?:({SAMPLE})|({STEP})|epochs?)\b", source):
            return Measure(
                "samples" if found[2] else "step" if found[3] else "epoch", False, SECONDS[found[1]], per_worker
            )
    own = [word for word in text.split() if word in SECONDS]
    if unit and unit not in SECONDS:
        return None
    if re.search(r"\b(?:throughput|fps|sps|wps|tps)\b", text) and not unit and not own:
        return Measure("samples", True, 1, per_worker)
    if not (unit or own or re.search(r"time\b|\b(?:duration|elapsed|latency)\b", text)):
        return None
    unit_s = SECONDS[unit or [*own, "s"][-2 if own else 0]]
    if re.search(rf"\b{STEP}(?:time)?\b|\blatency\b", text):
        return Measure("step", False, unit_s, False)
    whole = re.search(r"\b(?:epochs?(?:time)?|total|train|training)\b", text)
    return Measure("epoch" if whole else "time", False, unit_s, False)
