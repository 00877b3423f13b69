"""What a diagnosis finds out beside its rounds: the costs of lines, where settings are made, and a stream's length."""

from collections.abc import Callable
from contextlib import suppress

from scalelab.diagnose import samples, tracing
from scalelab.diagnose.failures import Crashed, Ended, Hung
from scalelab.diagnose.launch import OutOfTime
from scalelab.diagnose.plan import Run
from scalelab.diagnose.runner import TrialRunner
from scalelab.results.format import LineCost, Place

COUNTING_S = 2  # for an epoch of a stream


class Survey:
    def __init__(self, runner: TrialRunner, say: Callable[[str], None]) -> None:
        self.runner, self.say = runner, say
        self.lines: list[LineCost] = []
        self.places: dict[str, Place] = {}
        self.facts: dict[str, float] = {}
        self.notes: dict[str, str] = {}
        self._counts_epochs = False

    def time_lines(self, runs: list[Run], top: Run | None, baseline: Run | None) -> None:
        """They also show what is worth trying, and how long a block must be."""
        if top:
            self.say("Timing its lines")
            self._take(top, self.runner.trace(top))
        needs_baseline = baseline is runs[0] and not runs[0].stats.loader and tracing.input_share(self.lines)
        if needs_baseline and isinstance(found := self.runner.trace(runs[0]), tracing.Trace):
            self.facts["baseline_input_share"] = tracing.input_share(found.lines)
        for run in runs:
            run.stats.note_period(tracing.period(self.lines, run.stats.step_s))

    def _take(self, top: Run, found: tracing.Trace | str) -> None:
        stats, on_gpu = top.stats, top.launch.hellos[0]["device"] == "cuda"
        is_settled = len(stats.reports) == 1 or stats.repetition
        self._counts_epochs = not is_settled and samples.reads_own_stream(stats.reports, stats.passes_per_step)
        if isinstance(found, str):
            self.notes["no-lines"] = "" if self.lines else found
            return
        self.lines, calls = found.lines, found.waste["calls"]
        self.facts |= found.facts
        top.waste = [name for name in calls if calls[name] > 1 and (on_gpu or name == "gc")]
        top.waste += ["anomaly"] * found.waste["anomaly"]
        stats.apart &= found.exchanged_bytes < stats.reports[0]["grad_bytes"] / 2  # or it averages now and then
        self.notes["debug-variables"] = " ".join(v for v in found.waste["variables"] if on_gpu or "CUDA" not in v)
        self.ask_places(top)

    def ask_places(self, top: Run) -> None:
        if top.launch.number is not None:
            for places in reversed(top.launch.ask("places", top.stats.step_s)):
                self.places |= places

    def count_epochs(self, runs: list[Run]) -> None:
        """Of a stream. It comes last, since a script's stream may not survive being read twice."""
        for run in reversed(runs) if self._counts_epochs else []:
            launch, stats, batches = run.launch, run.stats, run.stats.counted_batches
            is_needed = not batches or len(launch.hellos) > 1
            if is_needed and launch.number is not None and launch.budget.left() > 2 * COUNTING_S:
                self.say("Counting the steps of an epoch")
                with suppress(Crashed, Ended, Hung, OutOfTime):
                    epochs = launch.ask("epoch", COUNTING_S, seconds=COUNTING_S)
                    if all(epochs):
                        batches = batches or min(each["batches"] for each in epochs)
                        if len(epochs) > 1 and samples.streams_differ(epochs[0]["moments"], epochs[1]["moments"]):
                            self.notes["streams-differ"] = "yes"
            steps = batches and batches / samples.batches_per_step(stats.reports[0], stats.passes_per_step)
            self.facts[f"stream_steps_{launch.workers}"] = steps
            if not steps:
                return
