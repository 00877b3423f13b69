"""The five strategies as settings, for the threads-processes study and for the reader's own model."""

from dataclasses import replace

from scalelab.results.format import WorkerKind
from scalelab.strategies.parallel import dataparallel, ddp, loop, threads
from scalelab.timing.setting import Setting

PARALLEL = {"loop": loop, "threads": threads, "dataparallel": dataparallel, "ddp": ddp}
NO_DATAPARALLEL = "nn.DataParallel does nothing without a GPU."


def spread(one: Setting, strategy: str, workers: int, kind: WorkerKind, scaling: str) -> Setting:
    """A one-worker setting on more workers. Weak scaling keeps the worker batch, strong scaling the global one."""
    many = replace(
        one,
        name=strategy,
        strategy=PARALLEL[strategy],
        workers=workers,
        kind=kind,
        global_batch=one.global_batch * (workers if scaling == "weak" else 1),
        process_per_worker=strategy == "ddp",
        tags=one.tags | {"scaling": scaling},
    )
    return replace(many, skip=NO_DATAPARALLEL) if strategy == "dataparallel" and not many.on_gpu else many
