"""Inside a worker process: the process group of a rehearsed setting, in which this process is rank 0 and alone."""

import uuid
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from scalelab.errors import BadInput
from scalelab.links.group import BACKEND, register_backend
from scalelab.links.link import Fabric
from scalelab.timing.wires import GpuWire, HostWire

_register_once = cache(register_backend)


def _refuse(what: str) -> NoReturn:
    raise BadInput(f"One rank cannot stand for the others here, because the strategy {what}. Leave out link.")


def rehearsed_group(fabric: Fabric, workers: int, device: torch.device) -> Any:
    """It lies beside this process's real groups, and is larger than their world, which new_group would refuse."""
    _register_once()
    name: Any = uuid.uuid4().hex
    timeout = dist.constants.default_pg_timeout
    group: Any = c10d._new_process_group_helper(workers, 0, [], BACKEND, dist.HashStore(), name, timeout=timeout)[0]
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(workers)}
    wire = GpuWire(device) if device.type == "cuda" else HostWire()
    ranks = fabric.first(workers)._replace(over_gloo=device.type == "cpu")
    seconds = cache(fabric.seconds)

    def carry(kind: Any, message_bytes: int, outputs: Any) -> Any:
        return wire.carry(0 if group.is_free else seconds(kind, message_bytes, ranks), outputs)

    group.carry = carry
    group.is_free = False
    group.refuse = _refuse
    group.devices = [torch.device(device.type)]
    return group
