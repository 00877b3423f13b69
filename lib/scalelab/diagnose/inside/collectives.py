"""Changes DDP's gradient all-reduces, and times the script's other collectives, which go on as they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.nn.parallel import DistributedDataParallel

from scalelab.diagnose.inside.patching import untraced, wrapped

COLLECTIVE_WORDS = ("reduce", "gather", "scatter", "broadcast", "barrier", "alltoall", "all_to_all")
PAIRWISE = ("send", "recv", "recv_anysource")
all_reduce = dist.ProcessGroup.allreduce


def instead(group: Any, exchange: str, like: torch.Tensor, outcome: Any) -> Any:
    """A future of `outcome`, after an all-reduce of one element if the exchange is "shrunk", and else at once."""
    if exchange == "shrunk":  # not barrier(), which on NCCL blocks the host
        return all_reduce(group, [like.new_zeros(1)]).get_future().then(lambda _: outcome)
    (future := torch.futures.Future[Any]()).set_result(outcome)
    return future


class Gradients(dist.ProcessGroup):
    """What DDP's reducer talks to during an experiment. Outside one it has its own group, and runs no code of ours."""

    def __init__(self, group: Any, exchange: str, mark: Callable[[str], None]) -> None:
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self.group, self.exchange, self.mark = group, exchange, mark

    def allreduce(self, tensors: list[torch.Tensor], options: Any = None) -> Any:  # type: ignore[override]
        if self.exchange == "marked":
            self.mark("backward")
            return all_reduce(self.group, tensors)
        return _create_work_from_future(instead(self.group, self.exchange, tensors[0], tensors))


@contextmanager
def gradients_through(replicas: list[Any], group_for: Callable[[Any], Any]) -> Iterator[None]:
    groups = [group_for(ddp.process_group) for ddp in replicas]  # the reducer does not keep their Python side alive
    for ddp, group in zip(replicas, groups, strict=True):
        ddp.reducer._update_process_group(group)
    yield
    for ddp in replicas:
        ddp.reducer._update_process_group(ddp.process_group)


class Others:
    """Collectives beside DDP's all-reduce, such as SyncBatchNorm's and metrics'.

    Leaving one out could change what the script does next, and differently on each rank. So they all run, each to its
    end, between two marks; their time is subtracted afterwards.
    """

    def __init__(self, groups: list[Any], before: Callable[[], None], after: Callable[[], None]) -> None:
        self.groups, self.before, self.after = groups, before, after
        self.uneven = False  # some involve only some of the ranks, so the ranks' waits cannot be matched
        self.unseen = 0  # started from compiled code, and so not timed

    def _count(self) -> int:
        return sum(group._get_sequence_number_for_group() for group in self.groups)

    def _timed(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(owner, dist.ProcessGroup) and owner.size() != dist.get_world_size():
            return self._pairwise(original, owner, *args, **kwargs)
        self.before()
        self.unseen += self._count()
        if hasattr(work := original(owner, *args, **kwargs), "wait"):
            work.wait()
        self.unseen -= self._count()
        self.after()
        return work

    def _pairwise(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.uneven = True
        return original(*args, **kwargs)

    @contextmanager
    def timed(self) -> Iterator[None]:
        timed, pairwise = untraced(self._timed), untraced(self._pairwise)
        with ExitStack() as patches:
            for name in list(vars(dist.ProcessGroup)):
                if name in PAIRWISE or any(word in name for word in COLLECTIVE_WORDS):
                    patches.enter_context(wrapped(dist.ProcessGroup, name, pairwise if name in PAIRWISE else timed))
            patches.enter_context(wrapped(DistributedDataParallel, "_distributed_broadcast_coalesced", timed))
            self.unseen -= self._count()
            yield
            self.unseen += self._count()
