"""Measures a list of settings: finds each its place on this machine, times them, and takes what else they ask for."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from scalelab.errors import BadInput, RunFailed
from scalelab.results.format import Experiment, Machine, Point
from scalelab.results.nccl import telling_lines
from scalelab.results.points import traits
from scalelab.results.privacy import scrub
from scalelab.timing import mps, network, timeline
from scalelab.timing.devices import partition_size
from scalelab.timing.machine import allowed_cpus
from scalelab.timing.pool import OutOfMemory, Placement, Pool, Unavailable, WorkerEnv, worker_pool
from scalelab.timing.rounds import run_rounds
from scalelab.timing.setting import Setting

TIMELINE_US = 500


def measure(
    given: list[Any], machine: Machine, title: str, rounds: int, block_s: float, timeout_s: float
) -> Experiment:
    if not given or not all(isinstance(each, Setting) for each in given):
        raise BadInput(f"{title} must yield one or more Settings, and nothing else.")
    settings = [each.on(machine) for each in given]
    [(twin, count)] = Counter(frozenset(traits(each.as_point()).items()) for each in settings).most_common(1)
    if count > 1:
        raise BadInput(f"{count} settings called “{dict(twin)['name']}” look alike. Give each its own name or tags.")
    with worker_pool() as pool:
        wanted = [each for each in settings if not each.skip]
        facts = {"allowed_cores": len(allowed_cpus())} if len(allowed_cpus()) > machine.cores else {}
        if any(each.kind == "partitions" for each in wanted):
            facts["partition_sms"] = pool.call(partition_size, timeout_s=timeout_s)[0]
        no_mps = _no_mps(pool, timeout_s) if any(each.mps for each in wanted) else ""
        settings = [_placed(each, pool, no_mps, facts.get("partition_sms", 0)) for each in settings]
        experiment = run_rounds(settings, title, rounds, block_s, timeout_s)
        experiment.facts |= facts
        for setting, point in zip(settings, experiment.points, strict=True):
            if point.status == "ok":
                _add_extras(setting, point, pool.at(setting.env), timeout_s)
        if any(each.env and (each.backend == "nccl" or each.cudnn_benchmark) for each in settings):  # idle on the GPU
            pool.close_envs()
    return experiment


def _lacks(pool: Pool, env: WorkerEnv) -> str:
    """Open an environment. Returns why this machine cannot, or nothing."""
    try:
        pool.at(env)
    except Unavailable as reason:
        return scrub(str(reason))
    return ""


def _no_mps(pool: Pool, timeout_s: float) -> str:
    if reason := _lacks(pool, mps.private_mps):
        return reason
    try:
        [joined] = pool.at(mps.private_mps).call(mps.joined_mps, timeout_s=timeout_s)
    except RunFailed as failure:
        return f"A worker could not use MPS: {scrub(str(failure).splitlines()[-1])}"
    return "" if joined else "No MPS server answered the workers."


def _benchmarking() -> AbstractContextManager[Placement]:
    """Workers apart. A process keeps the kernel that cuDNN first chose for a shape, in whichever mode it chose."""
    return nullcontext(lambda rank: ([], {}))


def _placed(setting: Setting, pool: Pool, no_mps: str, partition_sms: int) -> Setting:
    if setting.skip:
        return setting
    if setting.kind == "partitions" and not (partition_sms and setting.workers <= 2 and not setting.processes):
        return setting.replace(skip="This needs a GPU that splits in two partitions, which one process drives.")
    if setting.link_mbit_s:
        if why := "You asked for it." if setting.emulate_link else _lacks(pool, network.linked_namespaces):
            return setting.replace(emulate_link=True, tags=setting.tags | {"emulated": why})
        return setting.replace(env=network.linked_namespaces)
    if setting.cudnn_benchmark and setting.on_gpu:
        return setting.replace(env=_benchmarking)
    if setting.mps:
        return setting.replace(env=mps.private_mps, skip=no_mps)
    return setting.replace(env=mps.without_mps) if setting.mps is False and setting.on_gpu else setting


def _add_extras(setting: Setting, point: Point, pool: Pool, timeout_s: float) -> None:
    if setting.backend == "nccl" and setting.env and pool.log(0).exists():
        point.log = [scrub(line) for line in telling_lines(pool.log(0).read_text(errors="replace"))]
    try:
        if setting.facts:
            point.facts |= pool.call(setting.facts, timeout_s=timeout_s)[0]
    except OutOfMemory:
        point.note = "It was timed, but its further facts ran out of memory."
    try:
        if setting.timeline and (kernels := pool.call(timeline.profiled_kernels, setting, timeout_s=timeout_s)[0]):
            point.facts |= timeline.overlap(kernels)
            point.kernels = timeline.window(kernels, TIMELINE_US)
    except RunFailed as failure:  # some clusters forbid profiling
        point.note = f"The profiler failed: {scrub(str(failure).splitlines()[-1])}"
