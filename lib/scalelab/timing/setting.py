"""A setting: one frozen description of something to measure."""

from dataclasses import dataclass, field

from scalelab.errors import BadInput
from scalelab.results.format import CPU_KINDS, Point, Tag, WorkerKind
from scalelab.strategies.job import Strategy
from scalelab.timing.pool import Site
from scalelab.workloads.workload import Workload


@dataclass(frozen=True)
class Training:
    """Train to an accuracy on the test images of `data`, instead of timing a block. Each round is a random seed."""

    data: str
    target_accuracy: float
    max_steps: int
    lr: float
    warmup: tuple[float, int] | None = None  # the rate to start from, and the steps that it takes to reach `lr`
    noise_scale: bool = False  # also measure the gradient noise scale along the run


@dataclass(frozen=True)
class Setting:
    name: str
    workload: Workload
    strategy: Strategy
    global_batch: int
    kind: WorkerKind
    workers: int = 1
    process_per_worker: bool = False
    threads: int = 1  # CPU threads per worker
    loader_workers: int | None = None  # None replays batches that are already loaded
    data_on_device: bool = False  # a TensorDataset then needs no copy
    phases: bool = False
    trace: bool = False  # keep utilisation over time
    neighbour_batch: int = 0  # keep the second worker busy with the same strategy, at this batch
    site: Site | None = None  # where its processes start
    backend_override: str = ""
    link_mbit_s: float | None = None  # the rate limit, at the site with a link
    training: Training | None = None
    budget_s: float | None = None  # for a setting that may crawl: it gets no further round after this long
    skip: str = ""  # why this setting cannot run here
    tags: dict[str, Tag] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.global_batch % self.workers:
            raise BadInput(f"A global batch of {self.global_batch} cannot be split evenly over {self.workers} workers.")

    @property
    def processes(self) -> int:
        return self.workers if self.process_per_worker else 1

    @property
    def on_gpu(self) -> bool:
        return self.kind not in CPU_KINDS

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU, so those talk through the host, as CPU ranks do."""
        return self.backend_override or ("nccl" if self.kind == "gpus" else "gloo")

    def as_point(self) -> Point:
        training: dict[str, Tag] = {"lr": self.training.lr} if self.training else {}
        return Point(
            name=self.name,
            workload=self.workload.name,
            strategy=getattr(self.strategy, "func", self.strategy).__name__,
            workers=self.workers,
            worker_kind=self.kind,
            global_batch=self.global_batch,
            threads=self.threads,
            loader_workers=self.loader_workers,
            tags=self.tags | training,
            status="skipped" if self.skip else "ok",
            note=self.skip,
        )
