"""Steps that are nothing but a collective."""

import torch
import torch.distributed as dist

from scalelab.strategies.job import Job, Step
from scalelab.workloads.batches import Batch


def all_reduce(job: Job, message_bytes: int) -> Step:
    """Between processes. One worker does what an all-reduce of two must do anyway: it adds, and copies back."""
    # Zeros stay finite however often they are summed, and no transport here compresses.
    mine = torch.zeros(max(1, message_bytes // 4), device=job.workers[0].device)
    theirs = mine.clone() if job.group is None else None

    def step(_: Batch) -> None:
        if theirs is None:
            dist.all_reduce(mine, group=job.group)
        else:
            theirs.copy_(mine.add_(theirs))
        job.workers[0].synchronize()

    return step
