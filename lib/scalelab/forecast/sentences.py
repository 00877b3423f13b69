"""A forecast in words: its answer, and what that rests on."""

import math
from collections.abc import Iterator

from scalelab.answers.times import duration
from scalelab.forecast.model import DOUBT, WORTHWHILE, Scenario
from scalelab.results.words import number, plural


def answer(scenario: Scenario) -> str:
    last = scenario.row(max(scenario.workers))
    speedup = last.efficiency * last.workers
    change = f"{number(speedup, 2)}× faster" if speedup >= 1 else f"{number(1 / speedup, 2)}× slower"
    if last.at_most:
        change = f"at most {change}" if speedup >= 1 else f"at least {change}"
    said = f"Modelled, not measured: {plural(last.workers, 'worker')} would train {change} than one, "
    said += f"at {number(last.samples_per_s)} samples per second."

    node = scenario.measured
    if last.at_most and node.lacks:
        said += f" But the diagnosed job needs {node.lacks}. Without that, expect as little as {number(last.low)}."
    elif last.at_most:
        unseen = "a full node" if min(last.workers, scenario.gpus_per_node) > node.workers else "more than one node"
        said += f" Data loading and stragglers may cost more, since {unseen} was not measured."

    gains = scenario.gains()
    would = "would reach the target accuracy" if scenario.critical_batch else "would train"
    point = scenario.diminishing_returns()
    if point:
        gain = gains[point]
        doubled = f"only {math.floor(100 * gain) / 100:.2f}× faster" if gain >= 1 else f"{1 / gain:.2f}× slower"
        said += f" Returns diminish at {plural(point, 'worker')}: twice as many {would} {doubled}."
        again = [workers for workers, gain in gains.items() if workers > point and gain >= WORTHWHILE]
        if again and not node.lacks:
            said += f" From {again[0]:,} to {2 * again[-1]:,} workers, doubling pays again."
    elif gains and not node.lacks:
        said += f" Up to {2 * max(gains):,} workers, each doubling {would} at least {WORTHWHILE}× faster."
    return said


def assumptions(scenario: Scenario) -> Iterator[str]:
    yield "In the table, ≤ marks a ceiling at this overlap, and * a per-GPU batch outside the measured ones."
    if scenario.global_batch:
        yield f"The workers split a global batch of {scenario.global_batch:g} (strong scaling)."
        yield "A batch below the measured ones is taken to be no faster, except in “high”, where it is in proportion."
    else:
        step = duration(scenario.computing_s(1))
        yield f"Every worker takes {step} for its batch of {scenario.worker_batch:g} (weak scaling)."
    yield (
        f"Each step has {plural(scenario.exchanges, 'ring all-reduce')} of {number(scenario.grad_bytes / 1e6)} MB, "
        "at the speed of the slowest link."
    )
    links = {f"Within a node of {scenario.gpus_per_node}": scenario.intra, "Between nodes": scenario.inter}
    for where, link in links.items():
        if link:
            yield (
                f"{where}: {number(link.gbytes_s)} GB/s of bus bandwidth and {number(1e6 * link.latency_s, 2)} µs of "
                f"latency for each doubling ({link.source})."
            )
    yield f"The all-reduce can overlap {scenario.overlap:.0%} of a step (“low” assumes 0%, and “high” 100%)."
    if scenario.critical_batch:
        critical = number(scenario.critical_batch)
        yield f"The critical batch size is {critical}, and the learning rate is tuned for each batch."
    node = scenario.measured
    if node.workers > 1:
        yield (
            f"Each of {node.workers} workers on a node takes {node.slowdown - 1:.0%} longer than one alone, "
            "beside the all-reduce, as measured."
        )
    if node.exchange_s:
        yield f"The diagnosis measured {duration(node.exchange_s)} of communication. “low” counts at least that."
    if node.lacks:
        yield "“low” assumes that a node's further workers add nothing."
    elif node.workers < scenario.gpus_per_node:
        yield "A job that waits for data loading can fall far below “low”. Measure one full node, and give its rate."
    yield f"“low” also loses {DOUBT:.0%} for each doubling away from {plural(node.workers, 'worker')}."
    yield from scenario.notes
