"""What an interconnect result says."""

from functools import partial

import numpy as np

from scalelab.links import link
from scalelab.links.fit import fit_link
from scalelab.report.views import Views
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.nccl import transports
from scalelab.results.points import (
    MATERIAL,
    experiment_of,
    maybe,
    ok,
    pick,
    select,
    speedup,
    step_times,
    usable,
)
from scalelab.results.stats import ByRound, Estimate, NotMeasured, geometric, mean, ratio
from scalelab.results.words import interval, number, prose, sentences, times, versus, workers_noun


def _mbit_s(point: Point) -> float:
    return float(point.tags["link_mbit_s"])


def transport_names(runs: Experiment) -> list[str]:
    return list({point.name: 0 for point in runs.points if point.workers > 1 and "message_bytes" in point.tags})


def fitted(runs: Experiment, name: str) -> tuple[Estimate, Estimate]:
    """A transport's latency in seconds and its bus bandwidth in bytes per second, fitted round by round."""
    times = {float(p.tags["message_bytes"]): step_times(p) for p in ok(select(runs, name))}
    fits = [fit_link({n: each[round_] for n, each in times.items()}) for round_ in next(iter(times.values()), [])]
    if len(times) < 2 or not all(fits):
        raise NotMeasured(f"For {name}, these message sizes do not separate latency from bandwidth.")
    return geometric(fit.latency_s for fit in fits if fit), geometric(1e9 * fit.gbytes_s for fit in fits if fit)


def all_reduce(run: Views) -> list[str]:
    def fit(name: str) -> str:
        latency, bandwidth = fitted(run.runs, name)
        said = f"“{name}” carries {number(8e-6 * bandwidth.value, 2)} Mbit/s after {number(1e3 * latency.value, 2)} ms"
        used = " and ".join(transports([line for point in select(run.runs, name) for line in point.log]))
        return f"{said}. Its log shows {used}" if used else said

    shared = "the two ranks take turns on one GPU, so these are the transports of two GPUs and not their speed"
    fits = [partial(fit, name) for name in transport_names(run.runs)]
    return [*sentences(*fits), shared if select(run.runs, worker_kind="shared-gpu") else ""]


def predicted_s(runs: Experiment, rate_mbit_s: float) -> ByRound:
    """From the computing time and the link's nominal rate. No limited run plays a part.

    Computing is the fast link's step less its sync phase, which counts DDP's own bookkeeping. It is at least the step
    with no all-reduce, as sync also holds waits for a peer.
    """
    all_reduces_s = runs.facts["exchanges"] * link.over_tcp(rate_mbit_s).all_reduce_s(runs.facts["grad_bytes"])
    apart_s = step_times(pick(runs, "no exchange"))
    return {
        each.round: max(apart_s[each.round], each.step_s - each.phases_s.get("sync", 0)) + all_reduces_s
        for each in usable(pick(runs, "fast link")).samples
    }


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


def _slowest(runs: Experiment) -> Point:
    return min(select(runs, "limited link") or [pick(runs, "limited link")], key=_mbit_s)


def break_even(run: Views) -> list[str]:
    runs = run.runs
    slowest = _slowest(runs)
    smooth = np.geomspace(_mbit_s(slowest), _mbit_s(pick(runs, "limited link", most="link_mbit_s")))
    curve = {rate: 1000 * geometric(predicted_s(runs, rate).values()).value for rate in smooth}
    marks = {"break-even": maybe(measured_break_even, runs)}
    run.lines("link_mbit_s", "step_ms", title="Step time by link rate", marks=marks, curves={"predicted": curve})
    error = ratio(predicted_s(runs, _mbit_s(slowest)), step_times(slowest))
    emulated = "The link was emulated with the delay that the prediction assumes, so their agreement tests little."
    return [
        *sentences(lambda: f"two workers break even at {interval(measured_break_even(runs), ' Mbit/s')}"),
        f"on the slowest link, the prediction is off by {error.value - 1:+.0%}",
        f"{emulated} {slowest.tags['emulated']}" if "emulated" in slowest.tags else "",
    ]


def answer(result: Result) -> str:
    runs = experiment_of(result, "break-even")

    def here() -> str:
        fast = pick(runs, "fast link")
        gain = speedup(fast, pick(runs, "one worker"))
        lead = "This machine's link is fast enough, so use both workers"
        if gain.low <= 1:
            lead = "Even on this machine's link a second worker does not clearly pay, so exchange less often or use one"
        return f"{lead}: {versus(workers_noun(fast), 'one', gain, headline=True)}"

    def asker() -> str:
        rate = maybe(measured_break_even, runs)
        if not rate:
            return "This run did not find the link rate at which two workers start to lose"
        return f"With a model and workers like these, the asker's link must have been under {interval(rate, ' Mbit/s')}"

    def slowest() -> str:
        slow = _slowest(runs)
        where = f"{'an emulated' if 'emulated' in slow.tags else 'a'} link of {_mbit_s(slow):,g} Mbit/s"
        return f"on {where}, {versus('two', 'one', speedup(slow, pick(runs, 'one worker')))}"

    def sockets() -> str:
        links = experiment_of(result, "all-reduce")
        _, bandwidth = fitted(links, "NCCL, sockets" if select(links, "NCCL, sockets") else "Gloo, loopback TCP")
        carried = bandwidth.scaled(8e-6)
        verb = "are not" if carried.low > measured_break_even(runs).high else "may be"
        return f"Sockets alone {verb} that slow: here they carry {number(carried.value, 2)} Mbit/s"

    def no_sync() -> str:
        remedies = experiment_of(result, "remedies")
        gain = speedup(pick(remedies, "no_sync()"), pick(remedies, "as posted"))
        return (
            f"on a slow link use no_sync(), which made steps {times(gain.value)} faster" if gain.low > MATERIAL else ""
        )

    return prose(here, asker, sockets, slowest, no_sync)


EXPLAINED = {"all-reduce": all_reduce, "break-even": break_even}
HEADLINE = "break-even"
