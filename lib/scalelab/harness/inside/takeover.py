"""Takes over where Python starts the training, whichever launcher or shell script has led there.

The user's command runs whole for every worker count. For a smaller count, the ranks beyond it leave at once, and the
others are told the smaller world size.
"""

import os
import socket
import sys
from pathlib import Path
from typing import Any

from scalelab.harness.connection import tell
from scalelab.harness.inside import rank_zero
from scalelab.harness.inside.source import module_of
from scalelab.harness.messages import Address, Assignment, Note
from scalelab.sandbox.inside.patching import wrap, wrap_on_import

TAKEN = "SCALELAB_IN_A_RANK"  # so that a rank's own children are not taken for ranks
SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE", "LOCAL_SIZE")
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_PROCID")
# ROCm reads both, and its own first. Its indices count within ROCR_VISIBLE_DEVICES, which stays.
VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
SEVERAL_MACHINES = (
    "This command starts a job on several machines. To diagnose that, put scalelab inside the launcher on every "
    "machine: torchrun OPTIONS -m scalelab diagnose train.py ARGS"
)


def only_first_gpus(count: int, visible: int) -> dict[str, str]:
    """The variables that hide all other GPUs from torch, if there are others."""
    listed = {VISIBLE[1]: [str(index) for index in range(visible)]}
    listed |= {name: os.environ[name].split(",") for name in VISIBLE if name in os.environ}
    return {name: ",".join(map(str.strip, gpus[:count])) for name, gpus in listed.items() if len(gpus) > count}


def _become_rank(assignment: Assignment, folder: str) -> None:
    request = assignment.request
    environment = os.environ
    rank = int(environment["RANK"])
    environment[TAKEN] = "1"
    if request.launcher and request.limit:
        if rank >= request.limit:
            os._exit(0)
        environment.update({name: str(request.limit) for name in SIZES if name in environment})
    if not request.copies:
        tell(assignment.address, Note.LAUNCHED)
        if int(environment["LOCAL_RANK"]) >= assignment.gpus > 0:
            tell(assignment.address, Note.MORE_RANKS_THAN_GPUS)
        with Path(folder, f"rank-{rank:05}.log").open("ab") as log:  # or the launcher's report would bury its error
            os.dup2(log.fileno(), 2)
    if request.shares_gpus:  # NCCL refuses two ranks on a GPU, unless it takes them for two machines
        local_rank = str(rank % request.shares_gpus)
        environment.update(LOCAL_RANK=local_rank, NCCL_HOSTID=f"scalelab-{rank}", NCCL_MNNVL_ENABLE="0")
    if request.copies and (request.slurm or "SLURM_PROCID" in environment):
        rank_zero.as_slurm_would()


def _launch_agent(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun's, which accelerate uses too. Its port is private, so that it meets no other launch and no real job."""
    if config.min_nodes > 1:
        sys.exit(SEVERAL_MACHINES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        config.rdzv_endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    vars(config).update(rdzv_backend="static", rdzv_configs={"rank": 0}, max_nodes=1, max_restarts=0)
    return original(config, *args, **kwargs)


def _notice_asking(address: Address) -> None:
    """A script that asks for its rank may join others, even if it trains alone when it is the only one."""

    def notice(original: Any, environment: Any, name: str) -> Any:
        if name in RANK_VARIABLES:
            frame: Any = sys._getframe(2)
            while module_of(frame) in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if frame.f_code.co_name != "<genexpr>" and not module_of(frame).startswith("torch."):
                type(os.environ).__getitem__ = original  # type: ignore[method-assign]
                tell(address, Note.ASKS_FOR_RANK)
        return original(environment, name)

    wrap(type(os.environ), "__getitem__", notice)


def install(assignment: Assignment, folder: str) -> None:
    request = assignment.request
    for name, value in request.variables.items():  # here, because a shell script may have set them
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    if request.rehearsed and os.environ.get("RANK", "0") != "0":
        os._exit(0)
    if TAKEN not in os.environ:
        is_rank = {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= set(os.environ)
        if is_rank:
            _become_rank(assignment, folder)
        else:
            _notice_asking(assignment.address)
        if request.limit and (is_rank or not request.launcher):
            os.environ.update(only_first_gpus(request.limit, assignment.gpus))
    wrap_on_import("torch.distributed.launcher.api", "launch_agent", _launch_agent)
    if request.rehearsed:
        rank_zero.install(request.rehearsed, assignment.address, assignment.gpus > 0)

    def put(original: Any, name: Any, value: Any) -> None:
        original(name, value)
        if os.fsdecode(name) == "RANK":  # a script that gives itself a rank
            os.environ[TAKEN] = "1"

    wrap(os, "putenv", put)
