"""A study: a notebook's parameters, and the experiments that its cells measure or find stored."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from scalelab.errors import BadInput
from scalelab.report.display import AMBER, box, code, folded, part, shell, show_caution, show_html, table_html
from scalelab.results.arguments import refuse_unknown
from scalelab.results.findings import busy_machine
from scalelab.results.format import ANSWERS, Result, load_study, new_result, save_result
from scalelab.results.paths import PathLike
from scalelab.results.privacy import hide_secrets, shareable
from scalelab.results.run import NotebookRun, current_run
from scalelab.results.words import machine_line
from scalelab.studies.experiments import ExperimentCell, Experiments
from scalelab.studies.parameters import COMMON, check_spelling, checked, names_in, resolve, watch
from scalelab.studies.runs import report_result
from scalelab.studies.verdicts import verdict
from scalelab.studies.views import StudyViews
from scalelab.timing.machine import describe_machine, worker_counts
from scalelab.timing.pool import keep_workers
from scalelab.workloads.recipe import Workload

NVML_ROUNDS = 4  # NVML can describe only long blocks, so there are fewer of them
NVML_BLOCK_S = 0.9
FEWEST_BRIEF_ROUNDS = 3
MOST_BRIEF_ROUNDS = 6
NAME = re.compile(rf"(?!(?:index|{'|'.join(ANSWERS)})$)\w[\w .+-]{{0,99}}", re.IGNORECASE)
DEFINING = "_defining"  # in the namespace while `open_study` defines the experiments, and measures none
MINE = "mine"  # the variable, and the stored parameter, for the reader's own workload
CLAIMS = "the claims"  # among `open_study`'s cells, the one that tests what the forum said


class Study:
    """Checks a notebook's parameters, and measures nothing yet. `namespace` is the notebook's `globals()`."""

    def __init__(self, name: str, namespace: dict[str, Any]) -> None:
        if not (isinstance(name, str) and NAME.fullmatch(name) and isinstance(namespace, dict)):
            raise BadInput(f'Give Study a name for its files, as in Study("my-study", globals()), and not {name!r}.')
        run = current_run()
        self._namespace = namespace
        self._given = {key: namespace[key] for key in names_in(namespace)}
        stored = self._given.pop("stored", None) or run.stored
        self.live = not stored
        if stored:
            self.result = load_study(stored, name)
        else:
            chosen = {"profile": self._given.get("profile") or "quick", "device": self._given.get("device") or "auto"}
            chosen = checked(chosen, COMMON, name)
            if run.results:  # they import torch while this process does
                keep_workers()
            self.result = new_result(name, chosen["profile"], {}, describe_machine(chosen["device"]))
        self.machine = self.result.machine
        self._experiments = Experiments(self.result, run if str(stored) == run.stored else NotebookRun())
        self._shipped: dict[str, Callable[[], None]] = {}  # open_study's: what runs each cell of its notebook
        self._cautioned: set[tuple[int, str]] = set()
        self._built_in: tuple[str, ...] = ()
        self._brief: tuple[str, ...] = ()
        self.defaults()
        self._experiments.hand_over()

    def defaults(self, smoke: dict[str, Any] | None = None, full: dict[str, Any] | None = None, **quick: Any) -> None:
        """Give each parameter that is None its value under the profile. `smoke` and `full` hold what differs there."""
        defaults = quick | ({"smoke": smoke, "full": full}.get(self.result.profile) or {})
        self._values = resolve(self._given, defaults, self.result, self.live)
        self._namespace.update(self._given)
        self._changed_parameters = watch(self._namespace, {name: self._values[name] for name in self._given | defaults})
        if quick:
            check_spelling(self._namespace, ["stored", *COMMON, *quick], self.result.study)

    def built_in(self, *names: str) -> None:
        """Name the parameters and experiments that only the built-in models use. With `mine` set, they are left out."""
        self._built_in += names

    def briefly(self, *names: str) -> None:
        """Name the experiments on which the answer does not rest. The quick profile halves their rounds, to 3 to 6."""
        self._brief = names if self.result.profile == "quick" and not self._given.get("rounds") else ()

    @property
    def mine(self) -> str:
        """The name of the reader's own workload, where that is what was measured."""
        return self.result.parameters.get(MINE, "")

    def worker_counts(self, most: int) -> list[int]:
        """1, 2, 4 and so on, up to `most` or to the separate GPUs or cores that there are."""
        return worker_counts(self.machine, most)

    def experiment(self, body: Any = None, /, *, name: str = "", utilization: bool = False, **timing: Any) -> Any:
        """Measure the settings that `body` yields, side by side, and return their views.

        With `stored` set, or where a stopped run has this experiment as it is now, `body` is not called. `rounds` and
        `block_s` override the study's, and `utilization` makes blocks long enough to read a GPU's.
        """
        if body is None:
            return partial(self.experiment, name=name, utilization=utilization, **timing)
        if not inspect.isfunction(body) or body.__code__.co_argcount > len(body.__defaults__ or ()):
            raise BadInput("@study.experiment goes above a function that takes no arguments and yields Settings.")
        name = name or body.__name__
        options = {key: self._values[key] for key in ("rounds", "block_s", "timeout_s")}
        refuse_unknown(timing, [*options, "name", "utilization"], "@study.experiment")
        options = checked(options | timing, COMMON, name)
        if name in self._brief:
            half = min(max(FEWEST_BRIEF_ROUNDS, options["rounds"] // 2), MOST_BRIEF_ROUNDS)
            options["rounds"] = min(options["rounds"], half)
        if utilization and self.machine.gpus:
            options.update(rounds=min(options["rounds"], NVML_ROUNDS), block_s=max(options["block_s"], NVML_BLOCK_S))
        self._experiments.cells[name] = ExperimentCell(body, hide_secrets(self._source(body)).strip(), options)
        if DEFINING not in self._namespace:
            self._check_parameters()
            if self.mine and name in self._built_in:
                return self[name]
            if self.live and not self._experiments.resume(name, self._values):
                self._experiments.measure(name)
            self._introduce(name)
        return self[name]

    def _source(self, body: Any) -> str:
        """The cell that is running, or in a script the function."""
        # IPython's In has a cell under %%time as one string.
        history = (
            shell().history_manager.input_hist_raw if "get_ipython" in self._namespace else self._namespace.get("In")
        )
        with suppress(OSError):
            return history[-1] if history else inspect.getsource(body)
        return ""

    def __getitem__(self, name: str) -> StudyViews:
        refuse_unknown([name], self._experiments.cells | self.result.experiments, self.result.study, "experiment")
        return StudyViews(name, partial(self._current, name))

    def record(self, **facts: float) -> None:
        """Inside an experiment: keep these numbers with it."""
        self._experiments.gathered.facts |= facts

    def _check_parameters(self, measuring: bool = True) -> None:
        """A view of earlier samples is right whatever has changed, but new samples would be recorded wrongly."""
        if not (self.live and measuring):
            return
        changed = self._changed_parameters()
        if self._built_in:
            changed = self._note_mine(changed)
        if changed:
            raise BadInput(
                f"{changed[0]} changed after the study's cell ran. "
                "Set parameters above that cell, then run it again with those below it. "
                "If it is a variable of your own, give it another name."
            )

    def _note_mine(self, changed: list[str]) -> list[str]:
        """Records what is trained. With `mine`, names such as `model` and `data` are free for the reader's own use."""
        mine = self._namespace.get(MINE)
        if not isinstance(mine, Workload | None):
            raise BadInput(f"mine must be None or a workload(model, data), and not a {type(mine).__name__}.")
        unused = (*self._built_in, "profile") if mine else ("profile",)
        used = {name: value for name, value in self._values.items() if name not in unused}
        self.result.parameters = shareable(used) | ({MINE: mine.name} if mine else {})
        return [name for name in changed if not mine or name not in (*self._built_in, "device")]

    def _caution(self, text: str) -> None:
        """Once in a cell, however many views it has."""
        once = len(self._namespace.get("In", [])), text
        if once not in self._cautioned:
            self._cautioned.add(once)
            show_caution(text)

    def _current(self, name: str) -> Result:
        """The result, with this experiment measured if it never was or if it used one that was measured again."""
        experiments = self._experiments
        done = self.result.experiments
        if self.live and name in experiments.cells and not (self.mine and name in self._built_in):
            replaced = name in done and experiments.replaced(done[name])
            due = bool(replaced) or name not in done
            self._check_parameters(measuring=due)
            if replaced:
                show_caution(f"“{name}” used an earlier “{replaced[0]}”, so it is measured again.")
            if due:
                experiments.measure(name)
            edits = ", ".join(experiments.edits(name))
            if edits:
                advice = experiments.outdated(name)
                advice = f"{advice}, and then the experiment's" if advice else "Run its cell again"
                self._caution(f"“{name}” is stale: {edits} changed since it ran. {advice}.")
            experiments.gathered.notes[name] = done[name].notes["id"]
        return self.result

    def _introduce(self, name: str) -> None:
        """What stands above an experiment's views: reasons for doubt, and its numbers."""
        experiment = self.result.experiments.get(name)
        if not experiment:
            self[name].say(f"The stored result has no “{name}”. Set stored = None to measure it.")
            return
        html = "".join(box(finding.message, AMBER) for finding in busy_machine({name: experiment}, self.machine))
        ignored = [*self._values, *([] if self._namespace.get(MINE) else [MINE])]  # a shipped notebook lacks theirs
        edits = "" if self.live else ", ".join(self._experiments.edits(name, ignored))
        if edits:
            self._caution(f"“{name}” is stale: it was measured with another version of {edits}.")
        if edits or name not in self._experiments.cells or "source" not in experiment.notes:
            source = experiment.notes.get("source", "This result does not hold it.")
            html += folded("The cell that measured these samples", code(source))
        for other, later in self.result.experiments.items():
            if self.live and name in self._experiments.replaced(later):
                self._caution(f"“{other}” used the earlier “{name}”, and is measured again when next shown or saved.")
        show_html(html + folded("The numbers", table_html(self[name].table)), "")

    def run(self, experiment: str) -> None:
        """Measure an experiment again, unless the result is a stored one, and show it."""
        views = self[experiment]
        if experiment in self._shipped:
            return self._shipped[experiment]()
        if self.live:
            self._check_parameters()
            self._experiments.measure(experiment)
        self._introduce(experiment)
        views.bars()
        views.phases()

    def table(self, experiment: str) -> pd.DataFrame:
        """One row per setting of an experiment that has been run."""
        if experiment not in self.result.experiments:
            done = ", ".join(self.result.experiments) or "none"
            raise BadInput(f"{experiment!r} has not been run. These have: {done}.")
        return self[experiment].table

    def _finished(self) -> Result:
        for name in self._experiments.cells:
            if name in self.result.experiments or self._shipped:
                self._current(name)
        return self.result

    def verdict(self) -> None:
        """Show the answer. Measures what used an experiment that has run again, or what open_study's has left out."""
        for name in self._finished().experiments:
            if name not in self._experiments.cells:  # stored by an edited copy of this notebook
                self.run(name)
        answer, cautions = verdict(self.result)
        html = box(answer, lead="Answer:") + "".join(box(caution, AMBER, "Caution:") for caution in cautions)
        # Which of a shipped study's parameters count is known only once `mine` is.
        show_html(html + (self._parameters() if self._built_in else ""), " ".join([answer, *cautions]))
        if self._shipped:
            show_html(part("heading", "What the forum said"), "What the forum said")
            self._shipped[CLAIMS]()

    def save(self, path: PathLike) -> None:
        """Write the result file, which `scalelab report --from` renders. Measures as `verdict` does."""
        save_result(self._finished(), path)

    def report(self, folder: PathLike = "results/report") -> Path:
        """Write the result file, and a page from this notebook as it was last saved. Returns the page's path."""
        return report_result(self._finished(), folder, self._namespace.get("__session__", ""))

    def _parameters(self) -> str:
        values = pd.DataFrame(self.result.parameters.items(), columns=["parameter", "value"], dtype=object).map(str)
        return folded(f"The parameters (profile {self.result.profile})", table_html(values))

    def _repr_html_(self) -> str:
        lead = "This machine:" if self.live else f"Measured {self.result.measured_at} on:"
        return box(machine_line(self.machine), lead=lead) + ("" if self._built_in else self._parameters())

    def __repr__(self) -> str:
        return f"<Study {self.result.study}, profile {self.result.profile}>"
