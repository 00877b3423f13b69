"""The result file of `tune`. docs/results.md describes each field."""

from typing import Literal

from scalelab.results.format import Experiment, Place, Record, Result
from scalelab.results.points import step_times
from scalelab.results.stats import Estimate, ratio

PROOF = "proof"  # the experiment that the claim rests on. The others are named after their cures
EARLIER = ("earlier_step_s", "earlier_step_s_after")  # the proof's facts: what its two took during the search
INTERIM = "interim"  # its fact that says that its samples are the search's, and not those of new launches
TOGETHER = "together"  # a cure's fact that says that others were tried in the same launch, and share its gain
Status = Literal["kept", "advice", "rejected", "untried"]
UNSURE_GAIN = 1.15  # an interval that holds both this and 1 settles nothing
TWIN = "the original again"
NUDGED = "the original, nudged"
REDRAWN = "a change, nudged"


def gain_in(experiment: Experiment) -> Estimate:
    """Of its second point over its first. A cure keeps the batch."""
    return ratio(*map(step_times, experiment.points)).scaled(experiment.facts.get("batch_times", 1))


class Outcome(Record):
    id: str
    title: str
    status: Status
    why: str = ""  # it was not kept. Of advice, what the user must check
    lines: list[str] = []  # that advice would add to the source, without secrets
    place: Place | None = None
    arguments: list[str] = []  # that it adds to the command
    numerics: Literal["exact", "rounding"] = "exact"
    settles: list[str] = []
    caution: str = ""  # a setting of the user's that the edit overrules
    changes_training: bool = False  # and so is never more than advice


class Check(Record):
    """A launch's first steps, against those of the original."""

    losses: list[float] = []
    loss_gap: float = 0
    weights_gap: float = 0


class Tuned(Result):
    outcomes: list[Outcome] = []
    checks: dict[str, Check] = {}
    curves: dict[str, list[float]] = {}  # the loss in each step of some longer runs
    patch: str = ""  # to read: it has no secrets
    patch_file: str = ""
    patch_folder: str = "."
    command: str = ""  # with the arguments that were added
    extra_warmup_s: float = 0
    crossed_epoch: bool | None = None  # whether the checked steps did; None without a DataLoader
    diagnosis: Result | None = None
