"""A rehearsal's result file. docs/results.md describes it."""

from pydantic import PositiveFloat, PositiveInt

from scalelab.links.link import Fabric, Kind
from scalelab.results.format import Place, Record, Result, Sample

STUDY = "rehearsal"


class Collective(Record):
    """Of one kind, among groups of one size, from one line. The numbers are a step's."""

    kind: Kind
    group_size: int
    place: Place | None
    calls: float
    bytes: float
    seconds: float  # for which it occupies its link


class OnLinks(Record):
    fabric: Fabric  # without a link that the job does not use
    collectives: list[Collective]
    samples: list[Sample] = []  # none if the budget did not allow them


class Chore(Record):
    """Work that only rank 0 does."""

    place: Place
    share: float  # of a step


class Job(Record):
    """One launch: the command, or a variant of it, at one count."""

    arguments: str = ""
    gpus: PositiveInt
    gpus_per_node: PositiveInt
    fits: bool
    links: list[OnLinks]
    free_samples: list[Sample] = []
    unloaded_samples: list[Sample] = []  # the same with batches replayed, where it has loader workers
    series: int = 0  # jobs of one series took turns in the same rounds
    was_busy: bool = False
    steps_s: list[PositiveFloat] = []  # some in a row, with a free link
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    global_batch: int = 0  # 0 where it is not known, as are the next two
    sample_tokens: float = 0
    epoch_steps: float = 0
    grad_bytes: int = 0
    sharding: str = ""
    backend: str = ""
    cores: int = 1  # that it could use
    cpu_s: float = 0  # that it and its loader workers use in a step
    loader: Place | None = None
    chores: list[Chore] = []


class Rehearsed(Result):
    asked_gpus: list[int]
    price: PositiveFloat | None = None
    jobs: list[Job]
    left_out: list[str] = []  # a sentence for each count that has no job
