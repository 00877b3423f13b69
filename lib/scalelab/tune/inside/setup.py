"""How the script trains, as far as cures depend on it, and through which of its lines."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from scalelab.diagnose.inside import places, source
from scalelab.diagnose.inside.patching import after_import, wrap

OPTIONS = "SCALELAB_HYDRA_OPTIONS"  # a variable, so that it reaches the workers that Lightning starts
CHANGES_ITSELF = re.compile("set_|reset|shuffle|resample|close_|update_|on_|new_epoch|next_epoch")
_autocasts: list[bool] = []


def _options(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Hydra's keys, with the values that are numbers or switches."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _options(value, f"{prefix}{name}.")
        elif isinstance(value, int):
            yield f"{prefix}{name}", value


def install() -> None:
    def run_job(original: Any, hydra: Any, config: Any) -> None:
        with suppress(Exception):
            os.environ[OPTIONS] = json.dumps(dict(_options(sys.modules["omegaconf"].OmegaConf.to_container(config))))
        original(hydra, config)

    def autocast(original: Any, context: Any) -> Any:
        if getattr(context, "_enabled", False) and not _autocasts:
            _autocasts.append(True)
        return original(context)

    after_import("hydra.core.hydra_config", lambda module: wrap(module.HydraConfig, "set_config", run_job))
    after_import("torch", lambda torch: wrap(torch.autocast, "__enter__", autocast))


def _name_of(model: Any, variables: dict[str, Any]) -> str:
    """What the script calls it in a frame."""
    named = dict(variables)
    with suppress(TypeError):
        own = vars(variables.get("self"))
        named |= {f"self.{name}": value for name, value in (own | own.get("_modules", {})).items()}
    return next((name for name, value in named.items() if value is model and name != "self"), "")


def _changes_itself(data: Any, depth: int = 4) -> bool:
    """Whether a data set has methods by which a script changes it between epochs."""
    own = [
        name
        for kind in type(data).__mro__
        if source.is_users(kind) or hasattr(kind, "set_epoch")
        for name in vars(kind)
    ]
    parts = [getattr(data, "__dict__", {}).get("dataset"), *getattr(data, "__dict__", {}).get("datasets", [])]
    return any(map(CHANGES_ITSELF.match, own)) or any(
        _changes_itself(p, depth - 1) for p in parts if depth and p is not None
    )


class Setup:
    def __init__(self, probe: Any) -> None:
        self.probe = probe
        self.stacks: dict[str, list[Any]] = {}  # the user's lines at each event of the first step, the outermost first
        self.names: list[str] = []  # of the model, in each frame of the forward pass
        self.optimizer: Any = None
        self.model: Any = None
        self.unused = False

    def hear(self, event: str, what: Any) -> None:
        if event == "backward":
            weights = [weight for ddp in self.probe.ddp for weight in ddp.parameters() if weight.requires_grad]
            self.unused |= any(weight.grad is None for weight in weights)
        if event not in self.stacks:
            self.stacks[event] = source.own_places()[::-1]
            if event == "forward":
                frames = [frame for frame in source.running() if source.own_file(frame)][::-1]
                self.model, self.names = what, [_name_of(what, frame.f_locals) for frame in frames]
            if event == "update":
                self.optimizer = what

    def report(self) -> dict[str, Any]:
        torch, probe = sys.modules["torch"], self.probe
        models, on_gpu = list(probe.watch.models.values()), probe.device.type == "cuda"
        weights = [weight for model in models for weight in model.parameters()]
        kernels = [weight for weight in weights if weight.dim() == 4 and weight.shape[1] > 1 and weight.shape[2] > 1]
        matmul, frames = torch.backends.cuda.matmul, list(map(source.module_of, source.running()))
        modern = on_gpu and torch.cuda.get_device_capability(probe.device) >= (8, 0)
        found = {
            "stacks": self.stacks,
            "names": self.names,
            "trainer": next((each for each in places.TRAINERS for name in frames if name.startswith(each)), ""),
            "options": json.loads(os.getenv(OPTIONS, "{}")),
            "float32": not _autocasts and all(weight.dtype == torch.float32 for weight in weights),
            "has_bfloat16": modern if on_gpu else getattr(torch.cpu, "_is_avx512_bf16_supported", bool)(),
            "could_tf32": modern
            and not (matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32),
            "convolves": bool(kernels),
            "channels_last": all(each.is_contiguous(memory_format=torch.channels_last) for each in kernels),
            "cudnn_is_set": torch.backends.cudnn.benchmark or torch.backends.cudnn.deterministic,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "optimizer": self.optimizer and type(self.optimizer).__name__,
            "can_fuse": bool(self.optimizer) and getattr(self.optimizer, "defaults", {}).get("fused", True) is None,
        }
        if ddp := next(iter(probe.ddp), None):
            found["ddp"] = {
                "calls_it": self.model is ddp,
                "needless_search": ddp.find_unused_parameters and not self.unused,
                "bucket_views": ddp.gradient_as_bucket_view,
                "bucket_mb": ddp.bucket_bytes_cap / 2**20,
                "hooked": bool(getattr(ddp, "_comm_hooks", [])),
            }
        if (main := probe.watch.main_source()) and main.epoch:
            loader = main.epoch.loader
            found["loader"] = {"pins": loader.pin_memory, "changes_itself": _changes_itself(loader.dataset)}
        return found
