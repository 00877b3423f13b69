"""The figures of threads-processes."""

from collections.abc import Iterator
from functools import partial

from scalelab.analysis import threads_processes as says
from scalelab.report import plot
from scalelab.report.figures import lineup
from scalelab.report.plot import Panel, panel, why_missing
from scalelab.results import points as read
from scalelab.results.format import Result
from scalelab.results.points import maybe, pick, select
from scalelab.results.words import plural, workers_noun

LADDER = {
    "lone processes": "processes that exchange nothing",
    "lone threads": "+ one interpreter (threads, one GIL)",
    "threads": "+ exchange of gradients, weights",
    "rebuilt replicas": "+ rebuilt replicas (emulated)",
    "dataparallel": "real nn.DataParallel",
}


def strategies(result: Result) -> Iterator[Panel]:
    runs = result.experiments["strategies"]
    yield lineup.speedups(result, "strategies", "weak")
    yield lineup.speedups(result, "strategies", "strong")

    split, whole = says.widest(runs, "loop", scaling="strong"), says.widest(runs, "ddp", scaling="weak")
    rows = [
        (f"{label}: {unit}", maybe(quantity, runs, point) or why_missing(point))
        for label, point in [("loop, batch split", split), ("DDP, a batch each", whole)]
        for unit, quantity in [("iterations/s", says.steps_ratio), ("samples/s", says.against_single)]
    ]
    with panel(
        f"Iterations per second against samples per second, {whole.workers} workers",
        result,
        "strategies",
        [whole],
        rows=4,
    ) as drawn:
        plot.bars(drawn.axes, rows, "relative to one worker", "×", mark=1)
    yield drawn
    yield lineup.phases(result, "strategies", "weak")


def op_size(result: Result) -> Iterator[Panel]:
    runs = result.experiments["op-size"]
    for kind in dict.fromkeys(point.worker_kind for point in select(runs, "threads")):
        points = select(runs, "threads", worker_kind=kind)
        with panel(
            f"Speed-up of {workers_noun(points[0])}, from tiny to large operations", result, "op-size", points
        ) as drawn:
            for look, (strategy, label) in enumerate(says.LABELS.items()):
                own = select(runs, strategy, worker_kind=kind)
                plot.line(
                    drawn.axes,
                    own,
                    lambda p: p.global_batch / p.workers,
                    partial(says.against_single, runs),
                    label,
                    look,
                )
            plot.level(drawn.axes, 1, "one worker")
            plot.x_axis(drawn.axes, "worker batch (samples in each operation)", result.parameters["op_batches"])
            plot.y_axis(drawn.axes, "samples/s, relative to one worker (×)")
        yield drawn


def causes(result: Result) -> Iterator[Panel]:
    runs = result.experiments["causes"]
    for word, batch in says.ends(result).items():
        points = [pick(runs, name, worker_batch=batch) for name in LADDER]
        rows = [(LADDER[point.name], maybe(read.step_ms, point) or why_missing(point)) for point in points]
        title = f"One cost more in each row: {points[0].workers} workers, {word} operations (worker batch {batch:,})"
        with panel(title, result, "causes", points, rows=len(rows)) as drawn:
            plot.bars(drawn.axes, rows, "step time (ms)")
        yield drawn


def one_process(result: Result) -> Iterator[Panel]:
    runs = result.experiments["one-process"]
    one, count = runs.points[0], runs.points[-1].workers
    labels = {
        "single": "one worker",
        "single without Python": "one worker, CUDA graph" if read.on_gpu(one) else "one worker, traced",
        "threads": f"{count} threads",
        "one process without Python": f"one loop over {count} CUDA graphs"
        if read.on_gpu(one)
        else f"{count} threads, traced",
        "ddp": f"{count} DDP processes",
    }
    rows = [(labels[point.name], maybe(read.speedup, point, one) or why_missing(point)) for point in runs.points]
    with panel(
        "Tiny operations, with and without Python in the step", result, "one-process", runs.points, rows=len(rows)
    ) as drawn:
        plot.bars(drawn.axes, rows, "samples/s, relative to one worker", "×", mark=1)
    yield drawn


def oversubscription(result: Result) -> Iterator[Panel]:
    points = result.experiments["oversubscription"].points
    rows = [
        (f"{plural(point.threads, 'thread')} each", maybe(read.step_ms, point) or why_missing(point))
        for point in points
    ]
    title = f"{points[0].workers} DDP processes on {plural(result.machine.cores, 'core')}, by threads per process"
    with panel(title, result, "oversubscription", points, rows=len(rows)) as drawn:
        plot.bars(drawn.axes, rows, "step time (ms)")
    yield drawn


FIGURES = {
    "strategies": strategies,
    "op-size": op_size,
    "causes": causes,
    "one-process": one_process,
    "oversubscription": oversubscription,
}
KEY = "causes", 0
