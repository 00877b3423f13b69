"""What the views call a setting and a quantity, and how they read the quantity off."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from scalelab.errors import BadInput
from scalelab.results.arguments import refuse_unknown
from scalelab.results.format import Experiment, Point
from scalelab.results.points import (
    STATUS_WORDS,
    baseline_of,
    cpu_cores,
    fact,
    gpu_pct,
    missed_seeds,
    phase_pct,
    samples_per_s,
    speedup,
    splits_batch,
    step_ratio,
    step_s,
    to_target,
    trains,
    traits,
)
from scalelab.results.stats import Estimate, exact, geometric
from scalelab.results.table import counts_samples
from scalelab.results.words import interval, number, plural, versus, workers_noun

Rows = Sequence[tuple[str, Estimate | str]]  # each setting's label, and its estimate or the reason that it has none
Marks = Mapping[str, Estimate | None]  # upright lines, by their names
Curves = Mapping[str, Mapping[Any, float]]  # modelled lines, by their names: y by x

INTERVALS = "Whiskers: 95% intervals."
NOUNS = {"workers": "worker", "loader_workers": "loader worker", "threads": "thread", "models": "model"}
AXES = {
    "batch": "batch per worker",
    "lr": "learning rate",
    "link_mbit_s": "link rate (Mbit/s)",
    "flow_error_px": "mean error of the flow (px)",
    "flow_px": "mean size of the flow itself (px)",
}
RATIOS = {"samples_per_s": "speedup", "time_to_target": "speedup", "step_ms": "step_ratio", "memory": "memory_ratio"}


class Quantity(NamedTuple):
    label: str
    of: Callable[..., Estimate]  # takes a point, and where the unit is × its baseline too
    unit: str = ""

    @property
    def axis(self) -> str:
        return self.label if self.unit in ("", "×") else f"{self.label} ({self.unit.strip()})"


def _mebibytes(point: Point) -> float:
    return max(fact(point, "peak_bytes"), 4096) / 2**20


QUANTITIES = {
    "samples_per_s": Quantity("throughput", samples_per_s, " samples/s"),
    "step_ms": Quantity("step time", lambda point: step_s(point).scaled(1000), " ms"),
    "time_to_target": Quantity("time to the target", lambda point: geometric(to_target(point).values()), " s"),
    "steps_to_target": Quantity("steps to the target", lambda point: geometric(to_target(point, "steps").values())),
    "gpu_pct": Quantity("GPU utilisation", gpu_pct, "%"),
    "load_pct": Quantity("share of a step spent on data loading", lambda point: phase_pct(point, "load"), "%"),
    "sync_pct": Quantity("share of a step spent on the exchange", lambda point: phase_pct(point, "sync"), "%"),
    "cpu_cores": Quantity("busy CPU cores", cpu_cores),
    "memory": Quantity("peak memory", lambda point: exact(_mebibytes(point)), " MiB"),
    "speedup": Quantity("speed", speedup, "×"),
    "step_ratio": Quantity("step time", step_ratio, "×"),
    "memory_ratio": Quantity("peak memory", lambda point, other: exact(_mebibytes(point) / _mebibytes(other)), "×"),
}


def _speed(runs: Experiment) -> str:
    """The measure of speed that suits an experiment."""
    if any(map(trains, runs.points)):
        return "time_to_target"
    return "samples_per_s" if all(counts_samples(point, runs) for point in runs.points) else "step_ms"


def quantity(y: str | None, runs: Experiment, relative: bool) -> Quantity:
    """By its name, or a fact's or a tag's. Without one, it is speed."""
    name = y or _speed(runs)
    if relative:
        name = RATIOS.get(name, name) if y else "speedup"
    facts = [key for point in runs.points for key in point.facts | point.tags]
    refuse_unknown([name], [*QUANTITIES, *AXES, *facts], "this experiment", "measure")
    stored = Quantity(axis(name), lambda point: exact(float(point.tags.get(name) or fact(point, name))))
    measure = QUANTITIES.get(name, stored)
    if (measure.unit == "×") != relative:
        raise BadInput('"speedup", "step_ratio" and "memory_ratio" need a baseline, and no other measure takes one.')
    return measure


def axis(key: str) -> str:
    return AXES.get(key, key.replace("_", " "))


def why_missing(point: Point) -> str:
    if point.status == "timeout" and point.samples:
        return f"stopped: one step took {number(point.samples[0].step_s)} s"
    if point.status != "ok":
        return STATUS_WORDS[point.status]
    return "missed the target" if trains(point) and missed_seeds(point) else "not measured"


def _phrase(point: Point, key: str, value: Any) -> str:
    if key in NOUNS:
        return plural(value, NOUNS[key])
    text = f"{value:,.10g}" if type(value) in (int, float) else value
    phrases = {
        "scaling": f"{text} scaling",
        "link_mbit_s": f"{text} Mbit/s",
        "workload": text,
        "link": f"over {text}",
        "worker_kind": workers_noun(point),
    }
    return phrases.get(key, f"{key.replace('_', ' ')} {text}")


def details(point: Point, peers: list[Point], known: Iterable[str] = ()) -> dict[str, str]:
    """The few traits that tell a point from the others of its name, beyond the `known` ones, in words."""
    namesakes = [traits(peer) for peer in peers if peer.name == point.name]

    def told_apart(*keys: str) -> int:
        return len({tuple(map(namesake.get, keys)) for namesake in namesakes})

    own = traits(point)
    telling: list[str] = []
    for key in own:
        if key not in ("status", "emulated") and told_apart(*known, *telling, key) > told_apart(*known, *telling):
            telling.append(key)
    return {key: _phrase(point, key, own[key]) for key in telling if own[key] is not None}


def label(point: Point, peers: list[Point], known: Iterable[str] = ()) -> str:
    return ", ".join([point.name, *details(point, peers, known).values()])


def _baseline_name(baseline: Point, point: Point, peers: list[Point]) -> str:
    """With those of its details that the point does not share."""
    shared = traits(point).items() | {("batch", point.global_batch * splits_batch(point))}
    apart = [text for key, text in details(baseline, peers).items() if (key, traits(baseline)[key]) not in shared]
    name = "its run" if apart and baseline.name == point.name else f"“{baseline.name}”"
    return f"{name} with {' and '.join(apart)}" if apart else name


def statement(point: Point, baselines: list[Point], peers: list[Point], y: Quantity = QUANTITIES["speedup"]) -> str:
    """One setting's value, or its ratio to the baseline that it was varied from, with the interval."""
    context = list(details(point, peers).values())
    subject = f"“{point.name}”"
    if point.status == "timeout":
        step = f": one step took {number(point.samples[0].step_s)} s" if point.samples else ""
        return f"{' with '.join([subject, *context])} was so slow that it was stopped at its time limit{step}"
    if y.unit != "×":
        clause = f"the {y.label} was {interval(y.of(point), y.unit)} for {subject}"
        return f"{clause} with {' and '.join(context)}" if context else clause
    baseline = baseline_of(point, baselines)
    other = _baseline_name(baseline, point, peers)
    ratio = y.of(point, baseline)
    if y.of is speedup:
        clause = versus(subject, other, ratio, headline=True)
    else:
        clause = f"{subject} had {interval(ratio, '×')} the {y.label} of {other}"
    if trains(point):
        context.append("the same target")
    return f"with {' and '.join(context)}, {clause}" if context else clause
