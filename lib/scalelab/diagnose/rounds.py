"""Fits a diagnosis's trials to the budget, and measures them in rounds until the verdict stands."""

import itertools
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scalelab.causes import breakdown as causes
from scalelab.diagnose import plan, warmup
from scalelab.diagnose.describe import wanted_cores
from scalelab.diagnose.failures import Ended
from scalelab.diagnose.load import Load
from scalelab.diagnose.plan import Run, Trial
from scalelab.diagnose.runner import TrialRunner
from scalelab.diagnose.startup import Launches
from scalelab.diagnose.survey import Survey
from scalelab.results.format import Result
from scalelab.results.points import maybe
from scalelab.results.stats import mean
from scalelab.results.words import plural

FEWEST_ROUNDS, ENOUGH_ROUNDS, MOST_ROUNDS = 3, 5, 40
# Once the verdict stands, it stops when the steps' intervals are this narrow, or when it has taken this long.
NARROW, PATIENCE_S, LONE_PATIENCE_S = 0.04, 19, 9
MATERIAL_SHARE = 0.05


class Rounds:
    def __init__(
        self, launches: Launches, load: Load, result: Callable[[], Result], launched_cure: Callable[[Run], Trial | None]
    ) -> None:
        """`result` gives what has been measured so far, and `launched_cure` any remedy that needs its own launch."""
        self.launches, self.load, self._result, self._launched_cure = launches, load, result, launched_cure
        self.budget, self.say = launches.top.budget, load.say
        self.runner = TrialRunner()
        self.survey = Survey(self.runner, self.say)
        self.smaller: list[Run] = []
        self.wanted: list[Trial] = []
        self.gpu_pct: list[float | None] = []  # others' load at the end of each series of rounds

    def _trace(self, runs: list[Run], top: Run | None) -> bool:
        """Returns whether other programs disturbed it."""
        first = len(self.load.stretches)
        with self._stretch(runs):
            self.survey.time_lines(runs, top, self.smaller[0] if self.smaller else None)
        disturbed = self.load.disturbs(first, wanted_cores(runs[-1]))
        del self.load.stretches[first:]
        return disturbed

    def _choose(self, runs: list[Run], top: Run | None, lone: bool, reserve_s: float) -> list[list[Trial]]:
        replay = all(run.stats.loader for run in runs)
        groups = plan.trial_groups(runs, top, lone, replay)
        if top and (cure := self._launched_cure(top)):
            groups.append([cure])
        self.wanted += itertools.chain(*groups)
        self._shrink(groups, FEWEST_ROUNDS + 1, reserve_s, lambda stats: stats.period)
        unlikely = all(run.stats.load_share < plan.NOTICEABLE_LOAD_SHARE for run in runs)
        if replay and unlikely and len(groups) > 2 and top and not self._fits(groups, FEWEST_ROUNDS, reserve_s):
            return plan.trial_groups(runs, top, lone, replay=False)
        return groups

    def _fits(self, groups: list[list[Trial]], rounds: int, reserve_s: float) -> bool:
        trials = [trial for trial in itertools.chain(*groups) if trial.key not in self.runner.ruled_out]
        return 1.1 * rounds * sum(map(self.runner.cost, trials)) <= self.budget.left() - reserve_s

    def _shrink(self, groups: list[list[Trial]], rounds: int, reserve_s: float, least: Callable[[Any], int]) -> None:
        for trial in groups[0] * 8:
            if not self._fits(groups, rounds, reserve_s):
                stats = trial.run.stats
                stats.block_steps = least(stats) * max(1, stats.block_steps // least(stats) // 2)

    def run(self, runs: list[Run], top: Run | None, lone: bool, reserve_s: float, most: int = 0) -> int:
        """A series of rounds over launches that are alive together. Returns how many there were."""
        self.load.watch_gpus(self.launches.top.hellos)
        traced_busy = self._trace(runs, top)
        groups = self._choose(runs, top, lone, reserve_s)
        done, kept_busy, scales = 0, False, self.launches.top.workers > 1
        while done < (most or MOST_ROUNDS):
            owed = max(1, FEWEST_ROUNDS - done)
            while done < FEWEST_ROUNDS and len(groups) > 1 and not self._fits(groups, owed, reserve_s):
                groups.pop()
            if done == 0:
                self._shrink(groups, 2, reserve_s, lambda _: 1)
            if done >= 2 and not self._fits(groups, 1, reserve_s):
                break
            # A verdict on scaling rests on the script as it is, so that gets two turns where there is time.
            has_time = self._fits(groups[:1] + groups, 2 * ENOUGH_ROUNDS - min(done, 9), reserve_s)
            first, began = len(self.load.stretches), self.budget.spent()
            self._round(groups + (groups[:1] if has_time and scales else []), done)
            is_busy = self.load.disturbs(first, wanted_cores(runs[-1]))
            repeats = self.load.may_repeat(self.budget.seconds) and self._fits(groups, owed + 1, reserve_s)
            if is_busy and repeats:
                self.runner.forget([*itertools.chain(*groups)], done)
                self.load.repeat(first, self.budget.spent() - began, self.launches.top.hellos)
                continue
            if is_busy and done >= FEWEST_ROUNDS and not kept_busy:  # the quiet rounds will do
                self.runner.forget([*itertools.chain(*groups)], done)
                del self.load.stretches[first:]
                break
            if traced_busy and not is_busy and self._fits(groups, owed + 2, reserve_s):
                traced_busy = False
                self._trace(runs, top)
            done, kept_busy = done + 1, kept_busy or is_busy
            if top and done == FEWEST_ROUNDS:
                groups += [[trial] for trial in self._with_live_input(top, groups)]
            if top and done == FEWEST_ROUNDS and self.budget.left() - reserve_s > 6 * top.stats.step_s:
                self._timeline(top)
            if top and done >= (ENOUGH_ROUNDS if scales else FEWEST_ROUNDS + 1) and self._is_settled():
                break
        if not self.load.on_gpu():
            self.load.watch_gpus(self.launches.top.hellos)
        self.gpu_pct.append(self.load.gpu_pct)
        if top:
            self.survey.ask_places(top)
        self.survey.count_epochs(runs)
        return done

    def _round(self, groups: list[list[Trial]], number: int) -> None:
        """A setting's worker counts run one right after the other, so that they meet the same machine."""
        trials = [each for group in random.sample(groups, len(groups)) for each in random.sample(group, len(group))]
        trials = [trial for trial in trials if trial.key not in self.runner.ruled_out]
        # A short script may end in every round, and no stretch in which it does is of use.
        for part in [[trial] for trial in trials] if self.runner.starts else [trials]:
            with self._stretch([trial.run for trial in part]):
                for trial in part:
                    self.say(
                        f"Measuring round {number + 1}: {plural(trial.workers, 'worker')}, {plan.said(trial.name)}"
                    )
                    self.runner.measure(trial, number)

    def _stretch(self, runs: list[Run]) -> Any:
        starts = self.runner.starts
        return self.load.stretch(
            lambda: starts == self.runner.starts and all(r.launch.number is not None for r in runs)
        )

    def _timeline(self, top: Run) -> None:
        if top.launch.number is not None:
            with suppress(Ended):
                self.runner.draw_timeline(top)

    def _with_live_input(self, top: Run, groups: list[list[Trial]]) -> list[Trial]:
        """Where input and another cost overlap, taking that other one alone away may gain less than it costs."""
        costs = causes.costs(self._result().experiments[causes.EXPERIMENT], top.launch.workers)
        seconds = {name: mean(cost.values()) for name, cost in costs.items()}
        large = {name for name, each in seconds.items() if each.value + each.low > MATERIAL_SHARE * top.stats.step_s}
        stages = {
            causes.STAGES[trial.name]: trial for group in groups for trial in group if trial.run is top and trial.needs
        }
        return [
            Trial(top, f"{stages[name].name}, loading", stages[name].switches | {"replay": False}, top.launch.workers)
            for name in ("communication", "imbalance", "dataparallel")
            if {"input", name} <= large and name in stages
        ]

    def _is_settled(self) -> bool:
        found = causes.breakdown(self._result())
        if found.busy:
            return True
        spent_s, patience_s = (
            self.budget.spent() - self.load.repeated_s,
            PATIENCE_S if found.efficiency else LONE_PATIENCE_S,
        )
        if found.runner_up and spent_s < 2 * patience_s:
            return False
        if found.efficiency and found.verdict not in ("scales-well", *causes.FAULTS) and found.doubt in ("", "drift"):
            if found.verdict == "cannot-tell" and abs(found.unexplained_s or 0) < MATERIAL_SHARE * found.step_s:
                return False
            if found.efficiency.high > causes.GOOD_EFFICIENCY:  # stopping at a lucky moment would blame a sound script
                return False
        means = [each for point in self.runner.points() if (each := maybe(causes.mean_step, point))]
        return spent_s > patience_s or all(each.high < (1 + NARROW) * each.value for each in means)

    def needed_s(self, top: Run) -> float:
        """The budget that would have covered every trial."""
        round_s = sum(map(self.runner.cost, self.wanted)) or 10 * top.stats.step_s
        return (1.1 * ENOUGH_ROUNDS * round_s + 8 * top.stats.step_s) / (1 - 4 * warmup.WARMUP_SHARE)
