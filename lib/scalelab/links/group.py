"""A process group for rank 0 of many that has no peers. Each collective fills its output as if every rank held this
rank's data, and leaves the waiting to whoever made the group. It needs only torch.

torch 2.11 and 2.14 call some collectives by different names, so those have both.
"""

# mypy: disable-error-code="override, assignment"

import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from scalelab.links.link import Kind

BACKEND = "rehearsal"
# Puts a collective of so many bytes on its link, while the block fills these outputs. It gives the work to wait for.
Carry = Callable[[Kind, int, list[Tensor]], AbstractContextManager[dist.Work]]
Tensors = Sequence[Tensor]
Class = TypeVar("Class", bound=type)


def _bytes(tensors: Tensors) -> int:
    return sum((tensor._values() if tensor.is_sparse else tensor).nbytes for tensor in tensors)


def _fill(output: Tensor, source: Tensor) -> None:
    """With copies of `source`, which may be its own first part. It takes no memory."""
    part = source.numel()
    if part == output.numel():
        output.copy_(source.reshape(output.shape))
    elif not part:
        output.zero_()
    else:
        flat = output.view(-1)
        rows = flat[: len(flat) // part * part].view(-1, part)
        rows[:1] = source.flatten()
        rows[1:] = source.flatten()
        if len(flat) % part:  # the ranks' parts of an all-to-all differ in size
            flat[rows.numel() :] = source.flatten()[: len(flat) % part]


def untraced(kind: Class) -> Class:
    """torch calls these methods from within compiled functions too, and would compile them along."""
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and not name.startswith("__"):
            setattr(kind, name, torch._disable_dynamo(method))
    return kind


@untraced
class RehearsedGroup(dist.ProcessGroup):
    supports_splitting = False
    supports_coalescing = False
    carry: Carry
    refuse: Callable[[str], NoReturn]  # with a clause on what the script does
    devices: list[torch.device]
    _coalesced: list[dist.Work] | None = None

    def _run(self, kind: Kind, whole: Tensors, outputs: Tensors, sources: Tensors = (), options: Any = None) -> Any:
        """Fills the `outputs` from the `sources`, and reduces them as the `options` say."""
        with self.carry(kind, _bytes(whole), list(outputs)) as work:
            for output, source in zip(outputs, sources, strict=False):
                _fill(output.data, source.data)
            for output in outputs if "reduce" in kind else []:
                self._reduce(output.data, getattr(options, "reduceOp", options or dist.ReduceOp.SUM))
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _reduce(self, tensor: Tensor, operation: Any) -> None:
        """An average, a minimum or a maximum of equal values is that value."""
        if operation == dist.ReduceOp.SUM and tensor.dtype != torch.bool:
            tensor.mul_(self.size())
        elif operation == dist.ReduceOp.PREMUL_SUM:
            tensor.mul_(self.size() * operation.__getstate__()[1])
        elif operation == dist.ReduceOp.PRODUCT:
            tensor.pow_(self.size())

    def allreduce(self, tensors: Any, options: Any = None) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._run("all_reduce", tensors, tensors, options=options)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, options: Any = None) -> Any:
        return self._run("reduce", tensors, tensors, options=options)

    def broadcast(self, tensors: Tensors, options: Any) -> Any:
        """Another rank's tensor is taken to be like this one's, which its message is not."""
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if options.rootRank != self.rank() and "broadcast_object_list" in callers:
            self.refuse("waits for a message that another rank broadcasts")
        return self._run("broadcast", tensors, tensors)

    def barrier(self, opts: Any = None) -> Any:
        return self._run("barrier", [], [])

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        self.barrier().wait()

    def allgather(self, outputs: list[Tensors], inputs: Tensors, _: Any = None) -> Any:
        return self._run("all_gather", outputs[0], outputs[0], [inputs[0]] * self.size())

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, _: Any = None) -> Any:
        return self._run("all_gather", outputs, outputs, inputs)

    def all_gather_single(self, output: Tensor, own: Tensor, _: Any = None) -> Any:
        return self._run("all_gather", [output], [output], [own])

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _allgather_base = all_gather_single

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any = None) -> Any:
        return self._run("reduce_scatter", inputs[0], outputs, [inputs[0][self.rank()]], options)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        parts = [whole.reshape(self.size(), -1)[self.rank()] for whole in inputs]
        return self._run("reduce_scatter", inputs, outputs, parts, options)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, options: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [whole], options)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _reduce_scatter_base = reduce_scatter_single

    def alltoall(self, outputs: Tensors, inputs: Tensors, _: Any = None) -> Any:
        return self._run("all_to_all", inputs, outputs, [inputs[self.rank()]] * self.size())

    def all_to_all_single(self, output: Tensor, whole: Tensor, _: Any, splits: list[int], __: Any = None) -> Any:
        parts = whole.split(splits) if splits else whole.chunk(self.size())
        return self._run("all_to_all", [whole], [output], [parts[self.rank()]])

    alltoall_base = all_to_all_single

    def gather(self, outputs: list[Tensors], inputs: Tensors, _: Any = None) -> Any:
        copies = [inputs[0]] * self.size()
        return self._run("gather", copies, outputs[0] if outputs else [], copies)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], _: Any = None) -> Any:
        if not inputs:
            self.refuse("waits for data that another rank scatters")
        return self._run("scatter", inputs[0], outputs, [inputs[0][self.rank()]])

    def send(self, *_: Any) -> NoReturn:
        self.refuse("passes data to or from one other rank, as pipeline stages do")

    recv = recv_anysource = send

    # The rest is what torch asks of a group's backend, which this one lacks.

    def _start_coalescing(self, _: Any) -> None:
        self._coalesced = []

    def _end_coalescing(self, _: Any) -> Any:
        works = self._coalesced
        self._coalesced = None
        return works[-1] if works else None

    def _get_backend(self, _: Any) -> Any:
        return self

    def getBackendName(self) -> str:
        return BACKEND

    def _set_group_name(self, name: str) -> None:
        self.label = name

    def getGroupName(self) -> str:
        return self.label

    group_name = property(getGroupName)
    group_desc = group_name

    @property
    def _device_types(self) -> list[torch.device]:
        return self.devices


def register_backend() -> None:
    def create(_: dist.Store, rank: int, size: int, __: object) -> RehearsedGroup:
        return RehearsedGroup(rank, size)  # type: ignore[call-arg, arg-type]

    dist.Backend.register_backend(BACKEND, create, devices=["cpu", "cuda"])
