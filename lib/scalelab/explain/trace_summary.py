"""Sums up a trace: where a rank's time went.

`idle_pct`, `compute_pct` and `overlap_pct` follow Holistic Trace Analysis. They cover the time from the first GPU
activity to the last, and leave out the last profiler step, which is often cut, unless it is the only one.
"""

import re
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from scalelab.answers.harmless import printable
from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence
from scalelab.explain.trace import Event, Job, Trace

ON_GPU = "(?:kernel|(?:gpu_)?mem(?:cpy|set)|cuda_sync):"
# An event's category, by its "cat:name". The first that matches counts.
CATEGORIES = {
    f"{ON_GPU}[nr]ccl.*Kernel": "gpu communication",
    "kernel:(?!Memset|dma|.*(?:Memcpy|Sync))": "gpu compute",
    ON_GPU: "gpu other",
    "gpu_|python_function:": "",
    "(?:cuda_runtime|cuda_driver|runtime):": "launch",
    r"[^:]*:ProfilerStep#\d": "step",
    r"[^:]*:enumerate\(DataLoader\)": "loader",
    "[^:]*:nccl:": "nccl call",
    "[^:]*:(?:gloo|mpi):": "cpu communication",
    "(?:cpu_op|operator|):(?!c10d::|record_param)": "cpu compute",
}
STEP = r"ProfilerStep#(\d{1,12})"
Spans = np.ndarray  # rows of (start, end), in order and apart


def _category(cat: str | None, name: str | None) -> str:
    text = f"{(cat or '').lower()}:{name or ''}"
    return next((category for pattern, category in CATEGORIES.items() if re.match(pattern, text, re.DOTALL)), "")


def _spans(events: list[Event], window: tuple[float, float] = (-np.inf, np.inf)) -> Spans:
    starts_and_lengths = np.array([(event.ts, event.dur) for event in events], dtype=float).reshape(-1, 2)
    return _union(starts_and_lengths.cumsum(axis=1).clip(*window))


def _union(*parts: Spans) -> Spans:
    starts, ends = np.sort(np.concatenate(parts).T)  # sorted apart, they cover the same time
    joins = np.flatnonzero(starts[1:] <= ends[:-1])
    return np.c_[np.delete(starts, joins + 1), np.delete(ends, joins)]


def _length(spans: Spans) -> float:
    return float(np.diff(spans).sum())


def _beyond(spans: Spans, cover: Spans) -> float:
    """The time in `spans` that `cover` leaves bare."""
    return max(0.0, _length(_union(spans, cover)) - _length(cover))


def summarise(trace: Trace) -> Evidence:
    events: dict[str, list[Any]] = defaultdict(list)
    category = cache(_category)
    for event in trace.trace_events:
        if event.ph == "X":
            events[category(event.cat, event.name) if _is_timed(event) else "damaged"].append(event)
    events["gpu other"] = [each for each in events["gpu other"] if each.cat != "cuda_sync" or _on_a_stream(each)]
    gpu_kinds = ("gpu compute", "gpu communication", "gpu other")
    steps = sorted(events["step"], key=lambda event: event.ts)
    if len(steps) > 1:
        last_us = steps.pop().ts
        early = {event.args.correlation for event in events["launch"] if event.args and event.ts < last_us}
        for kind in gpu_kinds:  # a kernel belongs to the step that launched it
            events[kind] = [
                e for e in events[kind] if (e.args and e.args.correlation in early if early else e.ts < last_us)
            ]
    compute, communication, other = (_spans(events[kind]) for kind in gpu_kinds)
    on_gpu = len(compute) + len(communication) > 0
    extent = _spans(steps or [event for kind, each in events.items() if kind not in ("", "damaged") for event in each])
    whole_us = float(np.ptp(extent)) if len(extent) else 0
    if not whole_us:
        raise Unreadable("It is a trace, but holds no timed operation of torch.profiler.")
    window = extent.min(), extent.max()
    per_step = 1e-6 / max(1, len(steps))  # and from µs to s

    loader = _spans(events["loader"], window)
    idle_pct = None
    compute_pct = None
    overlap_pct = None
    if on_gpu:
        busy = _union(compute, communication, other)
        span_us = np.ptp(busy) or 1
        compute_us = _length(compute)
        waiting_us = _beyond(loader, busy)
        idle_pct = float(100 * max(0, 1 - _length(busy) / span_us))
        compute_pct = float(100 * compute_us / span_us)
        if _length(communication):
            overlap_pct = 100 * max(0.0, 1 - _beyond(communication, compute) / _length(communication))
        whole_us = float(np.ptp(_union(extent, busy)))
    else:  # operations inside the loader are part of loading
        compute = _spans(events["cpu compute"], window)
        communication = _spans(events["cpu communication"], window)
        compute_us = _beyond(compute, loader)
        waiting_us = _length(loader)
        compute = _union(compute, loader)
    shares = {"compute": compute_us, "communication": _beyond(communication, compute), "loader": waiting_us}
    shares = {name: 100 * each / whole_us for name, each in shares.items()}
    info = trace.distributed_info or Job()
    # The host's view of a GPU job, whose waits look like computing.
    blind = not on_gpu and (info.backend == "nccl" or events["nccl call"])
    facts = {
        "rank": info.rank,
        "world_size": info.world_size,
        "backend": info.backend and printable(info.backend, 40),
        "events_left_out": len(events["damaged"]),
        "device": "gpu" if on_gpu else "cpu",
        "steps": [int(number) for step in steps for number in re.findall(STEP, step.name or "")],
        "step_s": whole_us * per_step if steps else None,
        "idle_pct": idle_pct,
        "compute_pct": compute_pct,
        "overlap_pct": overlap_pct,
        "exposed_communication_pct": None if blind else shares["communication"],
        "loader_wait_pct": shares["loader"] if len(loader) else None,
    }
    details = {
        "shares": shares | {"other": max(0.0, 100 - sum(shares.values()))},
        "communication_s": _length(communication) * per_step,
        "whole_s": whole_us * per_step,
    }
    return Evidence(kind="trace", facts=facts, details=details)


def _is_timed(event: Event) -> bool:
    return event.ts is not None and event.dur is not None and abs(event.ts) < 1e19 and 0 <= event.dur < 1e15


def _on_a_stream(event: Event) -> bool:
    return bool(event.args and isinstance(event.args.stream, int) and 0 <= event.args.stream < 2**31)
