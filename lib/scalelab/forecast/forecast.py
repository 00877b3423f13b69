"""`forecast_scaling`, and the forecast that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import pandas as pd
from pydantic import BaseModel, Field

from scalelab import __version__
from scalelab.answers.answer import Answer, paragraph
from scalelab.answers.times import duration, long_duration
from scalelab.errors import BadInput
from scalelab.forecast import inputs, sentences
from scalelab.forecast.model import Job, MeasuredNode, Row, Scenario
from scalelab.links.named import NumberOrPath, Positive, read_link
from scalelab.report import display
from scalelab.results.arguments import Count, Counts, Number, validated
from scalelab.results.paths import PathLike
from scalelab.results.words import number

LARGEST_GPU_BYTES = 288e9


class _Arguments(BaseModel):
    step_s: Positive | None
    worker_batch: Positive | None
    grad_mb: Annotated[float, Number, Field(ge=0, lt=1e12)] | None
    diagnosis: PathLike | None
    gpus_per_node: Count
    node_samples_per_s: Positive | None
    intra: NumberOrPath | None
    inter: NumberOrPath | None
    overlap: Annotated[float, Number, Field(ge=0, le=1)]
    workers: Counts | None
    global_batch: Positive | None
    critical_batch: NumberOrPath | None
    fewest_steps: Positive | None


def forecast_scaling(
    *,
    step_s: float | None = None,
    worker_batch: float | None = None,
    grad_mb: float | None = None,
    diagnosis: PathLike | None = None,
    gpus_per_node: int = 8,
    intra: float | PathLike | None = None,
    inter: float | PathLike | None = None,
    overlap: float = 0.0,
    workers: int | Sequence[int] | None = None,
    global_batch: float | None = None,
    curve: Mapping[float, float] | Sequence[tuple[float, float]] | PathLike | None = None,
    critical_batch: float | PathLike | None = None,
    fewest_steps: float | None = None,
    node_samples_per_s: float | None = None,
) -> "Forecast":
    """Model data-parallel training on more workers. docs/forecast.md describes the arguments.

    With `global_batch`, scaling is strong. Typed numbers win over those of a diagnosis.
    """
    given = validated(_Arguments, locals(), "forecast")
    job = inputs.read_diagnosis(given.diagnosis) if given.diagnosis else Job()
    job.worker_batch = given.worker_batch or job.worker_batch
    if given.grad_mb is not None:
        job.grad_bytes = 1e6 * given.grad_mb
    if curve is not None:
        job.curve, job.on_cpu = inputs.read_curve(curve)
    elif given.step_s and job.worker_batch:
        job.curve = [(job.worker_batch, given.step_s)]
        job.on_cpu = False
    if given.global_batch and len(job.curve) < 2:
        raise BadInput("Strong scaling needs `curve`: one worker's step time at two or more batch sizes.")
    if not (job.curve and (job.worker_batch or given.global_batch)):
        raise BadInput("Give one worker's step time and batch (`step_s` and `worker_batch`), or `diagnosis`.")
    if job.grad_bytes is None:
        raise BadInput("Give the size of the gradients (`grad_mb`): 4 MB for a million float32 weights.")
    if sentences.DDP_COPIES * job.grad_bytes > LARGEST_GPU_BYTES:
        raise BadInput(f"No GPU could hold this model. {sentences.memory(job.grad_bytes)}")

    scenario = Scenario(
        scalelab=__version__,
        study="forecast",
        workers=[2],
        global_batch=given.global_batch,
        gpus_per_node=given.gpus_per_node,
        intra=read_link(given.intra, within_node=True) if given.intra else None,
        inter=read_link(given.inter, within_node=False) if given.inter else None,
        overlap=given.overlap,
        fewest_steps=given.fewest_steps,
        **dict(job),
    )
    if curve is not None and given.step_s:
        _scale_curve(scenario, given.step_s)
    if given.global_batch:
        scenario.worker_batch = None
    if isinstance(given.critical_batch, int | float):
        scenario.critical_batch = given.critical_batch
    elif given.critical_batch is not None:
        scenario.critical_batch, measured_steps = inputs.read_critical_batch(given.critical_batch)
        scenario.fewest_steps = given.fewest_steps or measured_steps
        scenario.notes.append(
            "The critical batch size and the steps to accuracy are those of the batch-lr result's "
            "model, data and target."
        )
    elif given.fewest_steps:
        raise BadInput("`fewest_steps` needs `critical_batch`.")
    scenario.workers = given.workers or scenario.doublings()[1:] or [2]
    obstacle = scenario.obstacle(max(scenario.workers))
    if obstacle:
        raise BadInput(obstacle)
    if given.node_samples_per_s:
        _measure_node(scenario, given.node_samples_per_s)
    return Forecast(scenario)


def _scale_curve(scenario: Scenario, step_s: float) -> None:
    """A typed step wins, and the curve gives the shape."""
    batch = scenario.worker_batch
    if not batch:
        raise BadInput("`step_s` beside `curve` needs `worker_batch`. Or leave it out: the curve gives the step.")
    factor = step_s / scenario.computing_s(1)
    scenario.curve = [(each, factor * seconds) for each, seconds in scenario.curve]
    scenario.on_cpu = False
    scenario.notes.append(f"The curve is scaled by {number(factor)}, to give the typed step at a batch of {batch:g}.")


def _measure_node(scenario: Scenario, samples_per_s: float) -> None:
    """Take as the slowdown what a node's step has beyond computing and the all-reduce."""
    workers = scenario.gpus_per_node
    scenario.measured = MeasuredNode(workers=workers)
    ideal = scenario.row(workers)
    own_s = scenario.computing_s(workers)
    linear = ideal.global_batch / own_s
    if samples_per_s > 1.25 * max(ideal.high, linear) or workers == 1:
        raise BadInput(
            f"`node_samples_per_s` is the rate of a node's {workers} GPUs together, of which there must be several. "
            f"It cannot be far over {number(linear)}, which is linear scaling."
        )
    scenario.measured.slowdown += max(0, ideal.global_batch / samples_per_s - ideal.step_s) / own_s


def _cells(row: Row) -> dict[str, str]:
    cells = {
        "workers": f"{row.workers:,}" + "*" * row.extrapolated,
        "samples/s": number(row.samples_per_s),
        "low": number(row.low),
        "high": number(row.high),
        "efficiency": f"{number(100 * row.efficiency, 2)}%",
        "all-reduce": duration(row.exchange_s),
    }
    if row.time_to_accuracy_s:
        cells["to accuracy"] = long_duration(row.time_to_accuracy_s)
    elif sooner := row.sooner_to_accuracy:
        cells["to accuracy"] = f"{number(sooner)}× sooner" if sooner >= 1 else f"{number(1 / sooner)}× later"
    return cells


class Forecast(Answer):
    STORED = Scenario
    PARTS = ("figures", "table", "assumptions")

    def __init__(self, result: Scenario) -> None:
        super().__init__(result)
        self._rows = list(map(result.row, result.workers))
        self._table = pd.DataFrame(map(_cells, self._rows))
        self._answer = sentences.answer(result)
        self._assumptions = list(sentences.assumptions(result))

    def as_dict(self) -> dict[str, Any]:
        return {
            "modelled": True,
            "answer": self._answer,
            "scaling_mode": "strong" if self.result.global_batch else "weak",
            "overlap": self.result.overlap,
            "forecast": list(map(asdict, self._rows)),
            "diminishing_returns_workers": self.result.diminishing_returns(),
            "assumptions": self._assumptions,
        }

    def _heading(self) -> tuple[str, str, str]:
        return "A scalelab forecast: modelled, not measured", "How would it scale on more GPUs?", self._answer

    def __str__(self) -> str:
        notes = [paragraph(f"- {text}", "  ") for text in self._assumptions]
        table = self._table.to_string(index=False, col_space=9)
        return "\n".join([paragraph(self._answer), "", table, "", "Assumptions:", *notes])

    def _show_figures(self) -> None:
        from scalelab.forecast.figures import figures

        display.show_panels(figures(self.result))

    def _show_table(self) -> None:
        display.show_table(self._table.to_numpy(), list(self._table))

    def _show_assumptions(self) -> None:
        display.show_html(display.bullets(self._assumptions), "\n".join(self._assumptions))
