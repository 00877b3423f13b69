"""The result file: what was run, on what, and the raw samples. docs/results.md describes each field."""

import json
import os
import statistics
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from scalelab import __version__
from scalelab.errors import BadInput
from scalelab.results.migrations import migrate
from scalelab.results.paths import STUDIES, PathLike, expanded, located
from scalelab.results.privacy import shareable

FORMAT = 1
NOT_RESULTS = (
    "explanation",
    "forecast",
    "difference",
    "tuning",
    "rehearsal",
)  # answers that `load_result` does not read
ANSWERS = ("diagnosis", *NOT_RESULTS)  # what the tools store

WorkerKind = Literal["gpus", "partitions", "shared-gpu", "cores", "shared-cores", "rehearsed"]
CPU_KINDS = ("cores", "shared-cores")
Status = Literal["ok", "out-of-memory", "timeout", "skipped"]
Tag = str | int | float | bool
Place = tuple[str, int]  # a file and a line


class Record(BaseModel, extra="forbid", allow_inf_nan=False):
    pass


class Gpu(Record):
    name: str
    memory_bytes: int
    multiprocessors: int


class Machine(Record):
    system: str
    cpu: str
    cores: int
    memory_bytes: int
    gpus: list[Gpu]
    python: str
    torch: str


class Sample(Record):
    """One setting in one round: a block of timed steps, or one training run."""

    round: int
    steps: PositiveInt
    elapsed_s: PositiveFloat
    phases_s: dict[str, NonNegativeFloat] = {}  # per step
    cpu_cores: float | None = None
    gpu_utilization_pct: float | None = None
    trace: list[tuple[float, float]] = []  # (seconds into the block, per cent busy)
    reached: bool | None = None
    accuracy: float | None = None
    loss: float | None = None
    noise_scale: float | None = None
    rank_step_s: list[PositiveFloat] = []  # each rank's own step, where the ranks did not wait for each other

    @property
    def step_s(self) -> float:
        return self.elapsed_s / self.steps


class Point(Record):
    """One setting and everything measured of it."""

    name: str
    workload: str
    strategy: str
    workers: PositiveInt
    worker_kind: WorkerKind
    global_batch: PositiveInt
    threads: PositiveInt = 1
    loader_workers: int | None = None
    tags: dict[str, Tag] = {}
    status: Status = "ok"
    note: str = ""
    facts: dict[str, float] = {}
    samples: list[Sample] = []
    log: list[str] = []  # lines that show what happened, such as NCCL's choice of transport
    kernels: list[tuple[int, float, float]] = []  # a short timeline of (stream, start_us, duration_us)
    spans: list[tuple[int, str, float, float]] = []  # a short timeline of (rank, phase, start_s, duration_s)


class LineCost(Record):
    """What one line of a diagnosed script cost, when it was reached in one way and did one kind of work."""

    stack: list[Place] = Field(min_length=1)  # the user's lines that led to it, and then itself
    kind: str
    part: str = ""  # what of a library it stands for
    samples_s: list[NonNegativeFloat] = Field(min_length=1)  # per step
    ranks: list[int]
    late_share: float = 0  # of the cost, what the usual rank does not pay
    every: PositiveInt = 1
    sleeps: bool = False  # it waits for a timer, a disk or a server, and so does not follow the machine's speed

    @property
    def seconds(self) -> float:
        return statistics.fmean(self.samples_s)


class Share(Record):
    """What a line or a module of a diagnosed script accounts for."""

    amount: float
    place: Place | None = None
    name: str = ""


class OutOfMemory(Record):
    """The moment at which a diagnosed script ran out, and the batch that was found to fit."""

    wanted_bytes: int
    scattered_bytes: int = 0
    others_bytes: int = 0
    passes: int = 0
    rows: int = 0
    fitting_rows: int = 0
    fitting_peak_bytes: int = 0
    failing_rows: int = 0  # the fewest that were tried and ran out too


class Usage(Record):
    """What one worker of a diagnosed script uses. Amounts are for a step, and 0 where they are not known."""

    on_gpu: bool = False
    peak_bytes: int = 0
    capacity_bytes: int = 0
    weights_bytes: int = 0
    gradients_bytes: int = 0
    optimizer_bytes: int = 0
    activations_bytes: int = 0
    holders: list[Share] = []  # of bytes
    growth_bytes: float = 0
    grows_on_host: bool = False
    out_of_memory: OutOfMemory | None = None
    flops: dict[str, float] = {}  # by precision
    recomputed_flops: float = 0
    attention: str = ""  # "eager" or "cudnn", where one of those kinds was seen
    modules: list[Share] = []  # of the forward and the backward pass
    kernels: float = 0
    kernels_s: float = 0
    kernels_step_s: float = 0  # where batches differ in size, the step with those that the kernels were timed on
    syncs: list[Share] = []
    tokens: float = 0  # of all workers, without padding
    padding_share: float | None = None
    trimmed_share: float = 0  # of all positions, what padding to the longest row saves
    knobs: dict[str, str] = {}  # by topic, the user's flag or config key


class Experiment(Record):
    points: list[Point]
    other_cpu_cores: float | None = None
    other_gpu_pct: float | None = None
    facts: dict[str, float] = {}
    notes: dict[str, str] = {}  # by topic: the cell that measured it, or what a diagnosis saw
    lines: list[LineCost] = []
    places: dict[str, Place] = {}  # where a diagnosed script makes each setting
    source: dict[str, dict[int, str]] = {}  # the script's text around those lines, by file and line
    usage: Usage | None = None


class Stored(Record):
    """What every result file begins with."""

    format: int = FORMAT
    scalelab: str
    study: str


class Result(Stored):
    profile: str
    parameters: dict[str, Any]
    machine: Machine
    measured_at: str
    experiments: dict[str, Experiment] = {}


S = TypeVar("S", bound=Stored)


def new_result(study: str, profile: str, parameters: dict[str, Any], machine: Machine) -> Result:
    return Result(
        scalelab=__version__,
        study=study,
        profile=profile,
        parameters=shareable(parameters),
        machine=machine,
        measured_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M UTC}",
    )


def load_result(path: PathLike) -> Result:
    """Read the result file of a study, a diagnosis or `compare_strategies`."""
    stored = read_stored(path)
    if stored.get("study") in NOT_RESULTS:
        raise BadInput(f"{path} holds no measurements, but scalelab's {stored['study']}. load_answer reads it.")
    return validate_stored(stored, Result, path)


def load_study(path: PathLike, study: str) -> Result:
    """A stored result, or a folder's, refused unless it is of `study`."""
    path = located(path)
    result = load_result(path / f"{study}.json" if path.is_dir() else path)
    if result.study != study:
        raise BadInput(f"{path} holds a result of {result.study!r}, not of {study}.")
    return result


def stored_in(folder: Path) -> dict[str, Path]:
    """A folder's result files, by study. They are named STUDY.json, so other JSON files are passed over."""
    files = {}
    for file in filter(Path.is_file, folder.glob("*.json")):
        with suppress(BadInput):
            if file.stem in STUDIES + ANSWERS or read_stored(file).get("study") == file.stem:
                files[file.stem] = file
    return {study: files[study] for study in in_order(sorted(files))}


def load_results(path: PathLike) -> list[Result]:
    """A file's result, or those of the studies and the diagnosis in a folder."""
    if not os.path.isdir(located(path)):  # noqa: PTH112  It never raises
        return [load_result(path)]
    results = [load_result(file) for study, file in stored_in(located(path)).items() if study not in NOT_RESULTS]
    if not results:
        raise BadInput(f"{path} holds none of a study's or a diagnosis's result files, which are named STUDY.json.")
    return results


def in_order(names: Iterable[str]) -> list[str]:
    """The shipped studies first."""
    return sorted(names, key=lambda name: [*STUDIES, name].index(name))


def read_stored(path: PathLike) -> dict[str, Any]:
    path = located(path)
    try:
        stored = json.loads(path.read_bytes(), object_hook=migrate)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON, or is damaged: {error}.") from None
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise BadInput(f"{path} is not a scalelab result: it has no format number.")
    if stored["format"] != FORMAT:
        raise BadInput(f"{path} has format {stored['format']}, and this scalelab reads {FORMAT}. Upgrade scalelab.")
    return stored


def validate_stored(stored: dict[str, Any], kind: type[S], path: PathLike) -> S:
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{path} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def save_result(result: Stored, path: PathLike) -> None:
    stored = {"format": result.format} | result.model_dump(mode="json", exclude_defaults=True)
    write_atomically(expanded(path), json.dumps(six_digits(stored), ensure_ascii=False, separators=(",", ":")) + "\n")


def six_digits(value: Any) -> Any:
    """Six digits are far below any timing's noise, and halve the file."""
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.6g}"))


def write_atomically(path: Path, text: str | bytes) -> None:
    """Leave either the old file or the whole new one, whatever happens."""
    draft = path.parent / f".{path.name}.{os.getpid()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
