"""`forecast_scaling`, and the forecast that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from scalelab import __version__
from scalelab.errors import BadInput
from scalelab.forecast import inputs, model
from scalelab.report.answers import Answer, aligned, paragraph
from scalelab.results.paths import PathLike
from scalelab.results.words import duration, number


def forecast_scaling(
    *,
    step_s: float | None = None,
    worker_batch: float | None = None,
    grad_mb: float | None = None,
    diagnosis: PathLike | None = None,
    gpus_per_node: int = 8,
    intra: float | PathLike | None = None,
    inter: float | PathLike | None = None,
    overlap: float = model.DEFAULT_OVERLAP,
    workers: Sequence[int] | None = None,
    global_batch: float | None = None,
    curve: Mapping[float, float] | PathLike | None = None,
    critical_batch: float | PathLike | None = None,
    fewest_steps: float | None = None,
) -> "Forecast":
    """Model data-parallel training on more workers. docs/forecast.md describes the arguments.

    With `global_batch`, scaling is strong. Typed numbers win over those of a diagnosis.
    """
    known = inputs.read_diagnosis(diagnosis) if diagnosis else {"notes": []}
    if critical_batch is not None:
        accuracy = inputs.read_critical_batch(critical_batch)
        known |= accuracy | {"notes": known["notes"] + accuracy.get("notes", [])}
    elif fewest_steps is not None:
        raise BadInput("fewest_steps needs a critical batch size.")
    for name, value in {"step_s": step_s, "worker_batch": worker_batch, "grad_mb": grad_mb}.items():
        if value is not None and not (
            isinstance(value, int | float) and ((name == "grad_mb" and value == 0) or 1e-9 < value < 1e12)
        ):
            raise BadInput(f"{name} must be a positive number, and not {value!r}.")
    typed = {"worker_batch": worker_batch, "grad_bytes": grad_mb and 1e6 * grad_mb, "fewest_steps": fewest_steps}
    known |= {name: value for name, value in typed.items() if value is not None}
    if curve is not None:
        known["curve"] = inputs.read_curve(dict(curve) if isinstance(curve, Mapping) else curve)
    elif step_s is not None and known.get("worker_batch"):
        known["curve"] = [(known["worker_batch"], step_s)]

    if global_batch is not None:
        if len(known.get("curve", [])) < 2:
            raise BadInput(
                "Strong scaling needs one worker's step time measured at two or more batch sizes, because a "
                "smaller batch "
                "is seldom faster in proportion. Give a curve, such as 8:0.05,32:0.07,128:0.21."
            )
        known |= {"global_batch": global_batch, "worker_batch": None}
    elif not known.get("curve") or not known.get("worker_batch"):
        raise BadInput("Give one worker's step time and batch (--step-s and --worker-batch), or a diagnosis.")
    if known.get("grad_bytes") is None:
        raise BadInput("Give the size of the gradients (--grad-mb): 4 MB for a million float32 weights.")
    try:
        links = {
            name: inputs.read_link(each, name == "intra")
            for name, each in (("intra", intra), ("inter", inter))
            if each is not None
        }
        counts = sorted(set(workers)) if workers is not None else model.DOUBLINGS[1:]
        fixed: dict[str, Any] = {"workers": counts, "gpus_per_node": gpus_per_node, "overlap": overlap}
        found = model.Model.model_validate({"scalelab": __version__, "study": "forecast"} | fixed | known | links)
    except ValidationError as error:
        first = error.errors()[0]
        name = "A link's bandwidth" if first["loc"][0] == "gbytes_s" else str(first["loc"][0])
        raise BadInput(f"{name} cannot be {first['input']!r}: {first['msg']}.") from None
    if workers is None:
        found.workers = [count for count in found.workers if model.covers(found, count)] or [2]
    _check_counts(found)
    return Forecast(found)


def _check_counts(found: model.Model) -> None:
    for count in found.workers:
        if count > model.MOST_WORKERS:
            raise BadInput(f"A forecast goes up to {model.MOST_WORKERS:,} workers, and not to {count:,}.")
        if count > (found.global_batch or count):
            raise BadInput(f"A global batch of {found.global_batch:g} cannot be split among {count} workers.")
        if not model.covers(found, count):
            where, flag = (
                ("between nodes", "inter")
                if count > found.gpus_per_node and not found.inter
                else ("within a node", "intra")
            )
            raise BadInput(f"{count} workers need the link {where}: give --{flag} or --{flag}-gbytes-s.")


def _long(seconds: float) -> str:
    unit, unit_s = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{number(seconds / unit_s)} {unit}"


class Forecast(Answer):
    STORED, PARTS = model.Model, ("figures", "table", "assumptions")

    def _rows(self) -> list[model.Row]:
        return [model.row(self.result, workers) for workers in self.result.workers]

    def as_dict(self) -> dict[str, Any]:
        return {
            "modelled": True,
            "answer": model.answer(self.result),
            "scaling_mode": "strong" if self.result.global_batch else "weak",
            "overlap": self.result.overlap,
            "forecast": [asdict(row) for row in self._rows()],
            "diminishing_returns_workers": model.diminishing_returns(self.result),
            "assumptions": model.assumptions(self.result),
        }

    def _heading(self) -> tuple[str, str, str]:
        return (
            "A scalelab forecast: modelled, not measured",
            "How would it scale on more GPUs?",
            model.answer(self.result),
        )

    def _table(self) -> tuple[list[list[str]], list[str]]:
        columns, rows = ["workers", "samples/s", "low", "high", "efficiency", "all-reduce"], []
        columns += ["to accuracy"] if self.result.critical_batch else []
        for row in self._rows():
            cells = [
                f"{row.workers:,}{'*' if row.extrapolated else ''}",
                *map(number, (row.samples_per_s, row.low, row.high)),
            ]
            cells += [f"{number(100 * row.efficiency, 2)}%", duration(row.exchange_s)]
            if row.sooner_to_accuracy:
                cells.append(
                    _long(row.time_to_accuracy_s)
                    if row.time_to_accuracy_s
                    else f"{number(row.sooner_to_accuracy)}× sooner"
                )
            rows.append(cells)
        return rows, columns

    def _assumptions(self) -> list[str]:
        starred = any(row.extrapolated for row in self._rows())
        star = ["* marks a per-GPU batch outside the measured ones."] if starred else []
        return star + model.assumptions(self.result)

    def __str__(self) -> str:
        rows, columns = self._table()
        table = aligned([columns, *rows], str.rjust)
        notes = [paragraph(f"- {text}", "  ") for text in self._assumptions()]
        return "\n".join([paragraph(model.answer(self.result)), "", *table, "", "Assumptions:", *notes])

    def _show_figures(self, display: Any) -> None:
        from scalelab.forecast.figures import figures

        display.show_panels(figures(self.result))

    def _show_table(self, display: Any) -> None:
        display.show_table(*self._table())

    def _show_assumptions(self, display: Any) -> None:
        display.show_html(display.bullets(self._assumptions()), "\n".join(self._assumptions()))
