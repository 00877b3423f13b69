"""What this machine has. Nothing here names the machine or its user."""

import itertools
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from scalelab.errors import BadInput
from scalelab.results.format import Gpu, Machine, WorkerKind

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _cgroup_numbers(*choices: str) -> Iterator[list[int]]:
    """What each choice of files holds, in this process's cgroups and their parents, where it sets a limit."""
    folders = {CGROUPS, CGROUPS / "cpu", CGROUPS / "memory"}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            folders |= {CGROUPS / controllers / part for part in (own, *own.parents)}
    for folder, files in itertools.product(folders, choices):
        with suppress(OSError, ValueError):  # no such file, or "max"
            yield [int(word) for file in files.split() for word in (folder / file).read_text().split()]


def cgroup_quota() -> float | None:
    """The tightest CPU quota, in cores."""
    quotas = _cgroup_numbers("cpu.max", "cpu.cfs_quota_us cpu.cfs_period_us")
    return min((quota / period for quota, period in quotas if quota > 0), default=None)


def usable_cores() -> int:
    cores = len(allowed_cpus())
    return max(1, min(cores, int(cgroup_quota() or cores)))


def usable_memory_bytes() -> int:
    limits = _cgroup_numbers("memory.max", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *itertools.chain(*limits)])


def gpu_count() -> int:
    import torch  # here, because what draws a stored result has no torch

    if torch.cuda.is_available():
        torch.cuda.init()  # until then torch counts with NVML, which sees GPUs where MIG offers one instance
    return torch.cuda.device_count() if torch.cuda.is_initialized() else 0


def describe_machine(device: str = "auto") -> Machine:
    """The machine as a run on `device` ("auto", "cpu" or "cuda") may use it."""
    import torch

    count = gpu_count() if device != "cpu" else 0
    if device == "cuda" and not count:
        raise BadInput("device is cuda, but torch sees no CUDA GPU on this machine.")
    gpus = [
        Gpu(name=gpu.name, memory_bytes=gpu.total_memory, multiprocessors=gpu.multi_processor_count)
        for gpu in map(torch.cuda.get_device_properties, range(count))
    ]
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        cpu=_cpu_name(),
        cores=usable_cores(),
        memory_bytes=usable_memory_bytes(),
        gpus=gpus,
        python=platform.python_version(),
        torch=str(torch.__version__),
    )


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return platform.processor() or platform.machine()


def worker_kind(machine: Machine, workers: int) -> WorkerKind:
    """The best that this machine offers for `workers` workers."""
    gpus = len(machine.gpus)
    if not gpus:
        return "cores" if workers <= machine.cores else "shared-cores"
    if 1 < gpus < workers:
        raise BadInput(f"{workers} workers were asked for, but this machine has {gpus} GPUs.")
    return "gpus" if workers <= gpus else "shared-gpu"


def worker_counts(machine: Machine, most: int) -> list[int]:
    """1, 2, 4 and so on, up to `most` or to the separate GPUs or cores that there are."""
    available = most if len(machine.gpus) == 1 else len(machine.gpus) or machine.cores
    return [2**power for power in range(max(2, min(most, available)).bit_length())]
