"""What a strategy is given, and the moves that several strategies share."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from scalelab.workloads.batches import Batch, map_tensors

Step = Callable[[Batch], None]
Function = TypeVar("Function", bound=Callable[..., Step])


@dataclass(frozen=True)
class Worker:
    """One GPU, or what stands in for one."""

    device: torch.device
    stream: torch.cuda.Stream | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Send this thread's operations to this worker."""
        if self.stream is None:
            yield
        else:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                yield

    def take(self, batch: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), batch)

    def wait_for(self, other: "Worker") -> None:
        """Order this worker's next operations after those that `other` has been given, without blocking the host."""
        if self.stream is not None and other.stream is not None and other is not self:
            self.stream.wait_stream(other.stream)

    def synchronize(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()


def no_mark(phase: str) -> None:
    """Stands in for `Job.mark` when phases are not timed, and in every thread but the first."""


@dataclass(frozen=True)
class Job:
    model: nn.Module  # on the first worker, which is active whenever the strategy or its step is called
    loss: Callable[[Any, Any], Tensor]
    optimizer: Any  # None for a model without trainable weights
    workers: list[Worker]  # those that this process drives
    cleanup: ExitStack  # unwound when the job ends
    mark: Callable[[str], None] = no_mark  # ends the named phase
    group: Any = None  # the process group, where each worker is a process
    link_s_per_byte: float = 0  # of an emulated link between those processes


def needs(**traits: Any) -> Callable[[Function], Function]:
    """What a Setting takes from its strategy: `processes=True`, or as `gpu` the reason that it needs one."""

    def note(strategy: Function) -> Function:
        vars(strategy).update(traits)
        return strategy

    return note


def for_training(model: nn.Module) -> nn.Module:
    """In training mode. Where it already is, parts that were set to eval, such as a frozen BatchNorm, stay so."""
    return model if model.training else model.train()


def sgd(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, foreach=True)


def trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def backpropagate(job: Job, model: Any, worker: Worker, batch: Batch, mark: Callable[[str], None]) -> None:
    inputs, targets = worker.take(batch)
    mark("copy")
    loss = job.loss(model(inputs), targets)
    mark("forward")
    loss.backward()
    mark("backward")


def marks_under_ddp(job: Job) -> Callable[[str], None]:
    """DDP's backward() returns after the all-reduce. What follows the last gradient is sync that was not hidden."""
    if job.mark is no_mark:
        return no_mark
    weights, arrivals = trainable(job.model), itertools.count(1)
    for weight in weights:
        weight.register_post_accumulate_grad_hook(
            lambda _: job.mark("backward") if next(arrivals) % len(weights) == 0 else None
        )
    return lambda phase: job.mark("sync" if phase == "backward" else phase)


def update(job: Job) -> None:
    job.optimizer.step()
    job.optimizer.zero_grad()
    job.mark("update")


def replicas_of(job: Job) -> list[nn.Module]:
    """The model itself, then a lasting copy on each further worker."""
    return [job.model] + [copy.deepcopy(job.model).to(worker.device) for worker in job.workers[1:]]


def average_and_update(job: Job, weights: list[list[Tensor]], gradients: list[list[Any]]) -> None:
    """Average the replicas' gradients on the first worker, update there, and send the new weights back."""
    first, *others = job.workers
    for worker in others:
        first.wait_for(worker)
    for weight, *parts in zip(weights[0], *gradients, strict=True):
        total, *rest = [part.to(first.device) for part in parts if part is not None] or [None]
        for part in rest:
            total.add_(part)  # type: ignore[union-attr]
        weight.grad = None if total is None else total.div_(len(parts))
    job.mark("sync")
    update(job)
    for worker, copies in zip(others, weights[1:], strict=True):
        with torch.no_grad():
            torch._foreach_copy_(copies, weights[0])
        for weight in copies:
            weight.grad = None
        worker.wait_for(first)
    job.mark("sync")


def thread_per_worker(job: Job) -> Callable[[Callable[[int], Any]], list[Any]]:
    """Returns a function that runs `work(index)` for every worker at once. The caller's thread drives the first."""
    executors = [job.cleanup.enter_context(ThreadPoolExecutor(1)) for _ in job.workers[1:]]

    def on_worker(work: Callable[[int], Any], index: int) -> Any:
        with job.workers[index].active():
            return work(index)

    def run(work: Callable[[int], Any]) -> list[Any]:
        futures = [executor.submit(on_worker, work, index) for index, executor in enumerate(executors, 1)]
        return [work(0)] + [future.result() for future in futures]

    return run
