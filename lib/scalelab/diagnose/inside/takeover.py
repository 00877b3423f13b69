"""Takes over where Python starts the training, whichever launcher or shell script has led there.

The user's command runs whole for every worker count. For a smaller count, the ranks beyond it leave at once, and the
others are told the smaller world size.
"""

import os
import socket
import sys
from pathlib import Path
from typing import Any

from scalelab.diagnose.inside.patching import after_import, wrap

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
    return {name: ",".join(map(str.strip, cards[:count])) for name, cards in listed.items() if len(cards) > count}


def _become_rank(settings: dict[str, Any]) -> None:
    environment, rank, folder = os.environ, int(os.environ["RANK"]), settings["folder"]
    environment[TAKEN] = "1"
    if not settings["ranks"]:
        if settings["launcher"] and rank >= settings["limit"]:
            os._exit(0)
        if settings["launcher"]:
            environment.update({name: str(settings["limit"]) for name in SIZES if name in environment})
        Path(folder, "launched.note").touch()
        if int(environment["LOCAL_RANK"]) >= settings["gpus"] > 0:
            Path(folder, "more-ranks-than-gpus.note").touch()
        with Path(folder, f"rank-{rank}.log").open("ab") as log:  # or the launcher's report would bury its error
            os.dup2(log.fileno(), 2)
    if gpus := settings["shares_gpus"]:  # NCCL refuses two ranks on a card, unless it takes them for two machines
        environment.update(LOCAL_RANK=str(rank % gpus), NCCL_HOSTID=f"scalelab-{rank}", NCCL_MNNVL_ENABLE="0")
    if settings["ranks"] and (settings["slurm"] or "SLURM_PROCID" in environment):
        same = {"PROCID": "RANK", "LOCALID": "LOCAL_RANK", "NODEID": "GROUP_RANK", "NNODES": "GROUP_WORLD_SIZE"}
        same |= {"NTASKS": "WORLD_SIZE", "NPROCS": "WORLD_SIZE", "NTASKS_PER_NODE": "LOCAL_WORLD_SIZE"}
        environment.update({f"SLURM_{name}": environment[ours] for name, ours in same.items()})


def _launch_agent(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """torchrun's, which accelerate uses too. Its port is private, so that it meets no other launch and no real job."""
    if config.min_nodes > 1:
        sys.exit(SEVERAL_MACHINES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        config.rdzv_endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    config.rdzv_backend, config.rdzv_configs, config.max_nodes, config.max_restarts = "static", {"rank": 0}, 1, 0
    return original(config, *args, **kwargs)


def _notice_asking(note: Path) -> None:
    """A script that asks for its rank may join others, even if it trains alone when it is the only one."""

    def notice(original: Any, environment: Any, name: str) -> Any:
        if name in RANK_VARIABLES:
            frame: Any = sys._getframe(2)
            while frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if frame.f_code.co_name != "<genexpr>" and not frame.f_globals.get("__name__", "").startswith("torch."):
                note.touch()
                type(os.environ).__getitem__ = original  # type: ignore[method-assign]
        return original(environment, name)

    wrap(type(os.environ), "__getitem__", notice)


def install(settings: dict[str, Any]) -> None:
    for name, value in settings["variables"].items():  # here, because a shell script may have set them
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    if TAKEN not in os.environ:
        if is_rank := all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")):
            _become_rank(settings)
        else:
            _notice_asking(Path(settings["folder"], "asks-for-rank.note"))
        if settings["limit"] and (is_rank or not settings["launcher"]):
            os.environ.update(only_first_gpus(settings["limit"], settings["gpus"]))

    def put(original: Any, name: Any, value: Any) -> None:
        original(name, value)
        if os.fsdecode(name) == "RANK":  # a script that gives itself a rank
            os.environ[TAKEN] = "1"

    wrap(os, "putenv", put)
    after_import("torch.distributed.launcher.api", lambda api: wrap(api, "launch_agent", _launch_agent))
