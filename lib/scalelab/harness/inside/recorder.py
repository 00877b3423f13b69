"""Seeds each of a launch's first steps and batches alike, and records what the script computes from them."""

import os
import random
import re
import sys
import time
import zlib
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import BatchSampler, RandomSampler, get_worker_info
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from scalelab.harness.inside.seeds import over, seed_for
from scalelab.harness.messages import Recorded, Seeded
from scalelab.sandbox.inside.patching import untraced, wrap

MOST_TENSORS = 48  # of the weights are compared
MOST_ELEMENTS = 256  # of each
MOST_FETCHES = 256  # in one process. A loader's worker cannot know when the first steps are over
BFLOAT16_ERROR = 2**-8
RATES = re.compile(r"\w*(Dropout\w*|StochasticDepth)\.p|\w+\.\w*(dropout|drop_prob|drop_rate|pdrop|layerdrop)\w*")
_fetches = count()
passes_per_step: list[int] = []  # the last counts
_losses: list[float | None] = []
_drawn_from: set[str] = set()  # by the loading in this process
_logged: set[int] = set()  # process ids


def reseed(seed: int, gpus: bool = True) -> None:
    random.seed(seed)
    np.random.seed(seed)
    (torch if gpus else torch.default_generator).manual_seed(seed)


def _states() -> dict[str, int]:
    state: Any = np.random.get_state()
    _, words, position, *_ = state
    return {
        "random": hash(random.getstate()[1]),
        "numpy": zlib.crc32(words.tobytes()) + position,
        "torch": zlib.crc32(torch.get_rng_state().numpy().tobytes()),
    }


def _fetch(folder: str, original: Any, fetcher: Any, indices: Any) -> Any:
    """A batch is augmented in the same way, whichever process loads it.

    That would hide how the script seeds its workers, so each logs how it got the generators that it uses.
    """
    if over or next(_fetches) >= MOST_FETCHES:
        return original(fetcher, indices)
    as_seeded = _states()
    reseed(zlib.crc32(repr(indices).encode()), gpus=False)
    before = _states()
    batch = original(fetcher, indices)
    used = [name for name, state in _states().items() if state != before[name]]
    _drawn_from.update(used)
    if get_worker_info() and os.getpid() not in _logged:
        _logged.add(os.getpid())
        rank = sys.modules["multiprocessing"].parent_process()
        with suppress(OSError), _log(folder, rank.pid).open("a") as file:
            file.writelines(f"{name} {as_seeded[name]}\n" for name in used)
    return batch


def _log(folder: str, rank_pid: int) -> Path:
    return Path(folder, f"worker-seeds-{rank_pid}")


def _shuffle(original: Any, sampler: Any) -> Any:
    if not over:
        seed = seed_for("epoch", len(_losses) // passes_per_step[-1])
        reseed(seed, gpus=False)
        if getattr(sampler, "generator", None):  # persistent workers take fewer seeds from it
            sampler.generator.manual_seed(seed)
    yield from original(sampler)


class Recorder:
    """It ends the first epoch early, so that the steps that are compared lie on both sides of an epoch's end."""

    def __init__(self, probe: Any, seeded: Seeded, folder: str) -> None:
        self.probe = probe
        self.seeded = seeded
        self.nudge = seeded.nudge
        self.folder = folder
        self._events = count()
        self.moves: list[list[float]] = []
        self.first_steps_s = self._began = self._cut_at = 0.0
        self._epoch_end_s = 0.0  # from the cut to the second batch of the next epoch
        # Some weights with their first values. The optimizers' count, since a compiled step hides its model.
        self._of_models: dict[int, list[tuple[Any, Any]]] = {}
        self._of_optimizers: dict[int, list[tuple[Any, Any]]] = {}
        self._rates: list[tuple[Any, str, float]] = []  # of dropout, which is off in the first steps
        passes_per_step.append(seeded.passes_per_step or sys.maxsize)
        wrap(_MapDatasetFetcher, "fetch", partial(_fetch, folder))
        wrap(RandomSampler, "__iter__", _shuffle)
        wrap(BatchSampler, "__iter__", _shuffle)
        torch.manual_seed(seed_for())
        self._hook = register_optimizer_step_pre_hook(untraced(self._before_update))
        probe.watch.listeners.append(self.hear)
        probe.loaders.ends_early = self._ends if seeded.epoch_steps else None

    def _ends(self, epoch: Any) -> bool:
        """An evaluation at the epoch's end is cut to as many batches. Loading before the first step is left whole."""
        is_second = epoch.source.trains and epoch.passes_before > 0
        if is_second and epoch.served and self._cut_at and not self._epoch_end_s:
            self._epoch_end_s = time.perf_counter() - self._cut_at
        if is_second or not _losses or epoch.served < self.seeded.epoch_steps * passes_per_step[-1]:
            return False
        self._cut_at = self._cut_at or time.perf_counter()
        return True

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        if not over and weights and id(weights[0]) not in self._of_optimizers:
            self._of_optimizers[id(weights[0])] = _some(weights)

    def _calm(self, model: Any) -> None:
        for module in model.modules():
            for name, rate in list(vars(module).items()):
                if type(rate) is float and 0 < rate < 1 and RATES.fullmatch(f"{type(module).__name__}.{name}"):
                    self._rates.append((module, name, rate))
                    vars(module)[name] = 0.0

    def _before_forward(self, model: Any) -> None:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if id(model) not in self._of_models:
            if self.seeded.calm and not self.probe.compiles:  # it would compile once more when its dropout is back
                self._calm(model)
            with suppress(RuntimeError, ValueError):  # a lazy module has no weights yet
                for weight in weights if self.nudge else []:
                    _nudge(getattr(weight.data, "_local_tensor", weight.data), self.nudge)
                self._of_models[id(model)] = _some(weights)
        if self.nudge:  # on a GPU, the CPU's generator only draws batches
            seed = torch.cuda.manual_seed_all if weights[0].is_cuda else torch.manual_seed
            seed(seed_for(self.nudge, len(_losses)))

    def hear(self, event: str, what: Any) -> None:
        if over or event == "update":
            return
        self._began = self._began or time.perf_counter()
        if event == "forward":
            self._before_forward(what)
            return
        if event == "backward":
            _losses.append(None if what is None else float(what.detach().float().mean()))
        reseed(seed_for(event, next(self._events)))
        if len(_losses) == self.seeded.steps * passes_per_step[-1]:
            over.append(True)
            for module, name, rate in self._rates:
                vars(module)[name] = rate
            watched = chain(*(self._of_optimizers or self._of_models).values())
            self.moves = [(_sample(weight) - first).tolist() for weight, first in watched]
            self.first_steps_s = time.perf_counter() - self._began

    def report(self) -> Recorded:
        self._hook.remove()
        self.probe.loaders.ends_early = None
        source = self.probe.watch.main_source()
        compiled: Any = getattr(sys.modules.get("torch._dynamo.utils"), "calculate_time_spent", dict)()
        log = _log(self.folder, os.getpid())
        starts = log.read_text().splitlines() if log.exists() else []
        return Recorded(
            losses=[each for each in _losses if each is not None],
            moves=self.moves,
            draws_from=_drawn_from.union(line.split()[0] for line in starts),
            repeats_draws=len(set(starts)) < len(starts),
            warmup_s=self.first_steps_s - self._epoch_end_s,
            compiling_s=compiled.get("total_wall_time", 0),
            was_cut=bool(self._cut_at),
            crossed=bool(source and source.epoch.passes_before),
            epoch_end_s=self._epoch_end_s,
            calmed=bool(self._rates),
        )


def _nudge(weight: Any, seed: int) -> None:
    """Rounding would leave a script that computes in bfloat16 as it is. All ranks draw alike."""
    draws = torch.Generator(weight.device).manual_seed(seed + weight.numel())
    errors = torch.empty(weight.shape, device=weight.device).uniform_(-BFLOAT16_ERROR, BFLOAT16_ERROR, generator=draws)
    weight.copy_(weight * (1 + errors))


def _some(weights: list[Any]) -> list[tuple[Any, Any]]:
    return [(weight, _sample(weight)) for weight in weights[:: 1 + len(weights) // MOST_TENSORS]]


def _sample(weight: Any) -> Any:
    values = (weight.to_local() if hasattr(weight, "to_local") else weight).detach().flatten()
    return values[:: (1 + len(values) // MOST_ELEMENTS) | 1].cpu().double().clone()
