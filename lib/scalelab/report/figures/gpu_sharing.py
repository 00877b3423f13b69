"""The figures of gpu-sharing."""

from collections.abc import Iterator
from typing import Any

from scalelab.analysis import gpu_sharing as says
from scalelab.report import plot
from scalelab.report.plot import Panel, panel, why_missing
from scalelab.results.format import Point, Result
from scalelab.results.points import maybe, select
from scalelab.results.words import plural

ORDINARY = ("in turn", "threads", "processes", "processes under MPS")  # the ways that need no change to the model


def _draw(title: str, result: Result, experiment: str, **options: Any) -> Any:
    machine = result.machine
    shared = f"one {machine.gpus[0].name}" if machine.gpus else plural(machine.cores, "CPU core")
    return panel(title, result, experiment, f"Workers: models sharing {shared}", **options)


def _present(result: Result, experiment: str) -> list[Point]:
    return [point for point in result.experiments[experiment].points if point.status != "skipped"]


def _models(point: Point) -> float:
    return float(point.tags["models"])


def many(result: Result) -> Iterator[Panel]:
    runs, points = result.experiments["many"], _present(result, "many")
    count = result.parameters["models"]
    plain = [point for point in points if point.tags["models"] == count and point.name in ORDINARY]
    rows = [(point.name, maybe(says.times_one_model, runs, point) or why_missing(point)) for point in plain]
    note = f"At 1, all but one model come free. At {count}, sharing gains nothing. {plot.INTERVALS}"
    with _draw(
        f"The time of {count} small MLPs, against that of one", result, "many", note=note, rows=len(rows)
    ) as drawn:
        plot.bars(drawn.axes, rows, "time, relative to one model", "×", mark=1)
    yield drawn

    with _draw("Throughput against the number of small MLPs", result, "many") as drawn:
        for look, way in enumerate(dict.fromkeys(point.name for point in runs.points)):
            nudged = plot.nudged(_models, look % 2 * 3)
            plot.line(drawn.axes, select(runs, way), nudged, says.model_steps_per_s, way, look)
        plot.x_axis(drawn.axes, "models", [_models(point) for point in points])
        plot.y_axis(drawn.axes, "model-steps per second", log=True)
    yield drawn

    sizes = [(point, maybe(says.memory_bytes, runs, point)) for point in points if point.tags["models"] == count]
    rows = [(point.name, plot.exact(held / 2**20) if held else why_missing(point)) for point, held in sizes]
    counted = (
        "Peak tensors, plus what a process without MPS holds before it has any"
        if result.machine.gpus
        else "Growth of resident memory in a step, good to a few MiB, without each process's own half gigabyte"
    )
    with _draw(
        f"Memory for {count} small MLPs",
        result,
        "many",
        note=f"{counted}. Read once, so without intervals.",
        rows=len(rows),
    ) as drawn:
        plot.bars(drawn.axes, rows, "memory (MiB)")
    yield drawn


def _against_in_turn(title: str, result: Result, experiment: str) -> Panel:
    runs, points = result.experiments[experiment], _present(result, experiment)
    rows = [(point.name, maybe(says.against_in_turn, runs, point) or why_missing(point)) for point in points]
    with _draw(title, result, experiment, rows=len(rows)) as drawn:
        plot.bars(drawn.axes, rows, "speed-up over training in turn", "×", mark=1)
    return drawn


def large(result: Result) -> Iterator[Panel]:
    p, count = result.parameters, result.experiments["large"].points[0].tags["models"]
    yield _against_in_turn(
        f"{count} large MLPs (width {p['large_width']:,}, batch {p['large_batch']:,})", result, "large"
    )


def pair(result: Result) -> Iterator[Panel]:
    yield _against_in_turn(f"MobileNet beside ResNet-18 (batch {result.parameters['pair_batch']})", result, "pair")


def narrow(result: Result) -> Iterator[Panel]:
    runs, count = result.experiments["narrow"], result.parameters["models"]
    if _present(result, "narrow"):
        rows = [
            (
                f"{count} " * (point is not runs.points[0]) + point.name,
                maybe(says.times_one, runs, point) or why_missing(point),
            )
            for point in runs.points
        ]
        with _draw(
            "A long, narrow kernel in each process",
            result,
            "narrow",
            note=f"Lower is better. {plot.INTERVALS}",
            rows=len(rows),
        ) as drawn:
            plot.bars(drawn.axes, rows, "time, relative to one process", "×", mark=1)
        yield drawn


def function(result: Result) -> Iterator[Panel]:
    yield _against_in_turn(
        f"train_many from call to return, {result.parameters['models']} small MLPs", result, "function"
    )


def timeline(result: Result) -> Iterator[Panel]:
    runs, note = (
        result.experiments["timeline"],
        "Each bar is a kernel, in one profiled stretch: no intervals. The profiler slows launches.",
    )
    for point in (point for point in _present(result, "timeline") if point.kernels):
        streams = sorted({stream for stream, _, _ in point.kernels})
        with _draw(f"What the GPU runs: {point.name}", result, "timeline", note=note, rows=3) as drawn:
            for row, stream in enumerate(streams):
                spans = [(start, length) for own, start, length in point.kernels if own == stream]
                drawn.axes.broken_barh(spans, (row - 0.4, 0.8), color=plot.COLOURS[0], linewidth=0)
            drawn.axes.set(xlim=(0, runs.facts["timeline_us"]), ylim=(max(len(streams), 5) - 0.4, -0.6), yticks=[])
            drawn.axes.set(xlabel="time (µs)", ylabel="a row per stream")
        yield drawn


def wants_reference(result: Result, experiment: str) -> bool:
    """Every experiment has ways, or a point, that a CPU cannot show."""
    return not result.machine.gpus


FIGURES = {"many": many, "large": large, "pair": pair, "narrow": narrow, "function": function, "timeline": timeline}
KEY = "many", 0
