"""What a batch-lr result says."""

import itertools
from functools import partial
from typing import Any

import numpy as np

from scalelab.report.display import show_table
from scalelab.report.views import Views
from scalelab.results.curves import fit_critical_batch
from scalelab.results.format import CPU_KINDS, Experiment, Point, Result
from scalelab.results.points import (
    INPUT_BOUND_PCT,
    adds_compute,
    experiment_of,
    maybe,
    named,
    phase_pct,
    pick,
    select,
    speedup,
    to_target,
)
from scalelab.results.stats import Estimate, NotMeasured, geometric, ratio
from scalelab.results.words import interval, plural, prose, rounded, sentences, versus, workers_noun
from scalelab.studies.plans import COUNTS, LINKS, OWN, Plan, best, gain, reached, warmup_steps, worthwhile

CURED_PCT = 10  # handing a batch over is never quite free
PLAN_COLUMNS = [
    "link",
    "workers",
    "global batch",
    "rate",
    "warm-up steps",
    "modelled gain",
    "error of the modelled time",
]


def critical_batch(rules: Experiment) -> tuple[Estimate, Estimate]:
    """The critical batch size and the fewest steps, fitted seed by seed to the tuned runs."""
    steps = {run.global_batch: to_target(run, "steps") for run in select(rules, "tuned") if maybe(to_target, run)}
    if len(steps) < 3:
        raise NotMeasured("The critical batch size needs three batch sizes at which every seed reached the target.")
    seeds = set.intersection(*map(set, steps.values()))
    fits = [fit_critical_batch({batch: steps[batch][seed] for batch in steps}) for seed in seeds]
    criticals, fewest = zip(*fits, strict=True)
    return geometric(criticals), geometric(fewest)


def _critical(result: Result) -> str:
    rules = experiment_of(result, "rules")
    critical, _ = critical_batch(rules)
    smallest, *_, largest = sorted(run.global_batch for run in select(rules, "tuned"))
    if critical.high > 10 * critical.low or not smallest <= critical.value <= largest:
        return f"batches of {smallest} to {largest} did not pin down the critical batch size"
    return f"past a batch of about {rounded(critical)[0]}, a larger one can at best halve the steps"


def rules(run: Views) -> list[str]:
    critical, fewest = critical_batch(run.runs)
    scales = [sample.noise_scale for point in select(run.runs, "tuned") for sample in point.samples]
    noise = maybe(geometric, filter(None, scales))
    batches = run.values("global_batch", name="tuned")
    fitted = {batch: fewest.value * (1 + critical.value / batch) for batch in np.geomspace(batches[0], batches[-1])}
    run.lines(
        "batch",
        "steps_to_target",
        name="tuned",
        title="The critical batch size",
        marks={"critical batch": critical, "noise scale": noise},
        curves={"fitted model": fitted},
    )
    return [_critical(run.result)]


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
    steps = warmup_steps(result, run)
    warm_up = f"after {steps} steps of warm-up" if steps else "with no warm-up"
    return f"a global batch of {run.global_batch:,} and a learning rate of {run.tags['lr']:g}, {warm_up}"


def _use(result: Result, plan: Plan) -> str:
    return f"use {plural(plan.workers, 'GPU' if result.machine.gpus else 'worker')}, {_recipe(result, plan.run)}"


def _modelled(result: Result, link: str) -> str:
    plan = worthwhile(result, link)
    if plan.workers == 1:
        how = "" if maybe(_measured, result) else f", so {_use(result, plan)}"
        return f"On {link}, more workers have no clear modelled gain{how}"
    beyond = ", and more stop paying" if plan.workers < COUNTS[-1] else ""
    cores = "" if result.machine.gpus else ". That is for workers like these CPU cores, and not for GPUs"
    modelled = interval(gain(result, plan), "×")
    return f"On {link}, {_use(result, plan)}. The modelled gain over one is {modelled}{beyond}{cores}"


def _measured(result: Result) -> str:
    runs = experiment_of(result, "check")
    one = pick(runs, "best plan", workers=1)
    more = [run for run in select(runs, "best plan") if run.workers > 1]
    finished = [run for run in more if maybe(speedup, run, one)]
    if not finished:
        notes = (run.note for run in more if run.status == "skipped")
        raise NotMeasured(next(notes, "No run with more workers reached the target."))
    fastest = max(finished, key=lambda run: speedup(run, one).low)
    sooner = speedup(fastest, one)
    chosen = best(result, fastest.workers if sooner.low > 1 else 1, OWN)
    clause = versus(workers_noun(fastest), "one", sooner, headline=True)
    target_pct = 100 * experiment_of(result, "tuning").facts["target_accuracy"]
    return f"On this machine, {_use(result, chosen)}. Training to {target_pct:.3g}% accuracy, {clause}"


def _advice(result: Result) -> list[Any]:
    """What writes the advice for this machine, and for each modelled link."""
    return [partial(_measured, result), *(partial(_modelled, result, link) for link in LINKS)]


def check(run: Views) -> list[str]:
    result = run.result
    best(result, 1, OWN)  # says why, if there is no model
    rows = []
    curves: dict[str, Any] = {}
    for link, count in itertools.product([*LINKS, OWN], COUNTS):
        plan = maybe(best, result, count, link)
        if not plan:
            continue
        modelled = gain(result, plan)
        curves.setdefault(f"modelled: {link}", {})[count] = modelled.value
        measured = link == OWN and maybe(lambda: to_target(run.pick("best plan", workers=count)))  # noqa: B023
        error = f"{ratio(plan.seconds, measured).value - 1:+.0%}" if measured else ""
        recipe = plan.run.global_batch, f"{plan.run.tags['lr']:g}", warmup_steps(result, plan.run)
        rows.append([link, count, *recipe, interval(modelled, "×"), error])
    title = "How much sooner more workers reach the target"
    run.lines("workers", against={"name": "best plan", "workers": 1}, title=title, curves=curves)
    show_table(rows, PLAN_COLUMNS)
    return sentences(*_advice(result))


def answer(result: Result) -> str:
    def unmodelled() -> str:
        fastest = min(reached(result), key=lambda run: geometric(to_target(run).values()).value)
        return f"On one worker, use {_recipe(result, fastest)}"

    def split() -> str:
        runs = experiment_of(result, "workers")
        most = pick(runs, "fixed global batch", most="workers")
        one = pick(runs, "one worker", most="workers")
        shared = "" if adds_compute(most) else " They add no compute, so separate ones would do better."
        clause = versus(workers_noun(most), "one", speedup(most, one), headline=True)
        return f"With a batch of {one.global_batch} split among them, {clause}.{shared}"

    def loading() -> str:
        points, said = _loading(result)
        return f"check the loader too: {said}" if phase_pct(points[0], "load").low > INPUT_BOUND_PCT else ""

    def scope() -> str:
        trained = reached(result)[0].workload
        swept = experiment_of(result, "throughput").points[0].workload
        other = "" if swept == trained else f". The knee is that of another model, {swept}"
        return f"the batch and the rate hold for the model {trained}, and another needs its own{other}"

    leads: list[Any] = list(filter(maybe, _advice(result))) or [unmodelled, split]
    return prose(*leads, scope, partial(_critical, result), loading)


EXPLAINED = {"rules": rules, "loader": loader, "check": check}
HEADLINE = "rules"
