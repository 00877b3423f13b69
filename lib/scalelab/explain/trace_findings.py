"""What traces say about a run."""

import statistics
from collections import Counter, defaultdict

from scalelab.answers.times import duration
from scalelab.diagnose.advice import REMEDIES
from scalelab.explain.record import Findings, Parts
from scalelab.results.findings import Finding
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.words import plural

IDLE_PCT = 35
WAITS = {"loader": "data loading", "communication": "communication", "other": "idle or unrecorded time"}
LOAD_FASTER = "Give the DataLoader more workers, with persistent_workers=True, or make samples cheaper to load."
LATE_SHARE, LATE_RATIO = 0.1, 0.6  # the others wait this much of a step longer, and it at most this share of their time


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


def traces(job: Parts) -> Findings:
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
    waits = [name for name in WAITS if pct[name] > (IDLE_PCT if name == "other" else INPUT_BOUND_PCT)]
    for name in sorted(waits, key=pct.__getitem__, reverse=True):
        yield _wait(name, f"{pct[name]:.0f}% of the time", summary, job)
    rest = ", ".join(f"{what} {pct[name]:.0f}%" for name, what in WAITS.items() if round(pct[name]))
    summary += rest and f" The rest: {rest}."
    if not waits and pct["compute"] > 50:
        yield Finding("compute-bound", "info", f"Most of the time goes to computing. {summary}", "")
    elif not waits:
        yield Finding("several-costs", "info", f"No one cost stands out. {summary}", "")


def _wait(name: str, share: str, summary: str, job: Parts) -> Finding:
    if name == "loader":
        return Finding("input-bound", "problem", f"Training waits for data loading {share}. {summary}", LOAD_FASTER)
    if name == "communication":
        message = f"Training waits for communication {share}. That includes any wait for a straggler. {summary}"
        is_whole = len(job) == job[0].facts["world_size"]
        first = "" if is_whole else "Explain all ranks' traces together to see whether one is a straggler. "
        return Finding("exposed-communication", "warning", message, first + REMEDIES["communication"])
    if job[0].facts["device"] == "gpu":
        remedy = (
            "The CPU does not keep it busy: look for small kernels, .item() calls and loading that the trace does not "
            "mark. The profiler itself slows the host, so confirm with “scalelab diagnose”."
        )
        return Finding("gpu-idle", "warning", f"The GPU is idle or copying {share}. {summary}", remedy)
    message = f"We cannot tell where {share} goes, because no recorded operation covers it. {summary}"
    return Finding("cannot-tell", "info", message, "If the job uses a GPU, profile its CUDA activities too.")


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
        yield Finding("late-rank", "warning", message, REMEDIES["imbalance"])
