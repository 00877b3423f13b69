"""`compare_results`, and the difference that it returns."""

import math
from dataclasses import asdict
from html import escape
from typing import Any

import pandas as pd

from scalelab import __version__
from scalelab.answers.answer import Answer, aligned, paragraph
from scalelab.answers.harmless import printable
from scalelab.compare.pairing import DRIFT, Row
from scalelab.compare.summary import Summary, summarise
from scalelab.errors import BadInput
from scalelab.results.format import Result, Stored, load_results
from scalelab.results.paths import PathLike, located
from scalelab.results.privacy import scrub
from scalelab.results.stats import Estimate
from scalelab.results.words import interval

BRIEF_ROWS = 5  # of each study in the terminal, where there are several
MISSING = Estimate(math.nan, math.nan, math.nan)
COLUMNS = ["setting", "unit", "A", "B", "B's speed over A's", "B is"]


class Pairs(Stored):
    names: tuple[str, str]
    pairs: list[tuple[Result, Result]]
    unpaired: list[str] = []  # noqa: RUF012  Studies that only one of two folders holds


def compare_results(a: PathLike, b: PathLike) -> "Difference":
    """Set two stored results side by side, or the results that two folders both hold."""
    ours, theirs = ({result.study: result for result in load_results(path)} for path in (a, b))
    if not (pairs := [(ours[study], theirs[study]) for study in ours if study in theirs]):
        first, second = (printable(", ".join(each)) for each in (ours, theirs))
        raise BadInput(f"Only results of one kind can be compared, but {a} holds {first} and {b} holds {second}.")
    unpaired = sorted(ours.keys() ^ theirs.keys()) if located(a).is_dir() and located(b).is_dir() else []
    stored = Pairs(
        scalelab=__version__,
        study="difference",
        names=_names(_place(a, ours), _place(b, theirs)),
        pairs=pairs,
        unpaired=unpaired,
    )
    try:
        return Difference(stored)
    except (LookupError, ValueError, TypeError) as error:
        raise BadInput(f"{a} or {b} is unfinished or damaged ({error!r}).") from None


def _place(given: PathLike, held: dict[str, Result]) -> tuple[str, ...]:
    """STUDY.json is known by its folder."""
    path = located(given).resolve()
    return (path.parent if path.is_file() and path.stem in held else path).parts


def _names(a: tuple[str, ...], b: tuple[str, ...]) -> tuple[str, str]:
    """The last parts of two paths that differ. The rest is left out, so that a page can be shared."""
    ours, theirs = next(((x, y) for x, y in zip(a[::-1], b[::-1], strict=False) if x != y), (a[-1], b[-1]))
    return printable(scrub(ours), 60), printable(scrub(theirs), 60)


def _cells(row: Row) -> list[str]:
    def text(estimate: Estimate | None, unit: str = "") -> str:
        return interval(estimate, unit) if estimate else "not measured"

    ratio = text(row.ratio, "×") if row.ratio else ""
    return [printable(row.setting), row.unit, text(row.a), text(row.b), ratio, row.outcome]


def _clearness(row: Row) -> float:
    return max(row.ratio.low, 1 / row.ratio.high) if row.ratio and not row.note else 0


def _by_experiment(rows: list[Row]) -> dict[str, list[Row]]:
    return {name: [row for row in rows if row.experiment == name] for name in dict.fromkeys(r.experiment for r in rows)}


class Difference(Answer):
    STORED, PARTS = Pairs, ("overview", "settings")

    def __init__(self, result: Pairs) -> None:
        super().__init__(result)
        self._summaries: list[Summary] = [summarise(a, b) for a, b in result.pairs]

    @property
    def table(self) -> pd.DataFrame:
        """One row per setting that both have, with the intervals' ends in columns of their own."""
        records = []
        for study, row in ((each.study, row) for each in self._summaries for row in each.settings):
            record: dict[str, Any] = {"study": study}
            for name, value in vars(row).items():
                record |= (value or MISSING).columns(name) if name in ("a", "b", "ratio") else {name: value}
            records.append(record)
        return pd.DataFrame(records)

    def as_dict(self) -> dict[str, Any]:
        results = [
            asdict(each) | {"overview": {what: {"a": a, "b": b} for what, a, b in each.overview}}
            for each in self._summaries
        ]
        a, b = self.result.names
        return {
            "a": a,
            "b": b,
            "answer": self._answer(),
            "drift": DRIFT,
            "results": results,
            "unpaired": self.result.unpaired,
        }

    def _answer(self) -> str:
        if len(self._summaries) == 1:
            return self._summaries[0].answer
        return "; ".join(f"{each.study}: {each.answer.partition('. ')[0]}" for each in self._summaries) + "."

    def _heading(self) -> tuple[str, str, str]:
        return "A scalelab comparison", "What changed from {} (A) to {} (B)?".format(*self.result.names), self._answer()

    def _unpaired(self) -> list[str]:
        studies = printable(", ".join(self.result.unpaired))
        return [f"Only one of them holds {studies}."] if studies else []

    def __str__(self) -> str:
        lines = ["A: {}\nB: {}".format(*self.result.names), *self._unpaired()]
        for each in self._summaries:
            lines += ["", paragraph(printable(f"{each.study}: {each.answer}", 2000))]
            lines += [paragraph(printable(f"Caution: {text}", 2000), "  ") for text in each.cautions]
            facts = [[printable(text, 2000) for text in fact] for fact in each.overview]
            lines += ["", *aligned([["", "A", "B"], *(fact for fact in facts if max(map(len, fact)) <= 40)], str.ljust)]
            for what, a, b in (fact for fact in facts if max(map(len, fact)) > 40):
                sides = {"both": a} if a == b else {"A": a, "B": b}
                lines += [paragraph(f"{what} of {side}: {text}", "  ") for side, text in sides.items()]
            rows = each.settings
            if len(self._summaries) > 1 and len(rows) > BRIEF_ROWS:
                lines += ["", f"These are the {BRIEF_ROWS} clearest differences. Compare one study to see them all."]
                rows = sorted(rows, key=_clearness, reverse=True)[:BRIEF_ROWS]
            for name, own in _by_experiment(rows).items():
                lines += ["", *aligned([[printable(name), *COLUMNS[1:]], *map(_cells, own)], str.ljust)]
        return "\n".join(lines)

    def _titled(self, display: Any, each: Summary) -> None:
        if len(self._summaries) > 1:
            display.show_html(f"<h3>{escape(each.study)}</h3>{display.box(each.answer)}", each.study)

    def _show_overview(self, display: Any) -> None:
        for each in self._summaries:
            self._titled(display, each)
            cautions = "".join(display.box(text, display.AMBER, "Caution:") for text in each.cautions)
            display.show_html(cautions + display.wrapped_table(each.overview, ["", "A", "B"]), each.answer)
        for text in self._unpaired():
            display.show_html(display.box(text, display.AMBER), text)

    def _show_settings(self, display: Any) -> None:
        from scalelab.compare.figures import ratios

        for each, results in zip(self._summaries, self.result.pairs, strict=True):
            self._titled(display, each)
            groups = _by_experiment([row for row in each.settings if row.ratio])
            display.show_panels([ratios(own, results) for own in groups.values()], "No setting was measured in both.")
            rows = [[row.experiment, *_cells(row), row.note] for row in each.settings]
            display.show_table(rows, ["experiment", *COLUMNS, "note"], folded_under="The numbers")
