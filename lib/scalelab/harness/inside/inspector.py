"""How the script trains, as far as cures depend on it, and through which of its lines."""

import gc
import inspect
import re
import sys
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from scalelab.harness.inside import places, source
from scalelab.harness.inside.tensors import tensors, uses_tf32
from scalelab.harness.inside.walk import Walk
from scalelab.harness.setup import Ddp, Loading, Model, Names, Place, Setup
from scalelab.sandbox.inside.patching import wrap

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
ONLOOKERS = re.compile("Progress|Print|Flow|Checkpoint|Summary|EarlyStopping|Monitor|Timer|TensorBoard|Wandb|MLflow")
MUCH_GARBAGE = 100_000  # elements of tensors
_autocasts: list[bool] = []
_first_seeds: list[int] = []


def install() -> None:
    def autocast(original: Any, context: Any) -> Any:
        if getattr(context, "_enabled", False) and not _autocasts:
            _autocasts.append(True)
        return original(context)

    def new_iterator(original: Any, loader: Any) -> Any:
        if not _first_seeds:
            _first_seeds.append(torch.initial_seed())
        return original(loader)

    wrap(torch.autocast, "__enter__", autocast)
    wrap(DataLoader, "_get_iterator", new_iterator)


def _attributes(owner: Any) -> dict[str, Any]:
    with suppress(Exception):  # the script's own objects may object to being looked at
        return dict(vars(owner)) | vars(owner).get("_modules", {})
    return {}


def _name_of(model: Any, variables: dict[str, Any]) -> str:
    """What the script calls it in a frame."""
    named = dict(variables) | {f"self.{name}": value for name, value in _attributes(variables.get("self")).items()}
    return next((name for name, value in named.items() if value is model and name != "self"), "")


def _own_modules() -> dict[str, Any]:
    return {source.module_file(name): module for name, module in list(sys.modules.items()) if source.module_file(name)}


def _trainer() -> Any:
    selves = [source.variables(frame).get("self") for frame in places.trainer_frames()]
    return next((each for each in selves if hasattr(each, "callbacks") or hasattr(each, "callback_handler")), None)


def _named(names: Names, ids: Container[int]) -> Names:
    """With the variables and attributes that hold one of these objects now."""
    scopes = [((file, 0), vars(module)) for file, module in _own_modules().items()]
    scopes += [(source.place_of(frame), source.variables(frame)) for frame in source.own_frames()]
    owners = [getattr(_trainer(), "datamodule", None)]
    for place, variables in scopes:
        names.variables += [(place, name) for name, value in variables.items() if id(value) in ids]
        owners += [value for value in variables.values() if source.is_users(type(value)) and id(value) not in ids]
    names.attributes |= {name for owner in owners for name, value in _attributes(owner).items() if id(value) in ids}
    return names


def _own_classes(objects: list[Any]) -> set[str]:
    return {kind.__name__ for each in objects for kind in type(each).__mro__ if source.is_users(kind)}


class Inspector:
    """Looks at the data and the model after the first backward pass, and again when it is asked to report."""

    def __init__(self, probe: Any) -> None:
        self.probe = probe
        self.watch = probe.watch
        self.stacks: dict[str, list[Place]] = {}
        self.names: list[str] = []
        self.lists: set[str] = set()
        self.optimizer: Any = None
        self.model: Any = None
        self.unused = False
        self._first_data: dict[Any, list[Any]] = {}  # by the probe's source of batches
        self._first_modules: list[Any] = []
        self._collected = 0
        probe.watch.listeners.append(self.hear)

    def hear(self, event: str, what: Any) -> None:
        if event == "backward":
            self._after_backward()
        if event not in self.stacks:
            self.stacks[event] = source.own_places()[::-1]
            if event == "forward":
                scopes = list(map(source.variables, reversed(source.own_frames())))
                self.model = what
                self.names = [_name_of(what, scope) for scope in scopes]
                self.lists = {name for scope in scopes for name in scope if type(scope[name]) in (list, tuple)}
            if event == "update":
                self.optimizer = what

    def _after_backward(self) -> None:
        weights = [weight for ddp in self.probe.ddp for weight in ddp.parameters() if weight.requires_grad]
        self.unused |= any(weight.grad is None for weight in weights)
        if self.probe.loaders.passes == 1:
            self._first_modules = self.watch.modules()
            self._first_data = {each: self._walk(each.epoch.loader).state for each in self.watch.batches}
        if self.probe.loaders.passes == 2:
            gc.collect()  # what start-up has left
            gc.callbacks.append(self._count_garbage)

    def _count_garbage(self, phase: str, details: dict[str, int]) -> None:
        if details["generation"] == 2:
            elements = sum(each.numel() for each in gc.get_objects() if type(each) is torch.Tensor)
            self._collected += elements if phase == "start" else -elements

    def _leaves_garbage(self) -> bool:
        gc.collect()
        gc.callbacks.remove(self._count_garbage)
        return self._collected > MUCH_GARBAGE or not gc.isenabled()

    def _model(self) -> Model:
        modules = self.watch.modules()
        names = Names(attributes={"model", "module"}, classes=_own_classes(modules), functions={"forward"})
        if _trainer():
            names.values = {"hparams", "device", "current_epoch", "global_step", "logger"}
            names.parameters = {"pl_module", "model", "kwargs"}
        for module in modules:
            names.parts |= module._modules.keys()
            names.values |= {*vars(module), *module._parameters, *module._buffers}
        kinds = [type(each) for each in modules if not source.is_users(type(each))]
        foreign = [kind.__name__ for kind in kinds if not kind.__module__.startswith(("torch.", "torchvision."))]
        return Model(
            _named(names, set(map(id, modules))),
            hooked=any(getattr(module, name) for module in modules for name in HOOKS),
            changed=modules[: len(self._first_modules)] != self._first_modules,
            foreign=next(iter(foreign), ""),
        )

    @staticmethod
    def _data_sets(loader: Any) -> list[Any]:
        """The Trainer's loader arguments hold for its evaluation too."""
        others = getattr(_trainer(), "eval_dataset", None)
        return [loader.dataset, *(others.values() if isinstance(others, dict) else [others])]

    def _walk(self, loader: Any) -> Walk:
        return Walk([*self._data_sets(loader), loader.collate_fn, loader.worker_init_fn])

    def _loading(self) -> Loading | None:
        main = self.watch.main_source()
        if not main:
            return None
        loader = main.epoch.loader
        walk = self._walk(loader)
        return Loading(
            _named(walk.names, walk.objects),
            walk.reads,
            samplers=_own_classes([loader.sampler, loader.batch_sampler]),
            pins=bool(loader.pin_memory),
            streams=any(isinstance(each, IterableDataset) for each in self._data_sets(loader)),
            unknown=walk.unknown,
            seeds=walk.seeds,
            changed=walk.state != self._first_data.get(main, walk.state),
            first_seed=_first_seeds[0] if _first_seeds else 0,
        )

    def _ddp(self) -> Ddp | None:
        for ddp in self.probe.ddp:
            return Ddp(
                calls_it=self.model is ddp,
                needless_search=bool(ddp.find_unused_parameters and not self.unused),
                bucket_views=ddp.gradient_as_bucket_view,
                bucket_mb=ddp.bucket_bytes_cap / 2**20,
                hooked=bool(getattr(ddp, "_comm_hooks", [])),
            )
        return None

    def _labels(self) -> tuple[bool, bool]:
        """Setup's `sample_labels` and `uneven_loss`."""
        main = self.watch.main_source()
        batches = list(main.kept) if main else []
        parts = [part for batch in batches for part in tensors(batch)]
        labels = batches[0].get("labels") if batches and isinstance(batches[0], Mapping) else None
        by_sample = any(part.dim() == 1 for part in parts) if labels is None else labels.ndim == 1
        is_padded = any(batch.tokens and batch.tokens.real < batch.tokens.padded for batch in self.watch.inputs)
        ignores = any(not part.is_floating_point() and (part < 0).any() for part in parts)
        is_uneven = is_padded or ignores or len({tuple(batch.shape[1:]) for batch in self.watch.inputs}) > 1
        trainer = _trainer()
        counts_tokens = getattr(trainer, "model_accepts_loss_kwargs", False)
        with suppress(AttributeError, OSError):  # a subclass must pass their count on
            counts_tokens &= inspect.getsource(type(trainer).compute_loss).count("num_items_in_batch") > 1
        return by_sample, is_uneven and not by_sample and not counts_tokens

    def report(self) -> Setup:
        probe = self.probe
        on_gpu = probe.device.type == "cuda"
        weights = self.watch.parameters()
        kernels = [weight for weight in weights if weight.dim() == 4 and weight.shape[1] > 1 and weight.shape[2] > 1]
        cudnn = torch.backends.cudnn
        frames = places.trainer_frames()
        modern = on_gpu and torch.cuda.get_device_capability(probe.device) >= (8, 0)
        callbacks = map(type, getattr(getattr(_trainer(), "callback_handler", _trainer()), "callbacks", []))
        foreign = [kind.__name__ for kind in callbacks if not source.is_users(kind)]
        modules = self.watch.modules()
        kinds = " ".join({kind.__name__ for each in modules for kind in type(each).__mro__})
        configs = [vars(each)["config"] for each in modules if "config" in vars(each)]
        arguments = getattr(_trainer(), "args", None)
        sampler = getattr(self.watch.main_loader(), "batch_sampler", None)
        sample_labels, uneven_loss = self._labels()
        return Setup(
            batch_size=getattr(arguments, "per_device_train_batch_size", 0) or getattr(sampler, "batch_size", 0),
            drops_last=bool(getattr(sampler, "drop_last", False)),
            sample_labels=sample_labels,
            uneven_loss=uneven_loss,
            batch_norm="_BatchNorm" in kinds,
            experts=bool(re.search("Mo[eE]|Expert", kinds)),
            trainer_checkpoints=bool(getattr(arguments, "gradient_checkpointing", False)),
            eager_config=any(getattr(each, "_attn_implementation", "") == "eager" for each in configs),
            caps_attention=any(getattr(each, "attn_logit_softcapping", None) for each in configs),
            leaves_garbage=self._leaves_garbage(),
            files=list(_own_modules()),
            stacks=self.stacks,
            names=self.names,
            model=self._model(),
            optimizer_names=_named(Names(values={"param_groups"}), [id(self.optimizer)] if self.optimizer else []),
            loading=self._loading(),
            ddp=self._ddp(),
            lists=self.lists,
            trainer=("transformers" if "transformers" in source.module_of(frames[0]) else "lightning")
            if frames
            else "",
            callback=next((name for name in foreign if not ONLOOKERS.search(name)), ""),
            data_parallel_gpus=max(map(len, probe.data_parallel), default=0),
            visible_gpus=torch.cuda.device_count() if on_gpu else 0,
            on_current_device=not on_gpu or torch.cuda.current_device() == probe.device.index,
            float32=not _autocasts and all(weight.dtype == torch.float32 for weight in weights),
            has_bfloat16=modern if on_gpu else getattr(torch.cpu, "_is_avx512_bf16_supported", bool)(),
            could_tf32=modern and not uses_tf32(torch.backends.cuda.matmul),
            convolves=bool(kernels),
            channels_last=all(each.is_contiguous(memory_format=torch.channels_last) for each in kernels),
            cudnn_is_set=cudnn.benchmark or cudnn.deterministic or torch.are_deterministic_algorithms_enabled(),
            optimizer=type(self.optimizer).__name__,
            fused=getattr(self.optimizer, "defaults", {}).get("fused", False),
        )
