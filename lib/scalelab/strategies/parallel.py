"""Six ways to run the same training step. Each leaves the gradients of a plain loop over the same shards."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh

from scalelab.strategies.job import Job, Step, no_mark
from scalelab.workloads.batches import Batch, shard


def _accumulating(job: Job, model: Any, count: int, mark: Callable[[str], None], not_last: Any = nullcontext) -> Step:
    averaged = replace(job, loss=lambda outputs, targets: job.loss(outputs, targets) / count)

    def step(batch: Batch) -> None:
        if count == 1:
            job.backpropagate(model, batch, mark=mark)
        else:
            for index in range(count):
                with not_last() if index < count - 1 else nullcontext():
                    averaged.backpropagate(model, shard(batch, index, count), mark=mark)
        job.update()

    return step


def single(job: Job, micro_batches: int = 1) -> Step:
    """One worker takes the whole batch, in one pass or accumulated over several."""
    return _accumulating(job, job.model, micro_batches, job.mark)


def loop(job: Job) -> Step:
    """One Python loop drives each replica in turn, as Chainer's ParallelUpdater does."""
    replicas = job.replicas

    def step(batch: Batch) -> None:
        for index, replica in enumerate(replicas):
            with job.workers[index].active():
                job.backpropagate(replica, job.shard(batch, index), index, job.mark)
        job.average_and_update()

    return step


def threads(job: Job, prepare: Callable[[nn.Module], Any] = lambda replica: replica) -> Step:
    """A thread drives each replica. The replicas last, and get the new weights after every update."""
    models = [prepare(replica) for replica in job.replicas]

    def step(batch: Batch) -> None:
        job.on_threads(lambda index: job.backpropagate(models[index], job.shard(batch, index), index))
        job.average_and_update()

    return step


def dataparallel(job: Job) -> Step:
    """nn.DataParallel: every forward call scatters the batch, rebuilds the replicas and starts a thread for each."""
    return _accumulating(job, nn.DataParallel(job.model, device_ids=[each.device for each in job.workers]), 1, job.mark)


def ddp(
    job: Job, micro_batches: int = 1, no_sync: bool = False, bucket_mb: float | None = None, half: bool = False
) -> Step:
    """A process per worker. Gradients are all-reduced in every backward pass, or with `no_sync` in the last alone."""
    model = nn.parallel.DistributedDataParallel(job.model, process_group=job.group, bucket_cap_mb=bucket_mb)
    if half:
        model.register_comm_hook(job.group, fp16_compress_hook)
    return _accumulating(job, model, micro_batches, _marks_under_ddp(job), model.no_sync if no_sync else nullcontext)


def fsdp(job: Job) -> Step:
    """A process per worker, each with a shard of the weights, gradients and optimizer. Blocks are gathered in turn."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    mesh = DeviceMesh.from_group(job.group, job.workers[0].device.type)
    names = {weight: name for name, weight in job.model.named_parameters()}
    blocks = [block for each in job.model.modules() if isinstance(each, nn.ModuleList) for block in each]
    for module in dict.fromkeys([*reversed(blocks), job.model]):
        if not isinstance(module, nn.ModuleList | nn.ModuleDict):
            fully_shard(module, mesh=mesh)
    for settings in job.optimizer.param_groups:
        settings["params"] = [job.model.get_parameter(names[weight]) for weight in settings["params"]]
    return single(job)


def _marks_under_ddp(job: Job) -> Callable[[str], None]:
    """DDP's backward() returns after the all-reduce. What follows the last gradient is sync that was not hidden."""
    if job.mark is no_mark:
        return no_mark
    weights = job.weights[0]
    arrivals = itertools.count(1)
    for weight in weights:
        weight.register_post_accumulate_grad_hook(
            lambda _: job.mark("backward") if next(arrivals) % len(weights) == 0 else None
        )
    return lambda phase: job.mark("sync" if phase == "backward" else phase)
