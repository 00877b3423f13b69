"""The one kind of finding, and the finding that any run can raise."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from scalelab.results.format import Experiment, Machine

BUSY_CORE_SHARE = 0.1  # of the cores that the job wants; an idle system's own work stays far below it
BUSY_GPU_PCT = 10  # a desktop drawn on the same GPU stays below it
Severity = Literal["problem", "warning", "info"]


@dataclass(frozen=True)
class Where:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Quote(Where):
    text: str

    def __str__(self) -> str:
        return f"{super().__str__()}: {self.text}"


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str
    remedy: str
    step_s_after: float | None = None  # measured with the remedy applied
    quotes: tuple[Quote, ...] = ()  # the lines that it rests on
    where: Where | None = None  # in the user's source

    @property
    def at(self) -> str:
        """Its place, to follow its id, unless the message has it."""
        return f" at {self.where}" if self.where and str(self.where) not in self.message else ""

    def as_dict(self) -> dict[str, Any]:
        """The message carries the quotes too, for programs that show nothing else."""
        return asdict(self) | {"message": " ".join([self.message, *(f"“{quote.text}”" for quote in self.quotes)])}


def crowds(cores: float, wanted: float, allowed: float) -> bool:
    """Whether other programs that use these cores slow a job that wants those."""
    crowded = cores + wanted > allowed - 0.25 or cores > allowed / 2  # two "cores" are often one, by hyper-threading
    return crowded and cores > BUSY_CORE_SHARE * max(2, min(allowed, wanted))


def other_load(experiment: Experiment, machine: Machine) -> str:
    """What other programs used, if the machine counts as busy: they crowded the job's cores, or used its GPU."""
    used = [point.workers * point.threads + (point.loader_workers or 0) for point in experiment.points]
    used += [round(sample.cpu_cores or 0) for point in experiment.points for sample in point.samples]
    allowed = experiment.facts.get("allowed_cores", machine.cores)
    wanted = experiment.facts.get("wanted_cores", max(used, default=1))
    loads = []
    if crowds(experiment.other_cpu_cores or 0, wanted, allowed):
        loads.append(f"{experiment.other_cpu_cores:.1f} of the {allowed:.0f} CPU cores")
    if (experiment.other_gpu_pct or 0) > BUSY_GPU_PCT:
        loads.append(f"{experiment.other_gpu_pct:.0f}% of a GPU")
    return " and ".join(loads)


def busy_machine(experiments: dict[str, Experiment], machine: Machine) -> list[Finding]:
    loads = {name: other_load(experiment, machine) for name, experiment in experiments.items()}
    used = ", ".join(f"{load} during “{name}”" for name, load in loads.items() if load)
    message = f"Other programs used {used}. That slows many workers more than one, so distrust those times."
    return [Finding("busy-machine", "warning", message, "Stop the other programs and measure again.")] if used else []
