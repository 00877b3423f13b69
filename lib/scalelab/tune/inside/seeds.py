"""Gives every launch the same random numbers and batches in its first steps, and records what it computes from them."""

import os
import random
import sys
import time
import zlib
from collections import Counter
from contextlib import suppress
from itertools import count
from typing import Any

from scalelab.diagnose.inside.patching import after_import, wrap

MOST_TENSORS, MOST_ELEMENTS = 48, 256  # of the weights are compared
MOST_FETCHES = 256  # in one process. A loader's worker cannot know when the first steps are over
_fetches = count()
_over: list[bool] = []


def _seed(*key: Any) -> int:
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    return zlib.crc32(repr((distributed.get_rank() if distributed and joined else os.getenv("RANK"), key)).encode())


def _reseed(seed: int, gpus: bool = True) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    torch = sys.modules["torch"]
    (torch if gpus else torch.default_generator).manual_seed(seed)


def _fetch(original: Any, fetcher: Any, indices: Any) -> Any:
    """A batch is augmented in the same way, whichever process loads it."""
    if not _over and next(_fetches) < MOST_FETCHES:
        _reseed(zlib.crc32(repr(indices).encode()), gpus=False)
    return original(fetcher, indices)


def install() -> None:
    generators, epochs = count(), Counter[int]()

    def new_generator(original: Any, seed: Any = None) -> Any:
        return original(_seed(next(generators)) if seed is None and not _over else seed)

    def shuffle(original: Any, sampler: Any) -> Any:
        if not _over:
            epochs[id(sampler)] += 1
            _reseed(_seed("epoch", epochs[id(sampler)]), gpus=False)
        yield from original(sampler)

    def attach(torch: Any) -> None:
        wrap(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", _fetch)
        wrap(torch.utils.data.RandomSampler, "__iter__", shuffle)
        torch.manual_seed(_seed())

    random.seed(_seed())
    after_import("numpy.random", lambda module: (module.seed(_seed()), wrap(module, "default_rng", new_generator)))
    after_import("torch", attach)


class Record:
    """A nudged launch starts from weights that are rounded to bfloat16, and draws its dropout anew."""

    def __init__(self, passes: int, nudged: bool) -> None:
        self.passes, self.nudged = passes, nudged
        self.losses: list[float | None] = []
        self.moves: list[list[float]] = []
        self.first_steps_s = self._began = 0.0
        self._weights: dict[int, tuple[Any, Any]] = {}  # each with its first values
        self._models: set[int] = set()

    def hear(self, event: str, what: Any) -> None:
        if _over:
            return
        if event == "forward":
            self._began = self._began or time.perf_counter()
            if id(what) not in self._models:
                self._meet(what)
            if self.nudged:
                sys.modules["torch"].manual_seed(_seed("nudged", len(self.losses)))
            return
        if event == "backward":
            self.losses.append(None if what is None else float(what.detach().float().mean()))
        if event != "update":
            _reseed(_seed(event, len(self.losses)))
        if len(self.losses) == self.passes:
            _over.append(True)
            self.moves = [(_sample(weight) - first).tolist() for weight, first in self._weights.values()]
            self.first_steps_s = time.perf_counter() - self._began if self._began else 0

    def _meet(self, model: Any) -> None:
        self._models.add(id(model))
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        for number, weight in enumerate(weights):
            with suppress(RuntimeError, ValueError):  # a lazy module has no weights yet
                if self.nudged:
                    weight.data.copy_(weight.data.bfloat16())
                if number % (1 + len(weights) // MOST_TENSORS) == 0:
                    self._weights.setdefault(id(weight), (weight, _sample(weight)))

    def report(self) -> dict[str, Any]:
        """As text, since JSON has no NaN."""
        moves = [list(map(repr, each)) for each in self.moves]
        return {"losses": [repr(each) for each in self.losses if each is not None], "moves": moves} | {
            "first_steps_s": self.first_steps_s
        }


def _sample(weight: Any) -> Any:
    values = (weight.to_local() if hasattr(weight, "to_local") else weight).detach().flatten()
    return values[:: (1 + len(values) // MOST_ELEMENTS) | 1].cpu().double().clone()
