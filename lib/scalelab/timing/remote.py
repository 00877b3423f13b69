"""The functions that `rounds` calls in worker processes, and what those keep between calls."""

import gc
import os
import time
from typing import Any

import torch
import torch.distributed as dist

from scalelab.results.format import Sample
from scalelab.timing import memory
from scalelab.timing.devices import worker_at
from scalelab.timing.rehearsed import rehearsed_group
from scalelab.timing.runner import Runner, explained
from scalelab.timing.setting import Setting
from scalelab.timing.training import train

NEVER = 10**9
_settings: dict[int, Setting] = {}
_runners: dict[int, Runner] = {}
_groups: dict[tuple[int, str], Any] = {}


def _rank() -> int:
    return int(os.environ["RANK"])


def _group(setting: Setting) -> Any:
    if setting.fabric:
        return rehearsed_group(setting.fabric, setting.workers, worker_at(setting.kind, 0).device)
    return _groups[setting.workers, setting.backend] if setting.processes else None


def _gpus(setting: Setting) -> list[int]:
    if setting.kind != "gpus":
        return [0] if setting.on_gpu else []
    return [_rank()] if setting.processes else list(range(setting.workers))


def install(settings: dict[int, Setting], processes: int, rendezvous: str) -> None:
    """Take an experiment's settings, and join its process groups. The rendezvous is a file, so no port listens."""
    _settings.update(settings)
    wanted = sorted({(each.workers, each.backend) for each in settings.values() if each.processes and not each.fabric})
    if any(each.processes for each in settings.values()):
        dist.init_process_group("gloo", store=dist.FileStore(rendezvous, processes), rank=_rank(), world_size=processes)
        for size, backend in wanted:
            _groups[size, backend] = dist.new_group(list(range(size)), backend=backend)


def prepare(index: int) -> dict[str, float]:
    """Build a setting and run two steps: the first sets libraries up, and in the second DDP rebuilds its buckets."""
    setting = _settings[index]
    start = time.perf_counter()
    peak = None
    if setting.on_gpu:
        torch.cuda.init()
        peak = memory.watch_gpus(_gpus(setting))
    with explained(setting):
        runner = Runner(setting, _rank(), _group(setting))
        _runners[index] = runner
        runner.run(1)
    facts = {"startup_s": time.perf_counter() - start}
    peak = peak or memory.watch_process(runner.job.model, runner.job.optimizer)
    facts["second_step_s"] = runner.run(1).elapsed_s
    if peak:
        facts["peak_bytes"] = peak()
    memory.release_large_caches(_gpus(setting))
    if setting.on_gpu:
        gc.collect()
    return facts


def block(index: int, steps: int, settle: int) -> tuple[Sample, float]:
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], NEVER)  # a full collection would walk every other setting, and charge it to this one
    timed = _runners[index].block(steps, settle)
    gc.set_threshold(*usual)
    memory.release_large_caches(_gpus(_settings[index]))
    return timed


def train_once(index: int, seed: int) -> Sample:
    return train(_settings[index], seed, _rank(), _group(_settings[index]))


def release() -> None:
    """Forget the experiment."""
    while _runners:
        _runners.popitem()[1].close()
    _settings.clear()
    _groups.clear()
    gc.collect()
    gc.freeze()  # what is left is modules
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if dist.is_initialized():
        dist.destroy_process_group()
