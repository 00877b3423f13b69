"""What GPU logs and screens say about how busy the GPUs are."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from scalelab.explain.gpu_log import BUSY_PCT
from scalelab.explain.record import Evidence, Facts, Findings, listed
from scalelab.results.findings import Finding, Severity
from scalelab.results.words import plural

LOW_PCT = 60
IDLE_SHARE = 0.05
DIPPING_SHARE = 0.2
FEWEST_DIPS = 4
FEWEST_BUSY = 20  # readings; fewer may be a start-up
MOMENT_READINGS = 2
IN_USE_MIB = 1000  # a desktop or a stray context takes less
QUERY = "nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 1"
LOG_IT = f"Log a minute of training with “{QUERY}”, and explain that."
DIAGNOSE = "“scalelab diagnose” shows by experiment which it is."
ONE_RANK_EACH = "If the job should use them, check that it starts a rank for each, and that each calls set_device()."
MOMENT = "One reading is a moment, and shows no speed."
# What is said of the GPUs in each state. A message has their `span` of utilisation, and the first one's course.
STATES: dict[str, tuple[str, Severity, str, str]] = {
    "held": (
        "idle-gpu",
        "warning",
        "idle at that moment, with memory in use. It may have been loading data, logging or saving. If it stays "
        f"so, the job may hang. {MOMENT}",
        LOG_IT,
    ),
    "left out": ("idle-gpu", "warning", f"idle at that moment, with no sign of memory in use. {MOMENT}", ONE_RANK_EACH),
    "no job": ("idle-gpu", "info", f"idle at that moment, with no sign of memory in use. {MOMENT}", LOG_IT),
    "low now": ("low-utilization", "warning", "at only {span}. " + MOMENT, LOG_IT),
    "busy now": (
        "busy-gpu",
        "info",
        "at {span}, which means only that some kernel ran. A rank that waits in NCCL shows 100% too. " + MOMENT,
        "“scalelab diagnose” shows what a step spends its time on.",
    ),
    "idle": ("idle-gpu", "warning", "idle, at a mean of {span}.", ONE_RANK_EACH),
    "swinging": (
        "utilization-swings",
        "warning",
        "utilisation swings. On {first}, it goes between {high_pct:.0f}% and {low_pct:.0f}%, with {dips:,} dips that "
        "take {low_share:.0%} of the time.",
        f"The GPU waits for the CPU: usually for data loading, or for checkpoints or evaluation. {DIAGNOSE}",
    ),
    "low": (
        "low-utilization",
        "warning",
        "utilisation is only {span} on average.",
        f"The batch may be too small, or data loading too slow. {DIAGNOSE}",
    ),
    "busy": ("busy-gpu", "info", "busy, at {span} on average. Waiting in an all-reduce counts as busy too.", ""),
}
States = dict[str, tuple[str, float]]  # each GPU's, with its utilisation


def _named(gpus: Iterable[str]) -> str:
    """Of names such as 0, or node1/0."""
    indices = defaultdict(list)
    for gpu in gpus:
        machine, _, index = gpu.rpartition("/")
        indices[machine and f" of machine “{machine}”"].append(index)
    return listed([f"{'GPUs' if len(own) > 1 else 'GPU'} {listed(own, 8)}{of}" for of, own in indices.items()], 4)


def _at_a_moment(pct: Facts, used_mib: Facts) -> States:
    idle = {gpu for gpu in pct if pct[gpu] < BUSY_PCT}
    unused = {gpu for gpu in idle if (used_mib.get(gpu) or 0) <= IN_USE_MIB}
    states = {gpu: "held" if gpu in idle else "low now" if pct[gpu] < LOW_PCT else "busy now" for gpu in pct}
    states |= dict.fromkeys(unused, "no job" if unused == pct.keys() else "left out")
    return {gpu: (state, pct[gpu]) for gpu, state in states.items()}


def _over_time(course: Any, mean_pct: float) -> tuple[str, float]:
    """A short job in a long log is busy for a small share of it, but then without a break."""
    active_pct = course["active_pct"]
    is_short_job = active_pct >= LOW_PCT and course["busy_share"] * course["readings"] >= FEWEST_BUSY
    if course["busy_share"] < IDLE_SHARE and not is_short_job:
        return "idle", mean_pct
    if course["low_share"] >= DIPPING_SHARE and course["dips"] >= FEWEST_DIPS:
        return "swinging", active_pct
    return "low" if active_pct < LOW_PCT else "busy", active_pct


def _findings(evidence: Evidence, states: States, topic: str) -> Findings:
    """A GPU's quote is under `topic` and its name."""
    for state, (name, severity, message, remedy) in STATES.items():
        pct = {gpu: value for gpu, (own, value) in states.items() if own == state}
        if pct:
            gpus = list(pct)[:4]
            span = " to ".join(dict.fromkeys(f"{end(pct.values()):.0f}%" for end in (min, max)))
            said = message.format(span=span, first=_named(gpus[:1]), **evidence.details.get(gpus[0], {}))
            yield evidence.finding(
                name, severity, f"{_named(pct)}: {said}", remedy, "first", *(topic + gpu for gpu in gpus)
            )


def screen(evidence: Evidence) -> Findings:
    pct = evidence.facts["utilization_pct"]
    known = {gpu: value for gpu, value in pct.items() if value is not None}
    yield from _findings(evidence, _at_a_moment(known, evidence.facts["memory_used_mib"]), "")
    unknown = sorted(pct.keys() - known)
    if unknown:
        message = f"{_named(unknown)}: the screen gives no utilisation, as under MIG."
        yield evidence.finding("cannot-tell", "info", message, "", unknown[0])


def gpu_log(evidence: Evidence) -> Findings:
    facts = evidence.facts
    means = facts["mean_utilization_pct"]
    if not means:
        lack = (
            f"its mean utilisation is {facts['overall_utilization_pct']:.0f}%, but nothing says which GPU a "
            "row is of, or a second header, clock or UUID shows that it mixes machines or runs"
            if facts["header"]
            else "it has no header to say which column is the utilisation, or which GPU a row is of"
        )
        message = f"We cannot tell how each GPU fared in {evidence.name}: {lack}."
        yield evidence.finding(
            "cannot-tell", "info", message, f"Log with “{QUERY}”, into a file for each machine and run.", "first"
        )
        return
    states = {gpu: _over_time(course, means[gpu]) for gpu, course in evidence.details.items()}
    is_a_moment = all(course["readings"] <= MOMENT_READINGS for course in evidence.details.values())
    yield from _findings(evidence, _at_a_moment(means, {}) if is_a_moment else states, "lowest ")
    if facts["skipped_rows"]:
        message = f"{plural(facts['skipped_rows'], 'row')} of {evidence.name} had no readable utilisation."
        yield Finding("rows-left-out", "info", message, "")
