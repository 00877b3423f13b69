"""Throws a block's switches, and sets them back at its end."""

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from scalelab.harness.inside import replicas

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
        from scalelab.harness.inside import collectives

        collectives.switch(probe, undo)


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
