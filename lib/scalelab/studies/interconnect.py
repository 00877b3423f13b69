"""What an interconnect result says."""

import statistics
from functools import partial

import numpy as np

from scalelab.report.views import Views
from scalelab.results import link
from scalelab.results import points as read
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.nccl import transports
from scalelab.results.points import MATERIAL, experiment_of, maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, geometric, mean, ratio
from scalelab.results.words import Judged, Outcome, held_if_above, miss, number, prose, sentences, versus, workers_noun


def _mbit_s(point: Point) -> float:
    return float(point.tags["link_mbit_s"])


def _link(point: Point) -> str:
    return f"{'an emulated' if 'emulated' in point.tags else 'a'} link of {_mbit_s(point):,g} Mbit/s"


def transport_names(runs: Experiment) -> list[str]:
    return list({point.name: 0 for point in runs.points if point.workers > 1 and "message_bytes" in point.tags})


def fitted(runs: Experiment, name: str) -> tuple[Estimate, Estimate]:
    """A transport's latency in seconds and its bus bandwidth in bytes per second, fitted round by round."""
    times = {link.bus_bytes(float(p.tags["message_bytes"])): read.step_times(p) for p in ok(select(runs, name))}
    fits = [link.fit_link({n: each[round_] for n, each in times.items()}) for round_ in next(iter(times.values()), [])]
    if len(times) < 2 or not all(latency_s and per_byte_s for latency_s, per_byte_s in fits):
        raise NotMeasured(f"For {name}, these message sizes do not separate latency from bandwidth.")
    return geometric(fit[0] for fit in fits), geometric(1 / fit[1] for fit in fits)


def all_reduce(run: Views) -> list[str]:
    def fit(name: str) -> str:
        (latency, bandwidth), log = fitted(run.runs, name), [line for p in select(run.runs, name) for line in p.log]
        said = f"“{name}” has a latency of {number(1e3 * latency.value, 2)} ms and carries {number(8e-6 * bandwidth.value, 2)} Mbit/s"
        return f"{said}. Its log shows {' and '.join(transports(log))}" if transports(log) else said

    shared = "the two ranks take turns on one GPU, so these are the transports of two GPUs and not their speed"
    fits = [partial(fit, name) for name in transport_names(run.runs)]
    return sentences(*fits, lambda: shared if select(run.runs, worker_kind="shared-gpu") else "")


def _computing_s(runs: Experiment) -> dict[int, float]:
    """By round, two workers' step with no time on the wire: the fast link's, less its sync phase.

    That counts DDP's own bookkeeping. It is at least the step with no exchange, as sync also holds waits for a peer.
    """
    fast, apart = read.usable(pick(runs, "fast link")), read.step_times(pick(runs, "no exchange"))
    return {s.round: max(apart[s.round], s.elapsed_s / s.steps - s.phases_s.get("sync", 0)) for s in fast.samples}


def predicted_s(runs: Experiment, rate_mbit_s: float) -> dict[int, float]:
    """By round, from the computing time and the link's nominal rate. No limited run plays a part."""
    exchanges, exchange_s = int(runs.facts["exchanges"]), link.send_s(runs.facts["grad_bytes"], rate_mbit_s)
    return {number: link.step_s(own_s, exchanges, exchange_s) for number, own_s in _computing_s(runs).items()}


def measured_break_even(runs: Experiment) -> Estimate:
    """Where the line through the limited steps, against seconds per bit, meets the step of one worker."""
    limited, one = ok(select(runs, "limited link")), read.step_times(pick(runs, "one worker"))
    gains = [read.speedup(point, pick(runs, "one worker")).value for point in limited]
    if not gains or not min(gains) < 1 < max(gains):
        raise NotMeasured("The measured rates do not lie on both sides of a break-even.")
    slowness, times = [1 / _mbit_s(point) for point in limited], [read.step_times(point) for point in limited]
    lines = {n: statistics.linear_regression(slowness, [each[n] for each in times]) for n in one}
    slope = statistics.fmean(line.slope for line in lines.values())
    room = mean(one[n] - line.intercept for n, line in lines.items())
    if room.low <= 0 or slope <= 0:
        raise NotMeasured("The steps were too noisy to place the break-even.")
    return room.inverse().scaled(slope)


def _break_even(runs: Experiment) -> str:
    return f"two workers need about {number(measured_break_even(runs).value, 2)} Mbit/s to keep up with one"


def break_even(run: Views) -> list[str]:
    runs, slowest = run.runs, _slowest(run.runs)
    smooth = np.geomspace(_mbit_s(slowest), _mbit_s(pick(runs, "limited link", most="link_mbit_s")))
    curves = {
        "predicted": [(rate, 1000 * statistics.geometric_mean(predicted_s(runs, rate).values())) for rate in smooth]
    }
    marks = {"break-even": maybe(measured_break_even, runs)}
    run.lines("link_mbit_s", "step_ms", title="Step time by the rate of the link", key=True, marks=marks, curves=curves)
    emulated = "The link was emulated with the delay that the prediction assumes, so their agreement tests little."
    return sentences(
        lambda: f"{emulated} {slowest.tags['emulated']}" if "emulated" in slowest.tags else "",
        partial(_break_even, runs),
        lambda: (
            f"on the slowest link, the predicted step is {miss(ratio(predicted_s(runs, _mbit_s(slowest)), read.step_times(slowest)))} the measured one"
        ),
    )


def _slowest(runs: Experiment) -> Point:
    return min(select(runs, "limited link") or [pick(runs, "limited link")], key=_mbit_s)


def _no_sync(result: Result) -> Finding | None:
    posted, spared = (pick(experiment_of(result, "remedies"), name) for name in ("as posted", "no_sync()"))
    if (gain := read.speedup(spared, posted)).low <= MATERIAL:
        return None
    message = f"On {_link(posted)}, {versus('one all-reduce a step', 'one for every micro-batch', gain)}."
    remedy = "Run all but the last micro-batch under no_sync()."
    return cured("sync-every-microbatch", "problem", message, remedy, read.step_s(spared).value)


def answer(result: Result) -> str:
    def links() -> str:
        runs = experiment_of(result, "break-even")
        one, fast, slow = pick(runs, "one worker"), pick(runs, "fast link"), _slowest(runs)
        on_fast, on_slow = read.speedup(fast, one), read.speedup(slow, one)
        if read.speedup(slow, fast).side_of(1) >= 0:
            lead = "The link made no clear difference here"
        else:
            harm = (
                "turns the gain into a loss"
                if on_fast.side_of(1) > 0 > on_slow.side_of(1)
                else "costs two workers time"
            )
            lead = f"Between containers NCCL falls back to sockets, and a slow link {harm}"
        slow_clause = f"On {_link(slow)}, {versus(workers_noun(slow), 'one', on_slow, True)}"
        return f"{lead}. {slow_clause}. On the machine's own link, {versus('two', 'one', on_fast)}"

    return prose(
        links,
        lambda: _break_even(experiment_of(result, "break-even")),
        lambda: f"use no_sync() too. {found.message}" if (found := _no_sync(result)) else "",
    )


def _threads(result: Result) -> Judged:
    runs = experiment_of(result, "remedies")
    posted, unset = pick(runs, "as posted"), pick(runs, "threads not set")
    if unset.threads == 1:
        raise NotMeasured("With one core, torch takes one thread anyway.")
    if unset.status == "timeout":  # after the warm-up and two rounds, which are four steps
        side = int(8 * read.step_s(posted).high < result.parameters["time_limit_s"])
        said = f"with {unset.threads} threads each, the run overran its time limit"
    else:
        side = (gain := read.speedup(posted, unset)).side_of(MATERIAL)
        said = f"{versus('one thread each', f'{unset.threads} each', gain)}. A gain counts from {MATERIAL}×"
    if not read.on_gpu(posted):
        said += ". These threads do the training itself, so they matter more than beside a GPU"
    left = read.speedup(posted, pick(runs, "one worker"))
    helped: Outcome = "held" if left.side_of(1) > 0 else "partly held"
    said = f"on {_link(posted)}, {said}. With it set, {versus('two workers', 'one', left)}"
    return helped if side > 0 else "did not hold" if side else "cannot tell", said


def _phases(result: Result) -> Judged:
    slow, fast = (
        read.phase_pct(pick(experiment_of(result, "remedies"), n), "sync") for n in ("as posted", "fast link")
    )
    said = f"waiting for the all-reduce took {slow.value:.0f}% of a step on the slow link, and {fast.value:.0f}% on the fast one"
    return held_if_above(slow, max(read.SLOW_SYNC_PCT, fast.value)), said


def _sockets(result: Result) -> Finding | None:
    own = select(experiment_of(result, "all-reduce"), "NCCL, its own choice")
    message = "Left to itself, NCCL joins two GPUs of this machine by sockets."
    found = Finding("socket-on-one-host", "problem", message, "See the container settings below.")
    return found if any("NET/Socket" in transports(point.log) for point in own) else None


EXPLAINED = {"all-reduce": all_reduce, "break-even": break_even}
CLAIMS = {"Set OMP_NUM_THREADS=1.": _threads, "Time each phase to find the slow one.": _phases}
FINDINGS = [_no_sync, _sockets]
