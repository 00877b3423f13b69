"""What a raft-split result says."""

from scalelab.report.views import Views
from scalelab.results.curves import knee
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import experiment_of, maybe, ok, pick, select, speedup, step_times
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import plural, prose, times, versus, workers_noun

# Each adds to those before it.
SAVINGS = ["leaner lookup", "float16", "one upsampling", "encode frames once", "CUDA graph", "channels last"]


def predicted(curve: Experiment, split: Point) -> Estimate:
    """One worker's time for all the pairs over its time for half of them. The split's own samples play no part."""
    name = "other one busy" if select(curve, "other one busy") else "one worker"
    half = pick(curve, name, global_batch=split.global_batch // 2)
    return ratio(step_times(pick(curve, "one worker", global_batch=split.global_batch)), step_times(half))


def measured(curve: Experiment, split: Point) -> Estimate:
    return speedup(split, pick(curve, "one worker", global_batch=split.global_batch))


def _largest_split(result: Result) -> tuple[Experiment, Point]:
    curve = experiment_of(result, "curve")
    if not (splits := [split for split in select(curve, "two workers") if maybe(measured, curve, split)]):
        raise NotMeasured("No batch ran both on one worker and on two.")
    return curve, max(splits, key=lambda split: split.global_batch)


def _prediction(result: Result) -> str:
    return f"one worker's own times predict a speed-up of {times(predicted(*_largest_split(result)).value)}"


def curve(run: Views) -> list[str]:
    gains = {split.global_batch: maybe(predicted, run.runs, split) for split in select(run.runs, "two workers")}
    curves = {"predicted from one worker": sorted((batch, gain.value) for batch, gain in gains.items() if gain)}
    run.lines("global_batch", against="one worker", title="A batch split over two workers", workers=2, curves=curves)
    return [f"At the largest batch, {_prediction(run.result)}."]


def tuned(runs: Experiment) -> Point:
    """Every saving short of caching, less any at the end that clearly lose. The fastest row could be a lucky one."""
    if not (ran := ok([point for name in SAVINGS for point in select(runs, name)])):
        raise NotMeasured("None of the savings ran.")
    while len(ran) > 1 and speedup(ran[-1], ran[-2]).side_of(1) < 0:
        ran.pop()
    return ran[-1]


def answer(result: Result) -> str:
    def why() -> str:
        runs, split = _largest_split(result)
        gain, full = measured(runs, split), knee(select(runs, "one worker"))
        lead = "A batch can fit in memory and still use up all the compute"
        if gain.side_of(1) <= 0:
            lead = "At this size, a second worker was not clearly faster"
        elif full.where == "above":
            lead = "A second worker was faster, but we cannot tell why"
        noun = "frame pair" if split.workload.startswith("raft_") else "sample"
        clause = versus(workers_noun(split), "one", gain, headline=True)
        return f"{lead}. With a batch of {plural(split.global_batch, noun)}, {clause}. {full.words(noun)}"

    def instead() -> str:
        gain = speedup(tuned(runs := experiment_of(result, "savings")), pick(runs, "recipe"))
        return f"with no second worker, {versus('the tuned pipeline', 'the recipe', gain)}" if gain.low > 1 else ""

    return prose(why, lambda: _prediction(result), instead)


EXPLAINED = {"curve": curve}
HEADLINE = "curve"
