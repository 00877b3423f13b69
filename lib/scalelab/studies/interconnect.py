"""What an interconnect result says."""

from functools import partial

import numpy as np

from scalelab.links.fit import fitted, transport_names
from scalelab.links.presets import PRESETS
from scalelab.report.views import Views
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.nccl import transports
from scalelab.results.points import (
    MATERIAL,
    experiment_of,
    fact,
    maybe,
    named,
    ok,
    pick,
    samples_per_s,
    select,
    speedup,
    step_ratio,
    step_times,
)
from scalelab.results.stats import Estimate, NotMeasured, mean
from scalelab.results.words import (
    interval,
    number,
    prose,
    rehearsed_on,
    sentence,
    sentences,
    size,
    times,
    versus,
    workers_noun,
)

LEAD = (
    "NCCL takes the containers for two machines and sends every gradient through slow network sockets, "
    "so run one container that holds all the GPUs"
)


def _mbit_s(point: Point) -> float:
    return float(point.tags["link_mbit_s"])


def all_reduce(run: Views) -> list[str]:
    def fit(name: str) -> str:
        latency, bandwidth = fitted(run.runs, name)
        said = f"“{name}” carries {number(8e-6 * bandwidth.value, 2)} Mbit/s after {number(1e3 * latency.value, 2)} ms"
        used = " and ".join(transports([line for point in select(run.runs, name) for line in point.log]))
        return f"{said}. Its log shows {used}" if used else said

    shared = "the two processes take turns on one GPU, so separate GPUs would have other times over these transports"
    fits = [partial(fit, name) for name in transport_names(run.runs)]
    return [*sentences(*fits), shared if select(run.runs, worker_kind="shared-gpu") else ""]


def measured_break_even(runs: Experiment) -> Estimate:
    """Where the line through the limited steps, against seconds per bit, meets the step of one worker."""
    limited = ok(select(runs, "limited link"))
    one = pick(runs, "one worker")
    one_s = step_times(one)
    gains = [speedup(point, one).value for point in limited]
    if not gains or not min(gains) < 1 < max(gains):
        raise NotMeasured("The measured rates do not lie on both sides of a break-even.")
    # With a column for each round, this fits a line for each.
    over_one_s = [[step_times(point)[n] - one_s[n] for n in one_s] for point in limited]
    slopes, intercepts = np.polyfit([1 / _mbit_s(point) for point in limited], over_one_s, 1)
    slope = float(slopes.mean())
    room = mean(-intercepts)
    if room.low <= 0 or slope <= 0:
        raise NotMeasured("The steps were too noisy to place the break-even.")
    return room.inverse().scaled(slope)


def _check(runs: Experiment) -> str:
    """The rehearsed step against the real one, at each rate."""
    errors = []
    for real in ok(select(runs, "limited link")):
        if "emulated" in real.tags:
            return f"The link was emulated, so this run does not check the rehearsal. {real.tags['emulated']}"
        rehearsed = named(runs, ["rehearsed link"], link_mbit_s=_mbit_s(real))
        errors += [step_ratio(each, real).value - 1 for each in rehearsed]
    if not errors:
        raise NotMeasured("No rate ran both really limited and rehearsed.")
    off = f"{min(errors):+z.0%} to {max(errors):+z.0%}".replace("-", "−").replace("+0%", "0%")
    return f"against {workers_noun(real)} over a real link of limited rate, the rehearsed step was off by {off}"


def break_even(run: Views) -> list[str]:
    runs = run.runs
    marks = {"break-even": maybe(measured_break_even, runs)}
    run.lines("link_mbit_s", "step_ms", title="Step time by link rate", marks=marks)

    def rate() -> str:
        return f"{workers_noun(pick(runs, 'fast link'))} break even at {interval(measured_break_even(runs), ' Mbit/s')}"

    return sentences(rate, lambda: _check(runs))


def sharding(run: Views) -> list[str]:
    runs = run.runs

    def over(link: str) -> str:
        gain = speedup(pick(runs, "FSDP", link=link), pick(runs, "DDP", link=link))
        return f"over {link}, {versus('FSDP', 'DDP', gain)}"

    def memory() -> str:
        ddp, fsdp = (size(fact(pick(runs, name, link=links[0]), "peak_bytes")) for name in ("DDP", "FSDP"))
        return f"each worker needs {ddp} under DDP, and {fsdp} under FSDP"

    links = sorted(run.values("link", name="DDP"), key=lambda link: -getattr(PRESETS.get(link), "gbytes_s", 0))
    return sentences(*(partial(over, link) for link in links), memory) if links else []


def answer(result: Result) -> str:
    runs = experiment_of(result, "break-even")
    worker = "GPU" if result.machine.gpus else "core"

    def containers() -> str:
        asked = experiment_of(result, "containers")
        one = pick(asked, "one worker")
        together = interval(speedup(pick(asked, "one container"), one), "×")
        joined = sorted(named(asked, ["two containers"]) or [pick(asked, "two containers")], key=_rate)
        losing = [each for each in joined if speedup(each, one).high < 1]
        winning = [each for each in joined if speedup(each, one).low > 1]
        slow = losing[-1] if losing else joined[0]  # the fastest link that reproduces the question
        said = (
            f"with {one.workload}, two {worker}s in one container had {together} the speed of one. "
            f"In two containers over {slow.tags['link']}, they had {interval(speedup(slow, one), '×')}"
        )
        if winning:
            said += (
                f". Over {winning[0].tags['link']} they still beat one, "
                "so the forum post had slower sockets than that, or more gradients for its computing"
            )
        return f"{said}. {sentence(rehearsed_on(result.machine))}"

    def really() -> str:
        fast = pick(runs, "fast link")
        clause = versus(workers_noun(fast), "one", speedup(fast, pick(runs, "one worker")), headline=True)
        rate = maybe(measured_break_even, runs)
        return f"on this machine's link, {clause}" + (f". They lose under {interval(rate, ' Mbit/s')}" if rate else "")

    def one_pass() -> str:
        remedies = experiment_of(result, "remedies")
        gain = speedup(pick(remedies, "one worker, one pass"), pick(remedies, "one worker"))
        said = f"if memory allows, first stop accumulating: that made one {worker} {times(gain.value)} faster"
        return said if gain.low > MATERIAL else ""

    def no_sync() -> str:
        remedies = experiment_of(result, "remedies")
        posted, cured = pick(remedies, "as posted"), pick(remedies, "no_sync()")
        gain = speedup(cured, posted)
        link = posted.tags.get("link", "the slow link")
        said = f"over {link}, no_sync() made two {worker}s {times(gain.value)} faster"
        if speedup(cured, pick(remedies, "one worker")).high < 1:
            said += ", but one still beat them"
        return said if gain.low > MATERIAL else ""

    return prose(
        lambda: f"{LEAD}. {sentence(maybe(containers) or really())}",
        no_sync,
        one_pass,
        lambda: _check(runs),
    )


def _rate(point: Point) -> float:
    return samples_per_s(point).value


EXPLAINED = {"all-reduce": all_reduce, "break-even": break_even, "sharding": sharding}
HEADLINE = "break-even"
