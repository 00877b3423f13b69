"""Steps in which several models share one device, for the gpu-sharing study."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from scalelab.strategies.job import Job, Step
from scalelab.strategies.many import methods as lanes
from scalelab.workloads.workload import Batch, Workload

LR, MOMENTUM = 0.01, 0.9
NARROW_SHAPE, NARROW_LAUNCHES = (16, 200_000), 20


def many_models(
    job: Job, workloads: list[Workload], batch: int, steps: int, method: str, threaded: bool = False
) -> Step:
    """One call takes `steps` steps of every model. Where each worker is a process, it takes its own model only."""
    device = job.workers[0].device
    inputs, targets = job.workers[0].take(workloads[0].data().tensors)
    plan = lanes.Plan(inputs, targets, batch, momentum=MOMENTUM)
    seeds = range(len(workloads)) if job.group is None else [dist.get_rank()]
    members = [lanes.Member(lanes.seeded(workloads[seed].model, seed, device), seed, LR) for seed in seeds]
    if method == "streams":
        own = [lanes.on_own_stream(lane) for lane in lanes.METHODS["in turn"](members, plan)]
    else:
        own = lanes.METHODS[method](members, plan)
    advances = [lanes.advancing(lane, plan, steps) for lane in own]
    threads = [job.cleanup.enter_context(ThreadPoolExecutor(1)) for _ in own] if threaded else []

    def step(_: Batch) -> None:
        if threaded:
            for future in [thread.submit(advance, steps) for thread, advance in zip(threads, advances, strict=True)]:
                future.result()
        else:
            for advance in advances:
                advance(steps)
        lanes.join(own)

    return step


def narrow_kernel(job: Job, streams: int = 0) -> Step:
    """A running sum along a few long rows: a kernel that takes long, yet occupies only a multiprocessor or two.

    With `streams`, the same is launched on each of that many streams instead of on the default one.
    """
    home, device = torch.cuda.current_stream(), job.workers[0].device
    work = [
        (stream, torch.rand(NARROW_SHAPE, device=device), torch.empty(NARROW_SHAPE, device=device))
        for stream in [torch.cuda.Stream() for _ in range(streams)] or [home]
    ]
    home.synchronize()

    def step(_: Batch) -> None:
        for stream, rows, sums in work:
            with torch.cuda.stream(stream):
                for _launch in range(NARROW_LAUNCHES):
                    torch.cumsum(rows, 1, out=sums)
        for stream, *_tensors in work:
            home.wait_stream(stream)

    return step
