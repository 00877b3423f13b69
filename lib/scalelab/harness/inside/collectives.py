"""Changes DDP's gradient all-reduces, and times the script's other collectives, which go on as they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.nn.parallel import DistributedDataParallel

from scalelab.harness.messages import Signal
from scalelab.sandbox.inside.patching import untraced, wrapped

if TYPE_CHECKING:
    from scalelab.harness.inside.probe import Probe

COLLECTIVE_WORDS = ("reduce", "gather", "scatter", "broadcast", "barrier", "alltoall", "all_to_all")
PAIRWISE = ("send", "recv", "recv_anysource")
UNEVEN = "some of the script's collectives involve only some of the ranks"
UNSEEN = "compiled or native code starts collectives that cannot be timed"
all_reduce = dist.ProcessGroup.allreduce


def instead(group: Any, how: str, like: torch.Tensor, outcome: Any) -> Any:
    """A future of `outcome`, after an all-reduce of one element if it is "shrunk", and else at once."""
    if how == "shrunk":  # not barrier(), which on NCCL blocks the host
        return all_reduce(group, [like.new_zeros(1)]).get_future().then(lambda _: outcome)
    future = torch.futures.Future[Any]()
    future.set_result(outcome)
    return future


class Gradients(dist.ProcessGroup):
    """What DDP's reducer talks to during an experiment. Outside one it has its own group, and runs no code of ours."""

    def __init__(self, group: Any, how: str, mark: Callable[[str], None]) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self.group = group
        self.how = how
        self.mark = mark

    def allreduce(self, tensors: list[torch.Tensor], options: Any = None) -> Any:  # type: ignore[override]
        if self.how == "marked":
            self.mark("backward")
            return all_reduce(self.group, tensors)
        return _create_work_from_future(instead(self.group, self.how, tensors[0], tensors))


@contextmanager
def _gradients_through(ddp: Any, group: Any) -> Iterator[None]:
    """It holds the group, since the reducer does not keep its Python side alive."""
    ddp.reducer._update_process_group(group)
    yield
    ddp.reducer._update_process_group(ddp.process_group)


@cache
def _nccl_group() -> Any:
    return dist.new_group(backend="nccl")


def switch(probe: "Probe", undo: ExitStack) -> None:
    how = probe.block.switches.all_reduce
    nccl = _nccl_group() if how == "nccl" else None
    for ddp in probe.ddp:
        undo.enter_context(_gradients_through(ddp, nccl or Gradients(ddp.process_group, how, probe.mark)))
    if how not in ("nccl", "marked"):
        undo.enter_context(_others_timed(probe, needs_all=how == "dropped"))


@contextmanager
def _others_timed(probe: "Probe", needs_all: bool) -> Iterator[None]:
    """The collectives beside DDP's all-reduce, such as SyncBatchNorm's and metrics'.

    Leaving one out could change what the script does next, and differently on each rank. So they all run, each to its
    end, between two marks; their time is subtracted afterwards. With a lone rank, the others catch up whenever it needs
    them for one.
    """
    lone = probe.block.lone_rank
    follows = lone not in (None, dist.get_rank())
    stream = probe.clock.stream
    groups: set[Any] = {dist.group.WORLD, *(ddp.process_group for ddp in probe.ddp)}

    def count() -> int:
        return sum(group._get_sequence_number_for_group() for group in groups)

    known = count()  # the collectives before the block, and those that are timed in it

    def pairwise(original: Any, *args: Any, **kwargs: Any) -> Any:
        probe.report.skip_reasons.append(UNEVEN)  # so the ranks' waits cannot be matched
        return original(*args, **kwargs)

    @untraced
    def timed(original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal known
        if isinstance(owner, dist.ProcessGroup) and owner.size() != dist.get_world_size():
            return pairwise(original, owner, *args, **kwargs)
        probe.mark("compute")
        if stream:  # FSDP has streams of its own, and the marks must enclose its collectives
            torch.cuda.current_stream(probe.device).wait_stream(stream)
        if lone == dist.get_rank():
            probe.synchronize()
            probe.send(Signal.TURN)

        known -= count()
        work = original(owner, *args, **kwargs)
        if hasattr(work, "wait"):
            work.wait()
        known += count()

        if stream:
            stream.wait_stream(torch.cuda.current_stream(probe.device))
        if lone is not None:
            probe.synchronize()
        if follows:
            probe.receive()
        probe.mark("collective")
        return work

    with ExitStack() as patches:
        for name in list(vars(dist.ProcessGroup)):
            if name in PAIRWISE:
                patches.enter_context(wrapped(dist.ProcessGroup, name, untraced(pairwise)))
            elif any(word in name for word in COLLECTIVE_WORDS):
                patches.enter_context(wrapped(dist.ProcessGroup, name, timed))
        patches.enter_context(wrapped(DistributedDataParallel, "_distributed_broadcast_coalesced", timed))
        if follows:
            probe.receive()
        yield
    if needs_all and count() != known:
        probe.report.skip_reasons.append(UNSEEN)
