"""A rehearsal in numbers: a run for each count and link."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from statistics import fmean

import numpy as np

from scalelab.rehearse.stored import Collective, Job, OnLinks, Rehearsed
from scalelab.results.format import Sample
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.stats import Estimate, from_logs, geometric, ratio

# What one rank cannot see, beside stragglers. docs/rehearse.md says why.
OVERLAP_SHARE = 0.03  # of a step
LINK_DOUBT = {True: 0.6, False: 0.1}  # of the link's time, by whether NCCL's model gives it


class Run(Job, OnLinks):
    """A job on one pair of its links. What does not fit, was not timed or is not known is None."""

    link_names: str = ""  # without the one within a node, where all runs across nodes have the same
    step_s: Estimate | None = None  # its band holds what one rank cannot see
    free_link_step_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    speedup: Estimate | None = None  # over one GPU
    epoch_hours: float | None = None
    epoch_cost: float | None = None
    million_samples_cost: float | None = None

    @property
    def link_s(self) -> float:
        return sum(each.seconds for each in self.collectives)

    @property
    def keeps(self) -> float:
        """Of a free link's speed. A link costs no more than the time for which it is busy, and the rest is noise."""
        if not (self.step_s and self.free_link_step_s):
            return 0
        return self.free_link_step_s / min(self.step_s.value, self.free_link_step_s + self.link_s)


def summed(collectives: Iterable[Collective], *alike: str) -> list[Collective]:
    """One for all that agree in those fields."""
    groups = defaultdict(list)
    for each in collectives:
        groups[attrgetter(*alike)(each)].append(each)
    totals = ("calls", "bytes", "seconds")
    return [
        own[0].model_copy(update={name: sum(getattr(each, name) for each in own) for name in totals})
        for own in groups.values()
    ]


def mean_step(samples: list[Sample]) -> Estimate:
    return geometric(sample.step_s for sample in samples)


def loading_share(job: Job) -> float:
    """Of a step, by its waits for a batch or by what replayed batches save."""
    if not job.free_samples:
        return 0
    step_s = fmean(each.step_s for each in job.free_samples)
    waits_s = fmean(each.phases_s["load"] + each.phases_s.get("epoch-start", 0) for each in job.free_samples)
    unloaded_s = fmean([each.step_s for each in job.unloaded_samples] or [step_s])
    return max(waits_s, step_s - unloaded_s) / step_s


def cores_needed(job: Job) -> int | None:
    """Those that it uses; or if it waits for data, those with which its work would fit in a step that does not."""
    if not job.steps_s:
        return None
    used = job.cpu_s / fmean(job.steps_s)
    share = loading_share(job)
    needed = used / max(0.01, 1 - share) if 100 * share > INPUT_BOUND_PCT else min(used, job.cores)
    return max(1, math.ceil(needed - 0.1))


def straggling_share(steps_s: list[float], ranks: int) -> float:
    """What a step grows by if it waits for the slowest of so many ranks, whose steps vary as this one's do."""
    chances = np.diff(np.linspace(0, 1, len(steps_s) + 1) ** ranks)
    return float(chances @ sorted(steps_s) / fmean(steps_s) - 1) if steps_s else 0


def _speedup(run: Run, step_s: float, one: Job) -> Estimate:
    """Round by round if they took turns. Otherwise the two intervals are combined."""
    own = {sample.round: sample.step_s for sample in run.samples}
    base = {sample.round: sample.step_s for sample in one.free_samples}
    base_s = mean_step(one.free_samples)
    took_turns = run.series == one.series and len(own.keys() & base.keys()) > 1
    spreads = [ratio(base, own)] if took_turns else [base_s, mean_step(run.samples)]
    margin = math.hypot(*(math.log(each.high / each.value) for each in spreads))
    return from_logs(Estimate(0, -margin, margin)).scaled(base_s.value / step_s * run.global_batch / one.global_batch)


def _fill_in(run: Run, one: Job | None, price: float | None) -> None:
    seen = mean_step(run.samples)
    free = mean_step(run.free_samples)
    if seen.value < free.value:  # no link beats a free one, so both have timed the same step
        seen = free = mean_step(run.samples + run.free_samples)
    step_s = seen.value
    unseen = 1 + straggling_share(run.steps_s, run.gpus)
    if run.gpus > 1:
        outermost = run.fabric.inter or run.fabric.intra
        unseen += OVERLAP_SHARE + LINK_DOUBT[bool(outermost and outermost.wire)] * run.link_s / step_s
    run.step_s = replace(seen, high=seen.high * unseen)
    run.free_link_step_s = free.value
    run.epoch_hours = run.epoch_steps * step_s / 3600 or None
    run.epoch_cost = price and run.epoch_hours and price * run.gpus * run.epoch_hours
    if not run.global_batch:
        return
    run.samples_per_s = run.global_batch / step_s
    run.tokens_per_s = run.samples_per_s * run.sample_tokens or None
    run.million_samples_cost = price and price * run.gpus * 1e6 / run.samples_per_s / 3600
    if one and one.global_batch:
        speedup = _speedup(run, step_s, one)
        run.speedup = replace(speedup, low=speedup.low / unseen)
        if not (run.sharding or run.arguments) and run.global_batch == run.gpus * one.global_batch:
            run.speedup = run.speedup.clipped(0, run.gpus)  # each does one GPU's work, so more is noise


def runs_of(result: Rehearsed) -> list[Run]:
    """By variant, and then by count."""
    one = next((job for job in result.jobs if job.gpus == 1 and not job.arguments and job.free_samples[1:]), None)
    variants = [job.arguments for job in result.jobs]
    runs = [Run(**dict(job), **dict(links)) for job in result.jobs for links in job.links]
    has_one_intra = len({run.fabric.intra for run in runs if run.fabric.inter}) == 1
    for run in runs:
        run.link_names = run.fabric.inter.source if run.fabric.inter and has_one_intra else run.fabric.names
        if run.samples[1:] and run.free_samples[1:]:
            _fill_in(run, one, result.price)
    return sorted(runs, key=lambda run: (variants.index(run.arguments), run.gpus))
