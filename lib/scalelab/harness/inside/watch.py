"""Looks closely at a script's first steps, which are not timed: what a step is, and which samples go into it."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from scalelab.harness.inside import padding, places
from scalelab.harness.inside import source as own_source
from scalelab.harness.inside.loaders import Epoch, Loaders, Source, length_of
from scalelab.harness.inside.tensors import fingerprints, is_batch, tensors
from scalelab.harness.messages import Batch, LoaderInfo, Watched
from scalelab.harness.setup import Place
from scalelab.sandbox.inside.patching import untraced, wrapped

MOST_ROWS = 512  # of a batch's samples are compared between ranks
MOST_WEIGHTS = 32  # likewise, of the model's tensors


class Watch:
    """Everything here is kept by the number of backward passes that had ended when it happened."""

    def __init__(self, loaders: Loaders) -> None:
        self.loaders = loaders
        self.updates: dict[int, set[int]] = defaultdict(set)
        self.synced: list[int] = []
        self.inputs: list[Batch] = []
        self.batches: dict[Source, list[Batch]] = defaultdict(list)
        self.indices: dict[int, list[list[int]]] = defaultdict(list)
        self.models: dict[int, nn.Module] = {}
        self.weights_moved: list[int] = []
        self.input_lines: set[Place] = set()  # those that make the model's input
        self.listeners: list[Callable[[str, Any], None]] = []  # of each batch, forward, backward and update
        self._first_sums: list[float] = []
        self._weight_sum: float | None = None
        self._patches = ExitStack()

    def start(self) -> None:
        self.loaders.watcher = self._batch
        self._patches.callback(setattr, self.loaders, "watcher", None)
        self._patches.enter_context(register_optimizer_step_post_hook(untraced(self._update)))
        self._patches.enter_context(wrapped(torch.amp.GradScaler, "step", untraced(self._scaled_update)))
        self._patches.enter_context(wrapped(_BaseDataLoaderIter, "_next_index", self._index))
        own_call = nn.Module.__call__
        note = untraced(self._input)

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

    def _tell(self, event: str, what: Any) -> None:
        for listener in self.listeners:
            listener(event, what)

    def _update(self, optimizer: Any, *_: Any) -> None:
        self._tell("update", optimizer)
        self.updates[id(optimizer)].add(self.loaders.passes)

    def _scaled_update(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._update(optimizer)  # a step that overflowed never reaches the optimizer, and is a step all the same
        return original(scaler, optimizer, *args, **kwargs)

    def _index(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        seen = self.indices[id(iterator._index_sampler)]
        if isinstance(indices, list) and None not in indices[:1] and len(seen) < 256:
            seen.append([zlib.crc32(repr(each).encode()) for each in indices[:MOST_ROWS]])
        return indices

    def _batch(self, epoch: Epoch, batch: Any) -> None:
        source = epoch.source
        self._tell("batch", batch)
        sizes = [
            epoch.loader.batch_size,
            getattr(epoch.loader.batch_sampler, "batch_size", 0),
            *map(len, tensors(batch)),
        ]
        rows = int(next(filter(None, sizes), 0))
        may_train = source.trains or (len(source.kept) < 2 and torch.is_grad_enabled())
        if may_train and (not source.kept or epoch.served != epoch.length):  # an epoch's last batch may be short
            source.keep(batch)
            source.mask_key = padding.mask_key(batch)
        samples = fingerprints(batch, rows)[:MOST_ROWS] if may_train and rows else []
        self.batches[source].append(Batch(self.loaders.passes, [rows], samples))

    def _input(self, module: nn.Module, arguments: Any) -> None:
        if not torch.is_grad_enabled() or not any(weight.requires_grad for weight in module.parameters()):
            return
        if own_source.in_backward():  # checkpointing runs a part of the model again
            return
        self.models[id(module)] = module
        self._tell("forward", module)
        first = next(tensors(arguments), None)
        if first is not None and len(first):
            samples = fingerprints(first, len(first))[:MOST_ROWS]
            self.inputs.append(Batch(self.loaders.passes, list(first.shape), samples, padding.count(*arguments)))
            if self.loaders.passes < 2:
                with suppress(Exception):  # the script's own objects may object to being looked at
                    self._find_input_lines(len(first))
                places.note("forward")

    def _find_input_lines(self, rows: int) -> None:
        """From the variables that hold a batch in the lines that are calling the model."""
        for frame in own_source.own_frames():
            values = frame.f_globals | own_source.variables(frame)
            place = own_source.place_of(frame)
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
            total = sum(float(weight.detach().sum()) for weight in self.weights()[-2:])
            if self._weight_sum not in (None, total):
                self.weights_moved.append(self.loaders.passes - 1)
            self._weight_sum = total

    def modules(self) -> list[Any]:
        return [part for model in self.models.values() for part in model.modules()]

    def parameters(self) -> list[Any]:
        return list(dict.fromkeys(each for model in self.models.values() for each in model.parameters()))

    def weights(self) -> list[Any]:
        """The parameters that are trained."""
        return [each for each in self.parameters() if each.requires_grad]

    def _sums(self) -> list[float]:
        """Of some of the weights, which are equal on ranks that train one model."""
        weights = [] if self.sharding() else self.weights()
        return [
            float(weight.detach().flatten()[:65536].cpu().double().sum())
            for weight in weights[:: 1 + len(weights) // MOST_WEIGHTS]
        ]

    def progress(self) -> list[list[int]]:
        """For each optimizer, the backward passes after which it stepped."""
        return [sorted(passes) for passes in self.updates.values()] or [self.weights_moved]

    def sharding(self) -> str:
        parts = {type(part).__name__ for part in self.modules()}
        if any(name.startswith(("FullySharded", "FSDP")) for name in parts):
            return "FSDP"
        if any("DeepSpeed" in name or "PipelineEngine" in name for name in parts):
            return "DeepSpeed"
        return "tensor parallelism" if any(type(weight).__name__ == "DTensor" for weight in self.weights()) else ""

    def main_source(self) -> Source | None:
        return max(
            (each for each in self.batches if each.trains), key=lambda each: len(self.batches[each]), default=None
        )

    def main_loader(self) -> Any:
        source = self.main_source()
        return source and source.epoch and source.epoch.loader

    def _loader_info(self) -> LoaderInfo | None:
        source = self.main_source()
        if not source or not source.epoch:
            return None
        loader = source.epoch.loader
        streams = source.epoch.own.streams
        places.note_loader(loader)
        samplers = [loader.sampler, getattr(loader.batch_sampler, "sampler", None)]
        return LoaderInfo(
            batches=self.batches[source],
            indices=self.indices[id(loader._index_sampler)],
            steerable=source.epoch in self.loaders.training(),
            streams=streams,
            workers=int(loader.num_workers),
            persistent=bool(loader.persistent_workers),
            batch_size=loader.batch_size and int(loader.batch_size),
            samples=None if streams else length_of(loader.dataset),
            length=length_of(loader) if streams else source.epoch.length,
            drawn=length_of(loader.sampler) if loader.batch_size or not loader.batch_sampler else None,
            draws_at_random=any(getattr(sampler, "replacement", False) for sampler in samplers),
            first_wait_s=source.first_wait_s,
            mask_key=source.mask_key,
        )

    def report(self) -> Watched:
        """The watch ends with it."""
        self._patches.close()
        return Watched(
            passes=self.loaders.passes,
            updates=self.progress(),
            synced=self.synced,
            inputs=self.inputs,
            loader=self._loader_info(),
            sharding=self.sharding(),
            under_hf_trainer="transformers.trainer" in map(own_source.module_of, own_source.running()),
            model_gpus=len({each.device for each in self.parameters() if each.is_cuda}),
            grad_bytes=sum(weight.numel() * weight.element_size() for weight in self.weights()),
            weight_moves=[after - before for before, after in zip(self._first_sums, self._sums(), strict=False)],
        )
