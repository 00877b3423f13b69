"""A figure for each kind of file that has something to plot."""

from collections.abc import Sized
from itertools import chain, islice

import numpy as np
from matplotlib.colors import to_rgb

from scalelab.answers.harmless import printable
from scalelab.explain.record import Evidence, Parts
from scalelab.explain.trace_findings import trace_jobs
from scalelab.report import plot
from scalelab.report.plot import COLOURS, GREY, MARKERS, PHASE_COLOURS, Panel, panel
from scalelab.results.words import size

MOST_PANELS = 24
MOST_LINES = 8
MOST_ROWS = 16
SHADES = {"NV": COLOURS[5], "SY": "#f3b488", "SO": "#f3b488", "X": "white"}  # by how a link's name begins
SHARES = {
    "compute": ("computing", PHASE_COLOURS["backward"]),
    "communication": ("exposed communication", PHASE_COLOURS["sync"]),
    "loader": ("waiting for the loader", PHASE_COLOURS["load"]),
    "other": ("idle or other", "#cccccc"),
}


def _source(evidence: Evidence) -> str:
    return f"From {printable(evidence.name, 70)}"


def _topology(evidence: Evidence) -> Panel | None:
    matrix = evidence.details["matrix"]
    if not 1 < len(matrix) <= MOST_ROWS:
        return None
    note = "Blue: NVLink. Yellow: PCIe. Orange: across CPU sockets, the slowest."
    with panel("How each pair of GPUs is joined", _source(evidence), note) as drawn:
        colours = [[to_rgb(SHADES.get(link[:2], "#f9e7b8")) for link in row] for row in matrix]
        drawn.axes.imshow(colours, aspect="auto")
        for (a, b), link in np.ndenumerate(matrix):
            drawn.axes.text(b, a, link, ha="center", va="center", fontsize=min(10, 72 / len(matrix)))
        drawn.axes.set(xticks=range(len(matrix)), yticks=range(len(matrix)), xlabel="GPU", ylabel="GPU")
        drawn.axes.grid(visible=False)
    return drawn


def _nccl_tests(evidence: Evidence) -> Panel | None:
    busbw = {row[0]: row[3] for row in evidence.details["rows"] if row[0]}
    if len(busbw) < 2:
        return None
    note = "Out of place. Small messages pay the latency, and large ones reach the link's bandwidth."
    with panel("Bus bandwidth by message size", _source(evidence), note) as drawn:
        drawn.axes.semilogx(busbw.keys(), busbw.values(), "o-", base=2, color=COLOURS[0], markersize=4, gid="values")
        ticks = list(busbw)[:: -(len(busbw) // 5 + 1)]
        drawn.axes.set_xticks(ticks, [size(each) if each >= 1024 else f"{each} B" for each in ticks])
        drawn.axes.set_xlabel("message size")
        plot.y_axis(drawn.axes, "bus bandwidth (GB/s)")
    return drawn


def _first(most: int, items: Sized, noun: str) -> str:
    return f" Only the first {most} {noun} are shown." if len(items) > most else ""


def _gpu_log(evidence: Evidence) -> Panel | None:
    if not evidence.details:
        return None
    note = "A band spans the readings that one point stands for." + _first(MOST_LINES, evidence.details, "GPUs")
    with panel("GPU utilisation over the log", _source(evidence), note) as drawn:
        for colour, (gpu, course) in zip(COLOURS, evidence.details.items(), strict=False):
            low, mean, high = np.transpose(course["plot"])
            at = np.linspace(1, course["readings"], len(mean))
            drawn.axes.fill_between(at, low, high, color=colour, alpha=0.2, linewidth=0)
            drawn.axes.plot(at, mean, color=colour, linewidth=1.2, label=f"GPU {gpu:.16}")
        drawn.axes.set(xlabel="reading", ylabel="utilisation (%)", ylim=(-3, 103))
    return drawn


def _timings(evidence: Evidence) -> Panel | None:
    curves = [(series, curve) for series in evidence.series() for curve in series.readings]
    if not curves or (evidence.kind == "training-log" and "compared" not in evidence.details):
        return None
    note = "Single timings have no intervals." + _first(MOST_LINES, curves, "series")
    source = _source(evidence) + (" and the other logs" if evidence.runs("compared")[len(evidence.runs()) :] else "")
    shown = [series.workers for series, _ in curves[:MOST_LINES]]
    counts = sorted(set().union(*shown))
    with panel("Speed-up in samples per second", source, note) as drawn:
        for first in set(map(min, shown)):
            drawn.axes.plot([first, counts[-1]], [1, counts[-1] / first], ":", color=GREY, label="linear", gid="values")
        for colour, marker, (series, curve) in zip(COLOURS, MARKERS, curves, strict=False):
            name = f"{series.name}, if {curve.meaning}" if len(series.readings) > 1 else series.name
            label = printable(name.lstrip("_, "), 60) or "as read"
            drawn.axes.plot(series.workers, curve.speedups, color=colour, marker=marker, label=label, gid="values")
        plot.x_axis(drawn.axes, "workers", counts)
        plot.y_axis(drawn.axes, "speed-up", log=True)
    return drawn


def _traces(job: Parts) -> Panel:
    shown = job[:MOST_ROWS]
    note = f"Shares of the profiled steps, on the {job[0].facts['device'].upper()}." + _first(MOST_ROWS, job, "ranks")
    source = _source(job[0]) + (" and its other ranks" if len(job) > 1 else "")
    with panel("Where the time goes in the trace", source, note, rows=len(shown)) as drawn:
        names = ["the job" if each.facts["rank"] is None else f"rank {each.facts['rank']}" for each in shown]
        plot.name_rows(drawn.axes, names, "share of the time (%)")
        left = np.zeros(len(shown))
        for name, (label, colour) in SHARES.items():
            widths = [each.details["shares"][name] for each in shown]
            drawn.axes.barh(range(len(shown)), widths, 0.62, left=left, color=colour, linewidth=0, label=label)
            left += widths
        drawn.axes.set_xlim(0, 100)
    return drawn


DRAWERS = {"topology": _topology, "nccl-tests": _nccl_tests, "gpu-log": _gpu_log}


def figures(files: Parts) -> list[Panel]:
    jobs = trace_jobs([each for each in files if each.facts.get("exposed_communication_pct") is not None])
    others = (DRAWERS.get(each.kind, _timings)(each) for each in files)
    return list(islice(chain(map(_traces, jobs), filter(None, others)), MOST_PANELS))
