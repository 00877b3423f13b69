"""A figure for each kind of file that has something to plot."""

from collections.abc import Sized
from itertools import chain, islice

import numpy as np
import pandas as pd

from scalelab.answers.harmless import printable
from scalelab.explain.record import Evidence, Parts
from scalelab.explain.trace_findings import trace_jobs
from scalelab.report.plot import GREY, MARKERS, PHASE_COLOURS, Panel, name_rows, panel, x_axis, y_axis
from scalelab.results.words import plural, size

MOST_PANELS = 24
MOST_LINES = 8
MOST_ROWS = 16
SHARES = {
    "compute": "computing",
    "communication": "exposed communication",
    "loader": "waiting for the loader",
    "other": "idle or other",
}
SHARE_COLOURS = [*map(PHASE_COLOURS.get, ("backward", "sync", "load")), "#cccccc"]


def _source(evidence: Evidence) -> str:
    return f"From {printable(evidence.name, 70)}"


def _first(most: int, items: Sized, noun: str) -> str:
    return f" Only the first {most} {noun} are shown." if len(items) > most else ""


def _nccl_tests(evidence: Evidence) -> Panel | None:
    busbw = {size_bytes: gb_s for size_bytes, _, _, gb_s in evidence.details["rows"] if size_bytes}
    if len(busbw) < 2:
        return None
    note = "Out of place. Small messages pay the latency, and large ones reach the link's bandwidth."
    with panel("Bus bandwidth by message size", _source(evidence), note) as drawn:
        drawn.axes.semilogx(busbw.keys(), busbw.values(), "o-", base=2, markersize=4, gid="values")
        drawn.axes.xaxis.set_major_formatter(lambda at, _: size(at) if at >= 1024 else f"{at:.0f} B")
        drawn.axes.locator_params("x", numticks=7)
        drawn.axes.set_xlabel("message size")
        y_axis(drawn.axes, "bus bandwidth (GB/s)")
    return drawn


def _gpu_log(evidence: Evidence) -> Panel | None:
    if not evidence.details:
        return None
    note = "A band spans the readings that one point stands for." + _first(MOST_LINES, evidence.details, "GPUs")
    with panel("GPU utilisation over the log", _source(evidence), note) as drawn:
        for gpu, course in islice(evidence.details.items(), MOST_LINES):
            low, mean, high = np.transpose(course["plot"])
            at = np.linspace(1, course["readings"], len(mean))
            drawn.axes.fill_between(at, low, high, alpha=0.2, linewidth=0)
            drawn.axes.plot(at, mean, linewidth=1.2, label=f"GPU {gpu:.16}")
        drawn.axes.set(xlabel="reading", ylabel="utilisation (%)", ylim=(-3, 103))
    return drawn


def _timings(evidence: Evidence) -> Panel | None:
    """Of logs that were compared, the first has the figure."""
    curves = [(series, curve) for series in evidence.series() for curve in series.readings]
    if not curves or (evidence.kind == "training-log" and "compared" not in evidence.details):
        return None
    note = "Single timings have no intervals." + _first(MOST_LINES, curves, "series")
    source = _source(evidence) + " and any logs compared with it" * bool(evidence.details)
    counts = [count for series, _ in curves[:MOST_LINES] for count in series.workers]
    with panel("Speed-up in samples per second", source, note) as drawn:
        for marker, (series, curve) in zip(MARKERS, curves, strict=False):
            name = f"{series.name}, if {curve.meaning}" if len(series.readings) > 1 else series.name
            label = printable(name.lstrip("_, "), 60) or "as read"
            linear = np.divide(series.workers, series.workers[0])
            drawn.axes.plot(series.workers, linear, ":", color=GREY, label="linear", gid="values")
            drawn.axes.plot(series.workers, curve.speedups, marker=marker, label=label, gid="values")
        x_axis(drawn.axes, "workers", counts)
        y_axis(drawn.axes, "speed-up", log=True)
    return drawn


def _paces(files: Parts) -> Panel | None:
    runs = [run for each in files for run in each.runs()]
    paced = [(run, run.pace) for run in runs if run.pace and len(run.pace.plot) > 2]
    if not paced:
        return None
    note = "The mean between two logged steps. In a long run, a point is the slowest of its stretch." + _first(
        MOST_LINES, paced, "runs"
    )
    with panel("The time of a step over the run", f"From {plural(len(paced), 'run')}", note) as drawn:
        for run, pace in paced[:MOST_LINES]:
            drawn.axes.plot(
                *np.transpose(pace.plot), linewidth=1.2, label=printable(run.name.lstrip("_"), 40), gid="values"
            )
        drawn.axes.set_xlabel(paced[0][1].noun)
        y_axis(drawn.axes, "seconds", log=True)
    return drawn


def _traces(job: Parts) -> Panel:
    shown = job[:MOST_ROWS]
    note = f"Shares of the profiled steps, on the {job[0].facts['device'].upper()}." + _first(MOST_ROWS, job, "ranks")
    source = _source(job[0]) + " and its other ranks" * (len(job) > 1)
    with panel("Where the time goes in the trace", source, note, rows=len(shown)) as drawn:
        shares = pd.DataFrame(each.details["shares"] for each in shown).rename(columns=SHARES)
        shares.plot.barh(stacked=True, color=SHARE_COLOURS, legend=False, xlim=(0, 100), ax=drawn.axes)
        names = ["the job" if each.facts["rank"] is None else f"rank {each.facts['rank']}" for each in shown]
        name_rows(drawn.axes, names, "share of the time (%)")
    return drawn


DRAWERS = {"nccl-tests": _nccl_tests, "gpu-log": _gpu_log}


def figures(files: Parts) -> list[Panel]:
    jobs = trace_jobs([each for each in files if each.facts.get("exposed_communication_pct") is not None])
    others = chain((DRAWERS.get(each.kind, _timings)(each) for each in files), [_paces(files)])
    return list(islice(chain(map(_traces, jobs), filter(None, others)), MOST_PANELS))
