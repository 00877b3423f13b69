"""How full a GPU is, whoever fills it."""

from contextlib import suppress

import pynvml

from scalelab.timing.machine import gpu_count
from scalelab.timing.telemetry import gpu_uuids, watch_gpus


def gpu_memory(index: int) -> tuple[int, int]:
    """The bytes in use on a GPU, and its size. Without NVML or that GPU, both are 0."""
    with watch_gpus(gpu_uuids(gpu_count())[index:]) as watch, suppress(pynvml.NVMLError, IndexError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(watch.handles[0])
        return memory.used, memory.total
    return 0, 0
