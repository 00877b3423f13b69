"""Reads a torch.profiler trace's events."""

import json
import re
from typing import Any

import msgspec

from scalelab.explain.files import Unreadable

MOST_BYTES = 4 * 2**30  # a trace is held in memory whole
AN_OBJECT_OR_A_LIST = r'(?s)\s*(?:\{\s*(?=")(?:.{0,200}"schemaVersion"|.*?"traceEvents")|\[\s*\{.{0,65536}?"ph")'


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


def recognises(head: str) -> bool:
    return bool(re.match(AN_OBJECT_OR_A_LIST, head))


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
