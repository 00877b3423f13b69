"""What traces say about a run."""

import statistics
from collections import Counter, defaultdict

from scalelab.answers.times import duration
from scalelab.explain.record import Findings, Parts
from scalelab.results.findings import Finding, Severity
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.words import plural

IDLE_PCT = 35
WAITS = {"loader": "data loading", "communication": "communication", "other": "idle or unrecorded time"}
LOAD_FASTER = "Give the DataLoader more workers, with persistent_workers=True, or make samples cheaper to load."
LATE_SHARE = 0.1  # the others wait this much of a step longer than a straggler
LATE_RATIO = 0.6  # and it waits at most this share of their time
# By the kind of wait. What is "other" has one for each device.
FINDINGS: dict[str, tuple[str, Severity, str, str]] = {
    "loader": ("input-bound", "problem", "Training waits for data loading {:.0f}% of the time.", LOAD_FASTER),
    "communication": (
        "exposed-communication",
        "warning",
        "Training waits for communication {:.0f}% of the time. That includes any wait for a straggler.",
        "Only all ranks' traces together show whether one is a straggler. If none is, raise the per-GPU batch, or "
        "accumulate gradients under no_sync(). Or send less, with DDP's bf16_compress_hook, or use a faster link.",
    ),
    "gpu": (
        "gpu-idle",
        "warning",
        "The GPU is idle or copying {:.0f}% of the time.",
        "The CPU does not keep it busy: look for small kernels, .item() calls and loading that the trace does not "
        "mark. The profiler itself slows the host, so confirm with “scalelab diagnose”.",
    ),
    "cpu": (
        "cannot-tell",
        "info",
        "We cannot tell where {:.0f}% of the time goes, because no recorded operation covers it.",
        "If the job uses a GPU, profile its CUDA activities too.",
    ),
}


def trace_jobs(traces: Parts) -> list[Parts]:
    """Traces belong together if they are different ranks' views of the same steps. A rank's second is another job's."""
    jobs = defaultdict(list)
    seen = Counter[object]()
    for trace in sorted(traces, key=lambda each: each.facts["rank"] or 0):
        job = str([trace.facts[name] for name in ("world_size", "backend", "device", "steps")])
        rank = trace.facts["rank"]
        seen[job, rank] += 1
        jobs[job, rank is None, seen[job, rank]].append(trace)
    return list(jobs.values())


def findings(job: Parts) -> Findings:
    facts = job[0].facts
    pct = {name: statistics.fmean(each.details["shares"][name] for each in job) for name in job[0].details["shares"]}
    where = f"In {job[0].name}" + (f" and {plural(len(job) - 1, 'more rank')}" if len(job) > 1 else "")
    summary = f"{where}, computing takes {pct['compute']:.0f}% of the time."
    if facts["exposed_communication_pct"] is None:
        message = f"We cannot tell where the time goes. {where}, the job uses NCCL, but no GPU activity was recorded."
        yield Finding("cannot-tell", "info", message, "Add ProfilerActivity.CUDA to the profiler's activities.")
        return
    yield from _late_rank(job)
    count = sum(each.facts["events_left_out"] for each in job)
    if count:
        yield Finding("rows-left-out", "info", f"{where}, {plural(count, 'event')} had no usable time.", "")
    waits = [wait for wait in WAITS if pct[wait] > (IDLE_PCT if wait == "other" else INPUT_BOUND_PCT)]
    for wait in sorted(waits, key=pct.__getitem__, reverse=True):
        name, severity, message, remedy = FINDINGS.get(wait) or FINDINGS[facts["device"]]
        yield Finding(name, severity, f"{message.format(pct[wait])} {summary}", remedy)
    if waits:
        return
    rest = ", ".join(f"{what} {pct[wait]:.0f}%" for wait, what in WAITS.items())
    if pct["compute"] > 50:
        yield Finding("compute-bound", "info", f"Most of the time goes to computing. {summary} The rest: {rest}.", "")
    else:
        yield Finding("several-costs", "info", f"No one cost stands out. {summary} The rest: {rest}.", "")


def _late_rank(job: Parts) -> Findings:
    """A collective ends for all ranks at once, so the one that spends least time in it came last."""
    if len(job) < 2:
        return
    late, *others = sorted(job, key=lambda trace: trace.details["communication_s"])
    own_s = late.details["communication_s"]
    usual_s = statistics.median(each.details["communication_s"] for each in others)
    if own_s < LATE_RATIO * usual_s and usual_s - own_s > LATE_SHARE * late.details["whole_s"]:
        message = (
            f"Rank {late.facts['rank']} is a straggler: the other ranks wait for it. They spend {duration(usual_s)} "
            f"of a step in collectives, and it spends only {duration(own_s)}."
        )
        if len(job) < (late.facts["world_size"] or 0):
            message += f" Only {len(job)} of {late.facts['world_size']} ranks are here."
        if len(late.facts["steps"]) == 1:
            message += " That is from one step, so it may be chance."
        remedy = (
            "Give all ranks equal work in each step: batch samples of similar size together, and cut down on what only "
            "one rank does, such as logging."
        )
        yield Finding("late-rank", "warning", message, remedy)
