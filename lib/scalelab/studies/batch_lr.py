"""What a batch-lr result says."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scalelab.report.display import show_html, wrapped_table
from scalelab.report.views import Views
from scalelab.results.curves import fit_critical_batch
from scalelab.results.format import CPU_KINDS, Experiment, Point, Result
from scalelab.results.points import (
    INPUT_BOUND_PCT,
    adds_compute,
    experiment_of,
    maybe,
    missed_seeds,
    named,
    phase_pct,
    pick,
    select,
    speedup,
    step_times,
    to_target,
)
from scalelab.results.stats import ByRound, Estimate, NotMeasured, geometric, ratio
from scalelab.results.words import interval, plural, prose, rehearsed_on, rounded, versus, workers_noun

LEAD = (
    "Splitting a small batch leaves each GPU's fixed cost per step and adds the cost of keeping them in sync, "
    "so fill one GPU with a larger batch, and retune the learning rate, before you add more"
)
CURED_PCT = 10  # handing a batch over is never quite free
WARMED = "linear with warm-up"
RULES = ["tuned", "fixed", "square root", "linear", WARMED]
ONE = "one worker"
FOUR = "four on PCIe"
YOURS = "your workers"


def critical_batch(rules: Experiment) -> tuple[Estimate, Estimate]:
    """The critical batch size and the fewest steps, fitted seed by seed to the tuned runs."""
    steps = {run.global_batch: to_target(run, "steps") for run in select(rules, "tuned") if maybe(to_target, run)}
    if len(steps) < 3:
        raise NotMeasured("The critical batch size needs three batch sizes at which every seed reached the target.")
    seeds = set.intersection(*map(set, steps.values()))
    fits = [fit_critical_batch({batch: steps[batch][seed] for batch in steps}) for seed in seeds]
    criticals, fewest = zip(*fits, strict=True)
    return geometric(criticals), geometric(fewest)


def rules(run: Views) -> list[str]:
    critical, fewest = critical_batch(run.runs)
    scales = [sample.noise_scale for point in select(run.runs, "tuned") for sample in point.samples]
    noise = maybe(geometric, filter(None, scales))
    smallest, *_, largest = run.values("global_batch", name="tuned")
    fitted = {batch: fewest.value * (1 + critical.value / batch) for batch in np.geomspace(smallest, largest)}
    run.lines(
        "batch",
        "steps_to_target",
        name="tuned",
        title="The critical batch size",
        marks={"critical batch": critical, "noise scale": noise},
        curves={"fitted model": fitted},
    )
    missed = [each.global_batch for each in select(run.runs, "linear") if missed_seeds(each)]
    linear = f"the linear rule first missed the target at a batch of {min(missed):,}" if missed else ""
    if critical.high > 10 * critical.low or not smallest <= critical.value <= largest:
        return [f"batches of {smallest} to {largest} did not pin down the critical batch size", linear]
    return [f"past a batch of about {rounded(critical)[0]}, a larger one can at best halve the steps", linear]


def _loader_workers(point: Point) -> str:
    return plural(point.loader_workers or 0, "loader worker")


def _loading(result: Result) -> tuple[list[Point], str]:
    """The run that loads in the loop, then any with the fewest loader workers that cure that, and what they show."""
    runs = experiment_of(result, "loader")
    name = "cropped" if select(runs, "cropped") else "loading"
    inline = pick(runs, name, loader_workers=0)
    said = f"data loading took {phase_pct(inline, 'load').value:.0f}% of a step without loader workers"
    for point in sorted(named(runs, [name]), key=lambda point: point.loader_workers or 0):
        left = phase_pct(point, "load")
        if left.high < CURED_PCT:
            if point is inline:
                return [inline], said
            return [inline, point], f"{said}. {_loader_workers(point)} cured that"
    return [inline], f"{said}. With {_loader_workers(point)}, it still took {left.value:.0f}%"


def _utilisation(axes: Any, points: list[Point]) -> None:
    for point in points:
        axes.step(*zip(*point.samples[0].trace, strict=True), label=_loader_workers(point))
    axes.set(xlabel="time (s)", ylabel="utilisation (%)", ylim=(-3, 105))


def loader(run: Views) -> list[str]:
    points, said = _loading(run.result)
    source = "The share of time outside loading" if points[0].worker_kind in CPU_KINDS else "NVML's readings"
    traced = [point for point in points if point.samples[0].trace]
    run.draw(
        "Utilisation over time", points, _utilisation, traced, note=f"{source} in the first round, without intervals."
    )
    return [said]


def _recipe(result: Result, run: Point) -> str:
    warm_up = f" after {result.parameters['warmup_steps']} steps of warm-up" if run.name == WARMED else ""
    return f"a batch of {run.global_batch:,} and a learning rate of {run.tags['lr']:g}{warm_up}"


def _reached(result: Result) -> list[Point]:
    runs = [run for run in named(experiment_of(result, "rules"), RULES) if maybe(to_target, run)]
    if not runs:
        raise NotMeasured("No batch and rate reached the target with every seed.")
    return runs


class Plan(NamedTuple):
    step: Point  # as it was timed, or rehearsed
    run: Point  # one worker's training at the same global batch

    @property
    def seconds(self) -> ByRound:
        """To the target: each seed's steps, at the step time of its own part of the rounds."""
        steps = to_target(self.run, "steps")
        times = list(step_times(self.step).values())
        parts = np.array_split(times, min(len(times), len(steps)))
        return {seed: steps[seed] * part.mean() for seed, part in enumerate(parts)}

    @property
    def time(self) -> Estimate:
        return geometric(self.seconds.values())


def best_plan(result: Result, name: str, **where: Any) -> Plan:
    """Of every batch and rate that reached the target, the one with which these workers reach it first."""
    steps = named(experiment_of(result, "plans"), [name], **where)
    plans = [Plan(step, run) for step in steps for run in _reached(result) if run.global_batch == step.global_batch]
    if not plans:
        raise NotMeasured(f"“{name}” ran at no batch that reached the target.")
    return min(plans, key=lambda plan: plan.time.value)


def _target(result: Result) -> str:
    facts = experiment_of(result, "tuning").facts
    accuracy = facts.get("target_accuracy")
    return f"{100 * accuracy:.3g}% accuracy" if accuracy else f"a loss of {facts['target_loss']:.3g}"


def _who(result: Result, point: Point) -> str:
    workers = plural(point.workers, "GPU" if result.machine.gpus else "core")
    return f"{workers} over {point.tags['link']}" if "link" in point.tags else workers


def _as_asked(result: Result) -> tuple[Plan, Plan]:
    """Four workers that split the smallest batch, and one that takes it whole."""
    sizes = {run.global_batch for run in _reached(result)}
    fours = [point.global_batch for point in named(experiment_of(result, "plans"), [FOUR])]
    batch = min(sizes.intersection(fours), default=0)
    return best_plan(result, FOUR, global_batch=batch), best_plan(result, ONE, global_batch=batch)


def _splitting(who: str, many: Point, one: Point) -> str:
    return versus(f"{who} that split a batch of {one.global_batch}", "one", speedup(many, one), headline=True)


def _gain(result: Result, name: str) -> str:
    plan = best_plan(result, name)
    gain = ratio(best_plan(result, ONE).seconds, plan.seconds)
    clause = versus(_who(result, plan.step), "one at its best", gain, headline=True)
    return f"at their best ({_recipe(result, plan.run)}), {clause}"


def plans(run: Views) -> list[str]:
    result = run.result
    four, one = _as_asked(result)
    best = list(filter(None, (maybe(best_plan, result, name) for name in (ONE, FOUR, YOURS))))
    bars = [(f"{_who(result, plan.step)}, batch {plan.run.global_batch:,}", plan.time) for plan in [one, four]]
    bars += [(f"{_who(result, plan.step)}, best batch: {plan.run.global_batch:,}", plan.time) for plan in best]
    note = (
        "Each has its best learning rate. Steps are trained on one worker. "
        "Whiskers: 95% intervals, mostly the spread between seeds, which bars of one batch share."
    )
    shown = [plan.step for plan in [one, four, *best]]
    title = "A small batch, and each one's best batch"
    run.draw(title, shown, "bars", bars, f"time to {_target(result)} (s)", note=note, rows=len(bars) + 1)
    rows = [
        [_who(result, plan.step), interval(ratio(best[0].seconds, plan.seconds), "×"), _recipe(result, plan.run)]
        for plan in best
    ]
    show_html(wrapped_table(rows, ["workers", "speed-up", "at"]), "\n".join(map(", ".join, rows)))
    return []


def answer(result: Result) -> str:
    def on_one() -> str:
        plan = maybe(best_plan, result, ONE)
        run = plan.run if plan else min(_reached(result), key=lambda run: geometric(to_target(run).values()).value)
        worker = "GPU" if result.machine.gpus else "core"
        return f"one {worker} trains {run.workload} to {_target(result)} soonest with {_recipe(result, run)}"

    def split() -> str:
        four, one = _as_asked(result)
        return _splitting(_who(result, four.step), four.step, one.step)

    def really_split() -> str:
        runs = experiment_of(result, "workers")
        most = pick(runs, "fixed global batch", most="workers")
        one = pick(runs, "one worker", most="workers")
        shared = "" if adds_compute(most) else " They add no compute, so separate ones would do better."
        return f"{_splitting(workers_noun(most), most, one)}.{shared}"

    def stand_in() -> str:
        _as_asked(result)
        return rehearsed_on(result.machine)

    def loading() -> str:
        points, said = _loading(result)
        return (
            f"check the loader too: with {points[0].workload}, {said}"
            if phase_pct(points[0], "load").low > INPUT_BOUND_PCT
            else ""
        )

    def lead() -> str:
        on_one()  # says why, if nothing reached the target
        return LEAD

    gains = [partial(_gain, result, name) for name in (FOUR, YOURS)]
    return prose(lead, lambda: maybe(split) or really_split(), on_one, *gains, stand_in, loading)


EXPLAINED = {"rules": rules, "loader": loader, "plans": plans}
HEADLINE = "rules"
