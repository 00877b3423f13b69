"""A figure for each kind of file that has something to plot."""

import numpy as np
from matplotlib.colors import ListedColormap

from scalelab.explain.hardware_findings import speed_rank
from scalelab.explain.record import Evidence, printable
from scalelab.explain.trace_findings import trace_jobs
from scalelab.report import plot
from scalelab.report.plot import COLOURS, GREY, MARKERS, PHASE_COLOURS, Panel, panel
from scalelab.results.words import size

MOST_PANELS, MOST_LINES, MOST_ROWS = 24, 8, 16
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
    order = sorted(evidence.facts["links"], key=speed_rank)
    shades = [
        COLOURS[5] if link.startswith("NV") else "#f3b488" if link in ("SYS", "SOC") else "#f9e7b8" for link in order
    ]
    note = "Blue: NVLink. Yellow: PCIe. Orange: across CPU sockets, the slowest."
    with panel("How each pair of GPUs is joined", _source(evidence), note) as drawn:
        cells = np.array([[order.index(link) if link != "X" else np.nan for link in row] for row in matrix])
        drawn.axes.pcolormesh(cells, cmap=ListedColormap(shades), vmin=-0.5, vmax=len(order) - 0.5, edgecolors="white")
        for (a, b), _ in np.ndenumerate(cells):
            if a != b:
                drawn.axes.text(
                    b + 0.5, a + 0.5, matrix[a][b], ha="center", va="center", fontsize=min(10, 72 / len(matrix))
                )
        places, names = np.arange(len(matrix)) + 0.5, list(map(str, range(len(matrix))))
        drawn.axes.set(xticks=places, xticklabels=names, yticks=places, yticklabels=names, xlabel="GPU", ylabel="GPU")
        drawn.axes.invert_yaxis()
        drawn.axes.grid(visible=False)
    return drawn


def _nccl_tests(evidence: Evidence) -> Panel | None:
    if len(rows := [row for row in evidence.details["rows"] if row[0]]) < 2:
        return None
    note = "Out of place. Small messages pay the latency, and large ones reach the link's bandwidth."
    with panel("Bus bandwidth by message size", _source(evidence), note) as drawn:
        sizes = [row[0] for row in rows]
        drawn.axes.plot(sizes, [row[3] for row in rows], "o-", color=COLOURS[0], markersize=4, gid="values")
        drawn.axes.set_xscale("log", base=2)
        ticks = sorted({sizes[round(at)] for at in np.linspace(0, len(sizes) - 1, 5)})
        drawn.axes.set_xticks(ticks, [size(each) if each >= 1024 else f"{each} B" for each in ticks])
        drawn.axes.set_xlabel("message size")
        plot.y_axis(drawn.axes, "bus bandwidth (GB/s)")
    return drawn


def _first(most: int, items: list, noun: str) -> str:
    return f" Only the first {most} {noun} are shown." if len(items) > most else ""


def _gpu_log(evidence: Evidence) -> Panel | None:
    if not (courses := list(evidence.details.items())):
        return None
    note = "A band spans the readings that one point stands for." + _first(MOST_LINES, courses, "GPUs")
    with panel("GPU utilisation over the log", _source(evidence), note) as drawn:
        for colour, (gpu, course) in zip(COLOURS, courses, strict=False):
            low, mean, high = np.array(course["plot"]).T
            at = np.linspace(1, course["readings"], len(mean))
            drawn.axes.fill_between(at, low, high, color=colour, alpha=0.2, linewidth=0)
            drawn.axes.plot(at, mean, color=colour, linewidth=1.2, label=f"GPU {printable(gpu, 16)}")
        drawn.axes.set(xlabel="reading", ylabel="utilisation (%)", ylim=(-3, 103))
    return drawn


def _timings(evidence: Evidence) -> Panel | None:
    curves = [(series, curve) for series in evidence.series() for curve in series.readings]
    compared = evidence.runs("compared")
    if not curves or (evidence.kind == "training-log" and not compared):
        return None
    note = "Single timings have no intervals." + _first(MOST_LINES, curves, "series")
    source = _source(evidence) + " and the other logs" * (len({run.file for run in compared}) > 1)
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


def _traces(job: list[Evidence]) -> Panel:
    shown, device = job[:MOST_ROWS], "GPU" if job[0].facts["device"] == "gpu" else "CPU"
    note = f"Shares of the profiled steps, on the {device}." + _first(MOST_ROWS, job, "ranks")
    source = f"{_source(job[0])} and its other ranks" if len(job) > 1 else _source(job[0])
    with panel("Where the time goes in the trace", source, note, rows=len(shown)) as drawn:
        plot.name_rows(
            drawn.axes,
            ["the job" if each.facts["rank"] is None else f"rank {each.facts['rank']}" for each in shown],
            "share of the time (%)",
        )
        left = np.zeros(len(shown))
        for name, (label, colour) in SHARES.items():
            widths = np.array([each.details["shares"][name] for each in shown])
            drawn.axes.barh(range(len(shown)), widths, 0.62, left=left, color=colour, linewidth=0, label=label)
            left += widths
        drawn.axes.set_xlim(0, 100)
    return drawn


def figures(files: list[Evidence]) -> list[Panel]:
    drawers = {"topology": _topology, "nccl-tests": _nccl_tests, "gpu-log": _gpu_log, "timings": _timings}
    drawers["training-log"] = _timings
    jobs = trace_jobs([each for each in files if each.facts.get("exposed_communication_pct") is not None])[:MOST_PANELS]
    others = [each for each in files if each.kind in drawers][: MOST_PANELS - len(jobs)]
    return [*map(_traces, jobs), *filter(None, (drawers[each.kind](each) for each in others))]
