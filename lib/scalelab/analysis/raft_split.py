"""What a raft-split result says."""

from functools import partial
from itertools import pairwise

from scalelab.results import points as read
from scalelab.results.curves import Knee, knee
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import (
    Claim,
    Outcome,
    claim,
    durations,
    held_if_above,
    interval,
    miss,
    number,
    plural,
    prose,
    sentence,
    sentences,
    size,
    versus,
    workers_noun,
)

LABELS = {
    "threads": "half the batch each, on threads",
    "a network each": "RAFT on one, I3D on the other",
    "dataparallel": "half the batch each, nn.DataParallel",
    "ddp": "half the batch each, DDP",
}
WORTHWHILE = 1.02  # a smaller gain is not worth its code
TOLERANCE = 0.15  # a prediction this close explains a speed-up


def raft_knee(curve: Experiment) -> Knee:
    return knee(select(curve, "one worker"))


def _half(curve: Experiment, split: Point) -> Point:
    name = "other one busy" if select(curve, "other one busy") else "one worker"
    return pick(curve, name, global_batch=split.global_batch // 2)


def predicted(curve: Experiment, split: Point) -> Estimate:
    """One worker's time for all the pairs over its time for half of them. The split's own samples play no part."""
    whole = pick(curve, "one worker", global_batch=split.global_batch)
    return ratio(read.step_times(whole), read.step_times(_half(curve, split)))


def measured(curve: Experiment, split: Point) -> Estimate:
    return read.speedup(split, pick(curve, "one worker", global_batch=split.global_batch))


def prediction_error(curve: Experiment, split: Point) -> Estimate:
    """The predicted speed-up over the measured one."""
    return ratio(read.step_times(split), read.step_times(_half(curve, split)))


def _largest_split(curve: Experiment) -> Point:
    splits = [split for split in select(curve, "two workers") if maybe(measured, curve, split)]
    if not splits:
        raise NotMeasured("No number of frame pairs ran both on one worker and on two.")
    return splits[-1]


def _knee_clause(curve: Experiment) -> str:
    found, smallest = raft_knee(curve), plural(pick(curve, "one worker").global_batch, "frame pair")
    return {
        "below": f"RAFT shows no knee here, because {smallest} already kept a worker mostly busy",
        "within": (
            f"RAFT fills a worker at {interval(found.batch, ' frame pairs')}, "
            "and past that knee its time grows with the pairs"
        ),
        "above": "RAFT's knee is at the top of the measured range or beyond it, so a worker may not be full yet",
    }[found.where]


def _split_clause(curve: Experiment, split: Point) -> str:
    gain = f"at {split.global_batch} pairs, {versus(workers_noun(split), 'one', measured(curve, split))}"
    forecast = maybe(predicted, curve, split)
    return gain + (f", where the curve predicts {interval(forecast, '×')}" if forecast else "")


def stages(result: Result) -> list[str]:
    point, p = result.experiments["stages"].points[0], result.parameters

    def share() -> str:
        return (
            f"a batch of {p['clips']} clips is {p['clips'] * p['pairs']} frame "
            f"pairs of {p['side']}×{p['side']}. A step took "
            f"{durations(read.step_s(point))}, and RAFT {interval(read.phase_pct(point, 'frozen'), '%')} of that"
        )

    def room() -> str:
        if not read.on_gpu(point):
            return ""
        used, card = read.fact(point, "peak_bytes"), result.machine.gpus[0].memory_bytes
        busy = maybe(read.gpu_pct, point)
        text = f"the step used {size(used)} of the card's {size(card)}"
        return text + (f", while the GPU was running a kernel {interval(busy, '%')} of the time" if busy else "")

    return sentences(share, room)


def curve(result: Result) -> list[str]:
    runs = result.experiments["curve"]

    def whole_card() -> str:
        found = knee(points) if (points := select(runs, "whole GPU")) else None
        return (
            f"the whole GPU's knee is at {interval(found.batch, ' pairs')}" if found and found.where == "within" else ""
        )

    def split(point: Point) -> str:
        off = miss(prediction_error(runs, point))
        found = raft_knee(runs)
        side = "is above the knee" if point.global_batch / 2 > found.batch.value else "is below the knee"
        side = "fills a worker" if found.where == "below" else side
        return f"{_split_clause(runs, point)}. Each half {side}, and the prediction is {off} the measurement"

    return sentences(lambda: _knee_clause(runs), whole_card, *(partial(split, p) for p in select(runs, "two workers")))


def against_single(runs: Experiment, point: Point) -> Estimate:
    return read.speedup(point, pick(runs, "single", worker_kind=point.worker_kind))


def split(result: Result) -> list[str]:
    runs = result.experiments["split"]

    def one(point: Point) -> str:
        return versus(f"{workers_noun(point)} ({LABELS[point.name]})", "one", against_single(runs, point))

    shared = any(not read.adds_compute(point) for point in runs.points)
    return sentences(
        *(partial(one, point) for point in runs.points if point.workers > 1),
        lambda: "replicas that share a device add no compute, so those figures show a strategy's own overhead" * shared,
    )


def tuned(runs: Experiment) -> Point:
    """Every saving short of caching, less any at the end that clearly lose. The fastest row could be a lucky one."""
    if not (ran := ok(runs.points[1:-1])):
        raise NotMeasured("None of the savings ran.")
    while len(ran) > 1 and read.speedup(ran[-1], ran[-2]).side_of(1) < 0:
        ran.pop()
    return ran[-1]


def _own_gains(runs: Experiment) -> list[tuple[str, Estimate]]:
    return [(point.name, read.speedup(point, before)) for before, point in pairwise(ok(runs.points[:-1]))]


def _tuned_clause(result: Result) -> str:
    runs = result.experiments["savings"]
    return versus("the tuned pipeline", "the question's recipe", read.speedup(tuned(runs), runs.points[0]))


def savings(result: Result) -> list[str]:
    runs, p = result.experiments["savings"], result.parameters
    recipe, cached = runs.points[0], runs.points[-1]

    def total() -> str:
        error, flow = (number(read.fact(tuned(runs), name), 2) for name in ("flow_error_px", "flow_px"))
        return (
            f"on one worker, with the rows down to “{tuned(runs).name}” and still {p['iterations']} iterations, "
            f"{_tuned_clause(result)}. "
            f"Its mean endpoint error was {error} px, on a mean flow of {flow} px"
        )

    def steps() -> str:
        parts = [
            f"{name} {interval(gain, '×')}{'' if gain.side_of(1) else ', cannot tell'}"
            for name, gain in _own_gains(runs)
        ]
        return f"each saving's own gain, on top of those before it: {'; '.join(parts)}" * bool(parts)

    weights = {
        "random": "RAFT's weights were random, not pretrained. The times do not depend on that, but the errors do: "
        "check them with -p weights pretrained",
        "pretrained": "RAFT's weights were torchvision's pretrained ones",
    }
    return sentences(
        total,
        steps,
        lambda: (
            versus("training on cached flow", "the recipe", read.speedup(cached, recipe)) + ", once the cache is full"
        ),
        lambda: weights.get(p["weights"], "RAFT's weights came from your file"),
    )


SECTIONS = {"stages": stages, "curve": curve, "split": split, "savings": savings}


def answer(result: Result) -> str:
    runs = result.experiments["curve"]

    def why() -> str:
        point, found = _largest_split(runs), raft_knee(runs)
        clause, knee_ = sentence(_split_clause(runs, point)), sentence(_knee_clause(runs))
        if measured(runs, point).side_of(1) <= 0:
            return f"At this size, a second worker was not clearly faster. {clause} {knee_}"
        if found.where == "above":
            return f"A second worker was faster, but we cannot tell that one was full. {clause} {knee_}"
        full = "the smallest batch" if found.where == "below" else interval(found.batch, " frame pairs")
        return (
            "Because a batch can fit in memory and still exhaust the compute. "
            f"RAFT keeps a worker busy from {full} on, so {_split_clause(runs, point)}"
        )

    def instead() -> str:
        return f"with no second worker, {_tuned_clause(result)}" if findings(result) else ""

    return prose(why, instead)


def claims(result: Result) -> list[Claim]:
    runs = result.experiments["curve"]

    def should_not_happen() -> tuple[Outcome, str]:
        point = _largest_split(runs)
        if not read.adds_compute(point):
            raise NotMeasured("This machine has no second worker that adds compute.")
        if (side := measured(runs, point).side_of(1)) < 0:  # true below the knee, which is not the question's case
            return "partly held", f"at this size it did not happen: {_split_clause(runs, point)}"
        return "did not hold" if side else "cannot tell", f"the batch fitted on one, yet {_split_clause(runs, point)}"

    def broken_gpu() -> tuple[Outcome, str]:
        point = _largest_split(runs)
        if not read.on_gpu(point):
            raise NotMeasured("This run used no GPU.")
        if held_if_above(measured(runs, point), 1) != "held":
            raise NotMeasured("This run found no speed-up to explain.")
        error = prediction_error(runs, point)
        text = (
            f"the amount of work alone predicts {interval(error, '×')} the "
            f"measured speed-up at {point.global_batch} pairs"
        )
        if error.low > 1 - TOLERANCE and error.high < 1 + TOLERANCE:
            return "did not hold", f"{text}, which leaves nothing for a fault to explain"
        return "cannot tell", text

    return [
        claim("If the batch fits on one GPU, two should not be faster.", should_not_happen),
        claim("Multithreading inside the GPU must be broken.", broken_gpu),
    ]


def findings(result: Result) -> list[Finding]:
    runs = result.experiments["savings"]
    best = maybe(tuned, runs)
    gain = best and maybe(read.speedup, best, runs.points[0])
    if not gain or gain.side_of(1) <= 0:
        return []
    helped = ", ".join(name for name, own in _own_gains(runs) if own.low > WORTHWHILE) or "none alone, only their sum"
    message = f"With no second worker, {_tuned_clause(result)}."
    return [
        cured("avoidable-work", "info", message, f"The savings that clearly gained: {helped}.", read.step_s(best).value)
    ]
