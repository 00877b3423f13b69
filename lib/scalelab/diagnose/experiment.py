"""A whole diagnosis: starts a launch for each worker count, and has them measured until the verdict stands."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from scalelab.causes.breakdown import NOTICEABLE, STUDY, Breakdown
from scalelab.cures import transport
from scalelab.diagnose import plan, streams
from scalelab.diagnose.record import NO_TIME, Record
from scalelab.errors import RunFailed
from scalelab.harness import survey, tracing, warmup
from scalelab.harness.bench import rule_out
from scalelab.harness.budget import Budget, OutOfTime
from scalelab.harness.cluster import Cluster
from scalelab.harness.failures import Crashed, Crowded, Ended, QuotesScript, ScriptFailed, last_line
from scalelab.harness.launch import Launch
from scalelab.harness.load import Load, Stretch
from scalelab.harness.messages import AS_GIVEN, Note, Rehearsed, Request
from scalelab.harness.node import Running
from scalelab.harness.progress import say
from scalelab.harness.shown import blank_result
from scalelab.harness.startup import Launches, start_launches
from scalelab.harness.training import Training
from scalelab.harness.trial import Trial, timeline
from scalelab.links.presets import USUAL
from scalelab.results.nccl import telling_lines
from scalelab.results.words import plural

MOST_ROUNDS = 40
PROFILER_S = 1
LONE_OBSERVING_S = 2.5
TOP_SHARE = 0.7  # of the budget, where the launches cannot take turns


class _StartOver(Exception):
    """A count has been given up, and the others must be started again."""


def diagnose(
    cluster: Cluster,
    budget: Budget,
    counts: list[int],
    parameters: dict[str, Any],
    smaller_counts: bool = True,
    request: Request = AS_GIVEN,
    first_steps: Callable[[Launch], object] = lambda _: None,
) -> Record:
    """Every launch has been stopped when it returns. The caller can make the largest count's `first_steps`."""
    with budget.aside():
        load = Load(cluster)
        launches = start_launches(Launch(cluster, budget, request), counts)
        if smaller_counts and cluster.size == 1 and _shares_nccl_gpu(launches.top):
            launches = _rehearsed_instead(launches, counts)
        launches.smaller *= smaller_counts
        together = launches.top.has_room_for(1 + len(launches.smaller))
        blank = blank_result(STUDY, launches.top, parameters)
        first_steps(launches.top)
    while True:
        attempt = _Attempt(blank, launches, load)
        try:
            attempt.together() if together else attempt.in_turn()
            break
        except Crowded:
            say("They do not fit side by side, and will run in turn")
            together = False
        except _StartOver:
            pass
        except OutOfTime:
            attempt.unfinished = NO_TIME
            if attempt.trainings:
                break
            advice = f"Raise `budget_s` to {5 * parameters['budget_s']:.0f}."
            raise RunFailed(f"The budget ran out before the script had made three steps. {advice}") from None
        except Ended as ending:
            attempt.unfinished = "the script ended again and again"
            if any(len(trial.samples) >= 2 for trial in attempt.trials):
                break
            raise RunFailed(f"{ending}\nA diagnosis needs about 30 steps or more: give it more epochs.") from None
        attempt.stop()
        budget.refund(budget.spent())
        load.repeated_s = 0
    attempt.stop()
    return attempt


def _shares_nccl_gpu(launch: Launch) -> bool:
    """Its ranks then take turns, and talk over sockets. Gloo's way through the host is the same on separate GPUs."""
    return launch.replicas_per_gpu > 1 < len(launch.ranks) and launch.first.backend not in ("", "gloo")


def _rehearsed_instead(shared: Launches, counts: list[int]) -> Launches:
    """Unless its first steps show a fault that takes real ranks to see, or one rank cannot stand for it."""
    top = shared.top
    with suppress(QuotesScript):
        seen = warmup.first_look(top)
        top.stop()
        has_fault = seen.repetition in ("samples", "epochs") or seen.trains_apart or streams.may_be_unsplit(seen)
        if not has_fault:
            request = Request(rehearsed=Rehearsed(top.workers, fabric=USUAL))
            return start_launches(Launch(top.cluster, top.budget, request), counts)
    top.start()
    return shared


class _Attempt(Record):
    """A record that runs the experiments, and so fills itself."""

    def stop(self) -> None:
        for launch in self.started:
            launch.stop()

    def together(self) -> None:
        top = self._start_top()
        smaller = [training for launch in self.launches.smaller for training in self._join(launch, together=True)]
        self._series([*smaller, top], top, 0, self._without_switches(top))

    def in_turn(self) -> None:
        top = self._start_top()
        smaller = self.launches.smaller
        self.apart = "they do not fit side by side"
        rounds = self._series([top], top, (1 - TOP_SHARE) * self.budget.left() if smaller else 0, [])
        for done, launch in enumerate(smaller):
            self.stop()
            for training in self._join(launch, together=False):
                self._series([training], None, self.budget.left() * (1 - 1 / (len(smaller) - done)), [], rounds)
        if smaller and len(self.trainings) == 1:  # none would run, so the baseline is one rank alone
            smaller.clear()
            raise _StartOver

    def _start_top(self) -> Training:
        launch = self.launches.top
        if not launch.is_alive:
            launch.start()
        say("Watching its first steps")
        top = self._warm_up(launch)
        self.log = telling_lines("\n".join(launch.gather(Running.nccl_lines)))
        return top

    def _warm_up(self, launch: Launch) -> Training:
        training = warmup.first_look(launch)
        self.trainings.append(training)
        is_lone = self.launches.top.workers == 1
        warmup.observe(training, min(LONE_OBSERVING_S, warmup.WARMUP_SHARE * self.budget.seconds) if is_lone else None)
        return training

    def _join(self, launch: Launch, together: bool) -> list[Training]:
        """Nothing, if the script does not run at that count."""
        request = launch.request
        wanted = request.rehearsed.gpus if request.rehearsed else request.copies or request.limit or 1
        self.started.append(launch)
        say(f"Starting the script with {wanted}")
        why = "It fixes its own worker count."
        try:
            launch.start()
            if launch.workers == wanted:
                return [self._warm_up(launch)]
        except ScriptFailed as failure:
            if not isinstance(failure, Crashed) and launch.passes:
                raise
            self.trainings = [each for each in self.trainings if each.launch is not launch]
            why = last_line(failure)
            if together and Note.REFUSED not in launch.notes:
                self._try_alone(launch, wanted)
        self.launches.notes[plural(wanted, "worker")] = why
        launch.stop()
        return []

    def _try_alone(self, launch: Launch, wanted: int) -> None:
        """A lack of memory, or a lock that another launch holds, can show as any error."""
        self.stop()
        say("It has failed beside the others: starting it alone")
        try:
            launch.start()
            warmup.warm_up(launch)
        except ScriptFailed as failure:
            self.launches.smaller.remove(launch)
            self.launches.notes[plural(wanted, "worker")] = last_line(failure)
            raise _StartOver from None
        raise Crowded("It runs only alone.")

    def _without_switches(self, top: Training) -> plan.Groups:
        launch = transport.without_switches(top.launch, self.log)
        if not launch or launch.request.rehearsed:
            return []
        trial = Trial(top, transport.DEFAULTS.name, label=transport.DEFAULTS.label)
        self.started.append(launch)
        say(f"Starting the script without {', '.join(launch.request.variables)}")
        try:
            with self.budget.aside():
                launch.start()
                trial.training = warmup.first_look(launch)
                warmup.observe(trial.training)
        except QuotesScript as failure:
            rule_out(trial, failure)
            return [[trial]]
        if transport.nccl_switches(launch):  # the script, or a file, sets them again
            launch.stop()
            return []
        return [[trial]]

    def _trace(self, trainings: list[Training], top: Training | None) -> bool:
        """The lines also show what is worth trying, and how long a block must be. Returns whether it was disturbed."""
        stretches: list[Stretch] = []
        with self.bench.load.watched(stretches):
            if top:
                say("Timing its lines")
                self.no_lines = self.bench.trace(top)
            is_baseline = self.trainings[1:2] == trainings[:1]
            if is_baseline and not trainings[0].loader and tracing.input_share(self.top.lines):
                self.bench.trace(trainings[0])
        for training in trainings:
            training.note_period(tracing.period(self.top.lines, training.step_s))
        return self.bench.load.disturbs(stretches, trainings[-1].wanted_cores)

    def _plan(self, trainings: list[Training], top: Training | None, reserve_s: float, more: plan.Groups) -> plan.Plan:
        lone = not (self.launches.smaller if self.apart else trainings[1:]) and self.launches.top.workers > 1
        replay = all(training.loader for training in trainings)
        chosen = plan.Plan(plan.groups_for(trainings, top, lone, replay) + more, self.budget, reserve_s)
        chosen.shrink_blocks(plan.FEWEST_ROUNDS + 1, lambda training: training.period)
        waits = any(training.load_share >= NOTICEABLE for training in trainings)
        if top and top.is_slow and top.launch.workers == 1 and not waits:  # its wait for batches says enough
            chosen.groups = plan.groups_for(trainings, top, lone, replay=False) + more
        elif replay and top and not waits and len(chosen.groups) > 2 and not chosen.fits(plan.FEWEST_ROUNDS):
            self.trials += chosen.groups[1]  # as left out
            chosen.groups = plan.groups_for(trainings, top, lone, replay=False) + more
        self.trials += chain(*chosen.groups)
        return chosen

    def _series(
        self, trainings: list[Training], top: Training | None, reserve_s: float, more: plan.Groups, most: int = 0
    ) -> int:
        """Rounds over launches that are alive together. Returns how many there were."""
        bench = self.bench
        bench.load.watch_gpus(self.launches.top.ranks)
        traced_busy = self._trace(trainings, top)
        if top:
            say("Counting its memory and FLOPs")
            bench.survey(top, survey.count)
            reserve_s += (3 * top.step_s + PROFILER_S) * top.launch.on_gpu
        chosen = self._plan(trainings, top, reserve_s, more)
        scales = self.launches.top.workers > 1
        done = 0
        all_quiet = True
        turns = chosen.next_round(done, scales)
        for done in bench.rounds(turns, lambda number: chosen.fits(max(1, plan.FEWEST_ROUNDS - number) + 1)):
            if bench.was_busy and all_quiet and done > plan.FEWEST_ROUNDS:  # the quiet rounds will do
                done -= 1
                bench.forget(list(chain(*turns)), done)
                break
            all_quiet &= not bench.was_busy
            if traced_busy and not bench.was_busy and chosen.fits(max(0, plan.FEWEST_ROUNDS - done) + 3):
                traced_busy = False
                self._trace(trainings, top)
            if top and done == plan.FEWEST_ROUNDS:
                live = chosen.with_live_input(top, Breakdown(self.result()))
                chosen.groups += [[trial] for trial in live]
                self.extras += live
                has_time = self.budget.left() - reserve_s > 6 * top.step_s and (scales or not top.is_slow)
                if top.launch.is_alive and has_time:
                    with suppress(Ended):
                        self.spans = timeline(top)
            if (
                top
                and done >= (plan.ENOUGH_ROUNDS if scales else plan.FEWEST_ROUNDS + (not top.is_slow))
                and plan.is_settled(Breakdown(self.result()), self.budget.spent() - sum(bench.repeats_s))
            ):
                break
            turns[:] = chosen.next_round(done, scales)
            if not turns or done >= (most or MOST_ROUNDS):
                break
        if not bench.load.on_gpu:
            bench.load.watch_gpus(self.launches.top.ranks)
        self.gpu_pct = max(self.gpu_pct, bench.load.gpu_pct or 0)
        if top:
            tracing.ask_places(top)
            if top.launch.is_alive:
                survey.note_growth(top)
                if not any(trial.switches.loader and trial.switches.loader.batches for trial in self.trials):
                    survey.note_memory(top)
            if top.launch.on_gpu:
                bench.survey(top, survey.time_kernels)
        if streams.may_be_unsplit(self.top):
            streams.count_epochs(trainings, self)
        return done
