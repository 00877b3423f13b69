"""`compare_results`, and the difference that it returns."""

import math
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter
from typing import Any

import pandas as pd

from scalelab import __version__
from scalelab.answers.answer import Answer, aligned, paragraph
from scalelab.answers.harmless import printable
from scalelab.compare.rows import DRIFT, Row
from scalelab.compare.summary import summarise
from scalelab.errors import BadInput
from scalelab.report import display
from scalelab.results.format import Result, Stored, load_results
from scalelab.results.paths import PathLike, located
from scalelab.results.privacy import scrub
from scalelab.results.stats import Estimate, exact
from scalelab.results.words import interval

COLUMNS = ["setting", "unit", "A", "B", "B's speed over A's", "B is"]
EXPERIMENT = attrgetter("experiment")
LONGEST_TEXT = 2000


class PairedResults(Stored):
    names: tuple[str, str]
    pairs: list[tuple[Result, Result]]
    unpaired: list[str] = []  # noqa: RUF012  Studies that only one of two folders holds


def compare_results(a: PathLike, b: PathLike) -> "Difference":
    """Set two stored results side by side, or the results that two folders both hold."""
    ours, theirs = ({result.study: result for result in load_results(path)} for path in (a, b))
    pairs = [(ours[study], theirs[study]) for study in ours if study in theirs]
    if not pairs:
        first, second = (printable(", ".join(studies)) for studies in (ours, theirs))
        raise BadInput(f"Only results of one kind can be compared, but {a} holds {first} and {b} holds {second}.")
    unpaired = sorted(ours.keys() ^ theirs.keys()) if located(a).is_dir() and located(b).is_dir() else []
    stored = PairedResults(scalelab=__version__, study="difference", names=_names(a, b), pairs=pairs, unpaired=unpaired)
    try:
        return Difference(stored)
    except (LookupError, ValueError, TypeError) as error:
        raise BadInput(f"{a} or {b} is unfinished or damaged ({error!r}).") from None


def _names(*paths: PathLike) -> Any:
    """The last parts of two paths that differ. The rest is left out, so that a page can be shared."""
    parts = list(zip(*(reversed(located(path).resolve().parts) for path in paths), strict=False))
    return [printable(scrub(name), 60) for name in next(((a, b) for a, b in parts if a != b), parts[0])]


def _text(estimate: Estimate | None, unit: str = "") -> str:
    return interval(estimate, unit) if estimate else "not measured"


def _cells(row: Row) -> list[str]:
    return [printable(row.setting), row.unit, _text(row.a), _text(row.b), _text(row.ratio, "×"), row.outcome]


def _wrapped(text: str) -> str:
    return paragraph(printable(text, LONGEST_TEXT), "  ")


class Difference(Answer):
    STORED = PairedResults
    PARTS = ("overview", "settings")

    def __init__(self, result: PairedResults) -> None:
        super().__init__(result)
        self._summaries = [summarise(a, b) for a, b in result.pairs]
        self._several = len(result.pairs) > 1
        self._answer = self._summaries[0].answer
        if self._several:
            self._answer = "; ".join(f"{each.study}: {each.answer.split('. ')[0]}" for each in self._summaries) + "."
        if result.unpaired:
            self._answer += f" Only one of them holds {', '.join(result.unpaired)}."

    @property
    def table(self) -> pd.DataFrame:
        """One row per setting that both have, with the intervals' ends in columns of their own."""
        records = []
        for summary in self._summaries:
            for row in summary.settings:
                record = {"study": summary.study} | vars(row)
                for name in ("a", "b", "ratio"):
                    record |= (getattr(row, name) or exact(math.nan)).columns(name)
                records.append(record)
        return pd.DataFrame(records)

    def as_dict(self) -> dict[str, Any]:
        a, b = self.result.names
        return {
            "a": a,
            "b": b,
            "answer": self._answer,
            "drift": DRIFT,
            "results": list(map(asdict, self._summaries)),
            "unpaired": self.result.unpaired,
        }

    def _heading(self) -> tuple[str, str, str]:
        return "A scalelab comparison", "What changed from {} (A) to {} (B)?".format(*self.result.names), self._answer

    def __str__(self) -> str:
        lines = ["A: {}\nB: {}\n".format(*self.result.names), _wrapped(self._answer)]
        for summary in self._summaries:
            if self._several:
                lines += ["", _wrapped(f"{summary.study}: {summary.answer}")]
            lines += [_wrapped(f"Caution: {text}") for text in summary.cautions]
            lines.append("")
            for what, sides in summary.overview.items():
                lines.append(_wrapped(f"{what}: {' → '.join(dict.fromkeys(sides.values()))}"))
            for name, rows in groupby(summary.settings, EXPERIMENT):
                lines += ["", *aligned([[printable(name), *COLUMNS[1:]], *map(_cells, rows)], str.ljust)]
        return "\n".join(lines)

    def _show_overview(self) -> None:
        for summary in self._summaries:
            boxes = [display.box(summary.answer, lead=f"{summary.study}:")] if self._several else []
            boxes += [display.box(text, display.AMBER, "Caution:") for text in summary.cautions]
            rows = [[what, *sides.values()] for what, sides in summary.overview.items()]
            display.show_html("".join(boxes) + display.wrapped_table(rows, ["", "A", "B"]), summary.answer)

    def _show_settings(self) -> None:
        from scalelab.compare.figures import ratios

        for summary, results in zip(self._summaries, self.result.pairs, strict=True):
            groups = groupby((row for row in summary.settings if row.ratio), EXPERIMENT)
            panels = [ratios(name, list(rows), results) for name, rows in groups]
            display.show_panels(panels, f"No setting of {summary.study} was measured in both.")
            rows = [[row.experiment, *_cells(row), row.note] for row in summary.settings]
            display.show_table(rows, ["experiment", *COLUMNS, "note"], folded_under=f"The numbers of {summary.study}")
