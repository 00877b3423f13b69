"""Steps whose cost is the link: a bare all-reduce, and gradient accumulation with each way to send less."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook

from scalelab.strategies.job import Job, Step, backpropagate, marks_under_ddp, update
from scalelab.workloads.workload import Batch, shard

Hook = Callable[[Any, dist.GradBucket], torch.futures.Future[Tensor]]


def all_reduce(job: Job, message_bytes: int) -> Step:
    # Zeros stay finite however often they are summed, and no transport here compresses.
    message = torch.zeros(max(1, message_bytes // 4), device=job.workers[0].device)

    def step(_: Batch) -> None:
        dist.all_reduce(message, group=job.group)
        job.workers[0].synchronize()

    return step


def add_in_memory(job: Job, message_bytes: int) -> Step:
    """What an all-reduce of two must do anyway, add and copy back, with nothing in between."""
    mine, theirs = torch.zeros(2, max(1, message_bytes // 4), device=job.workers[0].device)

    def step(_: Batch) -> None:
        theirs.copy_(mine.add_(theirs))
        job.workers[0].synchronize()

    return step


def accumulate(job: Job, micro_batches: int) -> Step:
    """Several forward and backward passes for one update, with no exchange."""
    return _accumulating(job, job.model, micro_batches, job.mark, nullcontext)


def accumulate_ddp(
    job: Job,
    micro_batches: int,
    no_sync: bool = False,
    bucket_mb: float | None = None,
    half: bool = False,
    emulated_s_per_byte: float = 0,
) -> Step:
    """The same under DDP, which all-reduces in every backward pass unless `no_sync` spares all but the last."""
    model = nn.parallel.DistributedDataParallel(job.model, process_group=job.group, bucket_cap_mb=bucket_mb)
    hook: Hook = fp16_compress_hook if half else allreduce_hook
    if emulated_s_per_byte:
        model.register_comm_hook(job.group, _delayed(hook, emulated_s_per_byte * (0.5 if half else 1)))
    elif half:
        model.register_comm_hook(job.group, hook)
    return _accumulating(job, model, micro_batches, marks_under_ddp(job), model.no_sync if no_sync else nullcontext)


def _accumulating(job: Job, model: nn.Module, count: int, mark: Callable[[str], None], not_last: Any) -> Step:
    averaged = replace(job, loss=lambda outputs, targets: job.loss(outputs, targets) / count)

    def step(batch: Batch) -> None:
        for index in range(count):
            with not_last() if index < count - 1 else nullcontext():
                backpropagate(averaged, model, job.workers[0], shard(batch, index, count), mark)
        update(job)

    return step


def _delayed(hook: Hook, s_per_byte: float) -> Hook:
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
