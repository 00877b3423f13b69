"""Measures a list of settings: finds each its place on this machine, times them, and takes what else they ask for."""

from typing import Any

from scalelab.errors import BadInput, RunFailed
from scalelab.links.link import Fabric, over_tcp
from scalelab.results.format import Experiment, Machine, Point
from scalelab.results.nccl import telling_lines
from scalelab.results.points import traits
from scalelab.results.privacy import scrub
from scalelab.timing import mps, network, timeline
from scalelab.timing.devices import partition_size
from scalelab.timing.environments import Unavailable, with_variables
from scalelab.timing.machine import allowed_cpus
from scalelab.timing.pool import OutOfMemory, Pool, worker_pool
from scalelab.timing.rounds import run_rounds
from scalelab.timing.setting import Setting

TIMELINE_US = 500


def measure(
    given: list[Any], machine: Machine, title: str, rounds: int, block_s: float, timeout_s: float
) -> Experiment:
    if not given or not all(isinstance(each, Setting) for each in given):
        raise BadInput(f"{title} must yield one or more Settings, and nothing else.")
    settings = [each.on(machine) for each in given]
    looks = [traits(each.as_point()) for each in settings]
    for look in looks:
        if looks.count(look) > 1:
            raise BadInput(f"Several settings called “{look['name']}” look alike. Give each its own name or tags.")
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


def _last_line(failure: RunFailed) -> str:
    return scrub(str(failure).splitlines()[-1])


def _no_mps(pool: Pool, timeout_s: float) -> str:
    try:
        [joined] = pool.at(mps.private_mps).call(mps.joined_mps, timeout_s=timeout_s)
    except Unavailable as reason:
        return scrub(str(reason))
    except RunFailed as failure:
        return f"A worker could not use MPS: {_last_line(failure)}"
    return "" if joined else "No MPS server answered the workers."


# Workers apart. A process keeps the kernel that cuDNN first chose for a shape, in whichever mode it chose.
_BENCHMARKING = with_variables(lambda rank: {})


def _limited(setting: Setting, pool: Pool) -> Setting:
    """Over a real limited link where the machine allows one, and else over a rehearsed one."""
    why = "You asked for it."
    if not setting.emulate_link:
        try:
            pool.at(network.linked_namespaces).begin(setting.workers)  # they start while other settings warm up
            return setting.replace(env=network.linked_namespaces)
        except Unavailable as reason:
            why = scrub(str(reason))
    if setting.trains:
        return setting.replace(skip=f"Training needs a real limited link. {why}")
    return setting.replace(fabric=Fabric(over_tcp(setting.link_mbit_s)), tags=setting.tags | {"emulated": why})


def _placed(setting: Setting, pool: Pool, no_mps: str, partition_sms: int) -> Setting:
    if setting.skip:
        return setting
    if setting.kind == "partitions" and not (partition_sms and setting.workers <= 2 and not setting.processes):
        return setting.replace(skip="This needs a GPU that splits in two partitions, which one process drives.")
    if setting.link_mbit_s:
        return _limited(setting, pool)
    if setting.cudnn_benchmark and setting.on_gpu:
        return setting.replace(env=_BENCHMARKING)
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
        kernels = setting.timeline and pool.call(timeline.profiled_kernels, setting, timeout_s=timeout_s)[0]
        if kernels:
            point.facts |= timeline.overlap(kernels)
            point.kernels = timeline.window(kernels, TIMELINE_US)
    except RunFailed as failure:  # some clusters forbid profiling
        point.note = f"The profiler failed: {_last_line(failure)}"
