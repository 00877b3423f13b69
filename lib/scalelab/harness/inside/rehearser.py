"""Gives the script rehearsed process groups in place of those that it asks for, and reports what they carry."""

import inspect
import math
import os
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from scalelab.harness import messages
from scalelab.harness.connection import tell
from scalelab.harness.inside import rank_zero, source
from scalelab.harness.messages import Call, Refusal, Rehearsed
from scalelab.links.group import BACKEND, RehearsedGroup, register_backend
from scalelab.links.link import FREE, Fabric, Group, Kind
from scalelab.sandbox.inside.patching import wrap
from scalelab.timing.wires import GpuWire, HostWire

if TYPE_CHECKING:
    from scalelab.harness.inside.probe import Probe


@cache
def _wire(fabric: Fabric, crosses_nodes: bool, device: torch.device) -> GpuWire | HostWire:
    return GpuWire(device) if device.type == "cuda" else HostWire()


@cache
def _seconds(fabric: Fabric, gpus_per_node: int, kind: Kind, message_bytes: int, group: Group) -> float:
    return replace(fabric, gpus_per_node=gpus_per_node).seconds(kind, message_bytes, group)


class Rehearser:
    def __init__(self, probe: "Probe", asked: Rehearsed) -> None:
        self.probe = probe
        self.asked = asked
        self.gpus_per_node = rank_zero.USUAL_NODE_GPUS

    def attach(self) -> None:
        register_backend()
        wrap(c10d, "_new_process_group_helper", self._new_group)
        if torch.cuda.device_count():
            for module in (torch.cuda, torch.accelerator):
                wrap(module, "device_count", self._device_count)
            wrap(torch.cuda, "get_device_properties", lambda original, device=None: original(0))
        self.probe.answers[messages.REPLICAS] = self._replicas

    def refuse(self, what: str) -> NoReturn:
        tell(self.probe.assignment.address, Refusal(what, source.innermost_place()))
        os._exit(1)

    def _device_count(self, original: Any) -> Any:
        """A script, or FSDP's hybrid sharding, counts a node's GPUs with it. torch itself must see the real ones."""
        caller = sys._getframe(1)
        counts_node = source.own_file(caller) or source.module_of(caller).startswith("torch.distributed.fsdp")
        return int(os.environ.get("LOCAL_WORLD_SIZE", original())) if counts_node else original()

    def _new_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        ranks = given["global_ranks_in_group"] or range(given["group_size"])
        if not given["global_ranks_in_group"]:
            self._join(given["group_rank"], len(ranks))
        backend = given["backend"]
        group, store = original(**given | {"backend": BACKEND, "backend_options": None, "device_id": None})
        if isinstance(group, RehearsedGroup):
            config = c10d.BackendConfig(backend)
            c10d._world.pg_map[group] = backend, store  # the script gets the name that it asked for
            c10d._world.pg_backend_config[group] = str(config)
            group.devices = list(map(torch.device, config.get_device_backend_map()))
            group.carry = partial(self._carry, Group(len(ranks), len({rank // self.gpus_per_node for rank in ranks})))
            group.refuse = self.refuse
        return group, store

    def _join(self, rank: int, world_size: int) -> None:
        if rank:  # the script has started it by itself
            os._exit(0)
        own = rank_zero.launched()
        if math.prod(own) != world_size and not self.asked.gpus:
            own = 1, world_size
        gpus, self.gpus_per_node = rank_zero.stand_for(self.asked, self.probe.assignment.address, *own)
        if gpus != world_size:
            self.refuse(f"sets its own world size of {world_size}, where {gpus} was asked for")

    def _carry(
        self, group: Group, kind: Kind, message_bytes: int, outputs: list[torch.Tensor]
    ) -> AbstractContextManager[dist.Work]:
        probe = self.probe
        device = outputs[0].device if outputs else torch.device("cpu")
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self.refuse("records a collective in a CUDA graph, where its link could not be changed")
        if kind == "barrier" and torch.cuda.is_initialized():  # as NCCL's does
            torch.cuda.current_stream().synchronize()
        switches = probe.block.switches
        fabric = (switches.fabric or self.asked.fabric) if probe.connection else FREE
        group = group._replace(over_gloo=device.type == "cpu")
        if switches.counts_calls and group.size > 1:
            probe.report.calls.append(Call(kind, group, message_bytes, source.innermost_place()))
        seconds = _seconds(fabric, self.gpus_per_node, kind, message_bytes, group)
        return _wire(fabric, group.nodes > 1, device).carry(seconds, outputs)

    def _replicas(self) -> int:
        """How many ranks train on samples of their own. Under tensor parallelism, several share a batch."""
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        watch = self.probe.watch
        for wrapper in [*self.probe.ddp, *watch.modules()]:
            if type(wrapper).__name__ in ("DistributedDataParallel", "FullyShardedDataParallel"):
                across_nodes = getattr(wrapper, "_inter_node_pg", None)
                return int(wrapper.process_group.size() * (across_nodes.size() if across_nodes else 1))
        sharded = [weight for weight in watch.weights() if hasattr(weight, "device_mesh")]
        if watch.sharding() != "FSDP":
            return world_size // max((weight.device_mesh.size() for weight in sharded), default=1)
        return max(map(_fsdp_ranks, sharded), default=world_size)


def _fsdp_ranks(weight: Any) -> int:
    """FSDP2's dimensions come first in a weight's mesh: HSDP's replicas, and then the shards."""
    shards_at = [placement.is_replicate() for placement in weight.placements].index(False)
    return int(math.prod(weight.device_mesh.shape[: shards_at + 1]))
