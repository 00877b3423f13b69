"""What traces and timing tables say about a run."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from scalelab.answers.times import duration
from scalelab.diagnose.advice import REMEDIES
from scalelab.diagnose.causes import GOOD_EFFICIENCY
from scalelab.explain.record import Evidence, cite
from scalelab.results.findings import Finding
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.words import number, plural

LARGE_PCT, IDLE_PCT = INPUT_BOUND_PCT, 35
LATE_SHARE, LATE_RATIO = 0.1, 0.6  # the others wait this much of a step longer, and it at most this share of their time
MOST_SERIES = 12


def trace_jobs(traces: list[Evidence]) -> list[list[Evidence]]:
    """Traces belong together if they are different ranks' views of the same steps."""
    jobs: dict[Any, list[dict[Any, Evidence]]] = defaultdict(list)
    for trace in traces:
        facts = trace.facts
        alike = jobs[facts["world_size"], facts["backend"], facts["device"], tuple(facts["steps"])]
        if facts["rank"] is None or not alike or facts["rank"] in alike[-1] or None in alike[-1]:
            alike.append({})
        alike[-1][facts["rank"]] = trace
    return [[job[rank] for rank in sorted(job)] for alike in jobs.values() for job in alike]


def traces(job: list[Evidence]) -> Iterator[Finding]:
    facts, on_gpu = job[0].facts, job[0].facts["device"] == "gpu"
    pct = {name: statistics.fmean(each.details["shares"][name] for each in job) for name in job[0].details["shares"]}
    where = f"In {job[0].name}" + (f" and {plural(len(job) - 1, 'more rank')}" if len(job) > 1 else "")
    summary = f"{where}, computing takes {pct['compute']:.0f}% of the time."
    if facts["exposed_communication_pct"] is None:
        message = f"We cannot tell where the time goes. {where}, the job uses NCCL, but no GPU activity was recorded."
        yield Finding("cannot-tell", "info", message, "Add ProfilerActivity.CUDA to the profiler's activities.")
        return
    waits = {"loader": pct["loader"] > LARGE_PCT, "communication": pct["communication"] > LARGE_PCT}
    waits["other"] = pct["other"] > IDLE_PCT
    found: list[Finding] = []
    for name in sorted(filter(waits.get, waits), key=pct.__getitem__, reverse=True):
        finding = _wait(name, f"{pct[name]:.0f}% of the time", on_gpu, whole_job=len(job) == facts["world_size"])
        found.append(replace(finding, message=f"{finding.message} {summary}"))
    yield from _late_rank(job)
    if count := sum(each.facts["events_left_out"] for each in job):
        yield Finding("rows-left-out", "info", f"{where}, {plural(count, 'event')} had no usable time.", "")
    parts = {"loader": "data loading", "communication": "communication", "other": "idle or unrecorded time"}
    rest = ", ".join(f"{what} {pct[name]:.0f}%" for name, what in parts.items() if round(pct[name]))
    summary += f" The rest: {rest}." if rest else ""
    if not found and pct["compute"] > 50:
        yield Finding("compute-bound", "info", f"Most of the time goes to computing. {summary}", "")
    elif not found:
        yield Finding("several-costs", "info", f"No one cost stands out. {summary}", "")
    yield from found


def _wait(name: str, share: str, on_gpu: bool, whole_job: bool) -> Finding:
    if name == "loader":
        remedy = "Give the DataLoader more workers, with persistent_workers=True, or make samples cheaper to load."
        return Finding("input-bound", "problem", f"Training waits for data loading {share}.", remedy)
    if name == "communication":
        message = f"Training waits for communication {share}. That includes any wait for a straggler."
        first = "" if whole_job else "Explain all ranks' traces together to see whether one is a straggler. "
        return Finding("exposed-communication", "warning", message, first + REMEDIES["communication"])
    if on_gpu:
        remedy = (
            "The CPU does not keep it busy: look for small kernels, .item() calls and loading that the trace does not "
            "mark. The profiler itself slows the host, so confirm with “scalelab diagnose”."
        )
        return Finding("gpu-idle", "warning", f"The GPU is idle or copying {share}.", remedy)
    message = f"We cannot tell where {share} goes, because no recorded operation covers it."
    return Finding("cannot-tell", "info", message, "If the job uses a GPU, profile its CUDA activities too.")


def _late_rank(job: list[Evidence]) -> Iterator[Finding]:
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


def _speed(speedup: float, workers: list[int]) -> str:
    times = number(max(speedup, 1 / speedup), 2)
    change = "as fast as" if times == "1.0" else f"{times}× {'faster' if speedup > 1 else 'slower'} than"
    return f"{workers[-1]} workers are {change} {plural(workers[0], 'worker')}"


def _series(series: dict[str, Any]) -> Iterator[Finding]:
    workers, speedup, ratio = series["workers"], series["speedup"], series["steps_per_s_ratio"]
    subject = f"For {series['name']}, " if series["name"] else ""
    if speedup is None:
        ways = " ".join(f"If {each['if']}, {_speed(each['speedups'][-1], workers)}." for each in series["readings"])
        message = f"{subject}{'we' if subject else 'We'} cannot tell the speed-up: the table is ambiguous."
        yield Finding("ambiguous-table", "warning", f"{message} {ways}", _settle(series))
        return
    speed = f"{subject}{_speed(speedup, workers)}, in samples per second."
    misread = ""
    if ratio and speedup > 1 and ratio < 1 and speedup > 1.1 * ratio:
        misread = f"It looks slower because a step takes {number(1 / ratio, 2)}× as long."
        misread += f" But that step holds {number(speedup / ratio, 2)}× the samples."
    elif (stated := series["stated_speedup"]) and not 0.9 < stated / speedup < 1.1:
        misread = f"The table states a different speed-up, of {stated:.3g}."
    if misread:
        yield Finding("step-time-misread", "warning", f"{speed} {misread}", "Compare samples per second, not steps.")
    message = f"{speed} That is {number(100 * series['efficiency'], 2)}% of linear scaling, by “{series['column']}”."
    if series["measure"] == "epoch":
        message += " That assumes the same samples in all runs, split among the workers."
    if series.get("may_count_loaders"):
        message += " If num_workers is a DataLoader's, this is the gain from loader workers, and not scaling."
    remedy = "A table cannot show why. Run “scalelab diagnose” on the script, or explain its NCCL log."
    if series["efficiency"] >= GOOD_EFFICIENCY:
        yield Finding("scales-well", "info", message, "")
    elif speedup < 1:
        yield Finding("slower-with-more", "problem", message, remedy)
    else:
        yield Finding("scales-poorly", "warning", message, remedy)


def timings(evidence: Evidence) -> Iterator[Finding]:
    for series in evidence.facts["series"][:MOST_SERIES]:
        quotes = cite(evidence, *(f"{line} {series['name']}" for line in ("header", "first", "last")))
        yield from (replace(finding, quotes=quotes) for finding in _series(series))
    if (more := len(evidence.facts["series"]) - MOST_SERIES) > 0:
        yield Finding("rows-left-out", "info", f"{more} more series of {evidence.name} are only in the JSON.", "")
    if count := evidence.facts["rows_left_out"]:
        message = f"{plural(count, 'row')} had no timing, or no other row to compare with."
        yield Finding("rows-left-out", "info", message, "", quotes=cite(evidence, "left out"))


def _settle(series: dict[str, Any]) -> str:
    doubts, steps = " ".join(each["if"] for each in series["readings"]), []
    if "the time is" in doubts:
        steps.append("name the time column seconds_per_step or epoch_seconds")
    if "the batch" in doubts or "global batch" in doubts:
        steps.append(
            f"{'name the batch column' if 'is global' in doubts else 'add a column'} global_batch or batch_per_gpu"
        )
    if "a step is" in doubts:
        steps.append("give the samples of one timed step as global_batch")
    return f"To settle it, {', and '.join(steps)}."
