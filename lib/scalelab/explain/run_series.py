"""Sets the runs of training logs against each other, as series over their counts of workers."""

from collections import defaultdict

from scalelab.explain import series
from scalelab.explain.files import Unreadable
from scalelab.explain.headers import PREFERENCE
from scalelab.explain.record import LoggedRun, Parts, Series, Timing


def _timed(run: LoggedRun, quantity: str, others: list[LoggedRun]) -> series.TimedRun:
    """With its batch in terms that the other runs may have too."""
    timing = run.timings[quantity]
    workers = run.workers or 1
    labels = {name: run.labels.get(name, "") for other in others for name in other.labels}
    labels["batch"] = f"{min(run.batches.values(), default=0):.0f}".lstrip("0")
    numbers = run.batches | {"nodes": run.nodes}
    if timing.per == "node" and run.unit != "machines":
        raise Unreadable("Its rates are for each node, but its runs count GPUs. Give the whole job's rates.")
    per_s = timing.per_s * (workers if timing.per in ("worker", "node") else 1)
    timed = series.TimedRun(run.id, workers, per_s, numbers, labels)
    if workers == 1 and "batch" in numbers:
        numbers.setdefault("worker batch", numbers["batch"])
    if "worker batch" in numbers and any("global batch" in other.batches for other in others):
        numbers.setdefault("global batch", numbers["worker batch"] * timed.replicas * timed.accumulation)
    if "step" in run.timings:
        numbers["steps_per_s"] = run.timings["step"].per_s
    if any(other.timings[quantity].per == "unsure" for other in others):
        numbers["unsure"] = 1
    return timed


def _bars_give_batch(timings: list[Timing], timed: list[series.TimedRun]) -> bool:
    """Bars that shorten as the workers grow are over the same samples, so their lengths give the batch."""
    lengths = {bar.length for bar in timings}
    if 0 in lengths or len(lengths) == 1 or series.common_roles(timed) & {"global batch", "worker batch"}:
        return False
    steps = [bar.length * run.workers for bar, run in zip(timings, timed, strict=True)]
    return max(steps) < 1.05 * min(steps) or all(bar.of_epoch for bar in timings)


def _compared(runs: list[LoggedRun], quantity: str) -> dict[str, Series]:
    timed = [_timed(run, quantity, runs) for run in runs]
    timings = [run.timings[quantity] for run in runs]
    by_bars = quantity == "step" and _bars_give_batch(timings, timed)
    if by_bars:
        for bar, run in zip(timings, timed, strict=True):
            run.numbers["global batch"] = 1 / bar.length
    may_be_per_gpu = quantity == "samples" and not any(timing.per for timing in timings)
    return series.find(timed, quantity, unit=runs[0].unit, batch_from_bars=by_bars, may_be_per_gpu=may_be_per_gpu)


def _compare(logs: Parts) -> None:
    """Each log gets the joint facts, and the first one the runs."""
    runs = [run for log in logs for run in log.details["runs"]]
    alike = defaultdict(list)
    for quantity in PREFERENCE:
        for run in runs:
            if run.workers and quantity in run.timings:
                alike[quantity, run.unit, run.timings[quantity].is_tokens].append(run)
    compared: list[Series] = []
    reason = ""
    for (quantity, *_), own in alike.items():
        used = {name for each in compared for name in each.runs}
        if len({run.workers for run in own}) > 1 and {run.id for run in own} - used:
            try:
                compared += _compared(own, quantity).values()
            except Unreadable as error:
                reason = str(error)
    for log in logs:
        log.facts |= series.facts(compared)
    logs[0].details |= {"compared": runs, "reason": reason}


def compare(logs: Parts) -> None:
    """Files that hold only one count of workers are compared with each other."""
    together = defaultdict(list)
    for at, log in enumerate(logs):
        for number, run in enumerate(log.details["runs"]):
            run.id = f"{at}.{number}"
            run.file = log.name
        together[log.name if len(set(log.facts["workers"]) - {None}) > 1 else ""].append(log)
    for each in together.values():
        _compare(each)
