"""gpu-sharing: many models on one GPU."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from scalelab.errors import RunFailed
from scalelab.explain import trace
from scalelab.results import arguments as types
from scalelab.results.format import Experiment, Machine, WorkerKind
from scalelab.results.privacy import scrub
from scalelab.strategies import sharing
from scalelab.strategies.job import Job, Step
from scalelab.strategies.many.methods import STEPS_PER_GRAPH
from scalelab.strategies.many.train import train_many
from scalelab.studies.parameters import Common
from scalelab.studies.session import Session
from scalelab.timing import memory, mps
from scalelab.timing.machine import worker_kind
from scalelab.timing.setting import Setting
from scalelab.timing.telemetry import mig_enabled
from scalelab.timing.timeline import profiled_kernels
from scalelab.workloads import vision
from scalelab.workloads.models import classifier
from scalelab.workloads.workload import Workload, self_contained


class Way(NamedTuple):
    method: str = "in turn"  # of strategies.sharing.many_models
    threaded: bool = False
    processes: bool = False
    under_mps: bool = False
    stacks: bool = False  # so the models must be alike
    needs_gpu: bool = False

    @property
    def one_thread(self) -> bool:
        return not (self.threaded or self.processes)


WAYS = {
    "in turn": Way(),
    "threads": Way(threaded=True),
    "threads with streams": Way("streams", threaded=True, needs_gpu=True),
    "processes": Way(processes=True),
    "processes under MPS": Way(processes=True, under_mps=True, needs_gpu=True),
    "graphs on streams": Way("graphs on streams", needs_gpu=True),
    "vmap": Way("vmap", stacks=True),
    "vmap in a graph": Way("vmap in a graph", stacks=True, needs_gpu=True),
}
NEEDS_GPU = "This needs a GPU."
TIMELINE_US = 500


class Parameters(Common):
    models: Annotated[types.Count, Field(ge=2)]
    model_counts: types.Counts
    width: types.Count = 256
    batch: types.Count = 64
    large_width: types.Count
    large_batch: types.Count
    pair_batch: Annotated[types.Count, Field(ge=2)]  # BatchNorm needs two
    call_steps: types.Count


def defaults(profile: str, machine: Machine) -> dict[str, Any]:
    if machine.gpus:
        # Each model has two processes, with and without MPS, and each of those holds about 0.7 GiB of the card.
        fitting = min(machine.gpus[0].memory_bytes // 2**31, machine.memory_bytes // 2**32)
        quick: dict[str, Any] = {
            "rounds": 5,
            "block_s": 0.15,
            "models": min(10, max(2, fitting)),
            "model_counts": [3, 100],
        }
        quick |= {"large_width": 4096, "large_batch": 1024, "pair_batch": 32, "call_steps": 5000}
    else:  # a process takes over half a gigabyte, so there is one for each core and no more
        quick = {"rounds": 10, "block_s": 0.05, "models": min(10, max(2, machine.cores)), "model_counts": [10]}
        quick |= {"large_width": 1024, "large_batch": 256, "pair_batch": 8, "call_steps": 200}
    smoke: dict[str, Any] = {
        "rounds": 2,
        "block_s": 0.01,
        "models": 2,
        "model_counts": [2],
        "large_width": 512,
        "large_batch": 64,
    }
    smoke |= {"pair_batch": 2, "call_steps": 16}
    return quick | {"smoke": smoke, "quick": {}, "full": {} if machine.gpus else {"rounds": 24}}[profile]


@lru_cache(1)  # a probe that fails costs a worker
def _no_mps(session: Session) -> str:
    """Why MPS cannot be measured here, or nothing."""
    if reason := NEEDS_GPU if not session.machine.gpus else session.lacks(mps.private_mps):
        return reason
    try:
        return "" if session.call(mps.joined_mps, site=mps.private_mps) else "No MPS server answered the workers."
    except RunFailed as failure:
        return f"A worker could not use MPS: {scrub(str(failure).splitlines()[-1])}"


def _way(session: Session, name: str, workloads: list[Workload], batch: int, steps: int) -> Setting:
    """A step of the setting is `steps` steps of every model."""
    count, machine, way = len(workloads), session.machine, WAYS[name]
    strategy = partial(
        sharing.many_models, workloads=workloads, batch=batch, steps=steps, method=way.method, threaded=way.threaded
    )
    kind: WorkerKind = "shared-gpu" if machine.gpus else worker_kind(machine, count)
    workload = self_contained(" and ".join(dict.fromkeys(each.name for each in workloads)))
    setting = Setting(
        name, workload, strategy, count * batch * steps, kind, count if way.processes else 1, way.processes
    )
    setting = replace(setting, tags={"models": count, "batch": batch, "model_steps": count * steps})
    if machine.gpus and way.under_mps:
        return replace(setting, site=mps.private_mps, skip=_no_mps(session))
    if machine.gpus:
        return replace(setting, site=mps.without_mps)
    # The CPU stands in for one device, so the ways with one thread of Python get the cores that the others use.
    return replace(setting, threads=min(count, machine.cores) if way.one_thread else 1, skip=NEEDS_GPU * way.needs_gpu)


def _small(p: Parameters) -> Workload:
    return classifier("mlp", p.data, width=p.width, depth=2)


def many(p: Parameters, session: Session) -> Experiment:
    """Small MLPs in every way, against their number. Past `models`, only the ways that need no thread for each."""
    facts = {}
    if session.machine.gpus:
        used = partial(session.call, memory.gpu_used_bytes, site=mps.without_mps)
        with_one = used()
        used(processes=p.models)
        facts = {
            "process_bytes": max(0, used() - with_one) / (p.models - 1),
            "mig": {True: 1, False: 0, None: -1}[mig_enabled()],
        }
    settings = [
        _way(session, name, [_small(p)] * count, p.batch, STEPS_PER_GRAPH)
        for name, way in WAYS.items()
        for count in sorted({1, p.models, *p.model_counts})
        # On a GPU, a hundred models in turn would take longer than all the rest together.
        if count <= p.models or (way.one_thread and not (name == "in turn" and session.machine.gpus))
    ]
    return session.rounds(settings).model_copy(update={"facts": facts})


def large(p: Parameters, session: Session) -> Experiment:
    """The same ways, with MLPs so wide and batches so large that one alone should fill the device."""
    workloads = [classifier("mlp", p.data, width=p.large_width, depth=2)] * min(p.models, 4)
    steps = 4 if session.machine.gpus else 1
    return session.rounds([_way(session, way, workloads, p.large_batch, steps) for way in WAYS])


def pair(p: Parameters, session: Session) -> Experiment:
    """MobileNet beside ResNet-18. They cannot be stacked, so vmap is left out."""
    workloads = [classifier(name, p.data) for name in ("mobilenet", "resnet18")]
    steps = 4 if session.machine.gpus else 1
    settings = [_way(session, name, workloads, p.pair_batch, steps) for name, way in WAYS.items() if not way.stacks]
    return session.rounds([replace(each, skip=each.skip or vision.lacking("This")) for each in settings])


def narrow(p: Parameters, session: Session) -> Experiment:
    """One long, narrow kernel in each process, with and without MPS."""
    alone = Setting("one process", self_contained("cumsum"), sharing.narrow_kernel, 1, "shared-gpu", 1, True)
    alone = replace(alone, site=mps.without_mps, skip="" if session.machine.gpus else NEEDS_GPU)
    apart = replace(alone, name="processes", workers=p.models, global_batch=p.models)
    served = replace(apart, name="processes under MPS", site=mps.private_mps, skip=_no_mps(session))
    settings = [
        alone,
        apart,
        served,
        replace(served, name="under MPS, a stream each", strategy=partial(sharing.narrow_kernel, streams=1)),
        replace(
            alone,
            name="streams in one process",
            strategy=partial(sharing.narrow_kernel, streams=p.models),
            global_batch=p.models,
        ),
    ]
    return session.utilization_rounds(settings)


def whole_calls(job: Job, workload: Workload, **arguments: Any) -> Step:
    """A step is one whole call of train_many, with all of its set-up."""

    def step(_: Any) -> None:
        if note := train_many(workload.model, workload.data(), device=job.workers[0].device, **arguments).note:
            raise RunFailed(note)

    return step


def function(p: Parameters, session: Session) -> Experiment:
    """scalelab.train_many from call to return, against the steady pace of the usual ways."""
    usual = [_way(session, way, [_small(p)] * p.models, p.batch, STEPS_PER_GRAPH) for way in ("in turn", "processes")]
    arguments: dict[str, Any] = {
        "steps": p.call_steps,
        "lr": [sharing.LR] * p.models,
        "batch": p.batch,
        "momentum": sharing.MOMENTUM,
    }
    model_steps = p.models * p.call_steps
    call = replace(usual[0], name="train_many", strategy=partial(whole_calls, workload=_small(p), **arguments))
    call = replace(call, global_batch=model_steps * p.batch, tags=call.tags | {"model_steps": model_steps})
    return session.rounds([*usual, call], block_s=3 * p.block_s)


def timeline(p: Parameters, session: Session) -> Experiment:
    """NVML's utilisation without the profiler, then the kernels themselves with it."""
    ways = ("in turn", "threads with streams", "graphs on streams", "vmap in a graph")
    settings = [_way(session, way, [_small(p)] * p.models, p.batch, STEPS_PER_GRAPH) for way in ways]
    if not session.machine.gpus:
        return Experiment(points=[replace(setting, skip=NEEDS_GPU).as_point() for setting in settings])
    experiment = session.utilization_rounds(settings)
    for setting, point in zip(settings, experiment.points, strict=True):
        try:
            kernels = session.call(profiled_kernels, setting, 3, site=setting.site) if point.status == "ok" else []
        except RunFailed as failure:  # some clusters forbid profiling
            kernels, point.note = [], f"The profiler failed: {scrub(str(failure).splitlines()[-1])}"
        if kernels:
            point.facts, point.kernels = point.facts | trace.overlap(kernels), trace.window(kernels, TIMELINE_US)
    return experiment.model_copy(update={"facts": {"timeline_us": TIMELINE_US}})


# The timeline comes last, because the profiler can leave a process slower.
EXPERIMENTS = {"many": many, "large": large, "pair": pair, "narrow": narrow, "function": function, "timeline": timeline}
