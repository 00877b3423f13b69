"""What a rank says of itself."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from scalelab.harness.inside.takeover import TAKEN
from scalelab.harness.messages import Assignment, RankInfo


def nccl_settings() -> dict[str, tuple[str, str]]:
    """The first to set one wins."""
    settings = {name: (value, "") for name, value in os.environ.items() if name.startswith("NCCL_")}
    for file in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with suppress(OSError, RuntimeError):
            text = Path(file).expanduser().read_text(errors="replace")
            for name, value in re.findall(r"(?m)^(NCCL_\w+)=(.*)", text):
                settings.setdefault(name, (value.strip(), Path(file).name))
    return settings


def describe(assignment: Assignment, device: torch.device, data_parallel: list[list[int]], ddp: bool) -> RankInfo:
    joined = dist.is_available() and dist.is_initialized()
    gpus = max(data_parallel, key=len, default=[]) or ([device.index] if device.type == "cuda" else [])
    # The user's launcher may start ranks that never meet.
    launched = TAKEN in os.environ and not assignment.request.copies and "WORLD_SIZE" in os.environ
    return RankInfo(
        node=assignment.node,
        rank=dist.get_rank() if joined else int(os.environ["RANK"]) if launched else 0,
        world_size=dist.get_world_size() if joined else int(os.environ["WORLD_SIZE"]) if launched else 1,
        backend=str(dist.get_backend()) if joined else "",
        device=device.type,
        gpus=[f"GPU-{torch.cuda.get_device_properties(gpu).uuid}" for gpu in gpus],
        data_parallel=bool(data_parallel),
        ddp=ddp,
        threads=torch.get_num_threads(),
        cpus=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [],
        nccl=nccl_settings(),
        script=Path(sys.argv[0]).name,
    )
