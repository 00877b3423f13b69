"""threads-processes: why one process cannot feed many workers, and when it can."""

from dataclasses import replace
from typing import Any

from scalelab.results import arguments as types
from scalelab.results.format import Experiment, Machine
from scalelab.strategies.controls import graphed_loop, rebuilding_threads, traced_threads, unsynced
from scalelab.strategies.parallel import single
from scalelab.studies.lineup import PARALLEL, spread
from scalelab.studies.parameters import Common, ModelName, check_split
from scalelab.studies.session import Session
from scalelab.timing.devices import PARTITIONS, partition_size
from scalelab.timing.machine import worker_counts, worker_kind
from scalelab.timing.setting import Setting
from scalelab.workloads.models import classifier

CPU_BATCH = 32  # the oversubscribed step is then tens of milliseconds when healthy


class Parameters(Common):
    model: ModelName = "cnn"
    batch: types.Count
    workers: types.WorkerCounts
    width: types.Count
    op_batches: types.Sweep
    time_limit_s: types.Seconds

    def check_against(self, machine: Machine) -> None:
        check_split("batch", self.batch, self.workers, machine)


def defaults(profile: str, machine: Machine) -> dict[str, Any]:
    gpu = bool(machine.gpus)
    quick: dict[str, Any] = {
        "rounds": 16,
        "block_s": 0.05,
        "batch": 128 if gpu else 32,
        "workers": worker_counts(machine, 4),
        "width": 256 if gpu else 64,
        "op_batches": [16, 256, 4096, 32768] if gpu else [4, 32, 256, 2048],
        "time_limit_s": 12,
    }
    smoke: dict[str, Any] = {
        "rounds": 2,
        "block_s": 0.01,
        "batch": 8,
        "workers": [1, 2],
        "op_batches": [4, 256],
        "time_limit_s": 4,
    }
    full = {"rounds": 10 if gpu else 32, "workers": worker_counts(machine, 8)}
    return quick | {"smoke": smoke, "quick": {}, "full": full}[profile]


def strategies(p: Parameters, session: Session) -> Experiment:
    """Every strategy at every worker count, with the batch split over the workers and with a whole batch each."""
    kind = worker_kind(session.machine, p.workers[-1])
    one = Setting("single", classifier(p.model, p.data), single, p.batch, worker_kind(session.machine, 1), phases=True)
    settings = [one] + [
        spread(one, strategy, count, kind, scaling)
        for scaling in ("strong", "weak")
        for strategy in PARALLEL
        for count in p.workers[1:]
    ]
    return session.rounds(settings)


def _deep(p: Parameters, session: Session, batch: int) -> Setting:
    """One worker on a deep, narrow MLP, whose operations grow with the batch while its weights stay the same."""
    workload, kind = classifier("deep-mlp", p.data, width=p.width), worker_kind(session.machine, 1)
    return Setting("single", workload, single, batch, kind, data_on_device=True, tags={"worker_batch": batch})


def op_size(p: Parameters, session: Session) -> Experiment:
    """Every strategy on the most workers, from tiny operations to large ones."""
    most = p.workers[-1]
    kind, settings = worker_kind(session.machine, most), []
    # Replicas on one card add no compute. Partitions do, so they can show one process scaling.
    partition_sms = session.call(partition_size) if kind == "shared-gpu" else 0
    for batch in p.op_batches:
        one = _deep(p, session, batch)
        settings += [one] + [spread(one, strategy, most, kind, "weak") for strategy in PARALLEL]
        if partition_sms:
            one = replace(one, kind="partitions")
            settings += [one] + [spread(one, name, PARTITIONS, "partitions", "weak") for name in ("loop", "threads")]
    return session.rounds(settings).model_copy(update={"facts": {"partition_sms": partition_sms}})


def causes(p: Parameters, session: Session) -> Experiment:
    """Start from processes that exchange nothing, and add the costs of one process, one at a time."""
    most = p.workers[-1]
    kind, settings = worker_kind(session.machine, most), []
    for batch in (p.op_batches[0], p.op_batches[-1]):
        one = _deep(p, session, batch)
        threaded = spread(one, "threads", most, kind, "weak")
        settings += [
            replace(threaded, name="lone processes", strategy=single, process_per_worker=True),
            replace(threaded, name="lone threads", strategy=unsynced),
            threaded,
            replace(threaded, name="rebuilt replicas", strategy=rebuilding_threads),
            spread(one, "dataparallel", most, kind, "weak"),
        ]
    return session.rounds(settings)


def one_process(p: Parameters, session: Session) -> Experiment:
    """Tiny operations with Python taken out of the step: CUDA graphs on a GPU, a trace on a CPU."""
    most, one = p.workers[-1], _deep(p, session, p.op_batches[0])
    kind = worker_kind(session.machine, most)
    threaded, compiled = spread(one, "threads", most, kind, "weak"), graphed_loop if one.on_gpu else traced_threads
    settings = [
        one,
        replace(one, name="single without Python", strategy=compiled),
        threaded,
        replace(threaded, name="one process without Python", strategy=compiled),
        spread(one, "ddp", most, kind, "weak"),
    ]
    return session.rounds(settings)


def oversubscription(p: Parameters, session: Session) -> Experiment:
    """DDP on the CPU, with from one thread per process to twice as many as the machine has cores."""
    cores, count = session.machine.cores, max(2, min(p.workers[-1], session.machine.cores))
    one = Setting("single", classifier("cnn", p.data), single, min(p.batch, CPU_BATCH), "cores")
    base = spread(one, "ddp", count, "cores" if count <= cores else "shared-cores", "weak")
    thread_counts = sorted({1, max(1, cores // count), cores, 2 * cores})
    return session.rounds([replace(base, threads=n, budget_s=p.time_limit_s if n > 1 else None) for n in thread_counts])


EXPERIMENTS = {
    "strategies": strategies,
    "op-size": op_size,
    "causes": causes,
    "one-process": one_process,
    "oversubscription": oversubscription,
}
