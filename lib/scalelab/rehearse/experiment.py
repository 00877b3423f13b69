"""A whole rehearsal: a launch for each count, whose links take turns in rounds. Launches that fit together do too."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import psutil

from scalelab.errors import BadInput, RunFailed
from scalelab.harness import warmup
from scalelab.harness.bench import Bench
from scalelab.harness.budget import Budget, OutOfTime
from scalelab.harness.cluster import Cluster
from scalelab.harness.failures import LOST, Crashed, Crowded, Ended, QuotesScript, last_line
from scalelab.harness.launch import Launch
from scalelab.harness.load import Load
from scalelab.harness.messages import HARDWARE, Note, Rehearsed, Request, Switches
from scalelab.harness.progress import say
from scalelab.harness.shown import blank_result
from scalelab.harness.trial import Trial
from scalelab.links.link import Fabric
from scalelab.rehearse import stored, survey
from scalelab.rehearse.gpu_memory import gpu_memory
from scalelab.rehearse.runs import mean_step
from scalelab.rehearse.stored import STUDY, Job, OnLinks
from scalelab.results.format import Result, new_result
from scalelab.results.words import plural, size
from scalelab.timing.machine import describe_machine
from scalelab.timing.processes import NO_MEMORY

NO_GPU_MEMORY = re.compile("out of memory|OutOfMemory|_ALLOC_FAILED")
MOST_GPUS = 4096
FIRST_GUESS = 64  # of the count at which a job fits, if it did at none of those asked for
LOOK_S = 1.5  # at its steps, and again at its collectives
BLOCK_S = 0.4
OVERRUN = 3  # times the budget may go to the rounds without which a count has no answer
FEWEST_ROUNDS = 3
ENOUGH_ROUNDS = 5
NARROW = 1.02
PATIENCE_S = 5  # for the rounds of each count and link
OTHERS_MEMORY_SHARE = 0.1  # a desktop on the same GPU stays below it
ROOM = 1.5  # times the largest peak so far must be free for another launch


@dataclass
class _Live:
    job: Job
    launch: Launch
    free: Trial
    trials: list[Trial]  # one for each of the job's links
    unloaded: list[Trial]  # one if loader workers may take the rank's cores, which no wait for a batch would show


@dataclass
class Experiment:
    cluster: Cluster
    budget: Budget
    counts: list[int]  # empty for the command's own
    variants: dict[str, list[str]]  # arguments to add, by their label
    fabrics: list[Fabric]
    like: Rehearsed  # but for the count
    parameters: dict[str, Any]

    def __post_init__(self) -> None:
        self._wanted_s = self.budget.seconds
        self.budget.seconds *= OVERRUN
        self.jobs: list[Job] = []
        self.left_out: list[str] = []
        self.failures: list[RunFailed] = []
        self._blank: Result | None = None
        self._live: list[_Live] = []
        self._launches_left = len(self.variants) * len({1, *(self.counts or [0])})
        self._series = 0
        with self.budget.aside():
            self.load = Load(self.cluster)

    def run(self) -> stored.Rehearsed:
        for variant in self.variants:
            for gpus in self.counts[::-1] or [0]:
                self._add(variant, gpus)
            if not self.jobs:
                raise self.failures[0]
            self.counts = self.counts or [self.jobs[0].gpus]
            if 1 not in self.counts:
                self._add(variant, 1)
        self._measure()
        for variant in self.variants:
            self._find_fewest(variant)
        blank = self._blank or new_result(STUDY, "custom", self.parameters, describe_machine())
        return stored.Rehearsed(**dict(blank), asked_gpus=self.counts, jobs=self.jobs, left_out=self.left_out)

    def _find_fewest(self, variant: str) -> None:
        """Bisects the powers of two between a count that ran out of memory and one that fits."""
        while True:
            own = [job for job in self.jobs if job.arguments == variant]
            fitting = min((job.gpus for job in own if job.fits), default=MOST_GPUS)
            too_few = max((job.gpus for job in own if job.gpus < fitting), default=MOST_GPUS)
            between = [2**power for power in range(MOST_GPUS.bit_length()) if too_few < 2**power < fitting]
            if fitting == MOST_GPUS:
                between = [FIRST_GUESS] * (too_few < FIRST_GUESS)
            self._launches_left = len(between).bit_length()
            if not between or not self._add(variant, between[len(between) // 2]):
                return
            self._measure()

    def _add(self, variant: str, gpus: int) -> bool:
        """Whether it has run, or run out of memory."""
        if self._live and not self._has_room():
            self._measure()
        count = plural(gpus, "GPU") if gpus else "the command's GPUs"
        name = f"{count} with {variant}" if variant else count
        request = Request(arguments=tuple(self.variants[variant]), rehearsed=self.like._replace(gpus=gpus))
        launch = Launch(self.cluster, self.budget, request)
        say(f"Starting the script as rank 0 of {name}")
        has_answer = True
        try:
            self._start(launch, variant)
        except Crowded:
            self._measure()
            return self._add(variant, gpus)
        except (QuotesScript, OutOfTime) as failure:
            has_answer = self._is_out_of_memory(failure)
            if has_answer:
                self.jobs.append(self._job(launch, variant, fits=False))
            elif self.jobs or isinstance(failure, Crashed | Ended):
                self.failures.append(_explained(failure))
                self.left_out.append(f"On {name}: {last_line(self.failures[-1])}")
            else:  # every count would wait as long, in vain
                raise _explained(failure) from None
        self._launches_left = max(0, self._launches_left - 1)
        return has_answer

    def _is_out_of_memory(self, failure: Exception) -> bool:
        """Memory that other programs hold says nothing of whether the job fits."""
        has_gpu = self.cluster.nodes[0].gpus > 0
        if not (isinstance(failure, Crashed) and (NO_GPU_MEMORY if has_gpu else NO_MEMORY).search(str(failure))):
            return False
        first = (self.cluster.program.variables.get("CUDA_VISIBLE_DEVICES") or "").partition(",")[0]
        held_bytes, whole_bytes = gpu_memory(int(first) if first.isdigit() else 0)
        if has_gpu and held_bytes > OTHERS_MEMORY_SHARE * whole_bytes:
            raise RunFailed(f"{failure}\nOther programs hold {size(held_bytes)} of the GPU. Stop them, and try again.")
        return True

    def _job(self, launch: Launch, variant: str, fits: bool) -> Job:
        gpus, per_node = launch.stands_for
        if gpus == 1 and not (self.counts or self.jobs):
            raise BadInput("The command runs on one GPU. Say how many to rehearse, as in `gpus` 8,64.")
        fabrics = dict.fromkeys(each.used_by(gpus, per_node) for each in self.fabrics)
        links = [OnLinks(fabric=fabric, collectives=[]) for fabric in fabrics]
        return Job(arguments=variant, gpus=gpus, gpus_per_node=per_node, fits=fits, links=links)

    def _start(self, launch: Launch, variant: str) -> None:
        launch.start()
        job = self._job(launch, variant, fits=True)
        if launch.request.arguments and Note.GOT_ARGUMENTS not in launch.notes:
            raise BadInput(LOST)
        self._blank = self._blank or blank_result(STUDY, launch, self.parameters)
        bench = Bench(self.load, self.budget)
        training = warmup.first_look(launch)
        look_s = min(LOOK_S, self._wanted_s / 40)
        warmup.observe(training, look_s)
        calls = bench.retried(training, lambda: survey.survey(training, job, look_s))
        training.restarts_left = float("inf")  # a short script may end in every round
        training.block_steps *= max(1, round(min(BLOCK_S, look_s / 2) / training.step_s / training.block_steps))
        if job.gpus > 1 and job.arguments not in (each.arguments for each in self.jobs if each.fits):
            bench.trace(training)
            job.chores = survey.chores(training)
        trials = []
        for each in job.links:
            each.collectives = survey.collectives(calls, each.fabric)
            link_s = sum(collective.seconds for collective in each.collectives)
            trials.append(Trial(training, "link", Switches(fabric=each.fabric), "rehearsed", link_s=link_s))
        self.jobs.append(job)
        free = Trial(training, "free", label="with a free link")
        unloaded = [Trial(training, "replayed", Switches(replay=True), "without data loading")]
        has_workers = job.gpus > 1 and training.loader_workers > 0
        self._live.append(_Live(job, launch, free, trials * (job.gpus > 1), unloaded * has_workers))

    def _has_room(self) -> bool:
        launch = self._live[-1].launch
        free_bytes = psutil.virtual_memory().available
        if launch.on_gpu and launch.is_alive:
            hardware = launch.ask(HARDWARE)[0]
            free_bytes = hardware.free_share * hardware.gpus[0][1]
        return bool(free_bytes > ROOM * max(live.job.reserved_bytes or 0 for live in self._live))

    def _measure(self) -> None:
        """Rounds over the launches that are alive, which then end."""
        together = self._live
        self._live = []
        if not together:
            return
        seconds = max(0, self._wanted_s - self.budget.spent()) * len(together) / (len(together) + self._launches_left)
        try:
            self._take_turns(together, seconds)
        except Crowded:  # a later step needed more memory than the first ones
            for live in together:
                self._take_turns([live], seconds / len(together))

    def _take_turns(self, together: list[_Live], seconds: float) -> None:
        self._series += 1
        bench = Bench(self.load, self.budget)
        try:
            _rounds(bench, [[live.free, *live.trials, *live.unloaded] for live in together], seconds)
        except Crashed as failure:
            if len(together) > 1 or not self._is_out_of_memory(failure):
                raise
            [live] = together
            self.jobs[self.jobs.index(live.job)] = self._job(live.launch, live.job.arguments, fits=False)
        finally:
            for live in together:
                live.launch.stop()
        for live in together:
            job = live.job
            job.series = self._series
            job.was_busy = bench.was_busy
            job.free_samples = live.free.point().samples
            job.unloaded_samples = [sample for trial in live.unloaded for sample in trial.point().samples]
            for each, trial in zip(job.links, live.trials or [live.free], strict=True):
                each.samples = trial.point().samples


def _rounds(bench: Bench, groups: list[list[Trial]], seconds: float) -> None:
    """A link so slow that two rounds would not fit is left out."""
    trials = sorted(chain(*groups), key=Trial.cost_s)
    for trial in trials:
        trial.samples.clear()
    while trials[-1].link_s > trials[-1].training.step_s and 2 * sum(map(Trial.cost_s, trials)) > seconds:
        trials.pop().ruled_out = "the budget was too small"
    bench.load.watch_gpus(trials[0].training.launch.ranks)
    budget = bench.budget
    ends_s = budget.spent() + seconds
    patience_s = budget.spent() + PATIENCE_S * len(trials)
    round_s = sum(map(Trial.cost_s, trials))
    with suppress(OutOfTime):
        for done in bench.rounds(groups, lambda _: budget.spent() + FEWEST_ROUNDS * round_s < ends_s):
            is_narrow = done >= ENOUGH_ROUNDS and all(map(_is_narrow, trials))
            is_late = budget.spent() - sum(bench.repeats_s) > patience_s or budget.spent() + round_s > ends_s
            if is_narrow or (is_late and done >= FEWEST_ROUNDS):
                break


def _is_narrow(trial: Trial) -> bool:
    step_s = mean_step(trial.samples) if len(trial.samples) > 1 else None
    return not step_s or step_s.high < NARROW * step_s.value


def _explained(failure: QuotesScript | OutOfTime) -> RunFailed:
    if isinstance(failure, Ended):
        failure.args = (f"A rehearsal needs about 30 steps, and more ranks make an epoch shorter. {failure}",)
    if isinstance(failure, OutOfTime):
        return RunFailed("The budget ran out before the script had been timed. Raise the budget.")
    return failure
