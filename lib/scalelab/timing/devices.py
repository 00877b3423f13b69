"""Turns a kind of worker into devices and streams, inside a worker process."""

from functools import cache
from typing import Any

import torch

from scalelab.results.format import CPU_KINDS, WorkerKind
from scalelab.strategies.job import Worker

PARTITIONS = 2
SM_GRANULE = 8  # Hopper hands out multiprocessors in eights, and that suits earlier GPUs too


@cache
def worker_at(kind: WorkerKind, index: int) -> Worker:
    if kind in CPU_KINDS:
        return Worker(torch.device("cpu"))
    device = torch.device("cuda", index if kind == "gpus" else 0)
    if kind == "partitions":
        return Worker(device, _partitions()[1][index])
    own_stream = kind == "shared-gpu" and index > 0
    return Worker(device, torch.cuda.Stream(device) if own_stream else torch.cuda.default_stream(device))


def partition_size() -> int:
    """The multiprocessors in each partition, or 0 where the GPU or its driver cannot be partitioned."""
    try:
        return _partitions()[0]
    except (ImportError, AttributeError, RuntimeError):
        return 0


@cache
def _partitions() -> tuple[int, list[Any]]:
    """Streams on disjoint sets of the first GPU's multiprocessors.

    The green contexts must come from one split. Two from torch's own GreenContext.create land on the same SMs.
    """
    from cuda.bindings import driver

    def checked(status: Any, *values: Any) -> Any:
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"The CUDA driver cannot partition this GPU: {status!r}")
        return values[0] if len(values) == 1 else values

    torch.zeros(1, device="cuda:0")  # creates the primary context, whose memory the partitions share
    device = checked(*driver.cuDeviceGet(0))
    whole = checked(*driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    for size in range(whole.sm.smCount // PARTITIONS // SM_GRANULE * SM_GRANULE, 0, -SM_GRANULE):
        groups, count, _ = checked(*driver.cuDevSmResourceSplitByCount(PARTITIONS, whole, 0, size))
        if count >= PARTITIONS:
            break
    else:
        raise RuntimeError("This GPU has too few multiprocessors to partition.")
    streams = []
    for group in groups[:PARTITIONS]:
        description = checked(*driver.cuDevResourceGenerateDesc([group], 1))
        flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = checked(*driver.cuGreenCtxCreate(description, device, flags))
        stream = checked(*driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
        streams.append(torch.cuda.ExternalStream(int(stream), device="cuda:0"))
    return groups[0].sm.smCount, streams
