"""The views that work on any experiment: bars, lines, phases, a table and a sentence."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pandas as pd

from scalelab.errors import BadInput
from scalelab.report import display, labels
from scalelab.report.labels import Quantity
from scalelab.results import points as read
from scalelab.results.arguments import refuse_unknown
from scalelab.results.format import Experiment, Point, Result
from scalelab.results.stats import Estimate, NotMeasured
from scalelab.results.table import table
from scalelab.results.words import sentences, versus

Choice = str | Mapping[str, Any]  # a setting's name, or fields and tags such as {"name": "ddp", "threads": 1}


def comparison(point: Point, baselines: list[Point], peers: list[Point]) -> str:
    """One setting against the baseline that it was varied from."""
    baseline = read.baseline_of(point, baselines)
    context, other = labels.details(point, peers), labels.details(baseline, peers)
    names = f"“{point.name}”", f"“{baseline.name}”"
    if point.name == baseline.name:
        names, context = (f"“{point.name}” with {' and '.join(context)}", f"with {' and '.join(other)}"), []
    clause = versus(*names, read.speedup(point, baseline), headline=True)
    if read.trains(point):
        context.append("the same target to reach")
    return f"with {' and '.join(context)}, {clause}" if context else clause


class Shown(str):
    """Text that its cell has already shown."""

    def _ipython_display_(self) -> None:
        pass


class Views:
    """An experiment, as its cell leaves it. `where` leaves out the settings that have another value of a field or tag."""

    def __init__(
        self, name: str, fetch: Callable[[], Result], reference: bool = False, into: list[Any] | None = None
    ) -> None:
        self.name, self._fetch, self._reference, self._into = name, fetch, reference, into  # it takes the figures

    @property
    def result(self) -> Result:
        return self._fetch()

    @property
    def runs(self) -> Experiment:
        return self.result.experiments.get(self.name) or Experiment(points=[])

    @property
    def table(self) -> pd.DataFrame:
        """One row per setting."""
        return table(self.runs)

    @property
    def facts(self) -> dict[str, float]:
        return self.runs.facts

    def pick(self, name: str, **where: Any) -> Point:
        """What was measured of one setting, for a later experiment to build on."""
        try:
            return read.pick(self.runs, name, **where)
        except NotMeasured as reason:
            raise BadInput(f"{self.name}: {reason}") from None

    def _where(self, where: Mapping[str, Any]) -> list[Point]:
        found = [(point, read.traits(point)) for point in self.runs.points]
        if found:
            refuse_unknown(where, list({key: 0 for _, own in found for key in own}), self.name, "tag")
        allowed = {key: value if isinstance(value, list | tuple) else [value] for key, value in where.items()}
        return [point for point, own in found if all(key not in own or own[key] in allowed[key] for key in allowed)]

    def _chosen(self, choice: Choice, where: Mapping[str, Any]) -> list[Point]:
        wanted = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
        if "name" in wanted and (names := list(dict.fromkeys(point.name for point in self.runs.points))):
            refuse_unknown([wanted["name"]], names, self.name, "setting")
        return self._where({**where, **wanted})

    def _reader(self, y: str | Quantity | None, against: Choice | None) -> tuple[Quantity, Callable[[Point], Any]]:
        """The quantity, and what gives a point's value or the reason that it has none."""
        found = labels.quantity(y, self.runs, against is not None)
        if (found.unit == "×") != (against is not None):
            raise BadInput('against goes with "speedup" and "step_time", which need it, and with no other measure.')
        if against is None:
            return found, partial(labels.value_or_why, find=found.of)
        baselines = self._chosen(against, {})
        name = (
            labels.label(baselines[0], self.runs.points)
            if len(baselines) == 1
            else " ".join({b.name for b in baselines})
        )
        relative = found._replace(label=f"{found.label} over “{name}”")
        return relative, partial(labels.value_or_why, find=lambda p: found.of(p, read.baseline_of(p, baselines)))

    @contextmanager
    def figure(
        self, title: str, points: list[Point], note: str = "", rows: int = 0, key: bool = False
    ) -> Iterator[Any]:
        """Gives the axes of a figure whose foot says what the workers were, and shows it."""
        from scalelab.report import plot

        notes = [note or plot.INTERVALS]
        if len(batches := {read.traits(point)["batch"] for point in points}) == 1 and min(batches) > 1:
            notes.append(f"Batch {min(batches):,} per worker.")
        if any("emulated" in point.tags for point in points):
            notes.append("The limited link is EMULATED.")
        title = ("GPU reference: " if self._reference else "") + title[:1].upper() + title[1:]
        with plot.panel(title, self.result, self.name, points, " ".join(notes), rows) as drawn:
            yield drawn.axes
        if self._into is None:
            display.show_panel(drawn, key and not self._reference)
        else:
            self._into.append(drawn)

    def _worth_drawing(self, points: list[Point]) -> bool:
        if points and all(point.status == "skipped" for point in points):
            self.say(f"Not measured: {points[0].note}")
        return bool(display.shell() or self._into is not None) and any(point.status != "skipped" for point in points)

    def bars(
        self,
        y: str | Quantity | None = None,
        *,
        against: Choice | None = None,
        title: str = "",
        key: bool = False,
        **where: Any,
    ) -> None:
        """A bar for each setting: its speed, or its speed-up `against` another. `key` puts it on the index page."""
        from scalelab.report import plot

        if (points := self._where(where)) and (found := self._reader(y, against)) and self._worth_drawing(points):
            measure, value = found
            rows = [(labels.label(point, points), value(point)) for point in points]
            with self.figure(title or f"{self.name}: {measure.label}", points, rows=len(rows), key=key) as axes:
                plot.bars(axes, rows, measure.label, measure.unit, mark=1 if measure.unit else None)

    def lines(
        self,
        x: str,
        y: str | Quantity | None = None,
        *,
        against: Choice | None = None,
        title: str = "",
        key: bool = False,
        marks: Mapping[str, Estimate | None] = {},
        curves: Mapping[str, Sequence[tuple[float, float]]] = {},
        **where: Any,
    ) -> None:
        """A line for each name along a field or tag. `marks` are upright lines, and `curves` dashed, modelled ones."""
        from scalelab.report import plot

        self._where({x: None})
        if not ((points := self._where(where)) and (found := self._reader(y, against)) and self._worth_drawing(points)):
            return
        (measure, value), series = found, dict[str, list[tuple[Any, Any]]]()
        for point in (point for point in points if point.status != "skipped"):
            series.setdefault(labels.label(point, points, [x]), []).append((read.traits(point).get(x), value(point)))
        places = [at for own in series.values() for at, _ in own if at is not None]
        if not places or any(isinstance(at, str | bool) for at in places):
            return self.bars(y, against=against, title=title, key=key, **where)
        if len(set(places)) == len(places) == len(series):  # each setting is named after its place
            series = {"": [mark for own in series.values() for mark in own]}
        with self.figure(title or f"{self.name}: {measure.label} by {labels.axis(x)}", points, key=key) as axes:
            for look, (name, own) in enumerate(series.items()):
                if own[0][0] is not None:
                    placed = sorted((mark for mark in own if mark[0] is not None), key=lambda mark: mark[0])
                    plot.line(axes, placed, name.lstrip("_"), look)
                elif isinstance(own[0][1], Estimate):  # a setting without this tag is a level to compare with
                    plot.level(axes, own[0][1].value, name, plot.COLOURS[look % len(plot.COLOURS)])
            for look, (name, curve) in enumerate(curves.items()):
                axes.plot(
                    *zip(*curve, strict=True), color="k", lw=1, dashes=(5, 2, *[1, 2] * look), label=name, gid="values"
                )
            for look, (name, mark) in enumerate((name, mark) for name, mark in marks.items() if mark):
                plot.upright(axes, mark, name, plot.COLOURS[6 - 5 * (look % 2)])
            if measure.unit:
                plot.level(axes, 1, "")
            values = [each.value for own in series.values() for _, each in own if isinstance(each, Estimate)] or [1]
            plot.x_axis(axes, labels.axis(x), places)
            plot.y_axis(axes, measure.label, log=max(values) > 12 * min(values) > 0)

    def phases(self, *, title: str = "", key: bool = False, **where: Any) -> None:
        """Each setting's step time, split into loading, forward, backward, waiting for other workers and the rest."""
        from scalelab.report import plot

        if self._worth_drawing(points := self._where(where)):
            rows = [(labels.label(point, points), labels.value_or_why(point, read.step_ms)) for point in points]
            note = f"As the first worker sees it, so sync includes waiting for the others. {plot.INTERVALS}"
            with self.figure(title or f"{self.name}: where a step goes", points, note, len(rows), key) as axes:
                plot.phase_bars(axes, rows, [read.phase_shares(point) for point in points])

    def compare(self, a: Choice, b: Choice, **where: Any) -> str:
        """Say how much faster or slower `a` ran than `b`, with the interval: a sentence for each setting called `a`."""
        baselines, peers = self._chosen(b, {}), self.runs.points
        subjects = [point for point in self._chosen(a, where) if point not in baselines]
        if peers and not subjects:
            raise BadInput(f"{self.name} has no setting {a!r}{f' with {where}' if where else ''} to set against {b!r}.")
        said = sentences(*(partial(comparison, point, baselines, peers) for point in subjects))
        return self.say(*said, role="" if self._reference else "comparison")

    def say(self, *said: str, role: str = "") -> str:
        lead = "GPU reference:" if self._reference else ""
        if said:
            display.show_html(
                display.box(" ".join(said), display.AMBER if lead else display.BLUE, lead), "\n".join(said), role
            )
        return Shown(" ".join(said))

    def __repr__(self) -> str:
        return f"<Experiment {self.name!r}: {len(self.runs.points)} settings. See .bars(), .lines(x=...) and .table>"
