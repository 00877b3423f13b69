"""What the header of a timing table's column means. A label in a log is read as a header."""

import re
from functools import lru_cache
from typing import NamedTuple

from scalelab.explain.cells import SECONDS, words

WORKER = r"(?:gpu|device|card|rank|worker|process|proc|replica|tpu|core|accelerator)"
NODE = r"(?:node|host|machine|server)"
STEP = r"(?:it|its|iters?|iterations?|steps?|batch|batches|minibatch|updates?)"
SAMPLE = (
    r"(?:samples?|images?|imgs?|im|examples?|tokens?|toks?|seqs?|sequences?|sentences?|frames?|words?|items?|clips?)"
)
TIME = rf"(?:{'|'.join(SECONDS)})"
WORK = rf"(?:{SAMPLE}|{STEP}|epochs?)"
A_TIME = r"time\b|duration|elapsed|latency"
TYPE_LETTER = r"\b[A-Za-z]\d+\b"  # the H of H100 is no hour
NUM = r"(?:(?:n|num|no|nr|number|total|of) )*"
EACH = rf"\b(?:per|each) (?:single )?(?:(?P<worker>{WORKER})|(?P<node>{NODE}))\b"

NOT_THE_WHOLE = (
    r"\b(?:std|stdev|stddev|dev|err|error|data|load\w*|comm\w*|forward|backward|fwd|bwd|wait\w*|cost|params?|parameters"
    r"|optimi[sz]er|optim|all ?reduce|(?<!no )sync|[kmg]i?b|bandwidth|overhead|idle|queue\w*|eta|remaining"
    r"|left|ideal\w*|linear|perfect|expected|theor\w*|target|projected|predicted|warm ?ups?|first|start ?up"
    r"|init\w*|setup|compile time|compilation|checkpoint|ckpt|sav(?:e|ed|ing)|delta|diff|difference|gain|speed ?up"
    r"|efficiency)\b"
)
# What counts only if the table has nothing else.
ASIDE = (
    r"\b(?:val|valid\w*|eval\w*|test\w*|infer\w*|peak|max\w*|best|worst|p(?![a-z])|compute|cpu|\w*flops?)\b"
    r"|^m\b(?! per)"  # "min", as a range's end
)
# The words of a header that say what was measured. The others name a series.
PLAIN = re.compile(
    rf"{WORKER}s?|{NODE}|{WORK}|{TIME}|\w*time|duration|elapsed|latency|throughput|speed|rate"
    r"|per|each|for|in|of|an?|one|the|total|global|overall|aggregate|wall|clock|avg|average|mean|median|measured|actual"
    r"|observed|real|achieved|train|training|steady|state|[hms]{2}|k"
)

PREFERENCE = ("samples", "epoch", "step", "time")  # of the quantities. "time" does not say of what


class Measure(NamedTuple):
    """A column's values, times `unit_s` if they are times or over it if they are rates, are per second."""

    quantity: str
    is_rate: bool
    unit_s: float
    per: str = ""  # "worker" or "node", if a rate of samples is not the whole job's
    is_total: bool = False  # of a whole run, whose length another column may give

    def per_s(self, value: float) -> float:
        return value / self.unit_s if self.is_rate else 1 / (value * self.unit_s)


# The first that matches names a column. Words such as "number of" may stand before it.
ROLES = {
    "per node": rf"n?{WORKER}(?:e?s)? {NUM}per {NODE}",
    "total": rf"total {NUM}{WORKER}(?:e?s)?|{WORKER}(?:e?s)? (?:in )?total|world ?size|world|nodes x gpus",
    "gpu": "^(?:gpu|card|device)",  # it may also name the GPU, as in 3,090, or number it
    "gpus": r"n?(?:gpu|device|card|tpu|accelerator)s?(?: (?:count|num|used|n|number))?",
    "workers": rf"n?{WORKER}(?:e?s)?(?: count| num)?|n|count|qty|quantity",
    "nodes": rf"n?{NODE}s?(?: count| num| number)?",
    "accumulation": r".*\b(?:accum\w*|grad acc|gas)\b.*",
    "global batch": r"(?:global|total|effective|overall) (?:train )?(?:(?:mini ?)?batch ?(?:size)?|bs|bsz)|gbs"
    r"|(?:batch ?(?:size)?|bs) (?:global|total|effective)|samples per step",
    "worker batch": rf"(?:(?:per )?{WORKER}|local|micro) ?(?:train )?(?:batch ?(?:size)?|bs|bsz)|mbs"
    rf"|(?:(?:mini ?|micro ?)?batch ?(?:size)?|bs|bsz) (?:(?:per|each) {WORKER}|local)",
    "batch": r"(?:train )?(?:mini ?)?batch ?(?:size)?|bs|bsz",
    "tensor parallel": r"(?:tp|mp|tensor(?: model)?(?: parallel\w*)?|model parallel\w*)(?: size| degree)?",
    "context parallel": r"(?:cp|sp|(?:context|sequence) parallel\w*)(?: size| degree)?",
    "pipeline parallel": r"(?:pp|pipeline(?: model)?(?: parallel\w*| stages)?)(?: size| degree)?",
    "steps": r"(?:max )?(?:steps|iters|iterations|batches)",
    "epochs": r"epochs",
    "counter": r"epoch|step|iter|iteration",
    "samples": r"(?:data ?set|data|problem) size|(?:train(?:ing)? )?(?:samples|images|examples)(?: per epoch)?",
    "speed-up": r"speed ?up(?: x)?",
    "repeat": r"(?:run|seed|trial|repeat|rep|try|id|num|date|timestamp|notes?|comments?|remarks?)(?: (?:id|num|no))?",
    # Rows that differ in one of these did other work, or on other hardware.
    "identity": r"(?:gpu|device|card|accelerator) (?:type|model|name|kind)|hardware|hw|model(?: name| size)?|arch\w*"
    r"|precision|dtype|amp|data ?set|framework|resolution|(?:image|input|hidden) size|num layers"
    r"|seq(?:uence)? ?len\w*",
    "setting": r".*\b(?:threads?|loader|dataloader|seq|length|resolution|lr)\b.*",
}
BATCHES = ("global batch", "worker batch", "batch")
COUNTS = ("total", "gpus", "workers", "gpu", "nodes")
SHARING = ("tensor parallel", "context parallel", "pipeline parallel")  # so many workers share one batch


@lru_cache(4096)
def role(header: str) -> str:
    """A remark in brackets is tried too without: "GPUs (A100)" counts GPUs, and "Batch (global)" says more."""
    header = re.sub(r"(?i)^(?:(?:config|summary|h?params|trainer)[./])+", "", header)  # as trackers export them
    text = words(header[:200])
    says_more = re.search(EACH + "|node|global|total|local", text) or measure(re.sub(r"(?i)gpu\(s\)", "", header))
    texts = [text] if says_more else [text, words(header[:200].partition("(")[0])]
    return next((name for text in texts for name in ROLES if re.fullmatch(f"{NUM}(?:{ROLES[name]})", text)), "")


def series_name(header: str) -> str:
    """What is left of "ResNet-50 (img/s)" without the measure."""
    parts = re.split(r"[\s_/()\[\],:]+", re.sub(r"(?<=[a-z]{2})(?=Time|Per|Sec)", " ", header[:200]))
    own = [part for part in parts if re.search(r"\d|^A$", part) or not all(map(PLAIN.fullmatch, words(part).split()))]
    return " ".join(own)


def whose(text: str) -> str:
    """Of words such as "per GPU": "worker" or "node"."""
    each = re.search(EACH, text)
    return (each.lastgroup or "") if each else ""


@lru_cache(4096)
def measure(header: str, unit: str = "") -> Measure | None:
    """From a header and a cell's own unit, which wins."""
    text = f"{unit}; {words(re.sub(TYPE_LETTER, '', header[:200]))}"
    if re.search(r"(?<!per )\bgpu [sh]\b", text):  # GPU-hours are no time
        return None
    per = whose(text)
    text = re.sub(f" ?{EACH}", "", text)
    unit = text.partition(";")[0]
    time_per_work = re.search(rf"\b({TIME}) (?:per |an? )?({WORK})\b(?! time)", text)
    if time_per_work:
        return Measure(_quantity(time_per_work[2]), False, SECONDS.get(unit) or SECONDS[time_per_work[1]], per)
    rate = re.search(rf"(\w+) per ({TIME})\b|^(?!.*(?:{A_TIME}| per )).*\b({SAMPLE}) s\b", text)
    if rate:
        fits = re.fullmatch(f".* per .*|{SAMPLE}|", unit)
        return Measure(_quantity(rate[1] or rate[3]), True, SECONDS[rate[2] or "s"], per) if fits else None
    units = re.findall(rf"\b{TIME}\b", text if re.search(f"{A_TIME}|epoch", text) else re.sub(r" m\b", "", text))
    if unit not in ("", *SECONDS) or not (units or re.search(f"{A_TIME}|throughput", text)):
        return None
    if "throughput" in text and not units:
        return Measure("samples", True, 1, per)
    unit_s = SECONDS[unit or ["s", *units][-1]]
    work = re.search(rf"\b(?:per|for) ({SAMPLE})\b|\b({STEP}|epoch)s?(?:time)?\b|latency(?!.*epoch)", text)
    if work:
        return Measure(_quantity(work[1] or work[2] or "step"), False, unit_s)
    # A total in milliseconds is more likely the sum of a step's parts than a whole run.
    is_total = bool(re.search(r"^(?!.*;.*\b[mun]s\b).*\b(?:total|train|training)\b", text))
    return Measure("epoch" if is_total else "time", False, unit_s, is_total=is_total)


def _quantity(noun: str) -> str:
    return "step" if re.fullmatch(STEP, noun) else "epoch" if noun.startswith("epoch") else "samples"
