"""Strategies against worker count: for the threads-processes study and for the reader's own model."""

from functools import partial
from operator import attrgetter

from scalelab.analysis.threads_processes import LABELS, against_single
from scalelab.report import plot
from scalelab.report.plot import Panel, panel
from scalelab.results.format import Result
from scalelab.results.points import maybe, pick, select, step_s
from scalelab.results.words import number


def speedups(result: Result, experiment: str, scaling: str) -> Panel:
    runs = result.experiments[experiment]
    one, points = pick(runs, "single"), select(runs, scaling=scaling)
    batch = f"a batch of {one.global_batch} {'each' if scaling == 'weak' else 'split among them'}"
    time = f" One worker takes {number(1000 * step.value, 2)} ms a step." if (step := maybe(step_s, one)) else ""
    title = f"Speed-up of more workers, with {batch} ({one.workload})"
    with panel(title, result, experiment, points, f"{plot.INTERVALS}{time}") as drawn:
        for look, (strategy, label) in enumerate(LABELS.items()):
            if own := [point for point in select(runs, strategy, scaling=scaling) if point.status != "skipped"]:
                plot.line(drawn.axes, [one, *own], attrgetter("workers"), partial(against_single, runs), label, look)
        plot.level(drawn.axes, 1, "one worker")
        plot.x_axis(drawn.axes, "workers", [1, *(point.workers for point in points)])
        plot.y_axis(drawn.axes, "samples/s, relative to one worker (×)")
    return drawn


def phases(result: Result, experiment: str, scaling: str) -> Panel:
    runs = result.experiments[experiment]
    most = max(point.workers for point in runs.points)
    points = select(runs, scaling=scaling, workers=most)
    rows = [("one worker", pick(runs, "single"))] + [(LABELS[point.name], point) for point in points]
    note = f"Phases as the first worker sees them, so sync includes waiting for the others. {plot.INTERVALS}"
    title = (
        f"Where a step of {most} workers goes, with {'a whole batch each' if scaling == 'weak' else 'the batch split'}"
    )
    with panel(title, result, experiment, points, note, len(rows)) as drawn:
        plot.phase_bars(drawn.axes, rows)
    return drawn
