"""What GPU logs and screens say about how busy the GPUs are."""

from collections import defaultdict
from collections.abc import Iterable

from scalelab.explain.gpu_log import BUSY_PCT
from scalelab.explain.record import Evidence, Facts, Findings, Numbers, listed
from scalelab.results.findings import Finding, Severity
from scalelab.results.words import plural

IDLE_SHARE, DIPPING_SHARE, FEWEST_DIPS, LOW_PCT = 0.05, 0.2, 4, 60
FEWEST_BUSY = 20  # readings; fewer may be a start-up
MOMENT_READINGS, IN_USE_MIB = 2, 1000  # a desktop or a stray context takes less
QUERY = "nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 1"
LOG_IT = f"Log a minute of training with “{QUERY}”, and explain that."
DIAGNOSE = "“scalelab diagnose” shows by experiment which it is."
ONE_RANK_EACH = "If the job should use them, check that it starts a rank for each, and that each calls set_device()."


def _named(gpus: Iterable[str]) -> str:
    """Of names such as 0, or node1/0."""
    indices = defaultdict(list)
    for gpu in gpus:
        machine, _, index = gpu.rpartition("/")
        indices[machine and f" of machine “{machine}”"].append(index)
    parts = [f"{'GPUs' if len(own) > 1 else 'GPU'} {listed(own, 8)}{of}" for of, own in indices.items()]
    return " and ".join(parts[:4]) + (" and more" if parts[4:] else "")


def _span(pct: Numbers) -> str:
    return " to ".join(dict.fromkeys(f"{end(pct.values()):.0f}%" for end in (min, max)))


def _moment(pct: Numbers, used_mib: Facts, evidence: Evidence, topic: str) -> Findings:
    def about(gpus: Iterable[str], name: str, severity: Severity, message: str, remedy: str) -> Finding:
        message = f"{_named(gpus)}: {message} One reading is a moment, and shows no speed."
        return evidence.finding(name, severity, message, remedy, *[topic + gpu for gpu in gpus][:4])

    held: Numbers = {}
    unused: Numbers = {}
    low: Numbers = {}
    busy: Numbers = {}
    for gpu, value in pct.items():
        if value >= BUSY_PCT:
            (busy if value >= LOW_PCT else low)[gpu] = value
        else:
            (held if (used_mib.get(gpu) or 0) > IN_USE_MIB else unused)[gpu] = value
    if held:
        why = f"while {_named(busy)} worked or waited for it" if busy else "or the job may hang"
        message = f"idle at that moment, with memory in use. It may have been loading data, logging or saving, {why}."
        yield about(held, "idle-gpu", "warning", message, LOG_IT)
    if unused:
        message = "idle at that moment, with hardly any memory in use." if used_mib else "idle at that moment."
        others = unused != pct
        yield about(unused, "idle-gpu", "warning" if others else "info", message, ONE_RANK_EACH if others else LOG_IT)
    if low:
        yield about(low, "low-utilization", "warning", f"at only {_span(low)}.", LOG_IT)
    if busy:
        message = f"at {_span(busy)}, which means only that some kernel ran."
        message += " A rank that waits in NCCL shows 100% too." if len(pct) > 1 else ""
        yield about(busy, "busy-gpu", "info", message, "“scalelab diagnose” shows what a step spends its time on.")


def screen(evidence: Evidence) -> Findings:
    pct = evidence.facts["utilization_pct"]
    processes = evidence.details["processes"]
    known = {gpu: value for gpu, value in pct.items() if value is not None}
    yield from _moment(known, evidence.facts["memory_used_mib"], evidence, "")
    unknown = [gpu for gpu in pct if gpu not in known]
    if unknown:
        message = f"{_named(unknown)}: the screen gives no utilisation, as under MIG."
        yield evidence.finding("cannot-tell", "info", message, "", unknown[0])
    if len(processes) == 1 and len(set(processes[0])) > 1:
        message = f"One process holds {_named(processes[0])}, as under nn.DataParallel or a model that is split."
        yield Finding("one-process", "info", message, "“scalelab report threads-processes” shows what that costs.")


def _over_time(evidence: Evidence) -> Findings:
    def about(gpus: Facts, name: str, severity: Severity, message: str, remedy: str) -> Finding:
        return evidence.finding(
            name, severity, f"{_named(gpus)}: {message}", remedy, "first", f"lowest {next(iter(gpus))}"
        )

    idle = {}
    swinging = {}
    low: Numbers = {}
    steady: Numbers = {}
    for gpu, course in evidence.details.items():
        # A short job in a long log is busy for a small share of it, but then without a break.
        is_short_job = course["active_pct"] >= LOW_PCT and course["busy_share"] * course["readings"] >= FEWEST_BUSY
        if course["busy_share"] < IDLE_SHARE and not is_short_job:
            idle[gpu] = evidence.facts["mean_utilization_pct"][gpu]
        elif course["low_share"] >= DIPPING_SHARE and course["dips"] >= FEWEST_DIPS:
            swinging[gpu] = course
        else:
            (low if course["active_pct"] < LOW_PCT else steady)[gpu] = course["active_pct"]
    if idle:
        working = _named(gpu for gpu in evidence.details if gpu not in idle)
        message = f"idle, at a mean of {max(idle.values()):.0f}%{working and f', while {working} worked'}."
        yield about(idle, "idle-gpu", "warning", message, ONE_RANK_EACH)
    if swinging:
        (gpu, course), *others = swinging.items()
        message = (f"on {_named([gpu])}, for one, " if others else "") + (
            f"utilisation swings between {course['high_pct']:.0f}% and {course['low_pct']:.0f}%, with "
            f"{course['dips']:,} dips that take {course['low_share']:.0%} of the time."
        )
        remedy = f"The GPU waits for the CPU: usually for data loading, or for checkpoints or evaluation. {DIAGNOSE}"
        yield about(swinging, "utilization-swings", "warning", message, remedy)
    if low:
        remedy = f"The batch may be too small, or data loading too slow. {DIAGNOSE}"
        yield about(low, "low-utilization", "warning", f"utilisation is only {_span(low)} on average.", remedy)
    if steady:
        message = (
            f"busy, at {min(steady.values()):.0f}% or more on average. Waiting in an all-reduce counts as busy too."
        )
        yield about(steady, "busy-gpu", "info", message, "")


def gpu_log(evidence: Evidence) -> Findings:
    facts = evidence.facts
    if facts["gpus"] is None:
        lack = (
            f"its mean utilisation is {facts['overall_utilization_pct']:.0f}%, but no column says which GPU a row is of"
            if facts["header"]
            else "it has no header to say which column is the utilisation, or which GPU a row is of"
        )
        message = f"We cannot tell how each GPU fared in {evidence.name}: {lack}."
        yield evidence.finding("cannot-tell", "info", message, f"Log with “{QUERY}”.", "first")
        return
    if facts.get("machines", 1) > 1:
        message = f"{evidence.name} holds the logs of {facts['machines']} machines or runs, which are read apart."
        yield Finding("several-machines", "info", message, "")
    if all(each["readings"] <= MOMENT_READINGS for each in evidence.details.values()):
        yield from _moment(facts["mean_utilization_pct"], {}, evidence, "lowest ")
    else:
        yield from _over_time(evidence)
    if facts["skipped_rows"]:
        message = f"{plural(facts['skipped_rows'], 'row')} of {evidence.name} had no readable utilisation."
        yield Finding("rows-left-out", "info", message, "")
