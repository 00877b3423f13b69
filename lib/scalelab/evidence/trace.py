"""Reads a torch.profiler trace's events, and of those the GPU's kernels."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from scalelab.evidence.files import Unreadable

MOST_BYTES = 4 * 2**30  # a trace is held in memory whole


class Args(msgspec.Struct, gc=False):
    stream: int | str | None = None
    correlation: int | str | None = None


class Event(msgspec.Struct, gc=False):
    """Only these fields are decoded, which is most of why a trace reads quickly."""

    name: str | None = ""
    cat: str | None = ""
    ph: str | None = ""
    ts: float | None = None
    dur: float | None = None
    args: Args | None = None


class Job(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    backend: str | None = None


class Trace(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: Job | None = None


class Kernel(NamedTuple):
    stream: int
    start_us: float
    duration_us: float


def recognises(head: str) -> bool:
    if re.match(r"\s*\{\s*\"", head):
        return '"traceEvents"' in head or '"schemaVersion"' in head[:200]
    return bool(re.match(r"\s*\[\s*\{", head)) and '"ph"' in head[: 2**16]


def decode(data: bytes | bytearray) -> Trace:
    kind: Any = Trace | list[Event]
    try:
        try:
            found = msgspec.json.decode(data, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or "truncated" in str(error):
                raise
            # The profiler writes names unescaped, and NaN.
            found = msgspec.convert(json.loads(data.decode(errors="replace"), strict=False), kind, strict=False)
    except RecursionError:
        raise Unreadable("Its JSON is nested too deeply: the limit is about 1,000 levels.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise Unreadable(f"It is a trace, but damaged or cut short: {str(error)[:200]}.") from None
    return found if isinstance(found, Trace) else Trace(found)


def read_kernels(path: Path) -> list[Kernel]:
    """In the order in which they started."""
    kernels = [
        Kernel(int(event.args.stream or 0), event.ts, event.dur)
        for event in decode(path.read_bytes()).trace_events
        if (event.cat or "").lower() == "kernel" and event.args and event.ts is not None and event.dur is not None
    ]
    return sorted(kernels, key=lambda kernel: kernel.start_us)


def overlap(kernels: list[Kernel]) -> dict[str, float]:
    """The share of time with any kernel running, and how many ran at once during that time."""
    busy_us, reached = 0.0, kernels[0].start_us
    for _, start_us, duration_us in kernels:
        busy_us += max(0.0, start_us + duration_us - max(start_us, reached))
        reached = max(reached, start_us + duration_us)
    return {
        "busy_pct": 100 * busy_us / (reached - kernels[0].start_us),
        "kernels_at_once": sum(kernel.duration_us for kernel in kernels) / busy_us,
    }


def window(kernels: list[Kernel], length_us: float) -> list[tuple[int, float, float]]:
    """What ran for `length_us` from the middle kernel's start. Streams and time count from 0."""
    streams, origin = sorted({kernel.stream for kernel in kernels}), kernels[len(kernels) // 2].start_us
    return [
        (streams.index(stream), round(start_us - origin, 1), round(duration_us, 1))
        for stream, start_us, duration_us in kernels
        if -duration_us < start_us - origin < length_us
    ]
