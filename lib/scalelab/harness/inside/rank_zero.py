"""Makes a command start one process, which takes itself for rank 0 of many, whatever would have launched the others."""

import os
from collections.abc import Sequence
from typing import Any

from scalelab.harness.connection import tell
from scalelab.harness.messages import Address, Rehearsed, StandsFor
from scalelab.sandbox.inside.patching import wrap_on_import

USUAL_NODE_GPUS = 8
LAUNCHED = "SCALELAB_LAUNCHED"  # the nodes of the command's torchrun, and the ranks on each
SLURM = {
    "PROCID": "RANK",
    "LOCALID": "LOCAL_RANK",
    "NODEID": "GROUP_RANK",
    "NNODES": "GROUP_WORLD_SIZE",
    "NTASKS": "WORLD_SIZE",
    "NPROCS": "WORLD_SIZE",
    "NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
}
LIGHTNINGS = [
    ("lightning.pytorch.trainer.trainer", "Trainer"),
    ("pytorch_lightning.trainer.trainer", "Trainer"),
    ("lightning.fabric.fabric", "Fabric"),
    ("lightning_fabric.fabric", "Fabric"),
]


def as_slurm_would() -> None:
    os.environ.update({f"SLURM_{name}": os.environ[ours] for name, ours in SLURM.items()})


def stand_for(asked: Rehearsed, address: Address, nodes: int, ranks_on_each: int) -> StandsFor:
    """Sets torchrun's variables. The counts that were asked for win over those of the command."""
    gpus = asked.gpus or nodes * ranks_on_each
    per_node = asked.gpus_per_node or (
        ranks_on_each if nodes > 1 and ranks_on_each else max(ranks_on_each, USUAL_NODE_GPUS)
    )
    if gpus:
        sizes = {"WORLD_SIZE": gpus, "LOCAL_WORLD_SIZE": min(gpus, per_node), "GROUP_WORLD_SIZE": -(-gpus // per_node)}
        ranks = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0}
        others = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": "scalelab"}
        os.environ.update({name: str(value) for name, value in (sizes | ranks | others).items()})
        os.environ[LAUNCHED] = f"{nodes} {ranks_on_each}"
        if "SLURM_PROCID" in os.environ:
            as_slurm_would()
        tell(address, StandsFor(gpus, per_node))
    return StandsFor(gpus, per_node)


def launched() -> tuple[int, int]:
    """The command's own nodes, and its ranks on each. Those are 0 until something has said."""
    nodes, ranks_on_each = os.environ.get(LAUNCHED, f"1 {os.environ.get('WORLD_SIZE', 0)}").split()
    return int(nodes), int(ranks_on_each)


def install(asked: Rehearsed, address: Address, has_gpu: bool) -> None:
    def launch_agent(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        os.environ[LAUNCHED] = f"{config.max_nodes} {config.nproc_per_node}"
        vars(config).update(min_nodes=1, nproc_per_node=1)
        return original(config, *args, **kwargs)

    def accelerate_launch(original: Any, args: Any) -> Any:
        """Where it sees one GPU or none, it starts one process whatever it was told."""
        os.environ[LAUNCHED] = f"{args.num_machines} {args.num_processes // args.num_machines}"
        return original(args)

    def start_processes(original: Any, function: Any, args: Any = (), nprocs: int = 1, *more: Any, **named: Any) -> Any:
        return original(function, args, 1, *more, **named)

    def new_trainer(original: Any, trainer: Any, **kwargs: Any) -> None:
        """Lightning checks its devices against those that it sees, so here each rank is a node of its own."""
        devices = kwargs.get("devices", "auto")
        if isinstance(devices, Sequence) and not isinstance(devices, str):
            devices = len(devices)
        own = kwargs.get("num_nodes", 1), int(devices) if str(devices).isdigit() else 0
        gpus, per_node = stand_for(asked, address, *(launched() if launched()[1] else own))
        strategy = kwargs.get("strategy")
        if isinstance(strategy, str):
            kwargs["strategy"] = strategy.replace("_spawn", "")
        layout = {"_data_parallel_size": -(-gpus // per_node), "_tensor_parallel_size": min(gpus, per_node)}
        for name, size in layout.items():  # ModelParallelStrategy's
            if gpus and getattr(strategy, name, None) == "auto":
                setattr(strategy, name, size)
        original(trainer, **kwargs | {"devices": 1, "num_nodes": gpus or 1})

    if asked.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: asked.cores])
    if not has_gpu:  # or Accelerate would not go distributed
        os.environ["ACCELERATE_USE_CPU"] = "true"
    os.environ.pop("LOCAL_SIZE", None)  # with it, DeepSpeed waits for its peers in shared memory
    stand_for(asked, address, *launched())
    wrap_on_import("accelerate.utils.launch", "prepare_simple_launcher_cmd_env", accelerate_launch)
    wrap_on_import("torch.distributed.launcher.api", "launch_agent", launch_agent)
    wrap_on_import("torch.multiprocessing.spawn", "start_processes", start_processes)
    for module, name in LIGHTNINGS:
        wrap_on_import(module, f"{name}.__init__", new_trainer)
