"""What the header of a timing table's column means."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from scalelab.explain.cells import SECONDS, words

WORKER = r"(?:gpu|device|card|rank|worker|process|proc|replica|tpu|core|accelerator)"
STEP = r"(?:it|its|iters?|iterations?|steps?|batch|batches|minibatch|updates?)"
SAMPLE = (
    r"(?:samples?|images?|imgs?|im|examples?|tokens?|toks?|seqs?|sequences?|sentences?|frames?|words?|items?|clips?)"
)
TIME = rf"(?:{'|'.join(SECONDS)})"
NUM = r"(?:(?:n|num|no|nr|number|total|of) )*"
EACH = rf"\b(?:per|each) {WORKER}\b"

NOT_THE_WHOLE = (
    r"\b(?:std|stdev|dev|err|error|data|load\w*|comm\w*|forward|backward|fwd|bwd|eval|val|wait|cost|params?|parameters"
    r"|optim\w*|all ?reduce|sync|gpu [sh]|[kmg]i?b|bandwidth)\b"
)

Quantity = Literal["samples", "epoch", "step", "time"]  # "time" does not say of what


class Measure(NamedTuple):
    """A column's values, times `unit_s` if they are times or over it if they are rates, are per second."""

    quantity: Quantity
    is_rate: bool
    unit_s: float
    per_worker: bool = False
    is_total: bool = False  # of a whole run, whose length another column may give


# The first that matches names a column.
ROLES = {
    "per node": rf"{NUM}n?{WORKER}(?:e?s)? per (?:node|host|machine)",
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
    "steps": rf"{NUM}(?:max )?(?:steps|iters|iterations|batches)",
    "epochs": rf"{NUM}epochs",
    "speed-up": r"speed ?up(?: x)?",
    "repeat": r"(?:run|seed|trial|repeat|rep|try|id|num|date|timestamp|notes?|comments?|remarks?)(?: (?:id|num|no))?",
    "setting": r".*\b(?:threads?|loader|dataloader|seq|length|resolution|lr)\b.*",
}


@lru_cache(4096)
def role(header: str) -> str:
    """A remark in brackets is tried too without: "GPUs (A100)" counts GPUs, and "Batch (global)" says more."""
    texts = words(header[:200]), words(header[:200].partition("(")[0])
    plain = (
        texts[:1]
        if re.search(EACH + "|node|global|total|local", texts[0]) or measure(re.sub(r"(?i)gpu\(s\)", "", header))
        else texts
    )
    return next((name for text in plain for name, pattern in ROLES.items() if re.fullmatch(pattern, text)), "")


def _quantity(noun: str) -> Quantity:
    return "step" if re.fullmatch(STEP, noun) else "epoch" if noun.startswith("epoch") else "samples"


@lru_cache(4096)
def measure(header: str, unit: str = "") -> Measure | None:
    """From a header and a cell's own unit, which wins."""
    if re.search(NOT_THE_WHOLE, text := words(header[:200])):
        return None
    per_worker = bool(re.search(EACH, f"{text} {unit}"))
    text, unit = (" ".join(re.sub(EACH, "", each).split()) for each in (text, unit))
    names_a_time = re.search(r"time\b|\b(?:duration|elapsed|latency)\b", text)
    for source in (unit, text):
        if found := re.search(rf"\b({TIME}) (?:per )?({SAMPLE}|{STEP}|epochs?)\b", source):
            return Measure(_quantity(found[2]), False, SECONDS.get(unit) or SECONDS[found[1]], per_worker)
        found = re.search(rf"(\w+) per ({TIME})\b", source)
        if found := found or (None if names_a_time or " per " in source else re.search(rf"\b({SAMPLE}) (s)\b", source)):
            fits = source is unit or not unit or re.fullmatch(SAMPLE, unit)
            return Measure(_quantity(found[1]), True, SECONDS[found[2]], per_worker) if fits else None
    own = [word for word in text.split() if word in SECONDS and (names_a_time or word != "m" or "epoch" in text)]
    if unit and unit not in SECONDS:
        return None
    if re.search(r"\b(?:throughput|fps|sps|wps|tps)\b", text) and not unit and not own:
        return Measure("samples", True, 1, per_worker)
    if not (unit or own or names_a_time):
        return None
    unit_s = SECONDS[unit or (own[-1] if own else "s")]
    if found := re.search(rf"\b(?:per|for) ({SAMPLE})\b", text) or re.search(rf"\b({STEP}|epoch)s?(?:time)?\b", text):
        return Measure(_quantity(found[1]), False, unit_s)
    if "latency" in text:
        return Measure("step", False, unit_s)
    # A total in milliseconds is more likely the sum of a step's parts than a whole run.
    whole = re.search(r"\b(?:total|train|training)\b", text) and SECONDS[own[-1] if own else "s"] >= 1
    return Measure("epoch" if whole else "time", False, unit_s, is_total=bool(whole))
