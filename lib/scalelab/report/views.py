"""The views that work on any experiment: bars, lines, phases, a table and sentences."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd

from scalelab.errors import BadInput
from scalelab.report import display
from scalelab.report.labels import (
    INTERVALS,
    Curves,
    Marks,
    Quantity,
    Rows,
    axis,
    label,
    quantity,
    statement,
    why_missing,
)
from scalelab.results.arguments import refuse_unknown
from scalelab.results.curves import knee
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.points import baseline_of, maybe, phase_shares, pick, traits
from scalelab.results.stats import Estimate
from scalelab.results.table import table
from scalelab.results.words import sentences, workers_were

Choice = str | Mapping[str, Any] | None  # a setting's name, or fields and tags such as {"name": "ddp", "threads": 1}


def _note(rows: Rows) -> str:
    has_intervals = any(isinstance(each, Estimate) and each.low < each.high for _, each in rows)
    return INTERVALS if has_intervals else "Without intervals."


class Shown(str):
    """Text that its cell has already shown."""

    def _ipython_display_(self) -> None:
        pass


class Views:
    """An experiment, as its cell leaves it. `where` leaves out the settings with another value of a field or tag."""

    def __init__(self, name: str, fetch: Callable[[], Result], lead: str = "") -> None:
        self.name = name
        self._fetch = fetch
        self._lead = lead  # marks what is not this machine's

    @property
    def result(self) -> Result:
        return self._fetch()

    @property
    def runs(self) -> Experiment:
        return self.result.experiments.get(self.name, Experiment(points=[]))

    @property
    def table(self) -> pd.DataFrame:
        return table(self.runs)

    def pick(self, name: str, **where: Any) -> Point:
        """What was measured of one setting, for a later experiment to build on."""
        return pick(self.runs, name, **where)

    def values(self, key: str, **where: Any) -> list[Any]:
        """The values that a field or tag takes, in order."""
        return sorted({traits(point).get(key) for point in self._where(where, key)} - {None})

    def _where(self, where: Mapping[str, Any], *other_keys: str) -> list[Point]:
        points = self.runs.points
        if points:
            refuse_unknown([*where, *other_keys], [key for point in points for key in traits(point)], self.name, "tag")
        for key, wanted in where.items():
            allowed = wanted if isinstance(wanted, list | tuple) else [wanted]
            points = [point for point in points if key not in traits(point) or traits(point)[key] in allowed]
        return points

    def _chosen(self, choice: Choice, /, **where: Any) -> list[Point]:
        if isinstance(choice, str):
            refuse_unknown([choice], self.values("name") or [choice], self.name, "setting")
            choice = {"name": choice}
        return [] if choice is None else self._where({**where, **choice})

    def _rows(self, y: str | None, against: Choice, points: list[Point], *known: str) -> tuple[Quantity, Rows]:
        """The measure, and for each point its label and its estimate or the reason that it has none."""
        measure = quantity(y, self.runs, against is not None)
        baselines = self._chosen(against)

        def estimate(point: Point) -> Estimate:
            return measure.of(point, baseline_of(point, baselines)) if against else measure.of(point)

        if against:
            name = label(baselines[0], self.runs.points) if len(baselines) == 1 else against
            measure = measure._replace(label=f"{measure.label} relative to “{name}”")
        return measure, [
            (label(point, points, known), maybe(estimate, point) or why_missing(point)) for point in points
        ]

    def draw(
        self, title: str, points: list[Point], paint: Any, *data: Any, note: str = INTERVALS, rows: int = 0
    ) -> None:
        """Show a figure with the workers at its foot. `paint` is a function of axes, or its name in plot."""
        if not self.runs.points and not points:  # its cell has said that it was left out
            return
        if all(point.status == "skipped" for point in points):
            self.say(f"Not measured: {points[0].note if points else 'no setting matches.'}")
        elif display.shell():
            from scalelab.report import plot

            batch, *others = {traits(point)["batch"] for point in points}
            if batch > 1 and not others:
                note += f" Batch {batch:,} per worker."
            if any("emulated" in point.tags and point.worker_kind != "rehearsed" for point in points):
                note += " The limited link is EMULATED."
            models = dict.fromkeys(point.workload for point in points if "message_bytes" not in point.tags)
            note = f"Model: {', '.join(models)}. {note}" if models else note
            workers = workers_were(points, self.runs, self.result.machine)
            with plot.panel(f"{self._lead} {title}".strip(), workers, note, rows) as drawn:
                vars(plot).get(paint, paint)(drawn.axes, *data)
            display.show_panels([drawn])

    def bars(self, y: str | None = None, *, against: Choice = None, title: str = "", **where: Any) -> None:
        """A bar for each setting: its speed, or its speed-up `against` another."""
        points = self._where(where)
        measure, rows = self._rows(y, against, points)
        title = title or f"{self.name}: {measure.label}"
        self.draw(title, points, "bars", rows, measure.axis, measure.unit, note=_note(rows), rows=len(rows))

    def lines(
        self,
        x: str,
        y: str | None = None,
        *,
        against: Choice = None,
        title: str = "",
        marks: Marks = {},  # noqa: B006  These two are only read
        curves: Curves = {},  # noqa: B006
        **where: Any,
    ) -> None:
        """A line for each name, along a field or tag. `marks` are upright lines, and `curves` modelled ones."""
        points = self._where(where, x)
        tried = [point for point in points if point.status != "skipped"]
        places = [traits(point).get(x) for point in tried]
        if set(places) <= {None} or any(isinstance(place, str | bool) for place in places):
            return self.bars(y, against=against, title=title, **where)
        measure, rows = self._rows(y, against, tried, x)
        title = title or f"{self.name}: {measure.label} by {axis(x)}"
        names = [point.name for point in self.runs.points]
        data = rows, places, axis(x), measure.axis, measure.unit, marks, curves, names
        note = _note(rows).replace("Whiskers", "Whiskers and bands") if any(marks.values()) else _note(rows)
        self.draw(title, points, "lines", *data, note=note)

    def phases(self, *, title: str = "", **where: Any) -> None:
        """Each setting's step time, split into loading, forward, backward, waiting for other workers and the rest."""
        points = self._where(where)
        _, rows = self._rows("step_ms", None, points)
        shares = [phase_shares(point) if point.samples else {} for point in points]
        note = "Phases as the first worker sees them: sync includes waiting for any others. Whiskers: 95% intervals."
        title = title or f"{self.name}: where a step goes"
        self.draw(title, points, "phase_bars", rows, shares, note=note, rows=len(rows))

    def _statements(self, a: Choice, b: Choice, y: str | None, where: dict[str, Any]) -> tuple[list[str], list[Point]]:
        """A sentence for each setting that is `a`, and those settings."""
        peers = self.runs.points
        baselines = self._chosen(b)
        measure = quantity(y, self.runs, b is not None)
        points = [point for point in self._chosen(a, **where) if point not in baselines]
        if peers and not points:
            raise BadInput(f"{self.name} has no setting {a!r}{f' with {where}' if where else ''} beside its baseline.")
        return sentences(*(partial(statement, point, baselines, peers, measure) for point in points)), points

    def compare(self, a: Choice, b: Choice = None, y: str | None = None, **where: Any) -> str:
        """Say how much faster or slower `a` ran than `b`, with the interval. Without `b`, say what `a` measured."""
        return self.say(*self._statements(a, b, y, where)[0], role="" if self._lead else "comparison")

    def claim(
        self,
        said: str,
        a: Choice,
        b: Choice = None,
        y: str | None = None,
        *,
        above: float = 1,
        below: float = 0,
        unless: str = "",
        **where: Any,
    ) -> str:
        """Test a claim: that `compare` finds a value `above` or `below` a bound. `unless` says why it cannot."""
        bound = below or above or 1
        evidence, points = ([unless], []) if unless else self._statements(a, b, y, where)
        measure, rows = self._rows(y, b, points) if points else (None, [])
        sides = {each.side_of(bound) * (-1 if below else 1) for _, each in rows if isinstance(each, Estimate)}
        if 1 in sides:
            outcome = "Held" if len(sides) == 1 else "Partly held"
        else:
            outcome = "Cannot tell" if 0 in sides else "Did not hold" if sides else "Not tested"
        text = " ".join(evidence).replace("Not measured: ", "")
        if measure and sides and bound != 1:
            text += f" The claim needs {'under' if below else 'over'} {bound}{measure.unit}"
            text += ", which is ruled out." if sides == {-1} else "."
        html = display.part("quotation", said) + display.box(text, lead=f"{outcome}.")
        display.show_html(html, f"{said} {outcome}. {text}")
        return Shown(outcome)

    def knee(self, name: str, noun: str = "sample") -> Estimate | None:
        """Say below what batch the settings called `name` are mostly fixed cost. Returns it, for `marks`."""
        points = self._chosen(name)
        self.say(*sentences(lambda: knee(points).words(noun)))
        bend = maybe(knee, points)
        return bend.batch if bend and bend.where == "within" else None

    def say(self, *said: str, role: str = "") -> str:
        text = " ".join(said)
        if said:
            html = display.box(text, display.AMBER if self._lead else display.BLUE, self._lead)
            display.show_html(html, "\n".join(said), role)
        return Shown(text)

    def __repr__(self) -> str:
        return f"<Experiment {self.name!r}: {len(self.runs.points)} settings. See .bars(), .lines(x=...) and .table>"
