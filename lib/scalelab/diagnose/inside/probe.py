"""Stops a rank after a given number of backward passes, and carries out the coordinator's orders.

Backward passes are counted, not optimizer steps: DDP makes all ranks share that count, whereas AMP may skip a step on
one rank alone.
"""

import atexit
import functools
import os
import platform
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from scalelab.diagnose.inside import guards, nccl, places, replicas
from scalelab.diagnose.inside.loaders import Loaders
from scalelab.diagnose.inside.patching import untraced, wrap
from scalelab.diagnose.inside.takeover import TAKEN
from scalelab.diagnose.inside.tracer import Tracer
from scalelab.diagnose.inside.waste import Waste
from scalelab.diagnose.inside.watch import Watch
from scalelab.diagnose.wire import Message, Wire, connect
from scalelab.timing.clock import Clock

HEARTBEAT_S = 1.0
# As a lack of memory or a lock can show, also through a launcher. Any other error is the script's own decision.
MAY_BE_CROWDING = (RuntimeError, OSError, MemoryError, subprocess.SubprocessError)
SAVERS = [("torch", "save"), ("safetensors", "serialize_file"), ("torch.distributed.checkpoint", "save")]


def _is_own_worker() -> bool:
    """Whether the script itself has started this process."""
    return bool(sys.modules["multiprocessing"].parent_process())


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


class Probe:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.loaders = Loaders(self.mark)
        self.watch = Watch(self.loaders)
        self.waste = Waste()
        self.tracer: Tracer | None = None
        self.wire: Wire | None = None
        self.device, self.clock = torch.device("cpu"), Clock(None)
        self.ddp: weakref.WeakSet[Any] = weakref.WeakSet()
        self.data_parallel: list[list[int]] = []
        self.order: Message = {}
        self.reply: Message = {}
        self.answers: dict[str, Callable[[], Any]] = {"waste": self.waste.report, "places": places.report}
        self.answers["dataset"] = self.watch.dataset_fingerprints
        self.timing = False
        self.timed_from = self.until = 1  # in backward passes
        self._switches, self._meetings = ExitStack(), count()
        self._nccl: Any = None
        self._compiles, self._round = False, None
        self._depth, self._seen_backward, self._heard_at, self.thread = 0, False, 0.0, 0

    def attach(self) -> None:
        self._own_backward = wrap(torch.autograd, "backward", self._backward)
        self._update_hook = register_optimizer_step_post_hook(untraced(self._update))
        wrap(DataLoader, "__iter__", lambda _, loader: self.loaders.open(loader, self.watch.is_evaluating()))
        wrap(nn.Module, "eval", self._eval)
        wrap(nn.DataParallel, "__init__", self._new_data_parallel)
        wrap(nn.parallel.DistributedDataParallel, "__init__", self._new_ddp)
        wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", self._new_comm_hook)
        wrap(torch, "compile", self._compile)
        if dist.is_available() and self.settings["one_machine"]:
            wrap(dist.distributed_c10d, "rendezvous", self._rendezvous)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        for module, function in SAVERS:
            guards.guard(module, function, self._save)
        atexit.register(self._note_error)
        self.waste.attach()
        self.watch.start()

    def _note_error(self) -> None:
        """A pipe in a shell script hides the exit status."""
        if error := getattr(sys, "last_value", None):
            self._note("raised")
            if not isinstance(error, MAY_BE_CROWDING) and not type(error).__module__.startswith("torch."):
                self._note("refused")

    def _forked(self) -> None:
        if self.tracer:
            self.tracer.stop()
        # It is kept: a forked process must not destroy its parent's CUDA events.
        self.timing, self.wire, self.tracer, self._inherited = False, None, None, self.tracer

    def _note(self, what: str) -> None:
        """For the coordinator, to which there is no connection before the first step."""
        Path(self.settings["folder"], f"{what}.note").touch()

    def _rendezvous(self, _: Any, url: str, rank: int = -1, world: int = -1, **__: Any) -> Any:
        """Ranks meet through a private file, so that launches do not fight over a port that the script has fixed."""
        settings, query = self.settings, dict(parse_qsl(urlparse(url).query))
        if url.startswith("env:") and not _is_own_worker():
            self._note("asks-for-rank")
        rank = rank if rank >= 0 else int(query.get("rank") or os.environ["RANK"])
        world = world if world >= 0 else int(query.get("world_size") or os.environ["WORLD_SIZE"])
        self._note(f"joins-{rank}-of-{world}")
        started = settings["ranks"] or (settings["launcher"] and settings["limit"])
        if not started and os.getppid() == settings["parent"] and not _has_children():
            started = 1
        if started and (world != started or (world > 1 and _is_own_worker())):  # it would wait, or meet its twin
            self._note("refused")
            self._note("own-world-size")
            raise RuntimeError(f"scalelab started {started} worker(s), and the script wants a world size of {world}.")
        yield dist.FileStore(f"{self.settings['folder']}/meeting-{next(self._meetings)}", world), rank, world

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] != "torch" or caller == nn.Module.__module__:  # as with model.compile()
            self._note("compiles")
        self._compiles = True
        torch.autograd.backward = self._own_backward  # only from now on, since hiding from it costs time in each step
        wrap(torch.autograd, "backward", untraced(self._backward))
        return original(*args, **kwargs)

    def _new_ddp(self, original: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
        original(ddp, *args, **kwargs)
        self.ddp.add(ddp)
        places.note("ddp")

    def _new_comm_hook(self, original: Any, ddp: Any, state: Any, hook: Any) -> None:
        """The script's own way of exchanging gradients, with any compression, is what an experiment replaces."""

        @functools.wraps(hook)
        def exchange(state: Any, bucket: Any) -> Any:
            if (how := self.order.get("exchange")) not in ("shrunk", "dropped"):
                if how == "marked":
                    self.mark("backward")
                return hook(state, bucket)
            from scalelab.diagnose.inside.collectives import instead

            return instead(ddp.process_group, how, bucket.buffer(), bucket.buffer())

        original(ddp, state, exchange)

    def _new_data_parallel(
        self, original: Any, parallel: Any, module: Any, device_ids: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        original(parallel, module, device_ids and list(device_ids)[: self.settings["limit"]], *args, **kwargs)
        self.data_parallel.append(parallel.device_ids)
        places.note("dataparallel")

    def _eval(self, original: Any, module: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.mark("evaluate")
        return original(module)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint may take long, and is no hang."""
        if self.wire and "saved" in self.reply and self.loaders.passes - self.timed_from not in self.reply["saved"]:
            places.note("checkpoint")
            self.reply["saved"].append(self.loaders.passes - self.timed_from)
            self.wire.send({"event": "saving", "passes": self.loaders.passes})
        return original(*args, **kwargs)

    def mark(self, phase: str) -> None:
        if self.timing and (threading.get_ident() == self.thread or self._depth):
            self.clock.mark(phase)
        if phase == "evaluate" and self.wire and time.monotonic() > self._heard_at + HEARTBEAT_S:
            self._heard_at = time.monotonic()
            self.wire.send({"event": "evaluating"})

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
        if "timeline" in self.order:  # each mark costs microseconds on a GPU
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
        if self.tracer:
            self.tracer.end_pass()
        self.loaders.passes = done = self.loaders.passes + 1
        if self.loaders.watcher:
            self.watch.after_backward(list(self.ddp), loss)
        if done == self.until:
            self._finish()
            self._obey()
        if done == self.timed_from:
            self.clock.marks.clear()
            self.clock.mark("start")
            self.timing, self.loaders.full = True, False  # an epoch that starts in a block starts cold
            for source in self.loaders.training():
                source.rewind(new_round=self.order.get("round") != self._round)
            self._round = self.order.get("round")
            if self.order.get("lines"):
                self.tracer = Tracer(self.clock.stream, self._compiles)
                self.tracer.start()
        if every := self.order.get("sync_every"):
            for ddp in self.ddp:
                ddp.require_backward_grad_sync = (self.until - done - 1) % every == 0

    def _synchronize(self) -> None:
        if self.device.type != "cpu":
            getattr(torch, self.device.type).synchronize(self.device)

    def _receive(self) -> Message:
        if not self.wire or (message := self.wire.receive()) is None:
            os._exit(1)  # the coordinator has gone; leave before the script can save anything in a `finally`
        return message

    def _finish(self) -> None:
        if not self.wire:
            self._hello()
            return
        self._synchronize()
        if self.tracer:
            self.tracer.stop()
            self.reply["lines"], self.tracer = self.tracer.report(self.watch.input_lines), None
        spans, self.timing = self.clock.spans(), False
        self._switches.close()
        if self.loaders.escaped:
            self.reply["skip_reasons"].append("the script went on with a loader of another kind")
        self.loaders.escaped = False
        self.reply["ahead"] = self.loaders.are_ahead()
        if not self.order.get("goes_on"):
            self.loaders.rest()
        if self.loaders.watcher:
            self.reply["updates"] = self.watch.progress()
        source = self.watch.main_source()
        self.reply |= {"spans": spans, "batches_in_epoch": source and source.batches_in_epoch}
        self.wire.send(self.reply)

    def _hello(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        on_gpu, self.thread = self.device.type == "cuda", threading.get_ident()
        self.clock = Clock(torch.cuda.current_stream(self.device) if on_gpu else None)
        self.ddp = weakref.WeakSet(ddp for ddp in self.ddp if ddp.process_group.size() > 1)
        cards = max(self.data_parallel, key=len, default=[]) or ([self.device.index] if on_gpu else [])
        # The user's launcher may start ranks that never meet.
        launched = TAKEN in os.environ and not self.settings["ranks"] and "WORLD_SIZE" in os.environ
        rank, world = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
        hello = {
            "token": self.settings["token"],
            "launch": self.settings["launch"],
            "node": self.settings["node"],
            "rank": dist.get_rank() if joined else rank,
            "world": dist.get_world_size() if joined else world,
            "backend": str(dist.get_backend()) if joined else "",
            "device": self.device.type,
            "cards": [f"GPU-{torch.cuda.get_device_properties(card).uuid}" for card in cards],
            "data_parallel": bool(self.data_parallel),
            "ddp": bool(self.ddp),
            "threads": torch.get_num_threads(),
            "cpus": sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [],
            "nccl": nccl.settings(),
            "script": Path(sys.argv[0]).name,
        }
        self.wire = connect(self.settings["host"], self.settings["port"], hello)

    def _obey(self) -> None:
        """Answer questions until the order comes to run on."""
        while question := (order := self._receive()).get("ask"):
            assert self.wire
            plain = self.answers.get(question)
            self.wire.send({"answer": plain() if plain else getattr(self, f"_answer_{question}")(order)})
        self.order, self.reply = order, {"skip_reasons": [], "saved": []}
        self.timed_from = self.loaders.passes + order.get("untimed", 0)
        self.until = self.timed_from + order["passes"]
        self._switch(order)

    def _answer_watch(self, _: Message) -> Any:
        self.watch.stop()
        return self.watch.report()

    def _answer_epoch(self, order: Message) -> Any:
        return self.watch.read_epoch(order["seconds"])

    def _answer_machine(self, _: Message) -> Any:
        on_gpu = self.device.type == "cuda"
        free, total = torch.cuda.mem_get_info(self.device) if on_gpu else (1, 1)
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if on_gpu else 0))
        gpus = [
            {"name": card.name, "memory_bytes": card.total_memory, "multiprocessors": card.multi_processor_count}
            for card in cards
        ]
        seen = {"gpus": gpus, "python": platform.python_version(), "torch": str(torch.__version__)}
        return {"machine": seen, "free_share": free / total}

    def _answer_rest(self, _: Message) -> None:
        self.loaders.rest()

    def _answer_restart(self, order: Message) -> Any:
        self.loaders.remedy = order.get("loader", {})
        seconds = self.loaders.restart_s()
        self.loaders.rest()
        return seconds

    def _switch(self, order: Message) -> None:
        switches, reply = self._switches, self.reply
        self.loaders.replaying, self.loaders.remedy = order.get("replay", False), order.get("loader", {})
        self.loaders.full = order.get("full", False)
        if self.loaders.remedy:
            switches.callback(lambda: reply["skip_reasons"].extend(filter(None, [self.loaders.remedy_error])))
        if (threads := order.get("threads")) and threads != torch.get_num_threads():
            switches.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if order.get("sync_every"):
            for ddp in self.ddp:
                switches.callback(setattr, ddp, "require_backward_grad_sync", ddp.require_backward_grad_sync)
        if name := order.get("without"):
            switches.enter_context(self.waste.without(name))
        if shards := order.get("shards"):
            switches.enter_context(replicas.bare(shards, reply["skip_reasons"]))
        if order.get("parts"):
            switches.enter_context(replicas.timed_parts(reply.setdefault("parts", {})))
        if exchange := order.get("exchange"):
            self._switch_exchange(exchange, order.get("alone"))

    def _switch_exchange(self, exchange: str, alone: int | None) -> None:
        """With `alone`, one rank computes at a time. The others catch up whenever it needs them for a collective."""
        from scalelab.diagnose.inside.collectives import Gradients, Others, gradients_through

        switches, reply = self._switches, self.reply
        if exchange == "nccl":
            self._nccl = self._nccl or dist.new_group(backend="nccl")
            switches.enter_context(gradients_through(list(self.ddp), lambda _: self._nccl))
            return
        switches.enter_context(gradients_through(list(self.ddp), lambda own: Gradients(own, exchange, self.mark)))
        if exchange == "marked":
            return
        leads, follows = alone == dist.get_rank(), alone not in (None, dist.get_rank())

        def before() -> None:
            self.mark("compute")
            if self.clock.stream:  # FSDP has streams of its own, and the marks must enclose its collectives
                torch.cuda.current_stream(self.device).wait_stream(self.clock.stream)
            if leads and self.wire:
                self._synchronize()
                self.wire.send({"event": "turn"})

        def after() -> None:
            if self.clock.stream:
                self.clock.stream.wait_stream(torch.cuda.current_stream(self.device))
            if alone is not None:
                self._synchronize()
            if follows:
                self._receive()
            self.mark("collective")

        others = Others(list({dist.group.WORLD, *(ddp.process_group for ddp in self.ddp)}), before, after)
        switches.callback(lambda: reply.update(uneven=others.uneven, unseen=others.unseen))
        switches.enter_context(others.timed())
        if follows:
            self._receive()
