"""A DataLoader's real iterator, which can rest between blocks and go on as if it had not."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from scalelab.harness.messages import LoaderChange
from scalelab.harness.snippets.pad_to_longest import pad_to_longest

NO_CHANGE = LoaderChange()
start_epoch = DataLoader.__iter__  # torch's own, taken before the probe replaces it


def changed(loader: Any, change: LoaderChange = NO_CHANGE, mask_key: str | int | None = None) -> Any:
    """A copy of a loader."""
    workers, shard, trim, batches = change
    twin = DataLoader.__new__(DataLoader)
    vars(twin).update(vars(loader), _iterator=None)
    if workers:
        vars(twin).update(num_workers=workers, persistent_workers=True, prefetch_factor=loader.prefetch_factor or 2)
    if shard:
        sampler: Any = DistributedSampler(loader.dataset)
        vars(twin).update(sampler=sampler, batch_sampler=BatchSampler(sampler, loader.batch_size, loader.drop_last))
    if trim and mask_key is not None:
        vars(twin).update(collate_fn=partial(pad_to_longest, loader.collate_fn, mask_key))
    if batches:
        vars(twin).update(batch_sampler=list(map(list, batches)))
    return twin


class Feed:
    """Workers that kept loading through a pause would slow the next block, and fill a queue that hides their cost."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.streams = isinstance(loader.dataset, IterableDataset)
        self.iterator: Any = None
        self.indices: Iterator[Any] = iter(())
        self.resting = False
        self._ready: deque[Any] = deque()

    def open(self) -> None:
        self._ready.clear()
        self.iterator = None  # the old workers end first, as they do at the end of an epoch
        self.iterator = start_epoch(self.loader)
        self.resting = False
        self.indices = self.iterator._sampler_iter

    def _in_flight(self) -> int:
        return len(getattr(self.iterator, "_task_info", ()))

    def next(self) -> Any:
        if not self._ready:
            return next(self.iterator)
        self.iterator._try_put_index()
        return self._ready.popleft()

    def is_ahead(self) -> bool:
        """Whether a batch from every worker is waiting."""
        with suppress(AttributeError, NotImplementedError):  # no workers, or macOS
            arrived = sum(len(task) == 2 for task in self.iterator._task_info.values())
            return bool(arrived + self.iterator._data_queue.qsize() >= self.loader.num_workers)
        return False

    def _collect(self) -> None:
        """Wait for all that is under way, and hand out nothing new."""
        supply = self.iterator._sampler_iter
        self.iterator._sampler_iter = iter(())
        with suppress(StopIteration):
            while self._in_flight():
                self._ready.append(next(self.iterator))
        self.iterator._sampler_iter = supply

    def rest(self) -> None:
        if self.iterator is not None and not self.resting:
            self._collect()
            self._ready.clear()
            self.resting = True

    def resume(self, left: int | None, full: bool) -> None:
        """Hand out work again, so that the loader runs dry after `left` batches, just when the script's epoch ends.

        A loader that keeps up runs with a `full` queue, and one that does not with an empty one.
        """
        if self.iterator is None:
            self.open()
        if left is None or self.streams:
            self.iterator._sampler_iter = self.indices
        else:
            self.iterator._sampler_iter = islice(self._endless(), max(0, left - self._in_flight()))
        if self.resting and self.loader.num_workers:
            for _ in range(self.loader.num_workers * self.loader.prefetch_factor - self._in_flight()):
                self.iterator._try_put_index()
        self.resting = False
        if full:
            self._collect()

    def _endless(self) -> Iterator[Any]:
        while True:
            for indices in self.indices:  # noqa: UP028  `yield from` would close the sampler along with this generator
                yield indices
            fresh = iter(self.loader._index_sampler)
            first = list(islice(fresh, 1))
            if not first:
                return
            self.indices = chain(first, fresh)
