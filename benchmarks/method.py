"""Checks the method itself: what the timer costs, and how often a comparison is wrong. Needs a quiet machine."""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO
from itertools import repeat

import click
import torch

from scalelab import workload
from scalelab.results.findings import busy_machine
from scalelab.results.points import speedup
from scalelab.results.run import progress
from scalelab.strategies.job import Job, Step, Worker
from scalelab.strategies.parallel import single
from scalelab.studies.parameters import PROFILES
from scalelab.timing.machine import describe_machine
from scalelab.timing.pool import worker_pool
from scalelab.timing.rounds import run_rounds
from scalelab.timing.setting import Setting
from scalelab.timing.timed_loop import Timer
from scalelab.workloads.batches import Batch

MOST_OVERHEAD_US, MOST_FALSE_ALARMS, FEWEST_FOUND = 50, 0.10, 0.80
ROUNDS, BLOCK_S = PROFILES["quick"]


def overhead_us(phases: bool, steps: int = 10) -> float:
    """The whole cost of timing an empty step that marks its phases, in blocks so short that the fixed cost shows."""
    timer = Timer([Worker(torch.device("cpu"))], phases)

    def step(batch: Batch) -> None:
        for phase in ("copy", "forward", "backward", "sync", "update"):
            timer.mark(phase)

    costs = []
    for _ in range(2000):
        start = time.perf_counter()
        timer.time(step, repeat((None, None)), steps)
        costs.append(1e6 * (time.perf_counter() - start) / steps)
    return statistics.fmean(costs)


def repeated(times: int) -> Callable[[Job], Step]:
    """A step that is `times` real training steps, so that 6 against 5 is exactly 20% more work."""

    def strategy(job: Job) -> Step:
        once = single(job)

        def step(batch: Batch) -> None:
            for _ in range(times):
                once(batch)

        return step

    return strategy


@click.command()
@click.option("--tries", default=100, show_default=True, type=click.IntRange(1))
def main(tries: int) -> None:
    off_us, on_us = overhead_us(phases=False), overhead_us(phases=True)
    net, machine = workload("mlp"), describe_machine("cpu")
    settings = [
        Setting(name, net, repeated(n), phases=False).on(machine) for name, n in [("a", 5), ("same", 5), ("more", 6)]
    ]
    false_alarms, found, busy, ratios = 0, 0, 0, []
    with worker_pool(), progress("comparisons", tries) as bar:
        for _ in range(tries):
            with redirect_stderr(StringIO()):
                experiment = run_rounds(settings, "", ROUNDS, BLOCK_S)
            first, same, more = experiment.points
            false_alarms += speedup(first, same).side_of(1) != 0
            found += speedup(first, more).side_of(1) > 0
            busy += bool(busy_machine({"": experiment}, machine))
            ratios.append(speedup(first, more).value)
            bar.update()

    checks = [
        (
            off_us < MOST_OVERHEAD_US,
            f"timing adds {off_us:.1f} µs a step with phases off ({on_us:.1f} µs with them on)",
        ),
        (
            false_alarms <= MOST_FALSE_ALARMS * tries,
            f"a setting differed from itself in {false_alarms} of {tries} tries",
        ),
        (found >= FEWEST_FOUND * tries, f"20% more work was found in {found} of {tries} tries"),
    ]
    for met, text in checks:
        print("met   " if met else "MISSED", text)
    print(
        f"{ROUNDS} rounds of {BLOCK_S} s; median ratio {statistics.median(ratios):.3f}; "
        f"other programs ran in {busy} tries"
    )
    sys.exit(0 if all(met for met, _ in checks) else 1)


if __name__ == "__main__":
    main()
