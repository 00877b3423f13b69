"""What a reader takes from a file."""
# ruff: noqa: RUF012  pydantic copies its defaults

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from scalelab.answers.harmless import printable
from scalelab.explain.files import Unreadable
from scalelab.results.findings import Finding, Quote, Severity
from scalelab.results.format import Record
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.privacy import scrub

Kind = Literal[
    "nccl-log", "topology", "nccl-tests", "p2p-test", "trace", "profile-table", "gpu-log", "gpu-screen", "timings",
    "training-log", "out-of-memory", "lightning-profile", "prose", "question", "unknown",
]  # fmt: skip
Line = tuple[int, str]  # its number and its text
Quotes = dict[str, Line]  # by topic
Numbers = dict[str, float]  # batch sizes and the like, by role
Labels = dict[str, str]  # what may tell a run from another
Facts = dict[str, Any]
Cited = tuple[Quote, ...]
Findings = Iterator[Finding]


class Timing(BaseModel):
    per_s: float
    per: str = ""  # whose rate of samples it is: "worker", "node", "job", or "unsure" if it may be one GPU's
    line: Line
    is_tokens: bool = False
    length: int = 0  # the steps that its bar counts up to, or 0
    of_epoch: bool = False  # whether that is an epoch


class Pace(BaseModel):
    """By the times at which steps were logged."""

    noun: str  # what was counted, such as "step"
    step_s: float  # without stalls, unless they come every few steps
    mean_step_s: float
    steps: int
    stalls: int
    stall_share: float
    longest_stall_s: float
    longest_stall_step: int
    drift_s: tuple[float, float] | None  # a step in the first fifth, and in the last
    plot: list[tuple[float, float]]  # the step, and its time
    lines: list[Line]  # the first, the last, and that of the longest stall


class Loading(BaseModel):
    data_s: float
    step_s: float
    of_means: bool  # from running means, less their first step
    line: Line

    @property
    def share(self) -> float:
        return self.data_s / self.step_s

    @property
    def is_input_bound(self) -> bool:
        return 100 * self.share > INPUT_BOUND_PCT


class LoggedRun(BaseModel):
    workers: int | None
    unit: str
    batches: Numbers
    timings: dict[str, Timing]  # by quantity
    steps_seen: float | None
    labels: Labels
    lines: list[Line]  # that give its workers and its batch
    id: str = ""
    file: str = ""
    title: str = ""  # where that says more than the file's name
    nodes: float = 0
    pace: Pace | None = None
    by_clock: bool = False  # its step's time is the pace's
    loading: Loading | None = None

    @property
    def name(self) -> str:
        return self.title or self.file


class Curve(BaseModel):
    meaning: str = Field(alias="if")
    speedups: list[float]


class Series(BaseModel):
    """Runs that differ only in their workers."""

    name: str
    workers: list[int]
    nodes: list[float | None] = []
    speedup: float | None  # None if the readings differ
    efficiency: float | None
    measure: str
    readings: list[Curve]
    steps_per_s_ratio: float | None
    stated_speedup: float | None
    model_parallel: bool = False
    may_be_per_gpu: bool = False
    may_count_loaders: bool = False
    batch_from_bars: bool = False
    unit: str = "gpus"
    column: str = ""  # of a table
    runs: list[int | str] = []  # a table's by their lines, and those of logs by their ids


class Evidence(Record):
    name: str = ""
    kind: Kind
    facts: Facts = {}  # None where the file does not say
    quotes: Quotes = {}
    details: Facts = {}  # what findings and figures need beyond the facts
    error: str = ""

    def cite(self, *topics: str) -> Cited:
        return tuple(Quote(self.name, *self.quotes[topic]) for topic in topics if topic in self.quotes)

    def finding(self, name: str, severity: Severity, message: str, remedy: str, *topics: str) -> Finding:
        return Finding(name, severity, message, remedy, quotes=self.cite(*topics))

    def series(self) -> list[Series]:
        return [Series.model_validate(each) for each in self.facts.get("series", [])]

    def runs(self) -> list[LoggedRun]:
        return [LoggedRun.model_validate(each) for each in self.details.get("runs", [])]

    @property
    def line(self) -> int | None:
        """The first that it quotes."""
        return min(self.quotes.values())[0] if self.quotes else None


Parts = list[Evidence]  # of one file or several


def attempt(read: Callable[..., Iterable[Evidence]], *arguments: object) -> Parts:
    """One damaged part does not cost the others."""
    try:
        return list(read(*arguments))
    except Unreadable as reason:
        return [Evidence(kind="unknown", error=str(reason))]


def quoted(number: int, text: str) -> Line:
    """Also without folders, and without this machine's user and host."""
    return number, scrub(printable(text))


def listed(items: Sequence[object], most: int) -> str:
    return ", ".join(map(str, items[:most])) + (", …" if len(items) > most else "")
