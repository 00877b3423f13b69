"""Results as tidy tables: a row for each setting, or for each of its samples."""

from contextlib import suppress
from statistics import fmean
from typing import Any, Literal

import pandas as pd

from scalelab.errors import BadInput
from scalelab.results.format import Experiment, Point, Sample, load_results
from scalelab.results.paths import PathLike
from scalelab.results.points import cpu_cores, gpu_pct, maybe, samples_per_s, step_s, trains
from scalelab.results.stats import NotMeasured
from scalelab.results.words import machine_line

Row = dict[str, Any]


def load_table(path: PathLike, rows: Literal["settings", "samples"] = "settings") -> pd.DataFrame:
    """A result file, or a folder of them, as one table. Columns that no row fills are left out."""
    if rows not in ("settings", "samples"):
        raise BadInput(f'rows is "settings" or "samples", and not {rows!r}.')
    return _frame(
        [
            {"study": result.study, "experiment": name, "workload": point.workload, "strategy": point.strategy}
            | row
            | {"machine": machine_line(result.machine), "measured_at": result.measured_at}
            for result in load_results(path)
            for name, experiment in result.experiments.items()
            for point in experiment.points
            for row in ([_setting(point, experiment)] if rows == "settings" else _samples(point, experiment))
        ]
    )


def table(experiment: Experiment) -> pd.DataFrame:
    return _frame([_setting(point, experiment) for point in experiment.points])


def _frame(rows: list[Row]) -> pd.DataFrame:
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def _identity(point: Point) -> Row:
    row = point.model_dump(include={"name", "workers", "worker_kind", "global_batch", "threads", "loader_workers"})
    return row | point.tags | {"status": point.status}


def counts_samples(point: Point, experiment: Experiment) -> bool:
    return "message_bytes" not in point.tags and bool(experiment.facts.get("batch_known", 1))


def _phases(sample: Sample) -> dict[str, float]:
    """A strategy that marks none has the one phase "step", whose column would replace that of the whole step."""
    return {phase: seconds for phase, seconds in sample.phases_s.items() if phase != "step"}


def _setting(point: Point, experiment: Experiment) -> Row:
    row = _identity(point) | {"rounds": len(point.samples)}
    with suppress(NotMeasured):
        row |= step_s(point).columns("step_s")
        if counts_samples(point, experiment):
            row |= samples_per_s(point).columns("samples_per_s")
    for quantity in (gpu_pct, cpu_cores):
        row[quantity.__name__] = getattr(maybe(quantity, point), "value", None)
    if trains(point):
        row["runs_reached"] = sum(bool(run.reached) for run in point.samples)
        row["steps"] = fmean(run.steps for run in point.samples)
    for phase in _phases(point.samples[0]) if point.samples else []:
        row[f"{phase}_s"] = fmean(sample.phases_s.get(phase, 0) for sample in point.samples)
    return row | point.facts | {"note": point.note or None}


def _samples(point: Point, experiment: Experiment) -> list[Row]:
    return [
        _identity(point)
        | sample.model_dump(exclude={"phases_s", "trace", "rank_step_s"})
        | {"step_s": sample.step_s}
        | {"samples_per_s": point.global_batch / sample.step_s if counts_samples(point, experiment) else None}
        | {f"{phase}_s": seconds for phase, seconds in _phases(sample).items()}
        for sample in point.samples
    ]
