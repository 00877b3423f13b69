"""The ways to train many models, as strategies that can be timed."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist
from torch import nn

from scalelab.strategies.job import Job, Step
from scalelab.strategies.many import methods
from scalelab.workloads.batches import Batch, as_tensors
from scalelab.workloads.recipe import Workload

LR, MOMENTUM, MOST_SAMPLES = 0.01, 0.9, 10_000


def many_models(
    job: Job, nets: list[Workload], steps: int, model_batch: int, method: str = "in turn", threaded: bool = False
) -> Step:
    """One call takes `steps` steps of every model. Where each worker is a process, it takes its own model only."""
    device, first = job.workers[0].device, nets[0]
    inputs, targets = job.workers[0].take(as_tensors(first.data(), first.collate, MOST_SAMPLES))
    plan = methods.Plan(inputs, targets, model_batch, first.loss or nn.functional.cross_entropy, momentum=MOMENTUM)
    seeds = range(len(nets)) if job.group is None else [dist.get_rank()]
    members = [methods.Member(methods.seeded(nets[seed].model, seed, device), seed, LR) for seed in seeds]
    if method == "streams":
        own = [methods.on_own_stream(trainer) for trainer in methods.METHODS["in turn"](members, plan)]
    else:
        own = methods.METHODS[method](members, plan)
    advances = [methods.advancing(trainer, plan, steps) for trainer in own]
    threads = [job.cleanup.enter_context(ThreadPoolExecutor(1)) for _ in own] if threaded else []

    def step(_: Batch) -> None:
        if threaded:
            for future in [thread.submit(advance, steps) for thread, advance in zip(threads, advances, strict=True)]:
                future.result()
        else:
            for advance in advances:
                advance(steps)
        methods.join(own)

    return step
