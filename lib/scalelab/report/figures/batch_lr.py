"""The figures of batch-lr."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter

import numpy as np

from scalelab.analysis import batch_lr as says
from scalelab.report import plot
from scalelab.report.plot import Panel, panel
from scalelab.results import points as read
from scalelab.results.curves import knee
from scalelab.results.format import Point, Result
from scalelab.results.points import maybe, ok, pick, select
from scalelab.results.stats import Estimate, geometric
from scalelab.results.words import plural

BATCH = attrgetter("global_batch")
SEEDS = "Whiskers: 95% intervals over seeds."
MISSED = "a seed missed the target"


def throughput(result: Result) -> Iterator[Panel]:
    points = result.experiments["throughput"].points
    draw, model = partial(panel, result=result, experiment="throughput", points=points), points[0].workload
    found, gpu = maybe(knee, points), read.on_gpu(points[0])

    def sweep(
        title: str, quantity: plot.Quantity, label: str, top: float | None = None, note: str = plot.INTERVALS
    ) -> Panel:
        with draw(f"{title} against batch size ({model})", note=note) as drawn:
            plot.line(drawn.axes, points, BATCH, quantity)
            if found and found.where == "within":
                plot.upright(drawn.axes, found.batch, "the knee, where the worker is full")
            plot.x_axis(drawn.axes, "batch size (samples)", [BATCH(point) for point in points])
            plot.y_axis(drawn.axes, label, log=not top, top=top)
        return drawn

    def megabytes(point: Point) -> Estimate:
        return plot.exact(max(read.fact(point, "peak_bytes"), 4096) / 2**20)

    yield sweep("Throughput", read.samples_per_s, "samples per second")
    counted = "Weights, optimizer state and activations" if gpu else "Resident memory's growth, to a few MiB"
    yield sweep("Peak memory", megabytes, "peak memory (MiB)", note=f"{counted}, read once, so without an interval.")
    if gpu:
        yield sweep("GPU utilisation", read.gpu_pct, "time with a kernel running (%)", top=105)
    else:
        note = f"A core counts as busy in Python too, so this cannot show whether it is full. {plot.INTERVALS}"
        yield sweep("CPU use", lambda point: read.cpu_cores(point).scaled(100), "use of one core (%)", 110, note)


def tuning(result: Result) -> Iterator[Panel]:
    trials = result.experiments["tuning"]
    best, batches = ok(select(trials, "best")), sorted({BATCH(point) for point in trials.points})
    note = "Rates were tried a factor of two apart on two seeds, so the best is known to about that factor."
    with panel("The best learning rate against batch size", result, "tuning", trials.points, note) as drawn:
        for point in ok(trials.points):
            drawn.axes.plot(
                BATCH(point), point.tags["lr"], "o", color="#999999", mfc="white", label="tried", gid="values"
            )
        plot.line(drawn.axes, best, BATCH, lambda point: plot.exact(float(point.tags["lr"])), "best")
        if best:
            growth = np.array(batches) / BATCH(best[0])
            for look, (name, power) in enumerate({"linear rule": 1, "square-root rule": 0.5}.items(), 1):
                drawn.axes.plot(
                    batches, float(best[0].tags["lr"]) * growth**power, "--", color=plot.COLOURS[look], label=name
                )
        plot.x_axis(drawn.axes, "batch size (samples)", batches)
        plot.y_axis(drawn.axes, "learning rate (SGD with momentum)", log=True)
    yield drawn


def _steps(point: Point) -> Estimate:
    return geometric(says.steps_by_seed(point).values())


def _seconds(point: Point) -> Estimate:
    return geometric(says.seconds_by_seed(point).values())


def rules(result: Result) -> Iterator[Panel]:
    runs, goal = result.experiments["rules"], says.target(result)
    draw = partial(panel, result=result, experiment="rules", points=runs.points)
    batches = sorted({BATCH(point) for point in runs.points})

    for title, quantity, label in [("Steps", _steps, "steps"), ("Time", _seconds, "training time (s)")]:
        with draw(f"{title} to {goal} ({runs.points[0].workload})", note=f"Lower is better. {SEEDS}") as drawn:
            for look, rule in enumerate(says.RULES):
                # Every rule starts from the smallest batch's tuned run.
                points = [runs.points[0]] * (rule != "tuned") + select(runs, rule)
                nudged = plot.nudged(BATCH, look - 2)
                plot.line(drawn.axes, points, nudged, quantity, rule, look, MISSED, linewidth=1.2 if look else 2.4)
            plot.x_axis(drawn.axes, "batch size (samples)", batches)
            plot.y_axis(drawn.axes, label, log=True)
        yield drawn

    with draw(
        "The critical batch size beside the gradient noise scale", note="Whiskers and bands: 95% intervals over seeds."
    ) as drawn:
        plot.line(drawn.axes, select(runs, "tuned"), BATCH, _steps, "measured, tuned rate", missed=MISSED, linestyle="")
        if fitted := maybe(says.critical_batch, runs):
            (critical, fewest), smooth = fitted, np.geomspace(batches[0], batches[-1])
            drawn.axes.plot(
                smooth, fewest.value * (1 + critical.value / smooth), color=plot.COLOURS[0], lw=1, label="fitted model"
            )
            plot.upright(drawn.axes, critical, "critical batch", plot.COLOURS[0])
        if noise := maybe(says.noise_scale, runs):
            plot.upright(drawn.axes, noise, "noise scale", plot.COLOURS[1])
        plot.x_axis(drawn.axes, "batch size (samples)", batches)
        plot.y_axis(drawn.axes, f"steps to {goal}", log=True)
    yield drawn


def workers(result: Result) -> Iterator[Panel]:
    runs, goal = result.experiments["workers"], says.target(result)
    draw, one = partial(panel, result=result, experiment="workers", points=runs.points), runs.points[0]
    for title, quantity, label in [("Time", _seconds, "training time (s)"), ("Steps", _steps, "steps")]:
        with draw(f"{title} to {goal} with DDP ({one.workload})", note=f"Lower is better. {SEEDS}") as drawn:
            for look, way in enumerate(says.WAYS):
                plot.line(drawn.axes, [one, *select(runs, way)], attrgetter("workers"), quantity, way, look, MISSED)
            plot.x_axis(drawn.axes, "workers", [point.workers for point in runs.points])
            plot.y_axis(drawn.axes, label)
        yield drawn
    rows = [(plural(point.workers, "worker"), point) for point in [one, *select(runs, says.WAYS[0])]]
    with draw("Where a step goes at a fixed global batch", note=SEEDS, rows=len(rows)) as drawn:
        plot.phase_bars(drawn.axes, rows)
    yield drawn


def _loaders(point: Point) -> str:
    return point.name if point.loader_workers is None else plural(point.loader_workers, "loader worker")


def loader(result: Result) -> Iterator[Panel]:
    runs = result.experiments["loader"]
    draw, cropped = partial(panel, result=result, experiment="loader", points=runs.points), select(runs, "cropped")
    gpu = read.on_gpu(cropped[0])

    source = "NVML's readings" if gpu else "The share of time outside loading"
    with draw(
        "Utilisation while regions are cropped", note=f"{source} in the first round: a raw trace, without intervals."
    ) as drawn:
        shown = [cropped[0], *[point for point in [says.cure(runs) or cropped[-1]] if point is not cropped[0]]]
        for look, point in zip((1, 0), shown, strict=False):
            if point.samples and (trace := point.samples[0].trace):
                drawn.axes.step(
                    *zip(*trace, strict=True),
                    color=plot.COLOURS[look],
                    linestyle="-" if look else "--",
                    label=_loaders(point),
                )
        if ceiling := maybe(read.gpu_pct, pick(runs, "already loaded")):
            plot.level(drawn.axes, ceiling.value, "mean with no loading at all")
        drawn.axes.set_xlabel("time (s)")
        plot.y_axis(drawn.axes, "GPU utilisation (%)" if gpu else "time spent training (%)", top=105)
        drawn.axes.set_ylim(bottom=-3)
    yield drawn

    rows = [(_loaders(point), point) for point in [*cropped, pick(runs, "already loaded")]]
    with draw(f"Where a step goes ({cropped[0].workload})", rows=len(rows)) as drawn:
        plot.phase_bars(drawn.axes, rows)
    yield drawn


FIGURES = {"throughput": throughput, "tuning": tuning, "rules": rules, "workers": workers, "loader": loader}
KEY = "workers", 0
