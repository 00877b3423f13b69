"""Variants of the threaded step that add or remove one cost, so that the difference measures it."""

import warnings
from typing import Any

import torch
from torch import nn

from scalelab.strategies.job import (
    Job,
    Step,
    Worker,
    average_and_update,
    backpropagate,
    needs,
    no_mark,
    replicas_of,
    thread_per_worker,
    trainable,
    update,
)
from scalelab.strategies.parallel import threads
from scalelab.workloads.batches import Batch, shard


def unsynced(job: Job) -> Step:
    """`threads` without the exchange of gradients and weights. A control, not a way to train."""
    replicas, at_once = replicas_of(job), thread_per_worker(job)
    other_weights = [weight for replica in replicas[1:] for weight in trainable(replica)]

    def step(batch: Batch) -> None:
        def work(index: int) -> None:
            backpropagate(job, replicas[index], job.workers[index], shard(batch, index, len(replicas)), no_mark)

        at_once(work)
        update(job)
        for weight in other_weights:
            weight.grad = None

    return step


def rebuilding_threads(job: Job) -> Step:
    """`threads`, with each replica's tree of modules built anew at every step, as nn.DataParallel builds it."""

    def rebuild(module: Any) -> Any:
        clone = module._replicate_for_data_parallel()
        clone._parameters = dict(module._parameters)
        clone._modules = {name: child if child is None else rebuild(child) for name, child in module._modules.items()}
        return clone

    return threads(job, lambda replica: lambda inputs: rebuild(replica)(inputs))


def traced_threads(job: Job) -> Step:
    """`threads`, with each forward pass traced into one call that runs without the GIL."""

    def traced(replica: nn.Module) -> Any:
        trace = None

        def forward(inputs: Any) -> Any:
            nonlocal trace
            if trace is None:
                # Deprecated, but its successor torch.compile needs a C++ compiler and calls each kernel from Python.
                with warnings.catch_warnings(action="ignore"):
                    trace = torch.jit.trace(replica, inputs, check_trace=False)
            with torch.jit.optimized_execution(False):  # the same kernels as before, so only Python is gone
                return trace(inputs)

        return forward

    return threads(job, traced)


@needs(gpu="CUDA graphs need a GPU.")
def graphed_loop(job: Job) -> Step:
    """`loop`, with each replica's forward and backward pass replayed as one CUDA graph."""
    replicas = replicas_of(job)
    weights = [trainable(replica) for replica in replicas]
    captures: list[tuple[torch.cuda.CUDAGraph, Batch, list[Any]]] = []

    def step(batch: Batch) -> None:
        for index, (replica, worker) in enumerate(zip(replicas, job.workers, strict=True)):
            with worker.active():
                part = shard(batch, index, len(replicas))
                if len(captures) == index:
                    captures.append(_capture(job, replica, worker, part))
                graph, static, _ = captures[index]
                for slot, value in zip(static, part, strict=True):
                    slot.copy_(value, non_blocking=True)
                graph.replay()
        job.mark("backward")
        average_and_update(job, weights, [gradients for _, _, gradients in captures])

    return step


def _capture(job: Job, replica: nn.Module, worker: Worker, example: Batch) -> Any:
    inputs, targets = (tensor.to(worker.device, copy=True) for tensor in example)

    def gradients() -> list[Any]:
        return list(torch.autograd.grad(job.loss(replica(inputs), targets), trainable(replica)))

    # Graphs that replay side by side must each have been captured on a stream of their own.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(worker.device)
    torch.cuda.synchronize(worker.device)
    with torch.cuda.stream(stream):
        gradients()  # libraries set themselves up on the first call, which a capture cannot hold
    with torch.cuda.graph(graph, stream=stream):
        return graph, (inputs, targets), gradients()
