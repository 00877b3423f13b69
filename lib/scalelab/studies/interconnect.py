"""interconnect: what a slow link between two workers costs, and what helps."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from scalelab.errors import BadInput, RunFailed
from scalelab.results import arguments as types
from scalelab.results import link
from scalelab.results.format import Experiment, Machine
from scalelab.results.nccl import telling_lines
from scalelab.results.points import maybe, step_s
from scalelab.results.privacy import scrub
from scalelab.strategies import exchange
from scalelab.strategies.job import trainable
from scalelab.studies.parameters import Common, ModelName
from scalelab.studies.session import Session
from scalelab.timing import links
from scalelab.timing.machine import worker_kind
from scalelab.timing.pool import worker_pool
from scalelab.timing.setting import Setting
from scalelab.workloads import vision
from scalelab.workloads.models import classifier
from scalelab.workloads.workload import Workload, self_contained

AROUND_BREAK_EVEN = (1 / 3, 2 / 3, 1.5, 3)
SMALL_BUCKET_MB = 1
ALL_REDUCE_ROUNDS = 2  # times the study's: an all-reduce is short and noisy
Rate = Annotated[float, types.Number, Field(ge=1, le=100_000)]


class Parameters(Common):
    message_kib: types.Sweep
    model: ModelName
    worker_batch: types.Count = 3
    global_batch: types.Count = 24
    link_mbit_s: Annotated[list[Rate], types.Listed, types.Ascending, Field(min_length=1)] | None = None
    emulate: bool = False
    time_limit_s: types.Seconds

    def check_against(self, machine: Machine) -> None:
        if self.global_batch % (2 * self.worker_batch):
            raise BadInput(
                f"global_batch is {self.global_batch}, which two workers cannot "
                f"reach in batches of {self.worker_batch}."
            )

    @property
    def micro_batches(self) -> int:
        """On each of two workers."""
        return self.global_batch // (2 * self.worker_batch)


def defaults(profile: str, machine: Machine) -> dict[str, Any]:
    quick: dict[str, Any] = {"rounds": 6, "block_s": 0.05, "model": vision.default("mobilenet"), "time_limit_s": 10}
    quick |= {"message_kib": [1, 16, 256, 4096, 65536]}
    smoke: dict[str, Any] = {"rounds": 2, "block_s": 0.01, "model": "cnn", "message_kib": [1, 1024], "time_limit_s": 3}
    full = {"message_kib": [1, 8, 64, 512, 4096, 32768, 262144]} | ({} if machine.gpus else {"rounds": 12})
    return quick | {"smoke": smoke, "quick": {}, "full": full}[profile]


def all_reduce(p: Parameters, session: Session) -> Experiment:
    """An all-reduce between two processes, over each transport that this machine offers."""
    gpus, kind = len(session.machine.gpus), worker_kind(session.machine, 2)
    transports: dict[str, dict[str, Any]] = {"Gloo, loopback TCP": {"backend_override": "gloo"}}
    if gpus:
        transports["NCCL, sockets"] = {"site": links.nccl_sockets, "backend_override": "nccl"}
    if gpus > 1:  # on one card NCCL refuses two ranks of the same host, and only those can use these
        transports["NCCL, without P2P"] = {"site": links.nccl_shared_memory}
        transports["NCCL, its own choice"] = {"site": links.nccl_default}
    settings = []
    for size in (1024 * kib for kib in p.message_kib):
        strategy, floor = (partial(each, message_bytes=size) for each in (exchange.all_reduce, exchange.add_in_memory))
        alone = Setting("no transport", self_contained("all-reduce"), floor, 2, kind, tags={"message_bytes": size})
        two = replace(alone, strategy=strategy, workers=2, process_per_worker=True)
        settings += [*(replace(two, name=name, **how) for name, how in transports.items()), alone]
    experiment = session.rounds(settings, ALL_REDUCE_ROUNDS * p.rounds)
    with worker_pool() as pool:
        for setting, first in zip(settings[: len(transports)], experiment.points, strict=False):
            if setting.site and (log := pool.at(setting.site).log(0)).exists():
                first.log = [scrub(line) for line in telling_lines(log.read_text(errors="replace"))]
        pool.close_sites()
    return experiment


def _grad_bytes(workload: Workload) -> int:
    return sum(weight.nbytes for weight in trainable(workload.model()))


def _one_worker(p: Parameters, session: Session, name: str = "one worker", micro_batches: int = 0) -> Setting:
    strategy = partial(exchange.accumulate, micro_batches=micro_batches or 2 * p.micro_batches)
    workload, kind = classifier(p.model, p.data), worker_kind(session.machine, 1)
    return Setting(name, workload, strategy, p.global_batch, kind, phases=True)


def _two_workers(p: Parameters, session: Session, name: str, mbit_s: float | None = None, **options: Any) -> Setting:
    """The question's recipe under DDP: on the machine's own link, or on one limited to `mbit_s`."""
    kind = worker_kind(session.machine, 2)
    setting = replace(_one_worker(p, session, name), kind=kind, workers=2, process_per_worker=True)
    if mbit_s:
        why_not = "You asked for it." if p.emulate else session.lacks(links.linked_namespaces)
        if why_not:
            options["emulated_s_per_byte"] = link.send_s(1, mbit_s)
            setting = replace(setting, tags={"link_mbit_s": mbit_s, "emulated": why_not})
        else:
            setting = replace(setting, site=links.linked_namespaces, link_mbit_s=mbit_s, tags={"link_mbit_s": mbit_s})
    options.setdefault("micro_batches", p.micro_batches)
    return replace(setting, strategy=partial(exchange.accumulate_ddp, **options))


def break_even(p: Parameters, session: Session) -> Experiment:
    """The recipe on one worker, and on two: with no exchange, on the machine's own link, and on limited ones."""
    one, fast = _one_worker(p, session), _two_workers(p, session, "fast link")
    apart = replace(fast, name="no exchange", strategy=partial(exchange.accumulate, micro_batches=p.micro_batches))
    grad_bytes, rates = session.call(_grad_bytes, one.workload), p.link_mbit_s
    if rates is None:  # a pilot run places the rates on both sides of the break-even, and is not used otherwise
        pilot = [maybe(step_s, point) for point in session.rounds([one, apart], 2).points]
        if not all(pilot):
            raise RunFailed("The recipe ran out of memory. Choose a smaller model or worker_batch.")
        saved_s = max(pilot[0].value - pilot[1].value, pilot[0].value / 4)
        middle = link.break_even_mbit_s(saved_s, p.micro_batches, grad_bytes)
        rates = sorted({max(1.0, float(f"{middle * factor:.2g}")) for factor in AROUND_BREAK_EVEN})
    experiment = session.rounds([one, apart, fast] + [_two_workers(p, session, "limited link", rate) for rate in rates])
    return experiment.model_copy(update={"facts": {"grad_bytes": grad_bytes, "exchanges": p.micro_batches}})


def remedies(p: Parameters, session: Session) -> Experiment:
    """One change at a time on the slowest link, and the forum's advice on threads on both links."""
    slowest = min(float(point.tags.get("link_mbit_s", "inf")) for point in session.need("break-even").points)
    slow = partial(_two_workers, p, session, mbit_s=slowest)
    # What torch takes when OMP_NUM_THREADS is not set. Every other setting runs with one thread.
    unset: dict[str, Any] = {"threads": session.machine.cores, "budget_s": p.time_limit_s}
    settings = [
        _one_worker(p, session),
        _one_worker(p, session, "one worker, one pass", micro_batches=1),
        slow("as posted"),
        slow("no_sync()", no_sync=True),
        slow("larger worker batch", micro_batches=1),
        slow("small buckets", bucket_mb=SMALL_BUCKET_MB),
        slow("float16 gradients", half=True),
        slow("no_sync(), small buckets, float16", no_sync=True, bucket_mb=SMALL_BUCKET_MB, half=True),
        replace(slow("threads not set"), **unset),
        _two_workers(p, session, "fast link"),
        replace(_two_workers(p, session, "fast link, threads not set"), **unset),
    ]
    return session.rounds(settings)


EXPERIMENTS = {"all-reduce": all_reduce, "break-even": break_even, "remedies": remedies}
