"""Looks closely at a script's first steps, which are not timed: what a step is, and which samples go into it."""

import random
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import Subset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from scalelab.diagnose.inside import places
from scalelab.diagnose.inside import source as own_source
from scalelab.diagnose.inside.batches import fingerprints, is_batch, tensors
from scalelab.diagnose.inside.feeds import changed, start_epoch
from scalelab.diagnose.inside.loaders import Epoch, Loaders, Source, length_of
from scalelab.diagnose.inside.patching import untraced, wrapped

MOST_ROWS, MOST_WEIGHTS = 512, 32  # of a batch's samples and of the model's tensors are compared between ranks
MOST_ELEMENTS = 64  # likewise, of a stream's sample


class Watch:
    """Everything here is kept by the number of backward passes that had ended when it happened."""

    def __init__(self, loaders: Loaders) -> None:
        self.loaders = loaders
        self.updates: dict[int, set[int]] = defaultdict(set)
        self.synced: list[int] = []
        self.inputs: list[tuple[int, list[int], list[int]]] = []
        self.batches: dict[Source, list[tuple[int, int, list[int]]]] = defaultdict(list)
        self.indices: dict[int, list[list[int]]] = defaultdict(list)
        self.models: dict[int, nn.Module] = {}
        self.weights_moved: list[int] = []
        self.input_lines: set[own_source.Place] = set()  # those that make the model's input
        self.listeners: list[Callable[[str, Any], None]] = []  # of each batch, forward, backward and update
        self._first_sums: list[float] = []
        self._weight_sum: float | None = None
        self._patches = ExitStack()

    def start(self) -> None:
        self.loaders.watcher = self._batch
        self._patches.callback(setattr, self.loaders, "watcher", None)
        hook = register_optimizer_step_post_hook(untraced(lambda optimizer, *_: self._update(optimizer)))
        self._patches.callback(hook.remove)
        self._patches.enter_context(wrapped(torch.amp.GradScaler, "step", untraced(self._scaled_update)))
        self._patches.enter_context(wrapped(_BaseDataLoaderIter, "_next_index", self._index))
        own_call, note = nn.Module.__call__, untraced(self._input)

        # Not a global hook: torch.compile would build that into the model, and run slower for good.
        def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():
                return own_call(module, *args, **kwargs)
            nn.Module.__call__ = own_call  # type: ignore[method-assign]
            try:
                note(module, (args, kwargs))
                return own_call(module, *args, **kwargs)
            finally:
                if self.loaders.watcher:
                    nn.Module.__call__ = call  # type: ignore[method-assign]

        nn.Module.__call__ = call  # type: ignore[method-assign]
        self._patches.callback(setattr, nn.Module, "__call__", own_call)

    def stop(self) -> None:
        self._patches.close()

    def _tell(self, event: str, what: Any) -> None:
        for listener in self.listeners:
            listener(event, what)

    def _update(self, optimizer: Any) -> None:
        self._tell("update", optimizer)
        self.updates[id(optimizer)].add(self.loaders.passes)

    def _scaled_update(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._update(optimizer)  # a step that overflowed never reaches the optimizer, and is a step all the same
        return original(scaler, optimizer, *args, **kwargs)

    def _index(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        if (
            isinstance(indices, list)
            and None not in indices[:1]
            and len(self.indices[id(iterator._index_sampler)]) < 256
        ):
            self.indices[id(iterator._index_sampler)].append(
                [zlib.crc32(repr(i).encode()) for i in indices[:MOST_ROWS]]
            )
        return indices

    def _batch(self, epoch: Epoch, batch: Any) -> None:
        source = epoch.source
        self._tell("batch", batch)
        if not source.trains and (len(source.kept) >= 2 or not torch.is_grad_enabled()):
            self.batches[source].append((self.loaders.passes, self._rows(epoch, batch), []))
            return
        if not source.kept or epoch.served != epoch.length:  # an epoch's last batch may be short
            source.keep(batch)
        rows = self._rows(epoch, batch)
        self.batches[source].append((self.loaders.passes, rows, fingerprints(batch, rows)[:MOST_ROWS] if rows else []))

    @staticmethod
    def _rows(epoch: Epoch, batch: Any) -> int:
        sizes = [len(tensor) for tensor in tensors(batch)]
        return int(epoch.loader.batch_size or getattr(epoch.loader.batch_sampler, "batch_size", 0) or [*sizes, 0][0])

    def _input(self, module: nn.Module, arguments: Any) -> None:
        if not torch.is_grad_enabled() or not any(weight.requires_grad for weight in module.parameters()):
            return
        self.models[id(module)] = module
        self._tell("forward", module)
        if (first := next(tensors(arguments), None)) is not None and len(first):
            self.inputs.append((self.loaders.passes, list(first.shape), fingerprints(first, len(first))[:MOST_ROWS]))
            if self.loaders.passes < 2:
                with suppress(Exception):  # the script's own objects may object to being looked at
                    self._find_input_lines(len(first))
                places.note("forward")

    def _find_input_lines(self, rows: int) -> None:
        """From the variables that hold a batch in the lines that are calling the model."""
        for frame in own_source.running():
            if file := own_source.own_file(frame):
                values, place = frame.f_globals | dict(frame.f_locals), (file, frame.f_lineno)
                names = {name for name in own_source.argument_names(place) if is_batch(values.get(name), rows)}
                self.input_lines |= own_source.lines_behind(place, names)

    def is_evaluating(self) -> bool:
        return not torch.is_grad_enabled() or bool(self.models and not any(m.training for m in self.models.values()))

    def after_backward(self, replicas: list[Any], loss: Any) -> None:
        self._tell("backward", loss)
        if self.loaders.passes == 1:
            places.note("backward")
            self._first_sums = self._sums()
        if any(ddp.require_forward_param_sync for ddp in replicas):
            self.synced.append(self.loaders.passes)
        if not self.updates and self.models:  # the script may update its weights without an optimizer
            total = sum(float(weight.detach().sum()) for weight in self._weights()[-2:])
            if self._weight_sum not in (None, total):
                self.weights_moved.append(self.loaders.passes - 1)
            self._weight_sum = total

    def _weights(self) -> list[Any]:
        return list({id(w): w for m in self.models.values() for w in m.parameters() if w.requires_grad}.values())

    def _sums(self) -> list[float]:
        """Of some of the weights, which are equal on ranks that train one model."""
        weights = [] if self._sharding() else self._weights()
        return [
            float(weight.detach().flatten()[:65536].cpu().double().sum())
            for weight in weights[:: 1 + len(weights) // MOST_WEIGHTS]
        ]

    def progress(self) -> list[list[int]]:
        """For each optimizer, the backward passes after which it stepped."""
        return [sorted(passes) for passes in self.updates.values()] or [self.weights_moved]

    def _sharding(self) -> str:
        parts = {type(part).__name__ for model in self.models.values() for part in model.modules()}
        if any(name.startswith(("FullySharded", "FSDP")) for name in parts):
            return "FSDP"
        if any("DeepSpeed" in name or "PipelineEngine" in name for name in parts):
            return "DeepSpeed"
        return "tensor parallelism" if any(type(weight).__name__ == "DTensor" for weight in self._weights()) else ""

    def main_source(self) -> Source | None:
        counts = Counter({source: len(seen) for source, seen in self.batches.items() if source.trains})
        return counts.most_common(1)[0][0] if counts else None

    def report(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "passes": self.loaders.passes,
            "updates": self.progress(),
            "synced": self.synced,
            "inputs": self.inputs,
            "sharding": self._sharding(),
            "trainer": any(own_source.module_of(frame) == "transformers.trainer" for frame in own_source.running()),
            "cards": len({w.device for model in self.models.values() for w in model.parameters() if w.is_cuda}),
            "grad_bytes": sum(weight.numel() * weight.element_size() for weight in self._weights()),
            "weight_sums": list(zip(self._first_sums, self._sums(), strict=False)),
            "loader": None,
        }
        if (source := self.main_source()) and source.epoch:
            places.note_loader(loader := source.epoch.loader)
            samplers = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
            found["loader"] = {
                "batches": self.batches[source],
                "indices": self.indices.get(id(loader._index_sampler), []),
                "steerable": source in self.loaders.training(),
                "streams": source.epoch.own.streams,
                "workers": loader.num_workers,
                "persistent": loader.persistent_workers,
                "batch_size": loader.batch_size,
                "samples": None if source.epoch.own.streams else length_of(loader.dataset),
                "length": length_of(loader) if source.epoch.own.streams else source.epoch.length,
                "drawn": length_of(loader.sampler) if loader.batch_size or not loader.batch_sampler else None,
                "draws_at_random": any(getattr(sampler, "replacement", False) for sampler in samplers),
                "first_wait_s": source.first_wait_s,
            }
        return found

    def read_epoch(self, seconds: float) -> dict[str, Any] | None:
        """The batches in an epoch of the training stream, if it ends in time. Its len() need not know of any split.

        With them come the count, the mean and the variance of the first elements of each tensor in a sample.
        """
        source, until, batches = self.main_source(), time.monotonic() + seconds, 0
        heads: dict[str, list[torch.Tensor]] = defaultdict(list)
        assert source and source.epoch
        with suppress(Exception):  # it may be good for one pass only
            for batch in start_epoch(changed(source.epoch.loader)):
                if time.monotonic() > until:
                    return None
                batches += 1
                for number, tensor in enumerate(tensors(batch)):
                    head = (
                        tensor.detach().reshape(len(tensor), -1)[:, :MOST_ELEMENTS].to("cpu", torch.double, copy=True)
                    )
                    heads[f"{number} {head.shape[1]}"].append(head)
            whole = {name: torch.cat(each) for name, each in heads.items()}
            moments = {name: (len(x), x.mean(0).tolist(), x.var(0, correction=0).tolist()) for name, x in whole.items()}
            return {"batches": batches, "moments": moments}
        return None

    def dataset_fingerprints(self) -> tuple[list[int], list[int]]:
        """A few samples, and the lowest indices that a Subset keeps of them.

        Each is read under the same seeds, so that augmentation cannot hide that two ranks have it.
        """
        source, found = self.main_source(), []
        assert source and source.epoch
        dataset, states = source.epoch.loader.dataset, (random.getstate(), np.random.get_state(), torch.get_rng_state())
        kept = np.arange(0)
        while type(dataset) is Subset:
            kept, dataset = np.asarray(dataset.indices)[kept if len(kept) else ...], dataset.dataset
        with suppress(Exception):  # it may have keys of its own
            for index in sorted({(len(dataset) - 1) * part // 4 for part in range(5)}):
                random.seed(0)
                np.random.seed(0)
                torch.default_generator.manual_seed(0)
                sample = dataset[index]
                found += fingerprints(sample, 1) or [zlib.crc32(repr(sample).encode())]
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        return found, np.sort(kept)[:MOST_ROWS].tolist()
