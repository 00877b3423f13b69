"""Peak memory, inside a worker process."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

# Cached blocks above this share of a GPU go back to the driver after a block, so that other settings fit.
CACHE_SHARE = 0.25


def watch_gpus(devices: list[int]) -> Callable[[], int]:
    """Returns a function that gives the most that torch has since allocated on any one of the GPUs."""
    for device in devices:  # cuBLAS keeps a workspace for each pass, which only the first setting would be charged
        ones = torch.ones(8, 8, device=device, requires_grad=True)
        torch.nn.functional.linear(ones, ones, ones[0]).sum().backward()
        del ones
    before = [torch.cuda.memory_allocated(device) for device in devices]
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    return lambda: max(torch.cuda.max_memory_allocated(d) - held for d, held in zip(devices, before, strict=True))


def _held_bytes(model: torch.nn.Module, optimizer: Any) -> int:
    """This rank's part of the weights, frozen ones too, and of the optimizer's state."""
    states = optimizer.state.values() if optimizer else []
    held = [*model.parameters(), *(each for own in states for each in own.values() if torch.is_tensor(each))]
    return sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in held)


def watch_process(model: torch.nn.Module, optimizer: Any) -> Callable[[], int] | None:
    """Returns a function that gives what these two hold, plus the most that resident memory has since grown.

    It needs Linux with glibc.
    """
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    before = psutil.Process().memory_info().rss - _held_bytes(model, optimizer)

    def growth() -> int:
        peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return max(0, int(peak_kib) * 1024 - before)

    return growth


def gpu_used_bytes() -> int:
    """What all processes hold of the first GPU, once this one has a context there and has run a matrix product."""
    ones = torch.ones(8, 8, device="cuda")
    ones.mm(ones).sum().item()
    free, total = torch.cuda.mem_get_info()
    return total - free


def release_large_caches(devices: list[int]) -> None:
    for device in devices:
        if torch.cuda.memory_reserved(device) > CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory:
            torch.cuda.empty_cache()
