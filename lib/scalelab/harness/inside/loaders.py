"""Stands between the script and its DataLoaders: tells training from evaluation, and replays or replaces loading."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch.utils.data import IterableDataset

from scalelab.harness.inside.feeds import Feed, changed
from scalelab.harness.inside.tensors import duplicate, rebuilt, tensors
from scalelab.harness.messages import Block, LoaderChange

KEPT_BATCHES = 16
KEPT_BYTES = 256 * 2**20


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError, ValueError, OverflowError):
        return len(sized)
    return None


class Source:
    """One of the script's loaders, or the like loaders that it makes anew for each epoch."""

    def __init__(self) -> None:
        self.trains = False
        self.threads: set[int] = set()
        self.epoch: Epoch | None = None
        self.batches_in_epoch: int | None = None
        self.first_wait_s = 0.0
        self.mask_key: str | int | None = None
        self.kept: deque[Any] = deque(maxlen=KEPT_BATCHES)
        self.shapes: set[Any] = set()
        self.is_changed_in_place = False
        self.changed_feeds: dict[LoaderChange, Feed] = {}
        self._last: list[tuple[torch.Tensor, int]] = []
        self._opened_at: deque[int] = deque(maxlen=3)
        self._turn = count()
        self._served: list[Any] = []

    def opened(self, done: int) -> None:
        """A loader that is opened anew for every step trains, too."""
        if torch.is_grad_enabled():
            self._opened_at.append(done)
        self.trains |= list(self._opened_at) == [done - 2, done - 1, done]

    def keep(self, batch: Any) -> None:
        self.is_changed_in_place |= any(tensor._version != version for tensor, version in self._last)
        self._last = [(tensor, tensor._version) for tensor in tensors(batch) if not tensor.is_inference()]
        self.shapes.add(tuple(tensor.shape[1:] for tensor, _ in self._last))
        if len(self.kept) < 2 or (len(self.kept) + 1) * sum(tensor.nbytes for tensor, _ in self._last) < KEPT_BYTES:
            self.kept.append(rebuilt(batch, duplicate))

    def refresh(self, batch: Any) -> None:
        """Where batches differ in size, a fixed few would cost more or less to compute than the average one."""
        if len(self.shapes) > 1 and not self.is_changed_in_place:
            self.kept.popleft()
            self.kept.append(rebuilt(batch))

    def rewind(self, new_round: bool) -> None:
        """Where batches differ in size, the blocks of a round replay the same ones, so that they can be compared."""
        if len(self.shapes) > 1:
            self._turn = count()
            self._served = list(self.kept) if new_round else self._served

    def replay(self) -> Any:
        batches = self._served or self.kept
        batch = batches[next(self._turn) % len(batches)]
        return rebuilt(batch, duplicate) if self.is_changed_in_place else rebuilt(batch)


class Loaders:
    def __init__(self, mark: Callable[[str], None]) -> None:
        self.mark = mark
        self.passes = 0
        self.sources: dict[Any, Source] = {}
        self.replaying = self.full = False
        self.change: LoaderChange | None = None
        self.skip_reasons: list[str] = []
        self.watcher: Callable[[Epoch, Any], None] | None = None
        self.ends_early: Callable[[Epoch], bool] | None = None

    def steer(self, block: Block, skip_reasons: list[str]) -> None:
        self.replaying = block.switches.replay
        self.change = block.switches.loader
        self.full = block.full
        self.skip_reasons = skip_reasons

    def open(self, loader: Any, evaluating: bool) -> "Epoch":
        sized = not isinstance(loader.dataset, IterableDataset)
        kind = type(loader.dataset), sized and length_of(loader.dataset), loader.batch_size, type(loader._index_sampler)
        source = self.sources.setdefault(kind, Source())
        if evaluating and not (source.epoch and source.epoch.loader.dataset is loader.dataset and source.trains):
            other = source.epoch is not None or not torch.is_grad_enabled()  # like the training loader, on other data
            source = self.sources.setdefault((kind, "evaluation"), Source()) if other else source
        return Epoch(self, source, loader)

    def training(self) -> list["Epoch"]:
        """Of the sources that we can steer. One that another thread reads would be read while we changed it."""
        here = {threading.get_ident()}
        epochs = (source.epoch for source in self.sources.values() if source.threads == here)
        return [epoch for epoch in epochs if epoch and epoch.is_steerable()]

    def are_ahead(self) -> bool:
        return all(epoch.feed and epoch.feed.is_ahead() for epoch in self.training())

    def rest(self) -> None:
        for epoch in self.training():
            if epoch.feed:
                epoch.feed.rest()
                epoch.steer(None)

    def epoch_start_s(self, change: LoaderChange | None) -> float:
        """How long the first batch of a new epoch takes."""
        self.change = change
        start = time.perf_counter()
        for epoch in self.training():
            feed = epoch.wanted_feed()
            epoch.steer(feed)
            feed.open()
            next(feed.iterator, None)
        seconds = time.perf_counter() - start
        self.rest()
        return seconds


class Epoch:
    """What iter(loader) returns. It gives as many batches as the loader would, wherever they come from."""

    def __init__(self, loaders: Loaders, source: Source, loader: Any) -> None:
        self.loaders = loaders
        self.source = source
        self.loader = loader
        self.own = Feed(loader)
        self.served = 0
        self.passes_before = loaders.passes
        self.steered = False
        self.length = None if self.own.streams else length_of(loader._index_sampler)  # a subclass may loop for ever
        self.feed: Feed | None = None
        self._started = time.perf_counter()
        source.opened(loaders.passes)
        self._begin()
        source.epoch = self
        for feed in source.changed_feeds.values():
            feed.iterator = None
        if not self.is_steerable() or not (loaders.replaying or loaders.change):
            self.feed = self.own
            self.own.open()
        self._end("new-epoch")

    def is_steerable(self) -> bool:
        return self.source.trains and bool(self.source.kept) and len(self.source.threads) == 1

    def _begin(self) -> None:
        self.source.threads.add(threading.get_ident())
        if self.source.trains:
            self.loaders.mark("update")

    def _end(self, phase: str) -> None:
        self.loaders.mark(phase if self.source.trains else "evaluate")

    def wanted_feed(self) -> Feed:
        change = self.loaders.change
        if not change:
            return self.own
        if change not in self.source.changed_feeds:
            self.source.changed_feeds[change] = Feed(changed(self.loader, change, self.source.mask_key))
        return self.source.changed_feeds[change]

    def steer(self, feed: Feed | None) -> None:
        self.feed = feed
        self.steered = True

    def __iter__(self) -> "Epoch":
        return self

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.loader._index_sampler)

    def __getattr__(self, name: str) -> Any:
        iterator = vars(self).get("own") and self.own.iterator
        if iterator is None:
            raise AttributeError(name)
        return getattr(iterator, name)

    def __next__(self) -> Any:
        loaders = self.loaders
        source = self.source
        source.trains |= self.served > 0 and loaders.passes > self.passes_before  # no step falls inside an evaluation
        self._begin()
        try:
            if loaders.ends_early and loaders.ends_early(self):
                self.feed = None
                raise StopIteration
            batch = self._next()
        except StopIteration:
            if self.own.streams and self.feed is self.own:  # this includes batches that a rest threw away
                source.batches_in_epoch = self.own.iterator._num_yielded
            self.steer(None)
            self.own.iterator = None
            self.length = self.served
            self._end("load")
            raise
        self.served += 1
        if loaders.watcher:
            source.first_wait_s = source.first_wait_s or time.perf_counter() - self._started
            loaders.watcher(self, batch)
        self._end("load")
        return batch

    def _next(self) -> Any:
        if self.steered and self.served == self.length:
            raise StopIteration
        if not self.is_steerable():
            if self.source.trains and (self.loaders.replaying or self.loaders.change):
                self.loaders.skip_reasons.append("the script went on with a loader of another kind")
            return next(self.own.iterator)
        if self.loaders.replaying:
            self.steered = True
            return self.source.replay()
        feed = self.wanted_feed()
        try:
            if feed is not self.feed:
                self.steer(feed)
                feed.resume(None if self.length is None else self.length - self.served, self.loaders.full)
            batch = feed.next()
        except Exception as error:
            if feed is self.own or isinstance(error, StopIteration):
                raise
            said = traceback.format_exception_only(error)[-1].splitlines()[-1]
            self.loaders.skip_reasons.append(f"the loader then failed with {said}")
            self.loaders.change = None
            return self._next()
        if feed is self.own:
            self.source.refresh(batch)
        return batch
