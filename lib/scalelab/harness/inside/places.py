"""Remembers which of the user's lines made each setting, so that a finding can point to it."""

import json
import os
from collections import deque
from functools import partial
from types import FrameType
from typing import Any

from scalelab.harness.inside import source
from scalelab.harness.setup import Place
from scalelab.sandbox.inside.patching import wrap, wrap_on_import

VARIABLES = ("CUDA_LAUNCH_BLOCKING", "TORCH_DISTRIBUTED_DEBUG", "NCCL_")
TRAINERS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.trainer")
# The calls that make a setting: a module, a function in it, and the setting's topic.
MAKERS = [
    ("torch", "set_num_threads", "threads"),
    ("torch", "distributed.init_process_group", "process-group"),
    ("torch", "optim.Optimizer.__init__", "optimizer"),
    ("transformers.modeling_utils", "PreTrainedModel.gradient_checkpointing_enable", "checkpointing"),
    ("transformers.modeling_utils", "PreTrainedModel.activation_checkpointing_enable", "checkpointing"),
    ("transformers.training_args", "TrainingArguments.__post_init__", "trainer"),
    ("lightning.pytorch.trainer.trainer", "Trainer.__init__", "trainer"),
    ("pytorch_lightning.trainer.trainer", "Trainer.__init__", "trainer"),
]
# What a trainer's arguments call each setting.
ARGUMENTS = {
    "loader": ("dataloader_num_workers", "per_device_train_batch_size"),
    "sampler": ("group_by_length", "use_distributed_sampler"),
    "ddp": ("strategy", "ddp_find_unused_parameters", "devices"),
    "process-group": ("ddp_backend", "strategy"),
    "optimizer": ("optim",),
    "anomaly": ("detect_anomaly",),
    "empty_cache": ("torch_empty_cache_steps",),
    "checkpoint": ("save_steps", "save_strategy", "callbacks"),
    "checkpointing": ("gradient_checkpointing", "activation_checkpointing"),
    "logging": ("logging_steps", "log_every_n_steps", "logger", "report_to"),
    "clipping": ("max_grad_norm", "gradient_clip_val"),
}
INHERITED = "SCALELAB_PLACES"  # for workers that the script spawns, in which none of its lines may be running
_made: dict[str, Place] = {}
_loaders: deque[tuple[int, int, Place]] = deque(maxlen=256)  # the ids of each loader and of its data set


def note(topic: str) -> None:
    place = source.innermost_place() or spawned_at()
    if place:
        _made[topic] = place


def is_scripts_call() -> bool:
    """Whether the wrapped function was called by the script or its trainer, and not by torch or by us."""
    through = ("scalelab.harness.inside.", "scalelab.sandbox.inside.", "torch.autograd.anomaly_mode", "contextlib")
    modules = [source.module_of(frame) for frame in source.running()]
    callers = [each for each in modules if not each.startswith(through) or each.endswith(".probe")]
    return bool(callers) and not callers[0].startswith(("torch.", "scalelab."))


def install() -> None:
    def noting(topic: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if topic != "threads" or is_scripts_call():
            note(topic)
        return original(*args, **kwargs)

    def put(original: Any, name: Any, value: Any) -> None:
        original(name, value)
        name = os.fsdecode(name)
        if name.startswith(VARIABLES) and os.getenv(name) != os.fsdecode(value):
            note(name)

    def new_loader(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        _loaders.extend((id(loader), id(loader.dataset), place) for place in source.own_places()[:1])

    def start(original: Any, process: Any) -> None:
        os.putenv(INHERITED, json.dumps(_made | dict(zip(["spawn"], source.own_places(), strict=False))))
        original(process)

    _made.update({topic: (file, line) for topic, (file, line) in json.loads(os.getenv(INHERITED, "{}")).items()})
    wrap_on_import("multiprocessing.process", "BaseProcess.start", start)
    for module, function, topic in MAKERS:
        wrap_on_import(module, function, partial(noting, topic))
    wrap_on_import("torch", "utils.data.DataLoader.__init__", new_loader)
    wrap(os, "putenv", put)


def spawned_at() -> Place | None:
    return _made.get("spawn")


def trainer_frames() -> list[FrameType]:
    """Those of Lightning or the Trainer that are running, the innermost first."""
    return [frame for frame in source.running() if source.module_of(frame).startswith(TRAINERS)]


def driver() -> Place | None:
    """The line that has handed the loop to Lightning or the Trainer, if one has. It is asked during a step."""
    inside = trainer_frames()
    if not inside:
        return None
    outside = filter(source.own_file, [inside[-1], *source.above(inside[-1])])
    return next(map(source.place_of, outside), spawned_at())


def of_trainer(topic: str, loop: Place | None) -> Place | None:
    """The line that made a setting. Where a trainer made it in its `loop`, that is the trainer's argument."""
    made = _made.get(topic, loop)
    trainer = _made.get("trainer")
    if made != loop or not loop or not trainer:
        return made
    if topic[0].isupper():  # a callback's class
        named = [(trainer[0], call.lineno) for call in source.calls(trainer[0]) if source.callee(call) == topic]
        return named[0] if named else source.keyword_place(trainer, "callbacks") or trainer
    otherwise = trainer if topic in ARGUMENTS and topic != "optimizer" else loop
    return source.keyword_place(trainer, *ARGUMENTS.get(topic, ())) or otherwise


def note_loader(loader: Any) -> None:
    """Lightning and Accelerate make a loader anew, over the data set of the one that the user wrote."""
    like = [place for _, data, place in reversed(_loaders) if data == id(loader.dataset)]
    own = [place for made, _, place in reversed(_loaders) if made == id(loader)][:1]
    loop = driver()
    for place in sorted(own + like, key=lambda place: place == loop):
        for call in (each for each in source.calls(*place) if source.callee(each).endswith("Loader")):
            _made["loader"] = place
            _made["sampler"] = source.value_place(place, call, "batch_sampler", "sampler") or place
            _made["dataset"] = source.value_place(place, call, "dataset", first=True) or place
            return
    made = next(iter(own), spawned_at())
    if made:
        _made.update(dict.fromkeys(("loader", "sampler", "dataset"), made))


def report() -> dict[str, Place]:
    loop = driver()
    return {topic: place for topic in _made.keys() - {"spawn"} if (place := of_trainer(topic, loop))}
