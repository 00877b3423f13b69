"""Watches a launch's first steps, untouched, to learn what a step is and how long a block must be."""

import math
import statistics
import time
from itertools import pairwise

from scalelab.errors import RunFailed
from scalelab.harness import batches, steps
from scalelab.harness.failures import Ended, outputs_of, quoted
from scalelab.harness.launch import Launch
from scalelab.harness.messages import DATASET, REPLICAS, REST, WATCHED, Block, BlockReport, Note
from scalelab.harness.training import BLOCK_STEPS, Training

LEAST_BLOCK_S = 0.1
MOST_BLOCK_S = 0.25
UNEVEN_BLOCK_STEPS = 12  # where batches differ in size
WARMUP_STEPS = 32  # three times as many where there are stalls
WARMUP_SHARE = 0.05  # of the budget; likewise
WATCHED_STEPS = 8
WATCH_S = 0.5
FEWEST_STEPS = 12  # of a script that is worth starting again


def warm_up(launch: Launch) -> Training:
    """Run a launch through its watched steps."""
    pass_s = 0.0
    updates: list[list[int]] = [[]]  # of each optimizer, the one that has stepped most often first

    def advance(passes: int, usual_s: float | None) -> None:
        nonlocal pass_s, updates
        reports = launch.run(Block(passes, goes_on=True), usual_s)
        pass_s = max(sum(seconds for _, seconds in report.spans) for report in reports) / passes
        updates = sorted((each for report in reports for each in report.updates), key=len, reverse=True)

    began = time.monotonic()
    with launch.budget.aside():  # the first update belongs to start-up, and so does compiling
        while len(updates[0]) < (3 if Note.COMPILES in launch.notes else 1):
            if time.monotonic() - began > launch.startup_limit_s():
                output = quoted(outputs_of(launch)[0])
                raise RunFailed(
                    f"The script made {launch.passes} backward passes, but never updated its weights.{output}"
                )
            advance(1 + launch.passes // 8, None)
    began = time.monotonic()
    while len(updates[0]) < (WATCHED_STEPS if time.monotonic() - began < WATCH_S else 2):
        advance(1 + launch.passes // 16, pass_s)
    passes_per_step = min(gap for each in updates for gap in statistics.multimode(b - a for a, b in pairwise(each)))
    behind = (updates[0][-1] - launch.passes) % passes_per_step
    if behind:  # so that blocks end where steps do
        advance(behind, behind * pass_s)
    ranks = launch.ask(WATCHED)
    if Note.COMPILES in launch.notes:  # it may compile once more, now that the watch has gone
        with launch.budget.aside():
            advance(2 * passes_per_step, None)
    return Training(launch, passes_per_step, pass_s * passes_per_step, ranks)


def first_look(launch: Launch) -> Training:
    training = warm_up(launch)
    if launch.request.rehearsed:
        [training.replicas] = launch.ask(REPLICAS)
    training.global_batch = batches.global_batch(training.ranks * training.replicas, training.passes_per_step)
    loader = training.loader
    if loader and loader.drawn and loader.length and loader.batch_size and not training.long_epochs:
        # Blocks then hold whole epochs, with their short last batch.
        training.global_batch = round(training.global_batch * min(1, loader.drawn / loader.length / loader.batch_size))
    training.repetition = batches.repetition(training.ranks, training.passes_per_step, lambda: launch.ask(DATASET))
    training.trains_apart = batches.train_apart(training.ranks)
    return training


def check_restartable(training: Training, ending: Ended) -> None:
    """A script that ends is started again, unless it is too short for that to lead anywhere."""
    if training.launch.passes < FEWEST_STEPS * training.passes_per_step or training.restarts_left <= 0:
        raise ending


def observe(training: Training, seconds: float | None = None) -> None:
    """Learn how long its blocks must be. It is usable even if the script ends or the time runs out on the way."""
    try:
        _observe(training, seconds or WARMUP_SHARE * training.launch.budget.seconds)
        training.time_epoch_start()
    except Ended as ending:
        check_restartable(training, ending)


def _observe(training: Training, seconds: float) -> None:
    launch = training.launch
    ranks: steps.Ranks = [[] for _ in launch.ranks]
    began = time.monotonic()

    def wanted() -> int:
        seen = training.steps_s(ranks) or [0]
        usual_s = statistics.median(seen)
        stalls = sum(each > (max(seen) + usual_s) / 2 for each in seen)
        more = 3 if max(seen) > 1.5 * usual_s + 0.01 and stalls < 3 else 1
        by_time = (more * seconds - (time.monotonic() - began)) / training.step_s
        by_count = more * max(WARMUP_STEPS, 0.5 / training.step_s) - len(ranks[0])
        return max(0, int(min(by_time, by_count, 4 + len(ranks[0]))))

    reports: list[BlockReport] = []
    try:
        launch.ask(REST, usual_s=training.step_s)  # its loader's queue has filled while other launches started
        for count in iter(wanted, 0):
            untimed = training.passes_per_step if training.loader_workers and not reports else 0
            reports = launch.run(
                Block(count * training.passes_per_step, untimed, goes_on=True), count * training.step_s
            )
            for rank, more_steps in zip(ranks, training.split(reports), strict=True):
                rank += more_steps
            training.always_evaluates = len(steps.evaluations(ranks, 1)) > 0.9 * len(ranks[0])
            training.step_s = statistics.fmean(training.steps_s(ranks) or [training.step_s])
        launch.ask(REST, usual_s=training.step_s)
    finally:
        _size_blocks(training, ranks)
        if reports:
            training.note_loading(None, reports, training.load_share)


def _size_blocks(training: Training, ranks: steps.Ranks) -> None:
    fitting = round(MOST_BLOCK_S / training.step_s)
    usual = max(math.ceil(LEAST_BLOCK_S / training.step_s), min(BLOCK_STEPS, fitting))
    if training.is_uneven:
        usual = max(usual, min(UNEVEN_BLOCK_STEPS, round(2 * MOST_BLOCK_S / training.step_s)))
    kept = training.kept(ranks, untouched=True)
    length = steps.block_length(training.steps_s(ranks), usual)
    if kept:
        training.load_share = max(
            sum(rank[n].load_s for n in kept) / sum(rank[n].total_s for n in kept) for rank in ranks
        )
    if training.epoch_steps and not training.long_epochs:
        training.period = math.ceil(training.epoch_steps)
    elif length > usual:
        training.period = length
    elif training.load_share > 0.02:  # loader workers deliver in bursts, one batch each
        training.period = training.loader_workers or 1
    training.block_steps = training.period * max(1, round(length / training.period))
