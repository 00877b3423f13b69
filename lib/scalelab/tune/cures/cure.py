"""What a cure is. docs/extending.md shows how to add one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from scalelab.tune.script import Change, Script

Rounds = Literal["no", "may", "yes"]  # "may" keeps the precision, and can change the order of the arithmetic
NOT_EXACT = "It lowers the precision, and only exact cures were asked for."
Caution = str | Callable[[Script], str]
Edits = Callable[[Script], list[Change]]


@dataclass(frozen=True)
class Cure:
    id: str
    title: str
    saves_s: Callable[[Script], float]  # a guess of the seconds in a step, which sets the order; 0 if it does not apply
    edits: Edits  # raises NoEdit where it finds no safe place
    rounds: Rounds
    settles: tuple[str, ...]  # the findings of a diagnosis that it answers
    caution: Caution  # what a few steps cannot show


CURES: list[Cure] = []


def cure(
    title: str, saves_s: Callable[[Script], float], rounds: Rounds = "no", settles: str = "", caution: Caution = ""
) -> Callable[[Edits], Edits]:
    def register(edits: Edits) -> Edits:
        name = edits.__name__.replace("_", "-")
        CURES.append(Cure(name, title, saves_s, edits, rounds, tuple(settles.split()), caution))
        return edits

    return register
