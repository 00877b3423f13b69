"""A rehearsal in numbers: a run for each count and link."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from scalelab.links.link import Fabric
from scalelab.rehearse.stored import Collective, Job, OnLinks, Rehearsed
from scalelab.results.format import Sample
from scalelab.results.points import INPUT_BOUND_PCT
from scalelab.results.stats import Estimate, from_logs, geometric, ratio

# What one rank cannot see, beside stragglers. docs/rehearse.md says why.
OVERLAP_SHARE = 0.03  # of a step
LINK_DOUBT = {True: 0.6, False: 0.1}  # of the link's time, by whether NCCL's model gives it


@dataclass
class Run:
    """What does not fit, was not timed or is not known is None."""

    job: Job
    fabric: Fabric
    collectives: list[Collective]
    links: str = ""  # without the one within a node, where all runs across nodes have the same
    step_s: Estimate | None = None  # its band holds what one rank cannot see
    free_link_step_s: float | None = None
    samples_per_s: float | None = None
    speedup: Estimate | None = None  # over one GPU

    @property
    def gpus(self) -> int:
        return self.job.gpus

    @property
    def link_s(self) -> float:
        return sum(each.seconds for each in self.collectives)

    @property
    def keeps(self) -> float:
        """Of a free link's speed. A link costs no more than the time for which it is busy, and the rest is noise."""
        if not (self.step_s and self.free_link_step_s):
            return 0
        return self.free_link_step_s / min(self.step_s.value, self.free_link_step_s + self.link_s)

    @property
    def tokens_per_s(self) -> float | None:
        return (self.samples_per_s or 0) * self.job.sample_tokens or None

    @property
    def epoch_hours(self) -> float | None:
        return self.job.epoch_steps * self.step_s.value / 3600 if self.step_s and self.job.epoch_steps else None

    def million_samples_cost(self, price: float | None) -> float | None:
        return price and self.samples_per_s and price * self.gpus * 1e6 / self.samples_per_s / 3600

    def epoch_cost(self, price: float | None) -> float | None:
        return price and self.epoch_hours and price * self.gpus * self.epoch_hours

    def by_kind(self) -> list[Collective]:
        """Its collectives, summed over their lines."""
        alike = defaultdict(list)
        for each in self.collectives:
            alike[each.kind, each.group_size].append(each)
        totals = ("calls", "bytes", "seconds")
        return [
            own[0].model_copy(update={name: sum(getattr(each, name) for each in own) for name in totals})
            for own in alike.values()
        ]


def _by_round(samples: list[Sample]) -> dict[int, float]:
    return {sample.round: sample.step_s for sample in samples}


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


def _speedup(job: Job, links: OnLinks, step_s: float, one: Job) -> Estimate:
    """Round by round if they took turns. Otherwise the two intervals are combined."""
    own = _by_round(links.samples)
    base = _by_round(one.free_samples)
    steps = [geometric(times.values()) for times in (base, own)]
    margin = math.hypot(*(math.log(each.high / each.value) for each in steps))
    if job.series == one.series and len(own.keys() & base.keys()) > 1:
        paired = ratio(base, own)
        margin = math.log(paired.high / paired.value)
    value = steps[0].value / step_s * job.global_batch / one.global_batch
    return from_logs(Estimate(0, -margin, margin)).scaled(value)


def _run(job: Job, links: OnLinks, one: Job | None) -> Run:
    run = Run(job, links.fabric, links.collectives)
    if min(len(links.samples), len(job.free_samples)) < 2:
        return run
    seen = geometric(sample.step_s for sample in links.samples)
    free = geometric(sample.step_s for sample in job.free_samples)
    if seen.value < free.value:  # no link beats a free one, so both have timed the same step
        seen = free = geometric(sample.step_s for sample in links.samples + job.free_samples)
    unseen = 1 + straggling_share(job.steps_s, job.gpus)
    if job.gpus > 1:
        outermost = links.fabric.inter or links.fabric.intra
        unseen += OVERLAP_SHARE + LINK_DOUBT[bool(outermost and outermost.wire)] * run.link_s / seen.value
    run.step_s = Estimate(seen.value, seen.low, seen.high * unseen)
    run.free_link_step_s = free.value
    run.samples_per_s = job.global_batch / seen.value or None
    if one and one.global_batch and job.global_batch:
        speedup = _speedup(job, links, seen.value, one)
        run.speedup = Estimate(speedup.value, speedup.low / unseen, speedup.high)
        if not (job.sharding or job.arguments) and job.global_batch == job.gpus * one.global_batch:
            run.speedup = run.speedup.clipped(0, job.gpus)  # each does one GPU's work, so more is noise
    return run


def runs_of(result: Rehearsed) -> list[Run]:
    """By variant, and then by count."""
    one = next((job for job in result.jobs if job.gpus == 1 and not job.arguments and job.free_samples[1:]), None)
    variants = list(dict.fromkeys(job.arguments for job in result.jobs))
    jobs = sorted(result.jobs, key=lambda job: (variants.index(job.arguments), job.gpus))
    runs = [_run(job, links, one) for job in jobs for links in job.links]
    has_one_intra = len({run.fabric.intra for run in runs if run.fabric.inter}) == 1
    for run in runs:
        run.links = run.fabric.inter.source if run.fabric.inter and has_one_intra else run.fabric.names
    return runs
