"""Changes DDP's gradient all-reduces, and times the script's other collectives, which go on as they are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.nn.parallel import DistributedDataParallel

from scalelab.sandbox.inside.patching import untraced, wrapped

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
def gradients_through(replicas: list[Any], group_for: Callable[[Any], Any]) -> Iterator[None]:
    groups = [group_for(ddp.process_group) for ddp in replicas]  # the reducer does not keep their Python side alive
    for ddp, group in zip(replicas, groups, strict=True):
        ddp.reducer._update_process_group(group)
    yield
    for ddp in replicas:
        ddp.reducer._update_process_group(ddp.process_group)


class CollectiveTimer:
    """Of those beside DDP's all-reduce, such as SyncBatchNorm's and metrics'.

    Leaving one out could change what the script does next, and differently on each rank. So they all run, each to its
    end, between two marks; their time is subtracted afterwards.
    """

    def __init__(
        self, groups: list[Any], before: Callable[[], None], after: Callable[[], None], skip_reasons: list[str]
    ) -> None:
        self.groups = groups
        self.before = before
        self.after = after
        self.skip_reasons = skip_reasons
        self._seen = 0

    def _count(self) -> int:
        return sum(group._get_sequence_number_for_group() for group in self.groups)

    def _timed(self, original: Any, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(owner, dist.ProcessGroup) and owner.size() != dist.get_world_size():
            return self._pairwise(original, owner, *args, **kwargs)
        self.before()
        self._seen -= self._count()
        work = original(owner, *args, **kwargs)
        if hasattr(work, "wait"):
            work.wait()
        self._seen += self._count()
        self.after()
        return work

    def _pairwise(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.skip_reasons.append(UNEVEN)  # so the ranks' waits cannot be matched
        return original(*args, **kwargs)

    @contextmanager
    def timed(self, needs_all: bool) -> Iterator[None]:
        timed = untraced(self._timed)
        with ExitStack() as patches:
            for name in list(vars(dist.ProcessGroup)):
                if name in PAIRWISE:
                    patches.enter_context(wrapped(dist.ProcessGroup, name, untraced(self._pairwise)))
                elif any(word in name for word in COLLECTIVE_WORDS):
                    patches.enter_context(wrapped(dist.ProcessGroup, name, timed))
            patches.enter_context(wrapped(DistributedDataParallel, "_distributed_broadcast_coalesced", timed))
            before = self._count()
            yield
            if needs_all and self._count() - before != self._seen:
                self.skip_reasons.append(UNSEEN)
