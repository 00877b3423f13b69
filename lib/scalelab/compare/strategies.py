"""`compare_strategies`: the reader's own model and data under each strategy."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field
from torch import Tensor, nn

from scalelab import strategies as ways
from scalelab.errors import RunFailed
from scalelab.report import display
from scalelab.report.labels import statement
from scalelab.report.views import Views
from scalelab.results import arguments as types
from scalelab.results import points as read
from scalelab.results.findings import busy_machine
from scalelab.results.format import Result, new_result, save_result
from scalelab.results.paths import PathLike
from scalelab.results.table import table
from scalelab.results.words import interval, sentences
from scalelab.studies.parameters import COMMON, checked
from scalelab.studies.runs import report_result
from scalelab.timing.experiment import measure
from scalelab.timing.machine import describe_machine, worker_counts
from scalelab.timing.setting import Setting
from scalelab.workloads.recipe import workload

EXPERIMENT, BLOCK_S = "strategies", 0.05
ARGUMENTS = COMMON | {
    "batch": types.Count,
    "workers": types.WorkerCounts,
    "scaling": Literal["weak", "strong"],
    "strategies": Annotated[list[Literal["loop", "threads", "dataparallel", "ddp"]], types.Listed, Field(min_length=1)],
}


def compare_strategies(
    model: nn.Module | Callable[[], nn.Module] | str,
    data: Any = "fashion-mnist",
    *,
    batch: int = 64,
    workers: Sequence[int] | int | None = None,
    scaling: Literal["weak", "strong"] = "weak",
    strategies: Sequence[str] = ("loop", "threads", "dataparallel", "ddp"),
    loss: Callable[[Any, Any], Tensor] | None = None,
    optimizer: Callable[[Any], Any] | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    rounds: int = 16,
    timeout_s: float = 300.0,
) -> "Comparison":
    """Time a training step of `model` on one worker, and under each strategy on more. The model is left untouched.

    model: a module, a function that builds one, or a built-in model's name.
    data: a data set of (input, target), a DataLoader, a pair of tensors, "fashion-mnist", "cifar10" or a folder of
        class folders. Batches are loaded beforehand, so loading is not timed.
    batch: one worker's batch. Weak scaling gives it to every worker, and strong scaling splits it among them.
    loss: called as loss(model(input), target), and a mean over the batch. The default is cross-entropy.
    optimizer: a function from parameters to an optimizer. The default is SGD with momentum.
    """
    machine = describe_machine(device)
    given: dict[str, Any] = {"batch": batch, "workers": worker_counts(machine, 4) if workers is None else workers}
    given |= {"scaling": scaling, "strategies": strategies, "device": device, "rounds": rounds, "timeout_s": timeout_s}
    p = checked(
        given | {"block_s": BLOCK_S, "data": data if isinstance(data, str | Path) else None},
        ARGUMENTS,
        "compare_strategies",
    )
    one = Setting("single", workload(model, data, loss=loss, optimizer=optimizer), batch=p["batch"])
    many = one.vary(tags={"scaling": scaling}, **{"batch" if scaling == "weak" else "global_batch": p["batch"]})
    names = dict.fromkeys(p["strategies"])
    settings = [
        one,
        *(many.vary(name, strategy=getattr(ways, name), workers=n) for name in names for n in p["workers"][1:]),
    ]
    result = new_result("own-model", "custom", {name: value for name, value in p.items() if value is not None}, machine)
    try:
        result.experiments[EXPERIMENT] = measure(
            settings, machine, "Comparing strategies", p["rounds"], BLOCK_S, p["timeout_s"]
        )
    except RunFailed as failure:
        failure.add_note("If only one strategy refuses this model, leave it out of `strategies`.")
        raise
    return Comparison(result)


class Comparison:
    """Made by `compare_strategies`. Displays as a table and two plots in a notebook, and prints as text."""

    def __init__(self, result: Result) -> None:
        self.result, self._runs = result, result.experiments[EXPERIMENT]
        self._gains = [read.maybe(read.speedup, point, read.pick(self._runs, "single")) for point in self._runs.points]

    @property
    def table(self) -> pd.DataFrame:
        """One row per setting, with its speed-up over one worker and that ratio's 95% interval."""
        ends = {"speedup": "value", "speedup_low": "low", "speedup_high": "high"}
        return table(self._runs).assign(
            **{name: [gain and getattr(gain, end) for gain in self._gains] for name, end in ends.items()}
        )

    def save(self, path: str | Path) -> None:
        """Write the raw samples as a result file."""
        save_result(self.result, path)

    def report(self, folder: PathLike = "results/report") -> Path:
        """Write the result file, and the page and notebook that show it. Returns the page's path."""
        return report_result(self.result, folder)

    def _overview(self) -> pd.DataFrame:
        rows = []
        for point, gain in zip(self._runs.points, self._gains, strict=True):
            rate = read.maybe(read.samples_per_s, point)
            outcome = ["cannot tell", "faster", "slower"][gain.side_of(1)] if gain else point.note
            rows.append(
                {
                    "strategy": point.name,
                    "workers": point.workers,
                    "global batch": point.global_batch,
                    "samples/s": interval(rate) if rate else "",
                    "speed-up": interval(gain, "×") if gain and point.workers > 1 else "",
                    "against one worker": "" if gain and point.workers == 1 else outcome,
                }
            )
        return pd.DataFrame(rows)

    def _said(self) -> list[str]:
        points, one = self._runs.points, read.select(self._runs, "single")
        widest = read.select(self._runs, workers=max(point.workers for point in points))
        shared = "these workers share one device, so they can gain only what one worker leaves idle"
        said = sentences(
            *(partial(statement, point, one, points) for point in widest),
            lambda: "" if all(map(read.adds_compute, widest)) else shared,
        )
        return said + [f"{f.message} {f.remedy}" for f in busy_machine(self.result.experiments, self.result.machine)]

    def _ipython_display_(self) -> None:
        display.show_html(display.bullets(self._said()) + display.table_html(self._overview()), repr(self))
        views = Views(EXPERIMENT, lambda: self.result)
        views.lines("workers", against="single", title="Speed-up by the number of workers")
        views.phases(title="Where a step goes")

    def __repr__(self) -> str:
        return "\n".join([self._overview().to_string(index=False), *self._said()])
