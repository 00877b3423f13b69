"""Inside a worker process: which kernels ran when, from torch.profiler."""

import json
import tempfile
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from scalelab.timing.runner import Runner
from scalelab.timing.setting import Setting

Kernel = tuple[int, float, float]  # stream, start_us, duration_us


def profiled_kernels(setting: Setting) -> list[Kernel]:
    runner = Runner(setting)
    runner.run(2)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        runner.run(3)
    runner.close()
    with tempfile.TemporaryDirectory(prefix="scalelab-") as folder:
        file = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(file))
        return read_kernels(file)


def read_kernels(path: Path) -> list[Kernel]:
    """In the order in which they started."""
    events = json.loads(path.read_text("utf-8", errors="replace"), strict=False)["traceEvents"]
    kernels = [(each["args"]["stream"], each["ts"], each["dur"]) for each in events if each.get("cat") == "kernel"]
    return sorted(kernels, key=lambda kernel: kernel[1])


def overlap(kernels: list[Kernel]) -> dict[str, float]:
    """The share of time with any kernel running, and how many ran at once during that time."""
    busy_us = 0.0
    first_us = kernels[0][1]
    reached = first_us
    for _, start_us, duration_us in kernels:
        busy_us += max(0.0, start_us + duration_us - max(start_us, reached))
        reached = max(reached, start_us + duration_us)
    total_us = sum(duration_us for *_, duration_us in kernels)
    return {"busy_pct": 100 * busy_us / (reached - first_us), "kernels_at_once": total_us / busy_us}


def window(kernels: list[Kernel], length_us: float) -> list[Kernel]:
    """What ran for `length_us` from the middle kernel's start. Streams and time count from 0."""
    streams = sorted({stream for stream, *_ in kernels})
    origin = kernels[len(kernels) // 2][1]
    return [
        (streams.index(stream), round(start_us - origin, 1), round(duration_us, 1))
        for stream, start_us, duration_us in kernels
        if -duration_us < start_us - origin < length_us
    ]
