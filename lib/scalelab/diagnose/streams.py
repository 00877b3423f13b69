"""Counts an epoch of a stream, whose length need not say whether the ranks split it."""

from contextlib import suppress

from scalelab.diagnose.record import Record
from scalelab.harness import batches
from scalelab.harness.budget import OutOfTime
from scalelab.harness.failures import ScriptFailed
from scalelab.harness.messages import EPOCH
from scalelab.harness.progress import say
from scalelab.harness.training import Training

COUNTING_S = 2


def may_be_unsplit(top: Training) -> bool:
    loaders = batches.own_loaders(top.ranks, top.passes_per_step)
    return len(loaders) > 1 and loaders[0].streams and not top.repetition


def count_epochs(trainings: list[Training], record: Record) -> None:
    """It comes last, since a script's stream may not survive being read twice."""
    for training in reversed(trainings):
        launch = training.launch
        count = training.counted_batches
        if (not count or len(launch.ranks) > 1) and launch.is_alive and launch.budget.left() > 2 * COUNTING_S:
            say("Counting the steps of an epoch")
            with suppress(ScriptFailed, OutOfTime):
                epochs = list(filter(None, launch.ask(EPOCH, COUNTING_S, usual_s=COUNTING_S)))
                if len(epochs) == len(launch.ranks):
                    count = count or min(each for each, _ in epochs)
                    record.streams_differ |= len(epochs) > 1 and batches.streams_differ(epochs[0][1], epochs[1][1])
        loader = training.ranks[0].loader
        record.stream_steps[f"stream_steps_{launch.workers}"] = (
            count / batches.batches_per_step(loader, training.passes_per_step) if loader else 0
        )
        if not count:
            return
