"""What an interconnect result says."""

import statistics
from functools import partial

from scalelab.results import link
from scalelab.results import points as read
from scalelab.results.findings import Finding, cured
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.nccl import transports
from scalelab.results.points import maybe, ok, pick, select
from scalelab.results.stats import Estimate, NotMeasured, geometric, mean, ratio
from scalelab.results.words import (
    Claim,
    Outcome,
    claim,
    held_if_above,
    interval,
    miss,
    number,
    prose,
    sentences,
    size,
    versus,
    workers_noun,
)

FLOOR = "no transport"
REMEDIES = [
    "no_sync()",
    "larger worker batch",
    "small buckets",
    "float16 gradients",
    "no_sync(), small buckets, float16",
]


def message_bytes(point: Point) -> float:
    return float(point.tags["message_bytes"])


def mbit_s(point: Point) -> float:
    return float(point.tags["link_mbit_s"])


def emulated(runs: Experiment) -> str:
    """Why the limited link was emulated, or nothing if it was real."""
    return next((str(point.tags["emulated"]) for point in runs.points if "emulated" in point.tags), "")


def link_words(point: Point) -> str:
    return f"{'an emulated' if 'emulated' in point.tags else 'a'} link of {mbit_s(point):,g} Mbit/s"


def transport_names(runs: Experiment) -> list[str]:
    return [name for name in dict.fromkeys(point.name for point in runs.points) if name != FLOOR]


def bus_gb_s(point: Point) -> Estimate:
    return geometric(
        link.bus_bytes(message_bytes(point)) / 1e9 / seconds for seconds in read.step_times(point).values()
    )


def fitted(runs: Experiment, name: str) -> tuple[Estimate, Estimate]:
    """A transport's latency in seconds and its bus bandwidth in bytes per second, fitted round by round."""
    times = {link.bus_bytes(message_bytes(point)): read.step_times(point) for point in ok(select(runs, name))}
    if len(times) < 2:
        raise NotMeasured(f"A fit needs two message sizes, and fewer ran for {name}.")
    fits = [link.fit_link({n: each[round_] for n, each in times.items()}) for round_ in next(iter(times.values()))]
    if not all(latency_s and per_byte_s for latency_s, per_byte_s in fits):
        raise NotMeasured(f"For {name}, these message sizes do not separate latency from bandwidth.")
    return geometric(fit[0] for fit in fits), geometric(1 / fit[1] for fit in fits)


def cpu_s_per_gb(runs: Experiment, name: str) -> Estimate:
    """CPU time in all processes, at the largest message."""
    point = read.usable(select(runs, name)[-1])
    costs = ((s.cpu_cores or 0) * s.elapsed_s / s.steps / (message_bytes(point) / 1e9) for s in point.samples)
    return mean(costs).clipped(0, float("inf"))


def all_reduce(result: Result) -> list[str]:
    runs = result.experiments["all-reduce"]

    def fit(name: str) -> str:
        latency, bandwidth = fitted(runs, name)
        return (
            f"“{name}” fits a latency of {interval(latency.scaled(1e3), ' ms')} and a bus "
            f"bandwidth of {interval(bandwidth.scaled(1e-9), ' GB/s')}. "
            f"Its largest message reached {interval(bus_gb_s(ok(select(runs, name))[-1]), ' GB/s')}"
        )

    def evidence(name: str) -> str:
        log = pick(runs, name).log
        return (
            f"for “{name}”, the log shows {' and '.join(transports(log)) or 'no connection'}: “{'” “'.join(log)}”"
            * bool(log)
        )

    def cpu() -> str:
        costs = ", ".join(f"{interval(cpu_s_per_gb(runs, name), ' s')} over “{name}”" for name in transport_names(runs))
        floor = (
            ""
            if read.on_gpu(runs.points[0])
            else f", against {interval(cpu_s_per_gb(runs, FLOOR), ' s')} with no transport"
        )
        waiting = ". On a GPU this includes the cores that spin while they wait" * read.on_gpu(runs.points[0])
        return f"all-reducing a gigabyte took CPU time of {costs}{floor}{waiting}"

    shared = runs.points[0].worker_kind == "shared-gpu"
    return sentences(
        *(partial(write, name) for name in transport_names(runs) for write in (fit, evidence)),
        cpu,
        lambda: (
            "the two ranks take turns on one GPU, so this reproduces the transports and not the speed of two GPUs"
            * shared
        ),
    )


def computing_s(runs: Experiment) -> dict[int, float]:
    """By round, two workers' step with no time on the wire: the fast link's, less its sync phase.

    That counts DDP's own bookkeeping. It is at least the step with no exchange, as sync also holds waits for a peer.
    """
    fast, apart = read.usable(pick(runs, "fast link")), read.step_times(pick(runs, "no exchange"))
    return {s.round: max(apart[s.round], s.elapsed_s / s.steps - s.phases_s["sync"]) for s in fast.samples}


def predicted_s(runs: Experiment, rate_mbit_s: float, overlap: bool = False) -> dict[int, float]:
    """By round, from the computing time and the link's nominal rate. No limited run plays a part."""
    exchanges, exchange_s = int(runs.facts["exchanges"]), link.send_s(runs.facts["grad_bytes"], rate_mbit_s)
    hidden_s = {s.round: overlap * s.phases_s["backward"] / exchanges for s in pick(runs, "no exchange").samples}
    return {n: link.step_s(own_s, exchanges, exchange_s, hidden_s[n]) for n, own_s in computing_s(runs).items()}


def prediction_error(runs: Experiment, point: Point) -> Estimate:
    return ratio(predicted_s(runs, mbit_s(point)), read.step_times(point))


def predicted_break_even(runs: Experiment) -> Estimate:
    one, two = read.step_times(pick(runs, "one worker")), computing_s(runs)
    saved = mean(one[n] - two[n] for n in one)
    if saved.low <= 0:
        raise NotMeasured("Even on a free link, two workers were not clearly faster than one, so nothing breaks even.")
    ends = (saved.value, saved.high, saved.low)
    return Estimate(*(link.break_even_mbit_s(s, int(runs.facts["exchanges"]), runs.facts["grad_bytes"]) for s in ends))


def measured_break_even(runs: Experiment) -> Estimate:
    """Where the line through the limited steps, against seconds per bit, meets the step of one worker."""
    limited, one = ok(select(runs, "limited link")), read.step_times(pick(runs, "one worker"))
    gains = [read.speedup(point, pick(runs, "one worker")).value for point in limited]
    if not gains or not min(gains) < 1 < max(gains):
        raise NotMeasured("The measured rates do not lie on both sides of a break-even.")
    slowness, times = [1 / mbit_s(point) for point in limited], [read.step_times(point) for point in limited]
    lines = {n: statistics.linear_regression(slowness, [each[n] for each in times]) for n in one}
    slope = statistics.fmean(line.slope for line in lines.values())
    room = mean(one[n] - line.intercept for n, line in lines.items())
    if room.low <= 0 or slope <= 0:
        raise NotMeasured("The steps were too noisy to place the break-even.")
    return Estimate(slope / room.value, slope / room.high, slope / room.low)


def _break_even_clause(runs: Experiment) -> str:
    found, forecast = measured_break_even(runs), maybe(predicted_break_even, runs)
    text = f"two workers break even at {interval(found, ' Mbit/s')}"
    return text + (f", against {interval(forecast)} predicted" if forecast else "")


def break_even(result: Result) -> list[str]:
    runs = result.experiments["break-even"]
    one, fast, why = pick(runs, "one worker"), pick(runs, "fast link"), emulated(runs)

    def limited(point: Point) -> str:
        off = miss(prediction_error(runs, point))
        return (
            f"on {link_words(point)}, {versus('two workers', 'one', read.speedup(point, one))}. "
            "The predicted step time is "
            f"{off} the {interval(read.step_ms(point), ' ms')} that it took"
        )

    def cpu() -> str:
        def busy_s(point: Point) -> dict[int, float]:
            return {s.round: max(s.cpu_cores or 0, 1e-9) * s.elapsed_s / s.steps for s in read.usable(point).samples}

        slowest = select(runs, "limited link")[0]
        more = ratio(busy_s(slowest), busy_s(pick(runs, "no exchange")))
        return f"on the slowest link, a step took {interval(more, '×')} the CPU time of one with no exchange"

    return sentences(
        lambda: (
            "the limited link was emulated, by holding each bucket back for the time that the "
            f"prediction assumes, so their agreement tests little. {why}" * bool(why)
        ),
        lambda: f"a step exchanges {size(runs.facts['grad_bytes'])} of gradients {runs.facts['exchanges']:.0f} times",
        lambda: f"on the machine's own link, {versus(workers_noun(fast), 'one worker', read.speedup(fast, one))}",
        *(partial(limited, point) for point in select(runs, "limited link")),
        lambda: _break_even_clause(runs),
        cpu,
    )


def _threads_clause(result: Result, with_it: str, without: str) -> tuple[int, str]:
    """Whether OMP_NUM_THREADS=1 clearly helped (1), clearly did not (-1) or neither (0), and a clause about it."""
    runs = result.experiments["remedies"]
    limited, unset = pick(runs, with_it), pick(runs, without)
    if unset.threads == 1:
        raise NotMeasured("With one core, torch takes one thread anyway.")
    if unset.status == "timeout":
        step, limit = interval(read.step_ms(limited), " ms"), result.parameters["time_limit_s"]
        text = (
            f"with {unset.threads} threads each, the warm-up and two rounds overran the "
            f"limit of {limit:g} s; with one each, a step took {step}"
        )
        return int(8 * read.step_s(limited).high < limit), text  # those are four steps, so at least twice as slow
    gain = read.speedup(limited, unset)
    return gain.side_of(
        read.MATERIAL
    ), f"one thread each ran at {interval(gain, '×')} the speed of {unset.threads} each"


def remedies(result: Result) -> list[str]:
    runs = result.experiments["remedies"]
    posted = pick(runs, "as posted")

    def remedy(name: str) -> str:
        point = pick(runs, name)
        text = f"“{name}” ran at {interval(read.speedup(point, pick(runs, 'one worker')), '×')} the speed of one worker"
        text += f", and {interval(gain := read.speedup(point, posted), '×')} that of the recipe"
        if name == "larger worker batch":
            fair = interval(read.speedup(point, pick(runs, "one worker, one pass")), "×")
            return f"{text}. Against one worker that takes its whole batch in one pass too, it is {fair}"
        return text + ", so we cannot tell that it helps" * (not gain.side_of(1))

    return sentences(
        lambda: (
            f"on {link_words(posted)}, "
            f"{versus('the recipe', 'one worker', read.speedup(posted, pick(runs, 'one worker')))}"
        ),
        *(partial(remedy, name) for name in REMEDIES),
        lambda: f"on the slow link, {_threads_clause(result, 'as posted', 'threads not set')[1]}",
        lambda: f"on the fast link, {_threads_clause(result, 'fast link', 'fast link, threads not set')[1]}",
    )


SECTIONS = {"all-reduce": all_reduce, "break-even": break_even, "remedies": remedies}


def answer(result: Result) -> str:
    runs = result.experiments["break-even"]

    def links() -> str:
        one, fast, slow = pick(runs, "one worker"), pick(runs, "fast link"), pick(runs, "limited link")
        on_fast, on_slow = read.speedup(fast, one), read.speedup(slow, one)
        if on_fast.side_of(1) > 0 > on_slow.side_of(1):
            lead = "Because a slow link turns the gain into a loss, and between containers NCCL falls back to sockets"
        elif read.speedup(slow, fast).side_of(1) < 0:
            lead = "A slow link costs two workers time, and between containers NCCL falls back to sockets"
        else:
            lead = "The link made no clear difference here"
        return (
            f"{lead}. On the machine's own link, {workers_noun(fast)} ran at {interval(on_fast, '×')} the speed of "
            f"one worker, and on {link_words(slow)}, at {interval(on_slow, '×')}"
        )

    def spared() -> str:
        own = result.experiments["remedies"]
        gain = read.speedup(pick(own, "no_sync()"), pick(own, "as posted"))
        return f"on that slow link, no_sync() gave {interval(gain, '×')} the speed" * (gain.low > read.MATERIAL)

    return prose(links, spared, lambda: _break_even_clause(runs))


def claims(result: Result) -> list[Claim]:
    runs = result.experiments["remedies"]
    posted, one = pick(runs, "as posted"), pick(runs, "one worker")

    def threads() -> tuple[Outcome, str]:
        side, clause = _threads_clause(result, "as posted", "threads not set")
        left, clause = read.speedup(posted, one), f"{clause}. A gain counts from {read.MATERIAL}×"
        if not read.on_gpu(posted):
            clause += ". These threads do the training itself, so they matter more than beside a GPU"
        outcome: Outcome = "did not hold" if side < 0 else "cannot tell"
        if side > 0:
            outcome = "held" if left.side_of(1) > 0 else "partly held"
        return outcome, f"on {link_words(posted)}, {clause}. With it set, {versus('two workers', 'one', left)}"

    def phases() -> tuple[Outcome, str]:
        slow, fast = (read.phase_pct(pick(runs, name), "sync") for name in ("as posted", "fast link"))
        text = (
            f"the sync phase was {interval(slow, '%')} of a step on {link_words(posted)}, "
            f"and {interval(fast, '%')} on the fast one"
        )
        return held_if_above(slow, max(read.SLOW_SYNC_PCT, fast.value)), text

    return [claim("Set OMP_NUM_THREADS=1.", threads), claim("Time each phase to find the slow one.", phases)]


def findings(result: Result) -> list[Finding]:
    runs, found = result.experiments["remedies"], []
    posted, spared = pick(runs, "as posted"), pick(runs, "no_sync()")
    if (gain := maybe(read.speedup, spared, posted)) and gain.low > read.MATERIAL:
        message = (
            f"The recipe all-reduces after every micro-batch. On {link_words(posted)}, "
            f"doing so once was {number(gain.value, 2)}× as fast."
        )
        remedy = "Run all but the last micro-batch under no_sync()."
        found.append(cured("sync-every-microbatch", "problem", message, remedy, read.step_s(spared).value))
    own = select(result.experiments["all-reduce"], "NCCL, its own choice")
    if own and "NET/Socket" in transports(own[0].log):
        message = "Left to itself, NCCL joins two GPUs of this machine by sockets."
        found.append(Finding("socket-on-one-host", "problem", message, "See the container settings below."))
    return found
