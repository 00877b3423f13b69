"""Stops a rank after a given number of backward passes, and carries out the coordinator's orders.

Backward passes are counted, not optimizer steps: DDP makes all ranks share that count, whereas AMP may skip a step on
one rank alone.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from scalelab.harness.connection import Connection, connect, tell
from scalelab.harness.inside import places, rank_info, switches
from scalelab.harness.inside.loaders import Loaders
from scalelab.harness.inside.source import module_of
from scalelab.harness.inside.tracer import Tracer
from scalelab.harness.inside.usage import UsageWatch
from scalelab.harness.inside.waste import WasteWatch
from scalelab.harness.inside.watch import Watch
from scalelab.harness.messages import Assignment, Block, BlockReport, Note, Question, Reply, Saving, Signal
from scalelab.sandbox.inside.patching import untraced, wrap, wrap_on_import
from scalelab.timing.clock import Clock

HEARTBEAT_S = 1.0
# Gloo's threads need the GIL to drop a collective's tensors. If Python is shutting down by then, the process aborts,
# and a script that has only come to its end looks like one that crashed.
PAUSE_AT_EXIT_S = 0.2
SAVERS = [("torch", "save"), ("safetensors", "serialize_file"), ("torch.distributed.checkpoint", "save")]


class Probe:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.loaders = Loaders(self.mark)
        self.watch = Watch(self.loaders)
        self.waste = WasteWatch()
        self.at_pass_end: list[Callable[[Any], None]] = []  # each gets the loss
        self.usage = UsageWatch(self)
        self.answers: dict[Question[Any], Callable[..., Any]] = {}
        self.connection: Connection | None = None
        self.device = torch.device("cpu")
        self.clock = Clock(None)
        self.ddp: weakref.WeakSet[Any] = weakref.WeakSet()
        self.data_parallel: list[list[int]] = []
        self.block = Block(1)
        self.report = BlockReport()
        self._tracer: Tracer | None = None
        self._timing = self.compiles = self._seen_backward = False
        self._timed_from = self._until = 1  # in backward passes
        self._switched = ExitStack()
        self._round: int | None = None
        self._depth = self._thread = 0
        self._heard_at = 0.0

    def attach(self) -> None:
        self._own_backward = wrap(torch.autograd, "backward", self._backward)
        self._update_hook = register_optimizer_step_post_hook(untraced(self._update))
        wrap(DataLoader, "__iter__", lambda _, loader: self.loaders.open(loader, self.watch.is_evaluating()))
        wrap(nn.Module, "eval", self._eval)
        wrap(nn.DataParallel, "__init__", self._new_data_parallel)
        wrap(nn.parallel.DistributedDataParallel, "__init__", self._new_ddp)
        wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", partial(switches.register_comm_hook, self))
        wrap(torch, "compile", self._compile)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        for module, function in SAVERS:
            wrap_on_import(module, function, self._save)
        self.waste.attach()
        self.watch.start()

    def _forked(self) -> None:
        if self._tracer:
            self._tracer.stop()
        self._inherited = self._tracer  # a forked process must not destroy its parent's CUDA events
        self._timing = False
        self.connection = self._tracer = None

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        caller = module_of(sys._getframe(1))
        if caller.partition(".")[0] != "torch" or caller == nn.Module.__module__:  # as with model.compile()
            tell(self.assignment.address, Note.COMPILES)
        self.compiles = True
        torch.autograd.backward = self._own_backward  # only from now on, since hiding from it costs time in each step
        wrap(torch.autograd, "backward", untraced(self._backward))
        return original(*args, **kwargs)

    def _new_ddp(self, original: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        places.note("ddp")
        if ddp.process_group.size() > 1:
            self.ddp.add(ddp)

    def _new_data_parallel(
        self, original: Any, parallel: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        original(parallel, module, device_ids and list(device_ids)[: self.assignment.request.limit], *args, **kwargs)
        self.data_parallel.append(parallel.device_ids)
        places.note("dataparallel")

    def _eval(self, original: Any, module: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.mark("evaluate")
        return original(module)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint may take long, and is no hang."""
        done = self.loaders.passes - self._timed_from
        if self.connection and done not in self.report.saved:
            places.note("checkpoint")
            self.report.saved.append(done)
            self.send(Saving(self.loaders.passes))
        return original(*args, **kwargs)

    def mark(self, phase: str) -> None:
        if self._timing and (threading.get_ident() == self._thread or self._depth):
            self.clock.mark(phase)
        if phase == "evaluate" and time.monotonic() > self._heard_at + HEARTBEAT_S:
            self._heard_at = time.monotonic()
            self.send(Signal.EVALUATING)

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        # Activation checkpointing runs backward passes inside one, and a CUDA graph records one without running it.
        if self._depth or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            original(tensors, *args, **kwargs)
            return
        loss = tensors[0] if isinstance(tensors, list | tuple) else tensors
        if not self._seen_backward:
            self._seen_backward = True
            self._update_hook.remove()
            self.device = getattr(loss, "device", self.device)
        if self.block.switches.timeline:  # each mark costs microseconds on a GPU
            self.mark("forward")
        self._depth += 1
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._depth -= 1
        self._after_backward(loss if isinstance(loss, torch.Tensor) else None)

    def _update(self, optimizer: Any, *_: Any) -> None:
        """Only a script that takes its gradients without backward() gets here."""
        self.device = optimizer.param_groups[0]["params"][0].device
        self._after_backward()

    def _after_backward(self, loss: Any = None) -> None:
        self.mark("backward-end")
        if self._tracer:
            self._tracer.end_pass()
        for listener in self.at_pass_end:
            listener(loss)
        self.loaders.passes += 1
        done = self.loaders.passes
        if self.loaders.watcher:
            self.watch.after_backward(list(self.ddp), loss)
        if done == self._until:
            self._finish() if self.connection else self._greet()
            self._obey()
        if done == self._timed_from:
            self._start_timing()
        if self.block.switches.sync_every:
            for ddp in self.ddp:
                ddp.require_backward_grad_sync = (self._until - done - 1) % self.block.switches.sync_every == 0

    def _start_timing(self) -> None:
        self.clock.marks.clear()
        self.clock.mark("start")
        self._timing = True
        self.loaders.full = False  # an epoch that starts in a block starts cold
        for epoch in self.loaders.training():
            epoch.source.rewind(new_round=self.block.round != self._round)
        self._round = self.block.round
        if self.block.switches.lines:
            self._tracer = Tracer(self.clock.stream, self.compiles)
            self._tracer.start()

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize(self.device)

    def send(self, message: object) -> None:
        if self.connection:
            self.connection.send(message)

    def receive(self) -> Any:
        # If the coordinator has gone, leave before the script can save anything in a `finally`.
        return (self.connection and self.connection.receive()) or os._exit(1)

    def _greet(self) -> None:
        self._thread = threading.get_ident()
        self.clock = Clock(torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None)
        info = rank_info.describe(self.assignment, self.device, self.data_parallel, bool(self.ddp))
        self.connection = connect(self.assignment.address, info)
        atexit.register(time.sleep, PAUSE_AT_EXIT_S)

    def _finish(self) -> None:
        report = self.report
        self.synchronize()
        if self._tracer:
            self._tracer.stop()
            report.traced = self._tracer.report(self.watch.input_lines)
            self._tracer = None
        report.spans = self.clock.spans()
        self._timing = False
        self._switched.close()
        report.loaders_are_ahead = self.loaders.are_ahead()
        if not self.block.goes_on:
            self.loaders.rest()
        if self.loaders.watcher:
            report.updates = self.watch.progress()
        source = self.watch.main_source()
        report.batches_in_epoch = source.batches_in_epoch if source else None
        self.send(Reply(report))

    def _obey(self) -> None:
        """Answer questions until the order comes to run on."""
        while not isinstance(order := self.receive(), Block):
            question, details = order
            self.send(Reply(self.answers[question](*details)))
        self.block = order
        self.report = BlockReport()
        self._timed_from = self.loaders.passes + order.untimed
        self._until = self._timed_from + order.passes
        switches.throw(self, self._switched)
        if order.switches.looks_at:
            self.usage.look(order.switches.looks_at, self._switched)
