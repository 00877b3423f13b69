"""What a cure is. docs/extending.md shows how to add one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from scalelab.cures.source.script import Change, Script

Numerics = Literal["exact", "measured", "rounding"]  # "measured" keeps the precision, and can reorder the arithmetic
NOT_EXACT = "It lowers the precision, and only exact cures were asked for."
Edits = Callable[[Script], list[Change]]
Rule = Callable[[Script], Iterator[str]]  # for each condition, what the user must check; or "" if it is shown to hold


@dataclass(frozen=True)
class Cure:
    id: str
    title: str
    saves_s: Callable[[Script], float]  # a guess of the seconds in a step, which sets the order; 0 if it does not apply
    edits: Edits  # raises NoEdit where it finds no place for them
    rule: Rule
    numerics: Numerics
    settles: tuple[str, ...]  # the findings of a diagnosis that it answers
    takes_memory: bool = False  # so it is checked on the data's largest batch
    records: bool = False  # it compiles or records the model, and so needs its dropout as it is

    def compiles(self, script: Script) -> bool:
        return self.records and bool(self.id == "torch-compile" or script.trainer)

    def to_check(self, script: Script) -> str:
        """What keeps it from being shown safe for the whole run. Where two things do, checking one would mislead."""
        try:
            return " Also: ".join(filter(None, self.rule(script)))
        except Exception as error:  # source that cannot be followed shows nothing to be safe
            return f"Check that it suits the whole run: scalelab could not follow the source ({type(error).__name__})."


CURES: list[Cure] = []


def cure(
    title: str,
    saves_s: Callable[[Script], float],
    rule: Rule,
    numerics: Numerics = "exact",
    settles: str = "",
    **traits: bool,
) -> Callable[[Edits], Edits]:
    def register(edits: Edits) -> Edits:
        name = edits.__name__.replace("_", "-")
        CURES.append(Cure(name, title, saves_s, edits, rule, numerics, tuple(settles.split()), **traits))
        return edits

    return register
