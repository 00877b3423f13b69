"""Strategies for a two-stage model: nn.Sequential of a frozen stage and a trained one."""

from typing import Any

import torch

from scalelab.strategies.job import Job, Step, backpropagate, replicas_of, thread_per_worker, update
from scalelab.workloads.batches import Batch, shard


def inference(job: Job) -> Step:
    """Forward only, with the batch split over a thread per worker."""
    replicas, at_once = replicas_of(job), thread_per_worker(job)

    def step(batch: Batch) -> None:
        def work(index: int) -> None:
            with torch.no_grad():
                replicas[index](job.workers[index].take(shard(batch, index, len(replicas))[0]))

        at_once(work)
        job.mark("forward")

    return step


def stages_in_turn(job: Job) -> Step:
    """`single`, with the frozen stage timed as a phase of its own."""
    frozen, trained = job.model.children()

    def step(batch: Batch) -> None:
        inputs, targets = job.workers[0].take(batch)
        job.mark("copy")
        features = frozen(inputs)
        job.mark("frozen")
        backpropagate(job, trained, job.workers[0], (features, targets), job.mark)
        update(job)

    return step


def stage_per_worker(job: Job) -> Step:
    """The second worker runs the frozen stage on this batch while the first trains on the one before.

    Training lags one batch behind and is otherwise unchanged, because the frozen stage never sees an update.
    """
    (frozen, trained), (trainer, feeder) = job.model.children(), job.workers
    frozen.to(feeder.device)
    at_once = thread_per_worker(job)
    ready: Batch | None = None

    def step(batch: Batch) -> None:
        nonlocal ready

        def work(index: int) -> Any:
            if index == 1:
                return frozen(feeder.take(batch[0])), batch[1]
            if ready is not None:
                backpropagate(job, trained, trainer, ready, job.mark)
                update(job)
            return None

        ready = at_once(work)[1]
        # Both ways: the trainer needs the new features, and the feeder must not reuse the old ones' memory too soon.
        trainer.wait_for(feeder)
        feeder.wait_for(trainer)
        job.mark("sync")

    return step
