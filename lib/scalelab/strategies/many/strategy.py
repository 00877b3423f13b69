"""The methods of `train_many` as a strategy, so that a study can time them."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from scalelab.strategies.job import Job, Step
from scalelab.strategies.many.methods import (
    METHODS,
    SeededModel,
    SharedTraining,
    advancing,
    join,
    on_own_stream,
    seeded,
)
from scalelab.workloads.batches import Batch, as_tensors
from scalelab.workloads.images import MAX_TRAIN
from scalelab.workloads.keywords import default_loss
from scalelab.workloads.recipe import Workload

LR = 0.01
MOMENTUM = 0.9


def many_models(
    job: Job, nets: list[Workload], steps: int, model_batch: int, method: str = "in turn", threaded: bool = False
) -> Step:
    """One call takes `steps` steps of every model. A worker that is a process takes its own only."""
    device = job.workers[0].device
    first = nets[0]
    inputs, targets = job.workers[0].take(as_tensors(first.data(), first.collate, MAX_TRAIN))
    shared = SharedTraining(inputs, targets, model_batch, first.loss or default_loss, momentum=MOMENTUM)
    seeds = range(len(nets)) if job.group is None else [dist.get_rank()]
    members = [SeededModel(seeded(nets[seed].model, seed, device), seed, LR) for seed in seeds]
    if method == "streams":
        own = [on_own_stream(trainer) for trainer in METHODS["in turn"](members, shared)]
    else:
        own = METHODS[method](members, shared)
    advances = [advancing(trainer, shared, steps) for trainer in own]
    threads = [job.cleanup.enter_context(ThreadPoolExecutor(1)) for _ in own] if threaded else []

    def step(_: Batch) -> None:
        if threaded:
            for future in [thread.submit(advance, steps) for thread, advance in zip(threads, advances, strict=True)]:
                future.result()
        else:
            for advance in advances:
                advance(steps)
        join(own)

    return step
