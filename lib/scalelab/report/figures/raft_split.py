"""The figures of raft-split."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter

from scalelab.analysis import raft_split as says
from scalelab.report import plot
from scalelab.report.plot import Panel, panel, why_missing
from scalelab.results import points as read
from scalelab.results.format import Point, Result
from scalelab.results.points import maybe, select
from scalelab.results.stats import Estimate
from scalelab.results.words import workers_noun

PAIRS = attrgetter("global_batch")
STAGES = {
    "copy": "copy to the worker",
    "frozen": "RAFT",
    "forward": "I3D forward",
    "backward": "I3D backward",
    "update": "update",
}


def _shape(result: Result) -> str:
    p = result.parameters
    return f"{p['clips']} clips × {p['pairs']} pairs × {p['side']}², raft_{p['raft']}"


def stages(result: Result) -> Iterator[Panel]:
    [point] = points = result.experiments["stages"].points

    def milliseconds(phase: str) -> Estimate:
        return read.phase_pct(point, phase).scaled(read.step_ms(point).value / 100)

    rows = [(label, maybe(milliseconds, phase) or why_missing(point)) for phase, label in STAGES.items()]
    with panel(f"Time per stage ({_shape(result)})", result, "stages", points, rows=len(rows)) as drawn:
        plot.bars(drawn.axes, rows, "time per step (ms)")
    yield drawn


def curve(result: Result) -> Iterator[Panel]:
    runs, p = result.experiments["curve"], result.parameters
    splits, found = select(runs, "two workers"), maybe(says.raft_knee, runs)
    draw, label = (
        partial(panel, result=result, experiment="curve", points=splits),
        f"frame pairs of {p['side']}×{p['side']}",
    )
    has_knee = found and found.where == "within"

    with draw(f"One worker's time for raft_{p['raft']} against frame pairs") as drawn:
        partitioned = splits[0].worker_kind == "partitions"
        one = "a partition" if partitioned else "one worker"
        lines = {"one worker": one, "other one busy": f"{one}, other busy", "whole GPU": "the whole GPU"}
        for look, (name, text) in enumerate(lines.items()):
            plot.line(drawn.axes, select(runs, name), PAIRS, read.step_ms, text, look)
        if has_knee:
            plot.upright(drawn.axes, found.batch, "a partition's knee" if partitioned else "knee, in pairs")
        plot.x_axis(drawn.axes, label, [PAIRS(point) for point in runs.points])
        plot.y_axis(drawn.axes, "time per call (ms)", log=True)
    time_panel = drawn

    note = "From twice the knee on, each half fills its worker. " * bool(has_knee) + plot.INTERVALS
    with draw("Speed-up from splitting RAFT's pairs over two workers", note=note) as drawn:
        plot.line(
            drawn.axes,
            splits,
            PAIRS,
            partial(says.predicted, runs),
            "predicted from the curve",
            1,
            linestyle="--",
            mfc="white",
        )
        plot.line(drawn.axes, splits, PAIRS, partial(says.measured, runs), "measured")
        plot.level(drawn.axes, 1, "break-even")
        if has_knee:
            plot.upright(drawn.axes, found.batch.scaled(2), "twice the knee")
        plot.x_axis(drawn.axes, f"{label}, in all", [PAIRS(point) for point in splits])
        plot.y_axis(drawn.axes, "speed-up over one worker (×)")
    yield from (time_panel, drawn)


def split(result: Result) -> Iterator[Panel]:
    runs = result.experiments["split"]
    pairs = [point for point in runs.points if point.workers > 1]
    for kind in dict.fromkeys(point.worker_kind for point in pairs):
        points = [point for point in pairs if point.worker_kind == kind]
        rows = [(says.LABELS[p.name], maybe(says.against_single, runs, p) or why_missing(p)) for p in points]
        with panel(
            f"The whole pipeline on {workers_noun(points[0])} ({_shape(result)})",
            result,
            "split",
            points,
            rows=len(rows) + 1,
        ) as drawn:
            plot.bars(drawn.axes, rows, "speed-up over one worker", "×", mark=1)
        yield drawn


def savings(result: Result) -> Iterator[Panel]:
    points = result.experiments["savings"].points
    draw = partial(panel, result=result, experiment="savings", points=points, rows=len(points))

    def label(point: Point) -> str:
        return f"+ {point.name}" if point not in (points[0], points[-1]) else point.name

    def error(point: Point) -> Estimate:
        return plot.exact(read.fact(point, "flow_error_px"))

    with draw(f"One worker, one more saving in each row ({_shape(result)})") as drawn:
        rows = [(label(point), maybe(read.speedup, point, points[0]) or why_missing(point)) for point in points]
        plot.bars(drawn.axes, rows, "speed-up of the whole step", "×", mark=1)
    yield drawn

    weights = result.parameters["weights"]
    origin = weights if weights in ("random", "pretrained") else "your"
    with draw(
        f"What each row does to the flow ({origin} weights)", note="Computed once, on two clips, so without intervals."
    ) as drawn:
        rows = [(label(point), maybe(error, point) or why_missing(point)) for point in points[1:]]
        plot.bars(drawn.axes, [("recipe", "the reference"), *rows], "mean endpoint error (px)")
    yield drawn


def wants_reference(result: Result, experiment: str) -> bool:
    """Where a CPU cannot show the effect, the stored GPU run is shown beside it."""
    if result.machine.gpus:
        return False
    if experiment == "curve":
        found = maybe(says.raft_knee, result.experiments["curve"])
        return not found or found.where != "within"
    return experiment in ("split", "savings")


FIGURES = {"stages": stages, "curve": curve, "split": split, "savings": savings}
KEY = "curve", 1
