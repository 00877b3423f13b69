"""`compare_strategies`: the reader's own model and data under each strategy."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import BaseModel, BeforeValidator, Field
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
from scalelab.results.privacy import shareable
from scalelab.results.stats import exact
from scalelab.results.table import table
from scalelab.results.words import interval, sentences
from scalelab.studies.runs import report_result
from scalelab.timing.experiment import measure
from scalelab.timing.machine import describe_machine, worker_counts
from scalelab.timing.setting import Setting
from scalelab.workloads.recipe import workload

EXPERIMENT = "strategies"


class _Arguments(BaseModel, allow_inf_nan=False):
    batch: types.Count
    workers: types.WorkerCounts | None
    scaling: Literal["weak", "strong"]
    strategies: Annotated[list[Literal["loop", "threads", "dataparallel", "ddp"]], types.Listed, Field(min_length=1)]
    device: Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(lambda name: str(name).removesuffix(":0"))]
    rounds: types.Repeats
    timeout_s: types.Seconds
    block_s: float = 0.05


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
    given = types.validated(_Arguments, locals(), "compare_strategies")
    machine = describe_machine(given.device)
    given.workers = given.workers or worker_counts(machine, 4)
    one = Setting("single", workload(model, data, loss=loss, optimizer=optimizer), batch=given.batch)
    many = one.vary(tags={"scaling": scaling})
    if scaling == "strong":
        many = many.vary(global_batch=given.batch)
    settings = [one]
    for name in dict.fromkeys(given.strategies):
        settings += [many.vary(name, strategy=getattr(ways, name), workers=count) for count in given.workers[1:]]
    result = new_result("own-model", "custom", given.model_dump(), machine)
    if isinstance(data, str | Path):
        result.parameters["data"] = shareable(data)
    try:
        result.experiments[EXPERIMENT] = measure(
            settings, machine, "Comparing strategies", given.rounds, given.block_s, given.timeout_s
        )
    except RunFailed as failure:
        failure.add_note("If only one strategy refuses this model, leave it out of `strategies`.")
        raise
    return Comparison(result)


class Comparison:
    """Made by `compare_strategies`. Displays as a table and two plots in a notebook, and prints as text."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self._runs = result.experiments[EXPERIMENT]
        self._gains = [read.maybe(read.speedup, point, self._runs.points[0]) for point in self._runs.points]

    @property
    def table(self) -> pd.DataFrame:
        """One row per setting, with its speed-up over one worker and that ratio's 95% interval."""
        speedups = pd.DataFrame((gain or exact(math.nan)).columns("speedup") for gain in self._gains)
        return table(self._runs).join(speedups)

    def save(self, path: str | Path) -> None:
        """Write the raw samples as a result file."""
        save_result(self.result, path)

    def report(self, folder: PathLike = "results/report") -> Path:
        """Write the result file, and the page and notebook that show it. Returns the page's path."""
        return report_result(self.result, folder)

    def _overview(self) -> pd.DataFrame:
        rows = []
        for point, gain in zip(self._runs.points, self._gains, strict=True):
            row = {"strategy": point.name, "workers": point.workers, "global batch": point.global_batch}
            if gain:
                row["samples/s"] = interval(read.samples_per_s(point))
                row["speed-up"] = interval(gain, "×")
            outcome = ["cannot tell", "faster", "slower"][gain.side_of(1)] if gain else point.note
            rows.append(row | {"against one worker": "" if gain and point.workers == 1 else outcome})
        return pd.DataFrame(rows).fillna("")

    def _said(self) -> list[str]:
        points = self._runs.points
        widest = read.select(self._runs, workers=points[-1].workers)
        said = sentences(*(partial(statement, point, points[:1], points) for point in widest))
        if not all(map(read.adds_compute, widest)):
            said.append("These workers share one device, so they can gain only what one worker leaves idle.")
        busy = busy_machine(self.result.experiments, self.result.machine)
        return said + [f"{finding.message} {finding.remedy}" for finding in busy]

    def _ipython_display_(self) -> None:
        display.show_html(display.bullets(self._said()) + display.table_html(self._overview()), repr(self))
        views = Views(EXPERIMENT, lambda: self.result)
        views.lines("workers", against="single", title="Speed-up by the number of workers")
        views.phases(title="Where a step goes")

    def __repr__(self) -> str:
        return "\n".join([self._overview().to_string(index=False), *self._said()])
