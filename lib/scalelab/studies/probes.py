"""Searches and probes that are no list of settings. An experiment's cell calls them by name."""

import math
from typing import Any

from scalelab.errors import RunFailed
from scalelab.links import link
from scalelab.results.format import Experiment, Point, WorkerKind
from scalelab.results.points import maybe, step_s, to_target
from scalelab.results.privacy import scrub
from scalelab.results.run import progress
from scalelab.studies.study import Study
from scalelab.timing import network
from scalelab.timing.machine import worker_kind
from scalelab.timing.pool import OutOfMemory, WorkerEnv, worker_pool
from scalelab.timing.setting import Setting
from scalelab.workloads.recipe import Workload, self_contained

__all__ = ["all_reduces", "gpu_processes", "gradient_bytes", "learning_rates", "link_rates", "two_workers"]
# Of the best rate so far, at the first batch and at later ones. The likeliest go first, as they cut the others short.
FIRST_FACTORS = [1, 0.5, 2, 0.25, 4]
LATER_FACTORS = [2, 4, 1, 8, 0.5, 16]
TUNING_SEEDS = [1000, 1001]  # not those of the runs that are reported, or "tuned" would win by luck
STEP_LIMIT = 2  # a larger batch that takes this many times a smaller one's steps has missed the target


def _call(study: Study, function: Any, *args: Any, env: WorkerEnv | None = None, count: int = 1) -> Any:
    """In worker processes, so that the notebook never holds a CUDA context."""
    with worker_pool() as pool:
        return pool.at(env).call(function, *args, processes=count, timeout_s=study.result.parameters["timeout_s"])[0]


def _furthest(point: Point) -> float:
    """How near its runs came to the target. A loss that is missing has diverged."""
    return max((run.accuracy or -(run.loss or math.inf) for run in point.samples), default=-math.inf)


def learning_rates(study: Study, one: Setting, batches: list[int]) -> Experiment:
    """Try rates a factor of two apart at each batch. Unless `one` has a target, a short pilot run sets it."""
    from scalelab.timing.training import pilot, try_rates

    short = one.vary(batch=batches[0], max_steps=one.max_steps // 3, loader_workers=0, data_on_device=True)
    points: list[Point] = []
    limits = [one.max_steps]
    with progress(f"{study.result.study}: learning rates", len(batches) + 1) as bar:
        lr, target = _call(study, pilot, short.on(study.machine), TUNING_SEEDS[0])
        bar.update()
        for batch in batches:
            rates = [lr * factor for factor in (LATER_FACTORS if points else FIRST_FACTORS)]
            trial = one.vary("trial", batch=batch, max_steps=limits[-1], **target).on(study.machine)
            tried = [trial.replace(lr=rate).as_point() for rate in rates]
            try:
                for point, runs in zip(tried, _call(study, try_rates, trial, rates, TUNING_SEEDS), strict=True):
                    point.samples = runs
            except OutOfMemory as failure:
                tried = [tried[0].model_copy(update={"status": "out-of-memory", "note": scrub(str(failure))})]
            finished = [each for each in tried if maybe(to_target, each)]
            if finished:
                best = min(finished, key=lambda point: sum(run.steps for run in point.samples))
                limits.append(min(limits[-1], STEP_LIMIT * max(run.steps for run in best.samples)))
            else:
                best = max(tried, key=_furthest)
            best.name = "best"
            lr = float(best.tags["lr"])
            points += tried
            bar.update()
    return Experiment(points=points, facts=target | {"step_limit": limits[:2][-1]})


def gradient_bytes(study: Study, net: Workload) -> int:
    """The size of one all-reduce, which is also recorded."""
    from scalelab.workloads.faults import MODEL, expecting

    def count() -> int:
        with expecting(MODEL):
            return sum(each.nbytes for each in net.model().parameters() if each.requires_grad)

    size = _call(study, count)
    study.record(grad_bytes=size)
    return size


def all_reduces(study: Study, message_bytes: int) -> list[Setting]:
    """One all-reduce between two processes over each transport that this machine offers, and the same with none."""
    from scalelab.strategies.collectives import all_reduce

    size: dict[str, Any] = {"message_bytes": message_bytes, "tags": {"message_bytes": message_bytes}}
    alone = Setting("no transport", self_contained("all-reduce"), all_reduce, batch=1, phases=False, **size)
    gloo = alone.vary("Gloo, loopback TCP", workers=2, processes=True, backend="gloo")
    settings = [gloo]
    if study.machine.gpus:
        settings.append(gloo.vary("NCCL, sockets", backend="nccl", env=network.nccl_sockets))
    if len(study.machine.gpus) > 1:  # on one GPU NCCL refuses two ranks of the same host, and only those can use these
        settings.append(gloo.vary("NCCL, without P2P", backend="nccl", env=network.nccl_shared_memory))
        settings.append(gloo.vary("NCCL, its own choice", backend="nccl", env=network.nccl_default))
    return [*settings, alone]


def link_rates(study: Study, one: Setting, apart: Setting, given: list[float] | None = None) -> list[float]:
    """Rates on both sides of the break-even, from a pilot run of one worker and of two that make no all-reduce."""
    from scalelab.timing.experiment import measure

    grad_bytes = gradient_bytes(study, one.workload)
    per_step = apart.options.get("micro_batches", 1)
    if given:
        return given
    limits = [study.result.parameters[name] for name in ("block_s", "timeout_s")]
    pilot = measure([one, apart], study.machine, f"{study.result.study}: pilot", 2, *limits)
    one_s, two_s = (maybe(step_s, point) for point in pilot.points)
    if not (one_s and two_s):
        raise RunFailed("The pilot run ran out of memory. Choose a smaller model or worker_batch.")
    middle = link.break_even_mbit_s(max(one_s.value - two_s.value, one_s.value / 4), per_step, grad_bytes)
    return sorted({max(1.0, float(f"{middle * factor:.2g}")) for factor in (0.4, 1, 3)})


def two_workers(study: Study) -> WorkerKind:
    """The best two workers here: separate GPUs, or two partitions of the one GPU, or whatever there is."""
    from scalelab.timing.devices import partition_size

    kind = worker_kind(study.machine, 2)
    return "partitions" if kind == "shared-gpu" and _call(study, partition_size) else kind


def gpu_processes(study: Study, count: int) -> None:
    """Record what each of `count` processes holds of the GPU before it has a model."""
    from scalelab.timing import memory, mps

    if study.machine.gpus:
        before, _, after = (_call(study, memory.gpu_used_bytes, env=mps.without_mps, count=n) for n in (1, count, 1))
        study.record(process_bytes=max(0, after - before) / (count - 1))
