"""Measures settings side by side: in rounds, each in a new random order, so that drift hits all of them alike."""

import math
import re
import statistics
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from scalelab.errors import RunFailed
from scalelab.results.format import Experiment, Point, Sample, Status
from scalelab.results.privacy import scrub
from scalelab.results.run import progress
from scalelab.timing import remote, telemetry
from scalelab.timing.environments import WorkerEnv
from scalelab.timing.pool import OutOfMemory, Pool, TimedOut, worker_pool
from scalelab.timing.schedule import in_rounds
from scalelab.timing.setting import Setting

SHORT_STEP_S = 0.05  # on a CPU, only a step below this is slowed by caches that other settings left cold
STILL_FALLING = 0.8  # of the estimate before
BATCHES_PER_LOADER = 4  # loader workers deliver in bursts, so a block holds a whole number of those, and several
NO_COMPILER = re.compile(
    r"No working C\+\+ compiler|Failed to find C compiler|find a working triton|too old to be supp"
)


def run_rounds(settings: list[Setting], title: str, rounds: int, block_s: float, timeout_s: float = 300) -> Experiment:
    """Time a block of about `block_s` of every setting, or train it once, in each of `rounds` rounds."""
    entries = [_Entry(index, setting, setting.as_point()) for index, setting in enumerate(settings)]
    gpus = max((s.real_workers if s.kind == "gpus" else 1 for s in settings if s.on_gpu and not s.skip), default=0)
    with (
        worker_pool() as pool,
        telemetry.watch_gpus(telemetry.gpu_uuids(gpus)) as gpu_watch,
        progress(title, len(settings) * (rounds + 1)) as bar,
    ):
        turns = _Rounds(pool, entries, gpu_watch, block_s, timeout_s)

        def measure(order: list[_Entry], number: int | None) -> None:
            for entry in order:
                turns.attempt(entry, number)
                bar.update()

        other_gpu_pct = [gpu_watch.others_pct()]
        # One that crawls may be killed with its workers, and should cost no other setting its warm-up.
        measure(sorted(entries, key=lambda entry: not entry.setting.budget_s), None)
        others_before_s = telemetry.others_cpu_s(pool.pids())
        timing_start = time.monotonic()
        list(islice(in_rounds([entries], measure), rounds))
        others_s = telemetry.others_cpu_s(pool.pids()) - others_before_s
        timed_s = time.monotonic() - timing_start
        other_gpu_pct.append(gpu_watch.others_pct())
        turns.release()
    return Experiment(
        points=[entry.point for entry in entries],
        # The kernel counts in hundredths of a second, which says nothing about a shorter run.
        other_cpu_cores=max(0.0, others_s / timed_s) if timed_s > 0.5 else None,
        other_gpu_pct=max((pct for pct in other_gpu_pct if pct is not None), default=None),
    )


@dataclass
class _Entry:
    """A setting, and how far its measuring has come."""

    index: int  # by which the workers know it
    setting: Setting
    point: Point
    step_s: float = 0  # known while it is warm in the present workers
    spent_s: float = 0

    def give_up(self, status: Status, note: str) -> None:
        self.point.status = status
        self.point.note = note
        self.point.samples = []

    def stop_at_budget(self) -> None:
        self.spent_s = math.inf
        self.point.note = f"Stopped at its time limit of {self.setting.budget_s:g} s."
        if len(self.point.samples) < 2:
            self.point.status = "timeout"


@dataclass
class _Rounds:
    """The settings of one experiment in a pool, whose workers may have to be replaced on the way."""

    pool: Pool
    entries: list[_Entry]
    gpu_watch: telemetry.GpuWatch
    block_s: float
    timeout_s: float
    installed: dict[WorkerEnv | None, int] = field(default_factory=dict)  # how many workers of each have the settings

    def attempt(self, entry: _Entry, number: int | None) -> None:
        """Warm a setting up if it is cold, then measure round `number`. No memory or time left marks its point."""
        setting = entry.setting
        point = entry.point
        if point.status != "ok" or any(run.reached is False for run in point.samples):  # it can get no average now
            return
        if setting.budget_s and entry.spent_s >= setting.budget_s:
            entry.stop_at_budget()
            return
        try:
            if setting.env not in self.installed:
                self._install(setting.env)
            if not entry.step_s:
                self._warm_up(entry)
            if number is not None:
                point.samples.append(self._measure(entry, number))
        except RunFailed as failure:
            self.installed.pop(setting.env, None)
            if isinstance(failure, OutOfMemory):
                entry.give_up("out-of-memory", scrub(str(failure)))
            elif setting.kind == "partitions" and "CUDNN_STATUS" in str(failure):  # it picks kernels for the whole GPU
                entry.give_up("skipped", "cuDNN cannot run these sizes on a partition.")
            elif NO_COMPILER.search(str(failure)):
                entry.give_up("skipped", "torch.compile found no compiler to use here.")
            elif isinstance(failure, TimedOut) and setting.budget_s:
                entry.stop_at_budget()
            else:
                where = f"{setting.name}, {setting.workers} worker(s), global batch {setting.global_batch}"
                raise RunFailed(f"While measuring {where}: {failure}") from None

    def _install(self, env: WorkerEnv | None) -> None:
        """Hand the settings to workers in which none of them is warm yet."""
        own = {}
        for entry in self.entries:
            if entry.setting.env is env and not entry.setting.skip:
                own[entry.index] = entry.setting
                entry.step_s = 0
        pool = self.pool.at(env)
        processes = max(each.process_count for each in own.values())
        rendezvous = str(pool.folder / uuid.uuid4().hex)
        pool.call(remote.install, own, processes, rendezvous, processes=processes, timeout_s=self.timeout_s)
        self.installed[env] = processes

    def _call(self, function: Callable[..., Any], entry: _Entry, *args: Any) -> list[Any]:
        setting = entry.setting
        start = time.monotonic()
        timeout_s = setting.budget_s or self.timeout_s
        replies = self.pool.at(setting.env).call(
            function, entry.index, *args, processes=setting.process_count, timeout_s=timeout_s
        )
        entry.spent_s += time.monotonic() - start
        return replies

    def _warm_up(self, entry: _Entry) -> None:
        replies = self._call(remote.prepare, entry)
        facts = {name: max(reply[name] for reply in replies) for name in replies[0]}
        step_s = facts.pop("second_step_s")
        entry.point.facts |= facts
        before_s = math.inf
        for _ in range(2):  # early steps are slow, so the first estimate of a block's length needs correcting
            if step_s < min(self.block_s, STILL_FALLING * before_s) and not entry.setting.trains:
                before_s = step_s
                steps = math.ceil(min(self.block_s, SHORT_STEP_S) / step_s)
                step_s = self._call(remote.block, entry, steps, 0)[0][0].step_s
        entry.step_s = step_s

    def _measure(self, entry: _Entry, number: int) -> Sample:
        setting = entry.setting
        if setting.trains:
            runs = self._call(remote.train_once, entry, number)
            return runs[0].model_copy(update={"round": number, "elapsed_s": max(run.elapsed_s for run in runs)})
        steps = max(1, round(self.block_s / entry.step_s))
        loaders = setting.loader_workers
        if loaders:
            steps = loaders * max(BATCHES_PER_LOADER, round(steps / loaders))
        # On a GPU the untimed step also refills the allocator's cache.
        replies = self._call(remote.block, entry, steps, int(setting.on_gpu or entry.step_s < SHORT_STEP_S))
        sample, started = replies[0]
        sample.round = number
        sample.elapsed_s = max(each.elapsed_s for each, _ in replies)
        sample.cpu_cores = sum(each.cpu_cores for each, _ in replies)
        trace = self.gpu_watch.trace(started, sample.elapsed_s, setting.real_workers)
        if setting.on_gpu and trace:
            sample.gpu_utilization_pct = statistics.fmean(pct for _, pct in trace)
            sample.trace = trace if setting.trace else []
        return sample

    def release(self) -> None:
        for env, processes in self.installed.items():
            with suppress(RunFailed):  # the samples are in, and the pool has ended its workers
                self.pool.at(env).call(remote.release, processes=processes, timeout_s=30)
