"""Puts the reader's own model and data through the comparison of the threads-processes study."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field
from torch import Tensor, nn

from scalelab.analysis.threads_processes import against_single, lineup_sentences
from scalelab.errors import BadInput, RunFailed
from scalelab.report import display
from scalelab.report.figures import lineup
from scalelab.results import arguments as types
from scalelab.results import points as read
from scalelab.results.findings import busy_machine
from scalelab.results.format import Result, new_result, save_result
from scalelab.results.table import table
from scalelab.results.words import interval
from scalelab.strategies.parallel import single
from scalelab.studies.lineup import PARALLEL, spread
from scalelab.studies.parameters import Common, check_split
from scalelab.timing.machine import describe_machine, worker_counts, worker_kind
from scalelab.timing.rounds import BLOCK_S, ROUNDS, TIMEOUT_S, run_rounds
from scalelab.timing.setting import Setting
from scalelab.workloads.models import classifier
from scalelab.workloads.own import own_workload
from scalelab.workloads.workload import Workload

EXPERIMENT = "strategies"


class _Arguments(Common):
    batch: types.Count
    workers: types.WorkerCounts
    scaling: Literal["weak", "strong"]
    strategies: Annotated[list[Literal["loop", "threads", "dataparallel", "ddp"]], types.Listed, Field(min_length=1)]


def compare_strategies(
    model: nn.Module | Callable[[], nn.Module] | str,
    data: Any = "fashion-mnist",
    *,
    batch: int = 64,
    workers: Sequence[int] | int | None = None,
    scaling: Literal["weak", "strong"] = "weak",
    strategies: Sequence[str] = tuple(PARALLEL),
    loss: Callable[[Any, Any], Tensor] | None = None,
    optimizer: Callable[[Any], Any] | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    rounds: int = ROUNDS,
    timeout_s: float = TIMEOUT_S,
) -> "Comparison":
    """Time a training step of `model` on one worker, and under each strategy on more. The model is left untouched.

    model: a module, a function that builds one, or a built-in model's name.
    data: a data set of (input, target), a DataLoader, a pair of tensors, "fashion-mnist", "cifar10" or a folder of
        class folders. Batches are loaded beforehand, so loading is not timed.
    batch: one worker's batch. Weak scaling gives it to every worker, and strong scaling splits it among them.
    loss: called as loss(model(input), target), and a mean over the batch. The default is cross-entropy.
    optimizer: a function from parameters to an optimizer. The default is SGD with momentum.
    """
    machine, named = describe_machine(device), isinstance(data, str | os.PathLike)
    given: dict[str, Any] = {
        "batch": batch,
        "workers": worker_counts(machine, 4) if workers is None else workers,
        "scaling": scaling,
    }
    given |= {"strategies": strategies, "device": device, "rounds": rounds, "timeout_s": timeout_s, "block_s": BLOCK_S}
    p = types.validated(_Arguments, given | ({"data": os.fspath(data)} if named else {}), "compare_strategies")
    if scaling == "strong":
        check_split("batch", p.batch, p.workers, machine)
    workload = _workload(model, p.data if named else data)
    workload = replace(workload, loss=loss or workload.loss, optimizer=optimizer or workload.optimizer)

    one = Setting("single", workload, single, p.batch, worker_kind(machine, 1), phases=True)
    kind = worker_kind(machine, p.workers[-1])
    settings = [one] + [
        spread(one, name, n, kind, scaling) for name in dict.fromkeys(p.strategies) for n in p.workers[1:]
    ]
    result = new_result("own-model", "custom", p.model_dump(mode="json", exclude=None if named else {"data"}), machine)
    try:
        result.experiments[EXPERIMENT] = run_rounds(settings, "Comparing strategies", p.rounds, p.block_s, p.timeout_s)
    except RunFailed as failure:
        failure.add_note("If only one strategy refuses this model, leave it out of `strategies`.")
        raise
    return Comparison(result)


def _workload(model: Any, data: Any) -> Workload:
    if isinstance(model, str):
        if not isinstance(data, str):
            raise BadInput("A built-in model needs built-in data or a folder. With your own data, pass a module.")
        return classifier(model, data)
    return own_workload(model, data)


class Comparison:
    """Made by `compare_strategies`. Displays as a table and two plots in a notebook, and prints as text."""

    def __init__(self, result: Result) -> None:
        self.result, self._runs = result, result.experiments[EXPERIMENT]
        self._gains = [read.maybe(against_single, self._runs, point) for point in self._runs.points]

    @property
    def table(self) -> pd.DataFrame:
        """One row per setting, with its speed-up over one worker and that ratio's 95% interval."""
        ends = {"speedup": "value", "speedup_low": "low", "speedup_high": "high"}
        return table(self._runs).assign(
            **{name: [gain and getattr(gain, end) for gain in self._gains] for name, end in ends.items()}
        )

    def save(self, path: str | Path) -> None:
        """Write the raw samples as a result file."""
        save_result(self.result, Path(path))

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
        busy = busy_machine(self.result.experiments, self.result.machine)
        return lineup_sentences(self._runs, self.result.parameters["scaling"]) + [
            f"{f.message} {f.remedy}" for f in busy
        ]

    def _repr_html_(self) -> str:
        panels = [
            draw(self.result, EXPERIMENT, self.result.parameters["scaling"])
            for draw in (lineup.speedups, lineup.phases)
        ]
        pictures = "".join(
            f'<img src="data:image/png;base64,{panel.base64}" alt="{escape(panel.title)}" '
            'width="500" style="vertical-align:top">'
            for panel in panels
        )
        return display.bullets(self._said()) + display.table_html(self._overview()) + pictures

    def __repr__(self) -> str:
        return "\n".join([self._overview().to_string(index=False), *self._said()])
