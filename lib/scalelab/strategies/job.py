"""What a strategy is given, and the moves that several strategies share."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from scalelab.workloads.batches import Batch, map_tensors, shard

Step = Callable[[Batch], None]


class Placed(tuple[Any, Any]):
    """A batch that is already on several devices."""

    shards: Sequence[Batch] = ()  # each worker's, on its own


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


def trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def for_training(model: nn.Module) -> nn.Module:
    """In training mode. Where it already is, parts that were set to eval, such as a frozen BatchNorm, stay so."""
    return model if model.training else model.train()


@dataclass(frozen=True)
class Job:
    model: nn.Module  # on the first worker, which is active whenever the strategy or its step is called
    loss: Callable[[Any, Any], Tensor]
    optimizer: Any  # None for a model without trainable weights
    workers: list[Worker]  # those that this process drives
    cleanup: ExitStack  # unwound when the job ends
    mark: Callable[[str], None] = no_mark  # ends the named phase
    group: Any = None  # the process group, where each worker is a process

    @cached_property
    def replicas(self) -> list[nn.Module]:
        """The model itself, then a lasting copy on each further worker."""
        return [self.model] + [copy.deepcopy(self.model).to(worker.device) for worker in self.workers[1:]]

    @cached_property
    def weights(self) -> list[list[Tensor]]:
        """The trainable ones of each replica."""
        return [trainable(replica) for replica in self.replicas]

    @cached_property
    def _threads(self) -> list[ThreadPoolExecutor]:
        return [self.cleanup.enter_context(ThreadPoolExecutor(1)) for _ in self.workers[1:]]

    def on_threads(self, work: Callable[[int], Any]) -> list[Any]:
        """Run `work(index)` for every worker at once. The caller's thread drives the first."""

        def on_worker(index: int) -> Any:
            with self.workers[index].active():
                return work(index)

        futures = [thread.submit(on_worker, index) for index, thread in enumerate(self._threads, 1)]
        return [work(0)] + [future.result() for future in futures]

    def shard(self, batch: Batch, index: int) -> Batch:
        placed = getattr(batch, "shards", ())
        return placed[index] if placed else shard(batch, index, len(self.workers))

    def backpropagate(self, model: Any, batch: Batch, index: int = 0, mark: Any = None) -> None:
        """Copy, forward and backward on one worker. Only the first marks its phases, unless `mark` is given."""
        mark = mark or (no_mark if index else self.mark)
        inputs, targets = self.workers[index].take(batch)
        mark("copy")
        loss = self.loss(model(inputs), targets)
        mark("forward")
        loss.backward()
        mark("backward")

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.mark("update")

    def average_and_update(self, gradients: list[Any] | None = None) -> None:
        """Average the replicas' gradients on the first worker, update there, and send the new weights back."""
        first, *others = self.workers
        weights = self.weights
        for worker in others:
            first.wait_for(worker)
        for weight, *parts in zip(weights[0], *gradients or ([w.grad for w in own] for own in weights), strict=True):
            total, *rest = [part.to(first.device) for part in parts if part is not None] or [None]
            for part in rest:
                total.add_(part)  # type: ignore[union-attr]
            weight.grad = None if total is None else total.div_(len(parts))
        self.mark("sync")
        self.update()
        for worker, copies in zip(others, weights[1:], strict=True):
            with torch.no_grad():
                torch._foreach_copy_(copies, weights[0])
            for weight in copies:
                weight.grad = None
            worker.wait_for(first)
        self.mark("sync")
