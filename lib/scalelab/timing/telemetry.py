"""Watches from the calling process, where it costs the workers nothing: GPU utilisation and other programs' load."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import pynvml

from scalelab.timing.machine import allowed_cpus

POLL_S = 0.05
# NVML averages over a window of about 0.2 s on current GPUs, and publishes it a window later. Older ones take 1 s.
NVML_LAG_S = 0.4
SLOWEST_NVML_S = 1.2
IDLE_PCT = 3


class GpuWatch:
    """NVML's utilisation over time, averaged over the first GPUs. Without NVML it has no readings."""

    def __init__(self, handles: list[Any]) -> None:
        self.handles = handles
        self.readings: list[tuple[float, list[int]]] = []

    def read(self) -> list[int]:
        try:
            return [pynvml.nvmlDeviceGetUtilizationRates(handle).gpu for handle in self.handles]
        except pynvml.NVMLError:  # MIG instances and some virtual GPUs do not report it
            return []

    def trace(self, started: float, elapsed_s: float, gpus: int) -> list[tuple[float, float]]:
        """The readings that describe a block alone. A short block has none."""
        within = [
            (round(at - started, 3), statistics.fmean(values[:gpus]))
            for at, values in self.readings
            if values and NVML_LAG_S <= at - started <= elapsed_s
        ]
        return within if len(within) >= 3 else []

    def others_pct(self) -> float | None:
        """Utilisation while our workers rest, once our own last work has left NVML's window."""
        deadline = time.monotonic() + SLOWEST_NVML_S
        while (values := self.read()) and max(values) > IDLE_PCT and time.monotonic() < deadline:
            time.sleep(POLL_S)
        return max(values, default=None)


def gpu_uuids(count: int) -> list[str]:
    """Of the first GPUs. NVML is asked by UUID, because its numbering ignores CUDA_VISIBLE_DEVICES."""
    import torch

    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]


@contextmanager
def watch_gpus(uuids: list[str]) -> Iterator[GpuWatch]:
    handles = []
    if uuids:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids]
    watch = GpuWatch(handles)
    done = threading.Event()

    def poll() -> None:
        while handles and not done.wait(POLL_S):
            watch.readings.append((time.time(), watch.read()))

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield watch
    finally:
        done.set()
        thread.join()
        if handles:
            pynvml.nvmlShutdown()


def busy_cpu_s() -> dict[int, float]:
    """For each of our cores, a counter of the time that it gave to anyone, a hypervisor's other guests included."""
    cores = psutil.cpu_times(percpu=True)
    uses = ("user", "nice", "system", "steal")
    return {at: sum(getattr(cores[at], use, 0.0) for use in uses) for at in allowed_cpus() if at < len(cores)}


def with_descendants(pids: list[int]) -> Iterator[psutil.Process]:
    """Of those that still run."""
    for pid in pids:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            yield from [root, *root.children(recursive=True)]


def own_cpu_s(worker_pids: list[int]) -> float:
    """A counter of the time that this process, its workers and their children have had."""
    own_s = float(sum(psutil.Process().cpu_times()[:4]))  # with the children that have ended
    for process in with_descendants(worker_pids):
        with suppress(psutil.Error):
            own_s += sum(process.cpu_times()[:4])
    return own_s


def others_cpu_s(worker_pids: list[int]) -> float:
    return sum(busy_cpu_s().values()) - own_cpu_s(worker_pids)
