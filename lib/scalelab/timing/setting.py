"""A setting: one frozen description of something to measure. Importing this imports no torch."""

import copy
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, NonNegativeInt

from scalelab import strategies
from scalelab.errors import BadInput
from scalelab.links.link import Fabric
from scalelab.links.named import Links, fabric_of
from scalelab.results.arguments import Count, Seconds, Text, refuse_unknown, validated
from scalelab.results.format import CPU_KINDS, Machine, Point, Tag, WorkerKind
from scalelab.results.privacy import shareable
from scalelab.timing.machine import worker_kind
from scalelab.workloads.recipe import Workload

DEFAULT_BATCH = 64


def _as_tag(value: Any) -> Tag:
    shown = shareable(value)
    return shown if isinstance(shown, Tag) else str(shown)


class _Fields(BaseModel, frozen=True, allow_inf_nan=False, extra="allow"):
    name: Text
    workload: InstanceOf[Workload]
    strategy: Callable[..., Any] | None = None  # by default `single` for one worker, and `ddp` for more
    batch: Count | None = None  # of each worker
    global_batch: Count | None = None  # or one to split among them
    workers: Count = 1
    tags: dict[str, Annotated[Tag, BeforeValidator(_as_tag)]] = {}
    # These three follow from the strategy and the machine, unless they are given.
    kind: WorkerKind | None = None
    processes: bool | None = None  # a process for each worker
    backend: Literal["gloo", "nccl"] | None = None
    threads: Count = 1  # CPU threads per worker
    loader_workers: NonNegativeInt | None = None  # None replays batches that are already loaded
    data_on_device: bool = False  # a TensorDataset then needs no copy
    link_mbit_s: Seconds | None = None  # limits the link between two processes
    emulate_link: bool = False  # rehearses that link, even where a real one can be made
    link: Links | None = None  # rehearses the workers
    mps: bool | None = None  # under a private MPS daemon, or under none
    cudnn_benchmark: bool = False  # lets cuDNN try out its kernels
    neighbour_batch: NonNegativeInt = 0  # keeps the second worker busy with the same strategy, at this batch
    # With a target, a round is a training run from a new seed, instead of a timed block.
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    target_loss: float | None = None
    max_steps: Count = 1000
    lr: Seconds | None = None
    warmup: tuple[float, Count] | None = None  # the rate to start from, and the steps that it takes to reach `lr`
    # What is measured beside the time.
    phases: bool = True
    trace: bool = False  # utilisation over time
    timeline: bool = False  # the GPU's kernels, under the profiler afterwards
    noise_scale: bool = False  # along a training run
    facts: Callable[[], dict[str, float]] | None = None  # called in a worker afterwards
    budget_s: Seconds | None = None  # for a setting that may crawl: it gets no further round after this long
    needs_gpu: bool = False
    skip: str = ""  # why it cannot run here
    env: Any = None  # an environments.WorkerEnv, where its processes start
    fabric: InstanceOf[Fabric] | None = None  # what `link` names


class Setting:
    """One thing to measure. docs/notebooks.md lists the keywords. Any other keyword is an option of the strategy."""

    def __init__(self, name: str, workload: Workload, strategy: Callable[..., Any] | None = None, **given: Any) -> None:
        if not isinstance(workload, Workload):
            raise BadInput(f"The second argument of Setting {name!r} must be a workload(model, data).")
        if given.get("batch") and given.get("global_batch"):
            raise BadInput(f"Setting {name!r}: give batch, which each worker gets, or global_batch, which they split.")
        self._given: dict[str, Any] = {"name": name, "workload": workload, "strategy": strategy} | given
        self._fields = validated(_Fields, self._given, f"Setting {name!r}")
        self.options: Any = self._fields.model_extra  # the strategy's keyword arguments
        for key in self.tags.keys() & {"name", "workers", "threads", "loader_workers"}:
            if self.tags[key] != getattr(self, key):
                raise BadInput(f"Setting {name!r}: its tag {key} says otherwise than its own {key}. Rename the tag.")
        if (self.global_batch or 0) % self.workers:
            raise BadInput(f"A global batch of {self.global_batch} cannot be split evenly over {self.workers} workers.")

    def vary(self, name: str | None = None, strategy: Any = None, **changes: Any) -> "Setting":
        """A copy with another name and these changes. New tags join the old ones."""
        if changes.keys() & {"batch", "global_batch"}:
            changes = {"batch": None, "global_batch": None} | changes
        tags = changes.get("tags") or {}
        changes |= {
            "name": name or self.name,
            "strategy": strategy or self.strategy,
            "tags": self.tags | tags if isinstance(tags, dict) else tags,
        }
        return Setting(**self._given | changes)

    def __getattr__(self, field: str) -> Any:
        if field not in _Fields.model_fields:
            raise AttributeError(f"A Setting has no {field!r}.")
        return getattr(self._fields, field)

    def __repr__(self) -> str:
        return f"<Setting {shareable(self._given | {'workload': self.workload.name})}>"

    def on(self, machine: Machine) -> "Setting":
        """With all that follows from the strategy and the machine filled in."""
        strategy = self.strategy or (strategies.ddp if self.workers > 1 else strategies.single)
        plain = getattr(strategy, "func", strategy)
        fabric = fabric_of(self.link, self.workers) if self.link else None
        kind = self.kind or worker_kind(machine, 1 if fabric else self.workers)
        own = list(inspect.signature(strategy).parameters)[1:]
        if "num_workers" in self.options.keys() - own:
            raise BadInput(f"Setting {self.name!r}: a DataLoader's num_workers is called loader_workers here.")
        refuse_unknown(self.options, [*own, *_Fields.model_fields], f"Setting {self.name!r}", "keyword")
        processes = plain in (strategies.ddp, strategies.fsdp) if self.processes is None else self.processes
        if plain is strategies.single and self.workers > 1 and not processes:
            raise BadInput(f"Setting {self.name!r}: {self.workers} workers need a strategy such as strategies.ddp.")
        if self.link_mbit_s and not (processes and self.workers == 2):
            raise BadInput(f"Setting {self.name!r}: link_mbit_s limits the link between exactly two processes.")
        if fabric and (self.link_mbit_s or (self.workers > 1 and not processes)):
            raise BadInput(f"Setting {self.name!r}: link rehearses processes, as under ddp, and takes no link_mbit_s.")
        if self.trains and (fabric or (self.emulate_link and self.link_mbit_s)) and self.workers > 1:
            raise BadInput(
                f"Setting {self.name!r}: rehearsed workers exchange no gradients, so they cannot train to a target. "
                "Train one worker at the global batch, and rehearse the step."
            )
        if self.target_accuracy and self.target_loss is not None:
            raise BadInput(f"Setting {self.name!r}: give target_accuracy or target_loss, and not both.")
        if self.cudnn_benchmark and (self.link_mbit_s or self.mps is not None):
            raise BadInput(f"Setting {self.name!r}: cudnn_benchmark cannot be combined with link_mbit_s or mps.")
        wants_gpu = self.needs_gpu or self.mps or self.timeline or self.backend == "nccl" or kind not in CPU_KINDS
        no_gpu = "This needs a GPU." if wants_gpu else ""
        no_gpu = "nn.DataParallel does nothing without a GPU." if plain is strategies.dataparallel else no_gpu
        no_dicts = self.workload.has_dicts and getattr(plain, "needs_tensors", False)
        unable = self.workload.skip or ("This takes batches of tensors, and no dicts." if no_dicts else "")
        filled = self.replace(
            strategy=strategy,
            kind=kind,
            processes=processes,
            fabric=fabric if self.workers > 1 else None,
            global_batch=self.global_batch or (self.batch or DEFAULT_BATCH) * self.workers,
            # NCCL refuses two ranks on one GPU, so those talk through the host, as CPU ranks do.
            backend=self.backend or ("nccl" if kind == "gpus" else "gloo"),
            skip=self.skip or unable or (no_gpu if kind in CPU_KINDS or not machine.gpus else ""),
        )
        if self.trains:
            return filled.replace(loader_workers=self.loader_workers or 0, data_on_device=not self.loader_workers)
        return filled

    def replace(self, **fields: Any) -> "Setting":
        """For the library's own use: unchecked, and with no other field following."""
        changed = copy.copy(self)
        changed._fields = self._fields.model_copy(update=fields)
        return changed

    @property
    def process_count(self) -> int:
        return self.real_workers if self.processes else 1

    @property
    def real_workers(self) -> int:
        return 1 if self.fabric else self.workers

    @property
    def trains(self) -> bool:
        return bool(self.target_accuracy) or self.target_loss is not None

    @property
    def on_gpu(self) -> bool:
        return self.kind not in CPU_KINDS

    def as_point(self) -> Point:
        same = self._fields.model_dump(include={"name", "workers", "global_batch", "threads", "loader_workers"})
        tags = self.tags | {key: value for key in ("lr", "link_mbit_s") if (value := getattr(self, key))}
        if self.link and self.fabric:
            tags["link"] = self.fabric.names
        return Point(
            workload=self.workload.name,
            strategy=shareable(getattr(self.strategy, "func", self.strategy)),
            worker_kind="rehearsed" if self.fabric else self.kind,
            tags=tags,
            facts={"split": bool(self._given.get("global_batch"))} if self.workers > 1 else {},
            status="skipped" if self.skip else "ok",
            note=self.skip,
            **same,
        )
