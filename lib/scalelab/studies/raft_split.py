"""What a raft-split result says."""

import math
from contextlib import suppress

from scalelab.report.views import Views
from scalelab.results.curves import knee
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import (
    adds_compute,
    experiment_of,
    maybe,
    named,
    pick,
    select,
    speedup,
    step_ratio,
    step_s,
)
from scalelab.results.stats import Estimate, NotMeasured
from scalelab.results.words import interval, plural, prose, times, versus, workers_noun

# Of the experiments "savings" and then "compiled". Each adds to those before it.
RUNGS = [
    "leaner lookup",
    "float16",
    "one upsampling",
    "encode frames once",
    "CUDA graph",
    "channels last",
    "tuned by hand",
    "cuDNN benchmark",
    "compiled update block",
    "compiled encoders",
    "compiled lookup",
    "merged gates",
    "aligned channels",
    "float16 correlations",
    "I3D channels last",
    "I3D folded stem",
    "I3D pools by axis",
    "compiled I3D stem",
]
WORTHWHILE = 1.25  # the least speed-up that is worth a second worker
LEAD = "A batch can fit in a GPU's memory and still use up all its compute, so split it over a second GPU"
OTHERWISE = {
    0: ". This run cannot tell whether that pays here, so measure more rounds or a larger batch",
    -1: ". Here, though, the batch leaves compute to spare, so raise it before you add a second worker",
}


def predicted(curve: Experiment, split: Point) -> Estimate:
    """One worker's time for all the pairs over its time for half of them. The split's own samples play no part."""
    name = "other one busy" if select(curve, "other one busy") else "one worker"
    half = pick(curve, name, global_batch=split.global_batch // 2)
    return step_ratio(pick(curve, "one worker", global_batch=split.global_batch), half)


def measured(curve: Experiment, split: Point) -> Estimate:
    return speedup(split, pick(curve, "one worker", global_batch=split.global_batch))


def _whole(curve: Experiment) -> str:
    """The name of one worker that has a device to itself."""
    return "whole GPU" if select(curve, "whole GPU") else "one worker"


def expected(curve: Experiment, batch: int) -> Estimate:
    """What a second whole worker can give: the time for a batch over the time for half of it."""
    return step_ratio(*(pick(curve, _whole(curve), global_batch=each) for each in (batch, batch // 2)))


def _largest_split(curve: Experiment) -> Point:
    splits = [split for split in select(curve, "two workers") if maybe(expected, curve, split.global_batch)]
    if not splits:
        raise NotMeasured("One worker ran at no batch together with its half.")
    return max(splits, key=lambda split: split.global_batch)


def _check(curve: Experiment) -> str:
    split = _largest_split(curve)
    clause = versus(workers_noun(split), "one of them", measured(curve, split))
    method = "Timing each half while the other worker is busy" if select(curve, "other one busy") else "The same method"
    return f"As a check, {clause}. {method} predicts {times(predicted(curve, split).value)}."


def curve(run: Views) -> list[str]:
    runs = run.runs
    whole = {}
    own = {}
    for batch in run.values("global_batch", name="two workers"):
        with suppress(NotMeasured):
            whole[batch] = expected(runs, batch).value
        with suppress(NotMeasured):
            own[batch] = predicted(runs, run.pick("two workers", global_batch=batch)).value
    curves = {f"predicted for two {'whole GPUs' if run.result.machine.gpus else 'cores that share nothing'}": whole}
    if select(runs, "other one busy"):
        curves["predicted for these two workers"] = own
    run.lines("global_batch", against="one worker", title="A batch split over two workers", workers=2, curves=curves)
    return [_check(runs)]


def tuned(runs: Experiment) -> Point:
    """The last rung short of caching that no earlier one clearly beats. The fastest could be so by luck."""
    rungs = named(runs, RUNGS)
    if not rungs:
        raise NotMeasured("None of the savings ran.")
    while any(speedup(rungs[-1], earlier).high < 1 for earlier in rungs[:-1]):
        rungs.pop()
    return rungs[-1]


def compiled(run: Views) -> list[str]:
    """A rung reuses what those before it compiled, so the tuned one's compile time is the sum up to it."""
    runs = run.runs
    left_out = list(dict.fromkeys(point.note for point in runs.points))
    if not named(runs, ["recipe"]):
        return left_out
    start = pick(runs, "tuned by hand")
    last = tuned(runs)
    rungs = named(runs, RUNGS[: RUNGS.index(last.name) + 1])
    said = [f"Up to “{last.name}”, {versus('the pipeline', 'the posted one', speedup(last, pick(runs, 'recipe')))}."]
    # I3D's rungs leave the flow as it was, and have no error of their own.
    errors = [rung.facts["flow_error_px"] / rung.facts["flow_px"] for rung in rungs if rung.facts.get("flow_px")]
    if errors:
        weights = "random" if run.result.parameters["weights"] == "random" else "trained"
        said.append(f"With {weights} weights, its mean endpoint error is {errors[-1]:.2%} of the mean flow.")
    if speedup(last, start).low > 1:
        spent_s = sum(max(0, rung.facts["startup_s"] - start.facts["startup_s"]) for rung in rungs)
        steps = math.ceil(spent_s / (step_s(start).value - step_s(last).value))
        said.append(f"Compiling took {spent_s:.0f} s, which {steps:,} steps repay against “tuned by hand”.")
    return said + left_out


def answer(result: Result) -> str:
    runs = experiment_of(result, "curve")

    def why() -> str:
        split = _largest_split(runs)
        batch = split.global_batch
        gain = expected(runs, batch)
        got = maybe(measured, runs, split)
        doubt = OTHERWISE.get(gain.side_of(WORTHWHILE), "")
        if gain.low > WORTHWHILE and got and adds_compute(split) and got.low <= 1:
            doubt = ". Here, though, a second worker did not give that gain, so try before you buy"
        noun = "frame pair" if split.workload.startswith("raft_") else "sample"
        worker = "whole GPU" if result.machine.gpus else "CPU core"
        asker = ". The forum post got 1.93×" if noun != "sample" else ""
        return (
            f"{LEAD}. One {worker} took {interval(gain, '×')} as long for {plural(batch, noun)} as for {batch // 2:,}. "
            f"That is about the speed-up from a second one{asker}{doubt}. "
            f"{knee(select(runs, _whole(runs))).words(noun)}"
        )

    def instead() -> str:
        ladder = result.experiments.get("compiled")
        rungs = ladder if ladder and named(ladder, ["recipe"]) else experiment_of(result, "savings")
        gain = speedup(tuned(rungs), pick(rungs, "recipe"))
        return (
            f"with no second worker, {versus('a rewritten pipeline', 'the posted one', gain)}" if gain.low > 1 else ""
        )

    return prose(why, lambda: _check(runs), instead)


EXPLAINED = {"curve": curve, "compiled": compiled}
HEADLINE = "curve"
