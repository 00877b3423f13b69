"""A whole diagnosis: starts a launch for each worker count, has them measured, and gathers the result."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from scalelab.causes import breakdown as causes
from scalelab.diagnose import plan, samples, tracing, warmup
from scalelab.diagnose.cluster import Cluster
from scalelab.diagnose.describe import blank_result, describe
from scalelab.diagnose.failures import Crashed, Crowded, Ended, Hung, last_line
from scalelab.diagnose.launch import Budget, Launch, OutOfTime
from scalelab.diagnose.load import Load
from scalelab.diagnose.plan import Run, Trial
from scalelab.diagnose.rounds import FEWEST_ROUNDS, Rounds
from scalelab.diagnose.runner import observe
from scalelab.diagnose.startup import Launches, fit_together, start_launches
from scalelab.diagnose.survey import Survey
from scalelab.errors import RunFailed
from scalelab.results.format import Experiment, Result
from scalelab.results.nccl import telling_lines, transports
from scalelab.results.words import plural

TOP_SHARE = 0.7  # of the budget, where the launches cannot take turns
NO_TIME = "the budget was too small"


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
        self.load = load
        load.restart()
        self.cluster, self.budget = launches.top.cluster, launches.top.budget
        self.rounds = Rounds(launches, load, self.result, self._without_sockets)
        self.runner, self.survey, self.smaller = self.rounds.runner, self.rounds.survey, self.rounds.smaller
        self.top: Run | None = None
        self.started = [launches.top]
        self.log: list[str] = []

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
            self.smaller += [run for launch in launches.smaller if (run := self._join(launch, same_threads))]
            self._count_samples()
            self.rounds.run([*self.smaller, top], top, not self.smaller and top.launch.workers > 1, 0)
            return
        self.notes["apart"] = "they do not fit side by side"
        reserve_s = (1 - TOP_SHARE) * self.budget.left() if launches.smaller else 0
        rounds = self.rounds.run([top], top, not launches.smaller, reserve_s)
        top.launch.stop()
        for done, launch in enumerate(launches.smaller, 1):
            if run := self._join(launch, same_threads):
                self.smaller.append(run)
                self.rounds.run(
                    [run], None, False, self.budget.left() * (1 - 1 / (len(launches.smaller) - done + 1)), rounds
                )
                launch.stop()
        self._count_samples()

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
            self.notes[plural(wanted, "worker")] = last_line(failure)
            if self.launches.together and launch in self.launches.smaller and "refused" not in launch.notes:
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
        observe(run)
        return run

    def _without_sockets(self, top: Run) -> Trial | None:
        is_slow = {"NET/Socket", "SHM"} & set(transports(self.log))
        if not is_slow or not self.launches.together or len(plan.ranks_per_machine(top.launch)) > 1:
            return None
        if not (switches := plan.nccl_switches(top.launch, plan.SOCKET_SWITCHES)):
            return None
        # The environment overrides nccl.conf.
        variables = {name: "0" if name.endswith("_DISABLE") else None for name in switches}
        # People switch P2P off because it hangs on their machine.
        launch = replace(top.launch, variables=variables, may_hang=True, number=None, notes=set())
        self.started.append(launch)
        self.say(f"Starting the script without {', '.join(switches)}")
        try:
            with self.budget.aside():
                launch.start()
                run = self._warm_up(launch, {})
            if not plan.nccl_switches(launch, plan.SOCKET_SWITCHES):  # else the script, or a file, sets them again
                return Trial(run, "transport", {}, launch.workers)
        except (Crashed, Crowded, Ended, Hung) as failure:
            self.runner.rule_out(Trial(top, "transport", {}, top.launch.workers), failure)
        launch.stop()
        return None

    def result(self) -> Result:
        assert self.top
        top, runner = self.top, self.runner
        late = [t for t in self.rounds.wanted if t.key not in runner.ruled_out and len(runner.samples[t.key]) < 2]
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
            "transport_hung": "transport" in runner.hung,
            "repeated_rounds": self.load.repeated,
            "batch_known": all(run.stats.global_batch for run in [top, *self.smaller]),
            "allowed_cores": max((cores for *_, cores in self.load.stretches), default=self.blank.machine.cores),
            "restarts": runner.starts,
            "unfinished_checkpoint_s": max(launch.saving_s for launch in self.started),
            "spent_s": self.budget.spent(),
            "needed_s": self.rounds.needed_s(top) if short else 0,
        }
        experiment = Experiment(
            points=list(points.values()),
            other_cpu_cores=self.load.cores(),
            other_gpu_pct=max(filter(None, [*self.rounds.gpu_pct, self.load.gpu_pct]), default=None),
            **tracing.stored(self.survey.lines, self.survey.places),
            facts={name: float(value) for name, value in facts.items()},
            notes={topic: text for topic, text in (self.notes | notes).items() if text},
        )
        return self.blank.model_copy(update={"experiments": {causes.EXPERIMENT: experiment}})
