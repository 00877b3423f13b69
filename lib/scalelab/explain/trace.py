"""Reads a torch.profiler trace's events."""

import io
import json
import math
from typing import Any

import msgspec

from scalelab.explain.files import CHUNK_BYTES, Unreadable

MOST_BYTES = 4 * 2**30  # a trace is held in memory whole
START = r'(?s)\s*(?:\{\s*(?=")(?:.{0,200}"schemaVersion"|.*?"traceEvents")|\[\s*\{.{0,65536}?"ph")'


class Args(msgspec.Struct, gc=False, frozen=True):
    stream: int | str = -1
    correlation: int | str = ""


class Event(msgspec.Struct, gc=False):
    """Only these fields are decoded, which is most of why a trace reads quickly."""

    name: str = ""
    cat: str = ""
    ph: str = ""
    ts: float = math.nan
    dur: float = math.nan
    args: Args = Args()


class DistributedInfo(msgspec.Struct, frozen=True):
    rank: int | None = None
    world_size: int | None = None
    backend: str | None = None


class Trace(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: DistributedInfo = DistributedInfo()


def _decode(data: bytes | bytearray) -> Trace | list[Event]:
    kind: Any = Trace | list[Event]
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if isinstance(error, msgspec.ValidationError) or "truncated" in str(error):
            raise
    # The profiler writes names unescaped, and NaN.
    return msgspec.convert(json.loads(data.decode(errors="replace"), strict=False), kind, strict=False)


def read(stream: io.BufferedReader, encoding: str) -> Trace:
    data = bytearray(stream.read(3).removeprefix(b"\xef\xbb\xbf"))
    while chunk := stream.read(CHUNK_BYTES):
        data += chunk
        if len(data) > MOST_BYTES:
            raise Unreadable(f"It is a trace of more than the limit of {MOST_BYTES >> 30} GiB. Profile fewer steps.")
    try:
        trace = _decode(data.decode(encoding).encode() if encoding == "utf_16" else data)
    except RecursionError:
        raise Unreadable("Its JSON is nested too deeply: the limit is about 1,000 levels.") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise Unreadable(f"It is a trace, but damaged or cut short: {error!s:.200}.") from None
    return trace if isinstance(trace, Trace) else Trace(trace)
