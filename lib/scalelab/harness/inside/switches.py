"""Throws a block's switches, and sets them back at its end."""

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from scalelab.harness.inside import replicas
from scalelab.harness.messages import Signal

if TYPE_CHECKING:
    from scalelab.harness.inside.probe import Probe


def throw(probe: "Probe", undo: ExitStack) -> None:
    switches = probe.block.switches
    skip_reasons = probe.report.skip_reasons
    probe.loaders.steer(probe.block, skip_reasons)
    threads = switches.threads or probe.assignment.request.threads
    if threads and threads != torch.get_num_threads():
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
    for ddp in probe.ddp if switches.sync_every else []:
        undo.callback(setattr, ddp, "require_backward_grad_sync", ddp.require_backward_grad_sync)
    if switches.without:
        undo.enter_context(probe.waste.without(switches.without))
    if switches.shards:
        undo.enter_context(replicas.bare(switches.shards, skip_reasons))
    if switches.all_reduce:
        _switch_all_reduce(probe, undo)


@functools.cache
def _nccl_group() -> Any:
    return dist.new_group(backend="nccl")


def _switch_all_reduce(probe: "Probe", undo: ExitStack) -> None:
    """With a lone rank, the others catch up whenever it needs them for a collective."""
    from scalelab.harness.inside.collectives import CollectiveTimer, Gradients, gradients_through

    how = probe.block.switches.all_reduce
    lone = probe.block.lone_rank
    nccl = _nccl_group() if how == "nccl" else None
    undo.enter_context(gradients_through(list(probe.ddp), lambda own: nccl or Gradients(own, how, probe.mark)))
    if how in ("nccl", "marked"):
        return
    follows = lone not in (None, dist.get_rank())
    stream = probe.clock.stream

    def before() -> None:
        probe.mark("compute")
        if stream:  # FSDP has streams of its own, and the marks must enclose its collectives
            torch.cuda.current_stream(probe.device).wait_stream(stream)
        if lone == dist.get_rank():
            probe.synchronize()
            probe.send(Signal.TURN)

    def after() -> None:
        if stream:
            stream.wait_stream(torch.cuda.current_stream(probe.device))
        if lone is not None:
            probe.synchronize()
        if follows:
            probe.receive()
        probe.mark("collective")

    groups = {dist.group.WORLD, *(ddp.process_group for ddp in probe.ddp)}
    timer = CollectiveTimer(list(groups), before, after, probe.report.skip_reasons)
    undo.enter_context(timer.timed(needs_all=how == "dropped"))
    if follows:
        probe.receive()


def register_comm_hook(probe: "Probe", original: Any, ddp: Any, state: Any, hook: Any) -> None:
    """The script's own way of exchanging gradients, with any compression, is what an experiment replaces."""
    from scalelab.harness.inside.collectives import instead

    @functools.wraps(hook)
    def all_reduce(state: Any, bucket: Any) -> Any:
        how = probe.block.switches.all_reduce
        if how in ("shrunk", "dropped"):
            return instead(ddp.process_group, how, bucket.buffer(), bucket.buffer())
        if how == "marked":
            probe.mark("backward")
        return hook(state, bucket)

    original(ddp, state, all_reduce)
