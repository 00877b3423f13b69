"""Times a step by line of the user's source. On a GPU each line ends in a CUDA event, so it gets the GPU's time.

Library code is charged to the user's line that called it. What that code was doing gives the line its kind: "input",
"forward", "backward", "optimizer", "exchange", or "other" for all that is none of these.
"""

import math
import re
import sys
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from scalelab.harness.inside import places, source
from scalelab.harness.inside.tensors import arrays
from scalelab.harness.messages import LineKey, Traced
from scalelab.harness.setup import Place
from scalelab.sandbox.inside.patching import untraced
from scalelab.timing.clock import Clock

# A line that is shorter on the host has launched nothing, and shares a mark with the next: a mark costs more.
SHORTEST_S = 4e-6
LONGEST_UNMARKED_S = 2e-4
SHORTEST_SLEEP_S = 1e-3
ASLEEP_SHARE = 0.15  # of a line's time, in which its thread ran. On a busy machine, one that computes gets more
# Library functions, as "module:function", by their kind and the setting that they are charged to under a trainer.
ROLES = {
    ("input", "loader"): [r"scalelab\..*\.loaders:(__next__|open)", r"accelerate\.data_loader:__iter__"],
    ("forward", ""): [r"torch\.nn\.modules\.module:_call_impl"],
    ("backward", ""): [r"torch\._tensor:backward", r"torch\.autograd:(backward|grad)"],
    ("optimizer", "optimizer"): [
        r"torch\.(optim\.\w+|nn\.modules\.module):(step|zero_grad|wrapper)",
        r"torch\.amp\.grad_scaler:(step|unscale_|update)",
        r"deepspeed\.runtime\.engine:step",
    ],
    ("optimizer", "clipping"): [r"torch\.nn\.utils\.clip_grad:clip_grad_\w+"],
    ("exchange", ""): [
        r"torch\.distributed\.distributed_c10d:\w*(reduce|gather|scatter|broadcast|barrier|all_to_all|send|recv)\w*",
        r"torch\.distributed\.fsdp\..*:_?(wait_for_)?unshard",
        r"torch\.nn\.parallel\.distributed:_sync_buffers",
    ],
    ("other", ""): [r".*lightning\..*:closure"],  # Lightning runs the whole step inside the optimizer's
    ("other", "callback"): [
        r".*lightning\..*callbacks\..*:on_\w+",
        r"transformers\.(trainer_callback|integr.*):on_\w+",
    ],
    ("other", "checkpoint"): [r"transformers\.trainer:_save_checkpoint"],
    ("other", "logging"): [r"transformers\.trainer:log", r".*lightning\..*logger_connector:log_metrics"],
}
PATTERNS = {role: re.compile("|".join(patterns)) for role, patterns in ROLES.items()}
sequence_number = torch._C._autograd._get_sequence_nr  # rises with each operation that autograd records


class Context(NamedTuple):
    callers: tuple[Place, ...]  # the user's lines that lead here, the outermost first
    file: str
    kind: str
    topic: str  # the setting or callback whose library code is running
    inherited: bool  # the user's functions that it calls are of the same kind


class Tracer:
    def __init__(self, stream: Any, compiles: bool) -> None:
        self.clock = Clock(stream)
        self.loop = places.driver()
        file, self.line = places.spawned_at() or ("", 0)
        self.at = Context((), file, "other", "", False)
        self._ticked = self._marked = self._asked = 0.0
        self.passes = self.events = self.collective_bytes = 0
        self.elements: dict[int, int] = {}  # in the model's input, by backward pass
        self._outer: list[tuple[Context, int]] = []
        # Each is kept once: many new objects bring on a full garbage collection, which a line would pay for.
        self._moments: dict[Any, Any] = {}
        self._events_by_mark: list[int] = []
        self._asleep_by_mark: list[float] = []
        self._worked_s = 0.0
        self._roles: dict[int, tuple[Any, Any]] = {}
        self._on_call = untraced(self._call) if compiles else self._call
        self._on_line = untraced(self._line) if compiles else self._line

    def start(self) -> None:
        for frame in reversed(source.running()):
            role = self._role(frame)
            if role and self._enter(frame, role):
                frame.f_trace = self._on_line
        self._before = sys.gettrace()
        self._recorded = sequence_number()
        self._mark()
        sys.settrace(self._on_call)

    def stop(self) -> None:
        sys.settrace(self._before)
        for frame in source.running():
            if frame.f_trace is self._on_line:
                frame.f_trace = None

    def end_pass(self) -> None:
        sys.settrace(None)
        self._mark()
        self.passes += 1
        sys.settrace(self._on_call)

    def _role(self, frame: FrameType) -> Any:
        """The file of a user's function, the key in ROLES of a library's, or None."""
        name = f"{source.module_of(frame)}:{frame.f_code.co_name}"
        role = source.own_file(frame) or next((each for each in PATTERNS if PATTERNS[each].fullmatch(name)), None)
        self._roles[id(frame.f_code)] = role, frame.f_code  # kept, so that its id stays its own
        return role

    def _enter(self, frame: FrameType, role: Any) -> bool:
        at = self.at
        if isinstance(role, str):
            callers = (*at.callers, (at.file, self.line)) if at.file else ()
            kind = at.kind if at.inherited else "forward" if frame.f_code.co_name == "forward" else "other"
            if at.kind == "optimizer" and frame.f_code.co_name in ("step", "zero_grad"):
                kind = "optimizer"
            self._outer.append((at, self.line))
            self.at = Context(callers, role, kind, "", kind != "other")
            self.line = frame.f_lineno
        else:
            kind, topic = role
            with suppress(Exception):  # it would be raised in the script
                self._measure(frame, kind)
            if topic == "callback":
                topic = type(frame.f_locals.get("self")).__name__.removeprefix("CallbackHandler")
            if (kind, topic) == (at.kind, at.topic) or (at.kind in ("input", "backward") and kind != "exchange"):
                return False
            self._outer.append((at, self.line))
            self.at = Context(at.callers, at.file, kind, topic, kind in ("input", "backward"))
            frame.f_trace_lines = False
        return True

    def _measure(self, frame: FrameType, kind: str) -> None:
        """The size of the model's input, and of what goes into a collective."""
        if kind == "forward" and self.passes not in self.elements and self.at.kind != "input":
            given = frame.f_locals.get("args"), frame.f_locals.get("kwargs")
            self.elements[self.passes] = sum(math.prod(each.shape) for each in arrays(given, 4))
        if kind == "exchange" and self.at.kind != kind:
            self.collective_bytes += sum(each.nbytes for each in arrays(list(frame.f_locals.values()), 2))

    def _call(self, frame: FrameType, *_: Any) -> Any:
        self.events += 1
        known = self._roles.get(id(frame.f_code))
        role = known[0] if known else self._role(frame)
        if not role:
            return None
        self._tick()
        return self._on_line if self._enter(frame, role) else None

    def _line(self, frame: FrameType, event: str, _: Any) -> Any:
        self.events += 1
        self._tick()
        if event == "line":
            self.line = frame.f_lineno
        elif event == "return":
            self.at, self.line = self._outer.pop()
        return self._on_line

    def _tick(self) -> None:
        now = time.perf_counter()
        if now - self._ticked > SHORTEST_S or now - self._marked > LONGEST_UNMARKED_S:
            self._mark()
        else:
            self._ticked = now

    def _mark(self) -> None:
        recorded = sequence_number()
        moment = (self.passes, self.at, self.line, recorded != self._recorded)
        self.clock.mark(self._moments.setdefault(moment, moment))
        self._events_by_mark.append(self.events)
        self._recorded = recorded
        self.events = 0
        now = time.perf_counter()
        asleep_s = 0.0
        if now - self._asked > SHORTEST_SLEEP_S:  # asking is a system call
            worked_s = time.thread_time()
            is_asleep = worked_s - self._worked_s < ASLEEP_SHARE * (now - self._marked)
            asleep_s = (now - self._marked) * is_asleep
            self._worked_s = worked_s
            self._asked = now
        self._asleep_by_mark.append(asleep_s)
        self._marked = self._ticked = now

    def report(self, input_lines: set[Place]) -> Traced:
        totals: dict[Any, Any] = defaultdict(lambda: np.zeros(3))
        marks = zip(self.clock.spans(), self._events_by_mark[1:], self._asleep_by_mark[1:], strict=True)
        for (moment, seconds), events, asleep_s in marks:
            totals[moment] += seconds, events, min(seconds, asleep_s)
        self.clock = Clock(None)  # frees its CUDA events now, before a loader's worker can be forked with them

        @cache
        def key_of(at: Context, line: int, builds_graph: bool) -> LineKey:
            stack = list(dict.fromkeys([*at.callers, (at.file, line)]))
            kind = at.kind
            if kind == "other" and builds_graph:
                kind = "forward"
            elif kind == "other" and not input_lines.isdisjoint(stack):
                return tuple(stack), "input", "prepare"
            if stack[-1] != self.loop:
                return tuple(stack), kind, "call" if at.topic == "loader" else ""
            setting = places.of_trainer(at.topic, self.loop) if at.topic else None
            return (*stack[:-1], setting or stack[-1]), kind, at.topic or "trainer"

        costs: Any = [(done, key_of(*at), *sums.tolist()) for (done, *at), sums in totals.items() if done < self.passes]
        return Traced(costs, [self.elements.get(done, 0) for done in range(self.passes)], self.collective_bytes)
