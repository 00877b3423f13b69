"""Sums up a trace: where a rank's time went.

`idle_pct`, `compute_pct` and `overlap_pct` follow Holistic Trace Analysis. They cover the time from the first GPU
activity to the last, and leave out the last profiler step, which is often cut, unless it is the only one.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import chain

import numpy as np

from scalelab.answers.harmless import printable
from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence
from scalelab.explain.trace import Event, Trace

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
NO_STREAM = (-1, 2**32 - 1)
GPU_KINDS = ("gpu compute", "gpu communication", "gpu other")
Spans = np.ndarray  # rows of (start, end), in order and apart


def _category(cat: str, name: str) -> str:
    text = f"{cat.lower()}:{name}"
    return next((category for pattern, category in CATEGORIES.items() if re.match(pattern, text, re.DOTALL)), "")


def _spans(events: Iterable[Event], window: tuple[float, float] = (-np.inf, np.inf)) -> Spans:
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


def _by_category(trace: Trace) -> dict[str, list[Event]]:
    """A wait for the GPU counts as its activity only if it is on a stream."""
    events = defaultdict(list)
    category = cache(_category)
    for event in trace.trace_events:
        if event.ph == "X" and (event.cat != "cuda_sync" or event.args.stream not in NO_STREAM):
            is_timed = abs(event.ts) < 1e19 and 0 <= event.dur < 1e15
            events[category(event.cat, event.name) if is_timed else "damaged"].append(event)
    events.pop("", None)
    return events


def summarise(trace: Trace) -> Evidence:
    events = _by_category(trace)
    damaged = events.pop("damaged", [])
    steps = sorted(events["step"], key=lambda event: event.ts)
    if len(steps) > 1:
        last_us = steps.pop().ts
        early = {event.args.correlation for event in events["launch"] if event.ts < last_us}
        for kind in GPU_KINDS:  # a kernel belongs to the step that launched it
            events[kind] = [
                each for each in events[kind] if (each.args.correlation in early if early else each.ts < last_us)
            ]
    extent = _spans(steps or chain(*events.values()))
    if not _length(extent):
        raise Unreadable("It is a trace, but holds no timed operation of torch.profiler.")
    window = extent.min(), extent.max()
    loader = _spans(events["loader"], window)
    compute, communication, other = (_spans(events[kind]) for kind in GPU_KINDS)
    on_gpu = compute.size + communication.size
    gpu_pct = dict.fromkeys(["idle_pct", "compute_pct", "overlap_pct"])
    if on_gpu:
        busy = _union(compute, communication, other)
        span_us = float(np.ptp(busy)) or 1
        compute_us = _length(compute)
        waiting_us = _beyond(loader, busy)
        gpu_pct["idle_pct"] = 100 * max(0.0, 1 - _length(busy) / span_us)
        gpu_pct["compute_pct"] = 100 * compute_us / span_us
        if _length(communication):
            gpu_pct["overlap_pct"] = 100 * max(0.0, 1 - _beyond(communication, compute) / _length(communication))
        extent = _union(extent, busy)
    else:  # operations inside the loader are part of loading
        compute = _spans(events["cpu compute"] + events["loader"], window)
        communication = _spans(events["cpu communication"], window)
        compute_us = _beyond(compute, loader)
        waiting_us = _length(loader)
    whole_us = float(np.ptp(extent))
    spent_us = {"compute": compute_us, "communication": _beyond(communication, compute), "loader": waiting_us}
    shares = {name: 100 * each / whole_us for name, each in spent_us.items()}
    shares["other"] = max(0.0, 100 - sum(shares.values()))
    per_step = 1e-6 / max(1, len(steps))  # and from µs to s
    info = trace.distributed_info
    # The host's view of a GPU job, whose waits look like computing.
    is_blind = not on_gpu and (info.backend == "nccl" or events["nccl call"])
    facts = {
        "rank": info.rank,
        "world_size": info.world_size,
        "backend": info.backend and printable(info.backend, 40),
        "events_left_out": len(damaged),
        "device": "gpu" if on_gpu else "cpu",
        "steps": [int(number) for step in steps for number in re.findall(STEP, step.name)],
        "step_s": whole_us * per_step if steps else None,
        **gpu_pct,
        "exposed_communication_pct": None if is_blind else shares["communication"],
        "loader_wait_pct": shares["loader"] if loader.size else None,
    }
    details = {"shares": shares, "communication_s": _length(communication) * per_step, "whole_s": whole_us * per_step}
    return Evidence(kind="trace", facts=facts, details=details)
