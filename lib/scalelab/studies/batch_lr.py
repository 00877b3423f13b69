"""What a batch-lr result says."""

from functools import partial
from typing import Any

import numpy as np

from scalelab.report.views import Views
from scalelab.results import points as read
from scalelab.results.curves import fit_critical_batch
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import INPUT_BOUND_PCT, experiment_of, maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, geometric
from scalelab.results.words import number, plural, prose, sentences, versus, workers_noun

SPLIT, SCALED = "fixed global batch", "scaled batch and rate"
CURED_PCT = 10  # handing a batch over is never quite free


def critical_batch(rules: Experiment) -> tuple[Estimate, Estimate]:
    """The critical batch size and the fewest steps, fitted seed by seed to the tuned runs."""
    runs = {point.global_batch: maybe(read.to_target, point, "steps") for point in select(rules, "tuned")}
    curves = {batch: steps for batch, steps in runs.items() if steps}
    if len(curves) < 3:
        raise NotMeasured("The critical batch size needs three batch sizes at which every seed reached the target.")
    seeds = set.intersection(*map(set, curves.values()))
    fits = [fit_critical_batch({batch: steps[seed] for batch, steps in curves.items()}) for seed in seeds]
    return geometric(fit[0] for fit in fits), geometric(fit[1] for fit in fits)


def _critical(result: Result) -> str:
    rules = experiment_of(result, "rules")
    critical, batches = critical_batch(rules)[0], [point.global_batch for point in select(rules, "tuned")]
    if critical.high > 10 * critical.low or not min(batches) <= critical.value <= max(batches):
        return f"batches of {min(batches)} to {max(batches)} did not pin down the critical batch size"
    return f"past a batch of about {number(critical.value, 2)}, a larger one can at best halve the steps"


def rules(run: Views) -> list[str]:
    tuned, (critical, fewest) = select(run.runs, "tuned"), critical_batch(run.runs)
    noise = maybe(geometric, [each.noise_scale for point in tuned for each in point.samples if each.noise_scale])
    smooth = np.geomspace(min(each.global_batch for each in tuned), max(each.global_batch for each in tuned))
    curves = {"fitted model": [(batch, fewest.value * (1 + critical.value / batch)) for batch in smooth]}
    marks = {"critical batch": critical, "noise scale": noise}
    run.lines("batch", "steps_to_target", title="The critical batch size", marks=marks, curves=curves, name="tuned")
    estimate = f"the gradient noise scale puts the critical batch at {number(noise.value, 2)}" if noise else ""
    return sentences(partial(_critical, run.result), lambda: estimate)


def _loading(result: Result) -> tuple[list[Point], str]:
    """The run that loads in the loop, then any with the fewest loader workers that cure that, and what they show."""
    runs = experiment_of(result, "loader")
    inline = pick(runs, name := "cropped" if select(runs, "cropped") else "loading", loader_workers=0)
    said = f"data loading took {read.phase_pct(inline, 'load').value:.0f}% of a step without loader workers"
    for point in sorted(ok(select(runs, name)), key=lambda point: point.loader_workers or 0):
        count, left = plural(point.loader_workers or 0, "loader worker"), read.phase_pct(point, "load")
        if left.high < CURED_PCT:
            return ([inline], said) if point is inline else ([inline, point], f"{said}. {count} cured that")
    return [inline], f"{said}. With {count}, it still took {left.value:.0f}%"


def loader(run: Views) -> list[str]:
    points, said = _loading(run.result)

    def paint(axes: Any) -> None:
        for point in (point for point in points if point.samples[0].trace):
            label = plural(point.loader_workers or 0, "loader worker")
            axes.step(*zip(*point.samples[0].trace, strict=True), label=label)
        axes.set(xlabel="time (s)", ylabel="utilisation (%)", ylim=(-3, 105))

    source = "NVML's readings" if read.on_gpu(points[0]) else "The share of time outside loading"
    run.draw("Utilisation over time", points, paint, note=f"{source} in the first round, without intervals.")
    return sentences(lambda: said)


def answer(result: Result) -> str:
    def most(way: str) -> Point:
        return pick(experiment_of(result, "workers"), way, most="workers")

    def gain(way: str) -> Estimate:
        return read.speedup(most(way), most("one worker"))

    def split() -> str:
        side, scaled = gain(SPLIT).side_of(1), maybe(gain, SCALED)
        lead = "Do not split a batch this small over more workers" if side else "More workers made no clear difference"
        if side > 0:
            lead = "More workers pay here, even with the batch split among them"
        elif scaled and scaled.side_of(1) > 0:
            lead = "Scale the batch and the learning rate with the workers"
        target = experiment_of(result, "tuning").facts["target_accuracy"]
        clause = versus(workers_noun(most(SPLIT)), "one", gain(SPLIT), headline=True)
        return f"{lead}. Training to {100 * target:.3g}% accuracy with the batch split, {clause}"

    def loading() -> str:
        points, said = _loading(result)
        return f"check the loader too: {said}" if read.phase_pct(points[0], "load").low > INPUT_BOUND_PCT else ""

    shared = "workers that share a device add no compute, so separate ones would do better"
    return prose(
        split,
        lambda: f"with the batch and the rate scaled up, {versus('those workers', 'one', gain(SCALED))}",
        lambda: "" if read.adds_compute(most(SPLIT)) else shared,
        partial(_critical, result),
        loading,
    )


EXPLAINED = {"rules": rules, "loader": loader}
HEADLINE = "workers"
