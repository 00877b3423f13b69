"""Five ways to run the same training step. Each leaves the gradients of a plain loop over the same shards."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook

from scalelab.strategies.job import (
    Job,
    Step,
    average_and_update,
    backpropagate,
    marks_under_ddp,
    needs,
    no_mark,
    replicas_of,
    thread_per_worker,
    trainable,
    update,
)
from scalelab.workloads.batches import Batch, shard


def _accumulating(job: Job, model: Any, count: int, mark: Callable[[str], None], not_last: Any = nullcontext) -> Step:
    averaged = replace(job, loss=lambda outputs, targets: job.loss(outputs, targets) / count)

    def step(batch: Batch) -> None:
        if count == 1:
            backpropagate(job, model, job.workers[0], batch, mark)
        else:
            for index in range(count):
                with not_last() if index < count - 1 else nullcontext():
                    backpropagate(averaged, model, job.workers[0], shard(batch, index, count), mark)
        update(job)

    return step


def single(job: Job, micro_batches: int = 1) -> Step:
    """One worker takes the whole batch, in one pass or accumulated over several."""
    return _accumulating(job, job.model, micro_batches, job.mark)


def loop(job: Job) -> Step:
    """One Python loop drives each replica in turn, as Chainer's ParallelUpdater does."""
    replicas = replicas_of(job)
    weights = [trainable(replica) for replica in replicas]

    def step(batch: Batch) -> None:
        for index, (replica, worker) in enumerate(zip(replicas, job.workers, strict=True)):
            with worker.active():
                backpropagate(job, replica, worker, shard(batch, index, len(replicas)), job.mark)
        average_and_update(job, weights, [[weight.grad for weight in own] for own in weights])

    return step


def threads(job: Job, prepare: Callable[[nn.Module], Any] = lambda replica: replica) -> Step:
    """A thread drives each replica. The replicas last, and get the new weights after every update."""
    replicas, at_once = replicas_of(job), thread_per_worker(job)
    weights = [trainable(replica) for replica in replicas]
    models = [prepare(replica) for replica in replicas]

    def step(batch: Batch) -> None:
        def work(index: int) -> None:
            part = shard(batch, index, len(models))
            backpropagate(job, models[index], job.workers[index], part, no_mark if index else job.mark)

        at_once(work)
        average_and_update(job, weights, [[weight.grad for weight in own] for own in weights])

    return step


@needs(gpu="nn.DataParallel does nothing without a GPU.")
def dataparallel(job: Job) -> Step:
    """nn.DataParallel: every forward call scatters the batch, rebuilds the replicas and starts a thread for each."""
    return _accumulating(job, nn.DataParallel(job.model, device_ids=[each.device for each in job.workers]), 1, job.mark)


@needs(processes=True)
def ddp(
    job: Job, micro_batches: int = 1, no_sync: bool = False, bucket_mb: float | None = None, half: bool = False
) -> Step:
    """A process per worker. Gradients are all-reduced in every backward pass, or with `no_sync` in the last alone."""
    model = nn.parallel.DistributedDataParallel(job.model, process_group=job.group, bucket_cap_mb=bucket_mb)
    hook = fp16_compress_hook if half else allreduce_hook
    if job.link_s_per_byte:
        model.register_comm_hook(job.group, _delayed(hook, job.link_s_per_byte * (0.5 if half else 1)))
    elif half:
        model.register_comm_hook(job.group, hook)
    return _accumulating(job, model, micro_batches, marks_under_ddp(job), model.no_sync if no_sync else nullcontext)


def _delayed(hook: Any, s_per_byte: float) -> Any:
    """An emulated link: each bucket is held back until a link of this rate, sending one at a time, would be done."""
    free_at = 0.0

    def delayed(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        nonlocal free_at
        free_at = done_at = max(free_at, time.monotonic()) + bucket.buffer().nbytes * s_per_byte

        def wait(reduced: Any) -> Tensor:
            time.sleep(max(0.0, done_at - time.monotonic()))
            return reduced.value()

        return hook(group, bucket).then(wait)

    return delayed
