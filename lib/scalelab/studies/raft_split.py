"""raft-split: why a batch that fits on one GPU runs twice as fast on two."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from scalelab.results import arguments as types
from scalelab.results.format import Experiment, Machine, WorkerKind
from scalelab.strategies.parallel import single
from scalelab.strategies.stages import inference, stage_per_worker, stages_in_turn
from scalelab.studies.lineup import spread
from scalelab.studies.parameters import Common
from scalelab.studies.session import Session
from scalelab.timing.devices import partition_size
from scalelab.timing.machine import worker_kind
from scalelab.timing.pool import OutOfMemory
from scalelab.timing.setting import Setting
from scalelab.timing.telemetry import UTILIZATION_BLOCK_S
from scalelab.workloads import vision
from scalelab.workloads.video.clips import list_clips
from scalelab.workloads.video.pipeline import Video, cached_flow, flow_error, flow_only, pipeline
from scalelab.workloads.video.raft import Savings

# Enough to fill the other worker, and little enough that it stops soon after a block.
NEIGHBOUR_PAIRS = {"partitions": 64, "cores": 1}
ERROR_CLIPS = 2
SAVINGS = {  # each adds to those above it
    "leaner lookup": {},
    "float16": {"half": True},
    "one upsampling": {"upsample_once": True},
    "encode frames once": {"encode_once": True},
    "CUDA graph": {"graph": True},
    "channels last": {"channels_last": True},  # last, because on some cards it loses
}
GPU_ONLY = {"float16": "Most CPUs emulate float16, many times slower.", "CUDA graph": "CUDA graphs need a GPU."}


def _weights(weights: str) -> str:
    if weights in ("random", "pretrained"):
        return weights
    if not Path(weights).expanduser().is_file():
        raise ValueError('it should be "random", "pretrained" or a state-dict file')
    return types.absolute(weights)


Even = Annotated[types.Count, Field(multiple_of=2)]


class Parameters(Common):
    clips: Even
    pairs: types.Count
    side: Annotated[types.Count, Field(ge=128, multiple_of=8)]
    raft: Literal["large", "small"]
    weights: Annotated[types.Text, AfterValidator(_weights)] = "random"
    iterations: types.Count = 12
    split_pairs: Annotated[list[Even], types.Listed, types.Ascending, Field(min_length=1)]
    frames_folder: Annotated[types.Text, AfterValidator(types.absolute)] | None = None

    def check_against(self, machine: Machine) -> None:
        vision.require("raft-split")
        if self.frames_folder:
            list_clips(self.frames_folder, self.pairs + 1)

    @property
    def video(self) -> Video:
        return Video(self.data, self.frames_folder, self.pairs, self.side, self.raft, self.weights, self.iterations)


def defaults(profile: str, machine: Machine) -> dict[str, Any]:
    full = {"rounds": 4, "block_s": 0.1, "clips": 8, "pairs": 64, "side": 256, "raft": "large"}
    full |= {"split_pairs": [2, 8, 32, 128, 512]}
    if profile == "full":
        return full
    if profile == "smoke":
        smoke = {"rounds": 2, "block_s": 0.01, "clips": 2, "pairs": 1, "side": 128, "raft": "small"}
        return smoke | {"iterations": 2, "split_pairs": [2]}
    if machine.gpus:
        return full | {"clips": 4, "pairs": 16, "split_pairs": [2, 8, 32, 128]}
    return full | {"rounds": 6, "clips": 2, "pairs": 4, "side": 128, "raft": "small", "split_pairs": [2, 4, 8]}


def _two_workers(session: Session) -> tuple[WorkerKind, dict[str, float]]:
    """Separate GPUs; else two partitions of the one GPU; else whatever there is."""
    kind = worker_kind(session.machine, 2)
    if kind == "shared-gpu" and (sms := session.call(partition_size)):
        return "partitions", {"partition_sms": sms}
    return kind, {}


def stages(p: Parameters, session: Session) -> Experiment:
    """The question's recipe on one worker, with RAFT and I3D timed apart."""
    kind = worker_kind(session.machine, 1)
    setting = Setting("recipe", pipeline(p.video), stages_in_turn, p.clips, kind, phases=True)
    return session.rounds([setting], block_s=UTILIZATION_BLOCK_S if setting.on_gpu else 0)


def curve(p: Parameters, session: Session) -> Experiment:
    """RAFT alone: one worker's time against frame pairs, and the same pairs split over two workers."""
    (kind, facts), workload = _two_workers(session), flow_only(replace(p.video, pairs=1))
    halves = [pairs // 2 for pairs in p.split_pairs]
    ones = [Setting("one worker", workload, inference, n, kind) for n in sorted({*halves, *p.split_pairs})]
    settings = ones + [Setting("two workers", workload, inference, n, kind, workers=2) for n in p.split_pairs]
    if kind in NEIGHBOUR_PAIRS:  # these share memory bandwidth and power, so each is slower while the other works
        busy = min(NEIGHBOUR_PAIRS[kind], halves[-1])
        settings += [Setting("other one busy", workload, inference, n, kind, neighbour_batch=busy) for n in halves]
    if kind == "partitions":
        settings += [replace(one, name="whole GPU", kind="gpus") for one in ones]
    return session.rounds(settings).model_copy(update={"facts": facts})


def split(p: Parameters, session: Session) -> Experiment:
    """The whole pipeline on two workers: each with half the batch, or each with one of the two networks."""
    (kind, facts), workload = _two_workers(session), pipeline(p.video)
    one = Setting("single", workload, single, p.clips, kind)
    settings = [one, spread(one, "threads", 2, kind, "strong")]
    settings += [replace(one, name="a network each", strategy=stage_per_worker, workers=2)]
    if kind == "partitions":  # these two cannot address a partition, so they share the whole card
        kind = "shared-gpu"
        settings += [one := replace(one, kind=kind)]
    settings += [spread(one, strategy, 2, kind, "strong") for strategy in ("dataparallel", "ddp")]
    return session.rounds(settings).model_copy(update={"facts": facts})


def savings(p: Parameters, session: Session) -> Experiment:
    """The whole pipeline on one worker, with one more saving each time, and the error that each leaves in the flow."""
    recipe = Setting("recipe", pipeline(p.video), single, p.clips, worker_kind(session.machine, 1))
    device, applied = "cuda" if recipe.on_gpu else "cpu", Savings()
    settings: list[Setting] = [recipe]
    checks: dict[str, Savings | None] = {"cached flow": None}
    for name, change in SAVINGS.items():
        if name in GPU_ONLY and not recipe.on_gpu:
            settings.append(replace(recipe, name=name, skip=GPU_ONLY[name]))
        else:
            checks[name] = applied = replace(applied, **change)
            settings.append(replace(recipe, name=name, workload=pipeline(p.video, applied)))
    settings.append(replace(recipe, name="cached flow", workload=cached_flow(p.video, p.clips, device)))
    experiment = session.rounds(settings)
    for point in experiment.points:
        if point.name in checks and point.status == "ok":
            try:
                point.facts |= session.call(flow_error, p.video, checks[point.name], ERROR_CLIPS, device)
            except OutOfMemory:
                point.note = "Its flow error was not measured: the float32 reference ran out of memory."
    return experiment


EXPERIMENTS = {"stages": stages, "curve": curve, "split": split, "savings": savings}
