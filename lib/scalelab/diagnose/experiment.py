"""A whole diagnosis: starts the launches, fits the trials to the budget, and measures them in rounds."""

import itertools
import random
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from scalelab.diagnose import causes, plan, samples, tracing, warmup
from scalelab.diagnose.cluster import Cluster
from scalelab.diagnose.describe import blank_result, describe, wanted_cores
from scalelab.diagnose.failures import Crashed, Crowded, Ended, Hung
from scalelab.diagnose.launch import Budget, Launch, OutOfTime
from scalelab.diagnose.load import Load
from scalelab.diagnose.plan import Run, Trial
from scalelab.diagnose.runner import TrialRunner, check_restartable, time_epoch_start
from scalelab.diagnose.startup import UNSUITED, Launches, fit_together, last_line, start_launches
from scalelab.diagnose.survey import Survey
from scalelab.errors import RunFailed
from scalelab.results.format import Experiment, Result
from scalelab.results.nccl import telling_lines, transports
from scalelab.results.points import maybe
from scalelab.results.stats import mean
from scalelab.results.words import plural

FEWEST_ROUNDS, ENOUGH_ROUNDS, MOST_ROUNDS = 3, 5, 40
# Once the verdict stands, it stops when the steps' intervals are this narrow, or when it has taken this long.
NARROW, PATIENCE_S, LONE_PATIENCE_S = 0.04, 19, 9
MOST_REPEATED_S, REPEATED_SHARE = 60, 0.5  # of the budget, for rounds that other programs have disturbed
TOP_SHARE = 0.7  # of the budget, where the launches cannot take turns
MATERIAL_SHARE = 0.05
NO_TIME = "the budget was too small"
REFUSED = re.compile(f"AssertionError|The script ended|{UNSUITED.pattern}")  # by the script, whatever else runs


class _FailsAlone(Exception):
    """A count was tried with the others ended, and they must be started again."""


class Diagnosed(NamedTuple):
    result: Result
    top: Run
    survey: Survey


def diagnose(
    cluster: Cluster,
    budget: Budget,
    counts: list[int] | None,
    parameters: dict[str, Any],
    say: Callable[[str], None],
    smaller_counts: bool = True,
) -> Diagnosed:
    with budget.aside():
        (load := Load(cluster, say)).look()
        launches = start_launches(cluster, budget, counts, say)
        launches.smaller = launches.smaller if smaller_counts else []
        launches.together = fit_together(launches.top, 1 + len(launches.smaller))
        blank = blank_result(causes.STUDY, launches.top, parameters)
    try:
        while not (diagnosis := _Diagnosis(launches, blank, load)).is_measured():
            budget.renew()
    except OutOfTime:
        diagnosis.notes["unfinished"] = NO_TIME
        if not diagnosis.top:
            advice = f"Raise `budget_s` to {5 * parameters['budget_s']:.0f}."
            raise RunFailed(f"The budget ran out before the script had made three steps. {advice}") from None
    except Ended as ending:
        if not any(len(each) >= 2 for each in diagnosis.runner.samples.values()):
            raise RunFailed(f"{ending}\nA diagnosis needs about 30 steps or more: give it more epochs.") from None
        diagnosis.notes["unfinished"] = "the script ended again and again"
    launches.top.read_notes()
    launches.top.read_blocked()
    assert diagnosis.top
    return Diagnosed(diagnosis.result(), diagnosis.top, diagnosis.survey)


class _Diagnosis:
    def __init__(self, launches: Launches, blank: Result, load: Load) -> None:
        self.launches, self.blank, self.say, self.notes = launches, blank, load.say, dict(launches.notes)
        self.load, self.repeated, self.repeated_s = load, 0, 0.0
        load.stretches.clear()
        self.cluster, self.budget = launches.top.cluster, launches.top.budget
        self.runner = TrialRunner()
        self.top: Run | None = None
        self.smaller: list[Run] = []
        self.started = [launches.top]
        self.wanted: list[Trial] = []
        self.log: list[str] = []
        self.gpu_pct: list[float | None] = []  # others' load at the end of each series of rounds
        self.survey = Survey(self.runner, self.say)

    def is_measured(self) -> bool:
        """If not, the plan has been changed for another try."""
        launches = self.launches
        try:
            self._measure()
        except Crowded:
            self.say("They do not fit side by side, and will run in turn")
            launches.together = False
        except _FailsAlone:
            launches.notes = self.notes
        else:
            if launches.together or self.smaller or not launches.smaller:
                return True
            launches.smaller, launches.notes = [], self.notes  # none would run, so the baseline is one rank alone
        for launch in self.started:
            launch.stop()
        return False

    def _measure(self) -> None:
        launches = self.launches
        if launches.top.number is None:
            launches.top.start()
        self.say("Watching its first steps")
        top = self._warm_up(launches.top, {})
        self.log = telling_lines("\n".join(itertools.chain(*self.cluster.call_all("nccl_lines", top.launch.number))))
        same_threads = {"threads": top.launch.hellos[0]["threads"]}
        if launches.together:
            self.smaller = [run for launch in launches.smaller if (run := self._join(launch, same_threads))]
            self._count_samples()
            self._rounds([*self.smaller, top], top, not self.smaller and top.launch.workers > 1, 0)
            return
        self.notes["apart"] = "they do not fit side by side"
        reserve_s = (1 - TOP_SHARE) * self.budget.left() if launches.smaller else 0
        rounds = self._rounds([top], top, not launches.smaller, reserve_s)
        top.launch.stop()
        for done, launch in enumerate(launches.smaller, 1):
            if run := self._join(launch, same_threads):
                self.smaller.append(run)
                self._rounds(
                    [run], None, False, self.budget.left() * (1 - 1 / (len(launches.smaller) - done + 1)), rounds
                )
                launch.stop()
        self._count_samples()

    def _trace(self, runs: list[Run], top: Run | None) -> bool:
        """Returns whether other programs disturbed it."""
        first = len(self.load.stretches)
        with self._stretch(runs):
            self.survey.time_lines(runs, top, self.smaller[0] if self.smaller else None)
        disturbed = self.load.disturbs(first, wanted_cores(runs[-1]))
        del self.load.stretches[first:]
        return disturbed

    def _count_samples(self) -> None:
        runs = [run for run in [self.top, *self.smaller] if run]
        for run, factor in zip(runs, samples.time_major([run.stats.reports for run in runs]), strict=True):
            run.stats.global_batch = round(run.stats.global_batch * factor)

    def _join(self, launch: Launch, base: dict[str, Any]) -> Run | None:
        wanted = launch.ranks or launch.limit or self.launches.top.workers
        self.started.append(launch)
        self.say(f"Starting the script with {wanted}")
        try:
            launch.start()
            if launch.workers == wanted:
                return self._warm_up(launch, base)
            self.notes[plural(wanted, "worker")] = "It fixes its own worker count."
        except (Crashed, Ended, Hung) as failure:
            if not isinstance(failure, Crashed) and launch.passes:
                raise
            self.notes[plural(wanted, "worker")] = reason = last_line(failure)
            if self.launches.together and launch in self.launches.smaller and not REFUSED.search(reason):
                self._try_alone(launch)
        launch.stop()
        return None

    def _try_alone(self, launch: Launch) -> None:
        """A lack of memory, or a lock that another launch holds, can show as any error."""
        for each in self.started:
            each.stop()
        self.say("It has failed beside the others: starting it alone")
        try:
            launch.start()
            warmup.first_look(launch, {})
        except (Crashed, Ended, Hung):
            self.launches.smaller.remove(launch)
            raise _FailsAlone from None
        raise Crowded("It runs only alone.")

    def _warm_up(self, launch: Launch, base: dict[str, Any]) -> Run:
        run = Run(launch, base, warmup.first_look(launch, base))
        if launch is self.launches.top:
            self.top = run
        try:
            warmup.observe(launch, run.stats, base)
            time_epoch_start(run, {})
        except Ended as ending:
            check_restartable(run, ending)
        return run

    def _choose(self, runs: list[Run], top: Run | None, lone: bool, reserve_s: float) -> list[list[Trial]]:
        replay = all(run.stats.loader for run in runs)
        groups = plan.trial_groups(runs, top, lone, replay)
        if top and self.launches.together and (cure := self._without_sockets(top)):
            groups.append([cure])
        self.wanted += itertools.chain(*groups)
        self._shrink(groups, FEWEST_ROUNDS + 1, reserve_s, lambda stats: stats.period)
        unlikely = all(run.stats.load_share < plan.NOTICEABLE_LOAD_SHARE for run in runs)
        if replay and unlikely and len(groups) > 2 and top and not self._fits(groups, FEWEST_ROUNDS, reserve_s):
            return plan.trial_groups(runs, top, lone, replay=False)
        return groups

    def _without_sockets(self, top: Run) -> Trial | None:
        if not {"NET/Socket", "SHM"} & set(transports(self.log)) or len(plan.ranks_per_machine(top.launch)) > 1:
            return None
        if not (switches := plan.nccl_switches(top.launch, plan.SOCKET_SWITCHES)):
            return None
        # The environment overrides nccl.conf.
        variables = {name: "0" if name.endswith("_DISABLE") else None for name in switches}
        launch = replace(top.launch, variables=variables, number=None, notes=set())
        if (run := self._join(launch, {})) and not plan.nccl_switches(launch, plan.SOCKET_SWITCHES):
            return Trial(run, "transport", {}, launch.workers)
        launch.stop()  # the script, or a file, sets them again
        return None

    def _fits(self, groups: list[list[Trial]], rounds: int, reserve_s: float) -> bool:
        trials = [trial for trial in itertools.chain(*groups) if trial.key not in self.runner.ruled_out]
        return 1.1 * rounds * sum(map(self.runner.cost, trials)) <= self.budget.left() - reserve_s

    def _shrink(self, groups: list[list[Trial]], rounds: int, reserve_s: float, least: Callable[[Any], int]) -> None:
        for trial in groups[0] * 8:
            if not self._fits(groups, rounds, reserve_s):
                stats = trial.run.stats
                stats.block_steps = least(stats) * max(1, stats.block_steps // least(stats) // 2)

    def _rounds(self, runs: list[Run], top: Run | None, lone: bool, reserve_s: float, most: int = 0) -> int:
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
            twice = groups[:1] if has_time and scales else []
            first, began = len(self.load.stretches), self.budget.spent()
            self._round(groups + twice, done)
            if self.load.disturbs(first, wanted_cores(runs[-1])):
                repeats = self.repeated_s < min(MOST_REPEATED_S, REPEATED_SHARE * self.budget.seconds)
                repeats &= self._fits(groups, owed + 1, reserve_s)
                if repeats or (done >= FEWEST_ROUNDS and not kept_busy):
                    self.runner.forget([*itertools.chain(*groups)], done)
                    del self.load.stretches[first:]
                    if not repeats:  # the quiet rounds will do
                        break
                    if self.load.on_gpu():
                        self.load.watch_gpus(self.launches.top.hellos)
                    self.repeated, self.repeated_s = self.repeated + 1, self.repeated_s + self.budget.spent() - began
                    continue
                kept_busy = True
            elif traced_busy and self._fits(groups, owed + 2, reserve_s):
                traced_busy = False
                self._trace(runs, top)
            done += 1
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
        costs = causes.costs(self.result().experiments[causes.EXPERIMENT], top.launch.workers)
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
        found = causes.breakdown(self.result())
        if found.busy:
            return True
        spent_s, patience_s = self.budget.spent() - self.repeated_s, PATIENCE_S if found.efficiency else LONE_PATIENCE_S
        if found.runner_up and spent_s < 2 * patience_s:
            return False
        if found.efficiency and found.verdict not in ("scales-well", *causes.FAULTS) and found.doubt in ("", "drift"):
            if found.verdict == "cannot-tell" and abs(found.unexplained_s or 0) < MATERIAL_SHARE * found.step_s:
                return False
            if found.efficiency.high > causes.GOOD_EFFICIENCY:  # stopping at a lucky moment would blame a sound script
                return False
        means = [each for point in self.runner.points() if (each := maybe(causes.mean_step, point))]
        return spent_s > patience_s or all(each.high < (1 + NARROW) * each.value for each in means)

    def result(self) -> Result:
        assert self.top
        top, runner = self.top, self.runner
        late = [t for t in self.wanted if t.key not in runner.ruled_out and len(runner.samples[t.key]) < 2]
        points = {(point.name, point.workers): point for point in runner.points()}
        points |= {trial.key: runner.point(trial, self.notes.get("unfinished", NO_TIME)) for trial in late}
        plain = points.setdefault(
            ("as is", top.launch.workers), runner.point(Trial(top, "as is", {}, top.launch.workers), NO_TIME)
        )
        plain.spans, plain.log = runner.timeline, self.log
        lacks_baseline = "unfinished" in self.notes and self.launches.smaller and not self.smaller
        short = late or lacks_baseline or len(plain.samples) < FEWEST_ROUNDS
        facts, notes = describe(top)
        notes |= self.survey.notes | {"busy-programs": ", ".join(self.load.programs)}
        facts |= self.survey.facts | {
            "repeated_rounds": self.repeated,
            "batch_known": all(run.stats.global_batch for run in [top, *self.smaller]),
            "allowed_cores": max((cores for *_, cores in self.load.stretches), default=self.blank.machine.cores),
            "restarts": runner.starts,
            "unfinished_checkpoint_s": max(launch.saving_s for launch in self.started),
            "spent_s": self.budget.spent(),
            "needed_s": self._needed_s() if short else 0,
        }
        experiment = Experiment(
            points=list(points.values()),
            other_cpu_cores=self.load.cores(),
            other_gpu_pct=max(filter(None, [*self.gpu_pct, self.load.gpu_pct]), default=None),
            **tracing.stored(self.survey.lines, self.survey.places),
            facts={name: float(value) for name, value in facts.items()},
            notes={topic: text for topic, text in (self.notes | notes).items() if text},
        )
        return self.blank.model_copy(update={"experiments": {causes.EXPERIMENT: experiment}})

    def _needed_s(self) -> float:
        assert self.top
        round_s = sum(map(self.runner.cost, self.wanted)) or 10 * self.top.stats.step_s
        return (1.1 * ENOUGH_ROUNDS * round_s + 8 * self.top.stats.step_s) / (1 - 4 * warmup.WARMUP_SHARE)
