"""One setting, which is a training with some switches thrown, and its samples."""

import math
import statistics
from dataclasses import dataclass, field

from scalelab.answers import harmless
from scalelab.harness import steps
from scalelab.harness.messages import AS_IT_IS, Block, BlockReport, Switches
from scalelab.harness.training import Training
from scalelab.results.format import Point, Sample
from scalelab.results.privacy import scrub

WARMED_BELOW_S = {True: 0.5, False: 0.03}  # on a GPU, and on a CPU. A longer step loses next to nothing to a pause
MOST_UNTIMED_S = 1.0
TIMELINE_RANKS = 16
TIMELINE_PASSES = 24
TIMELINE_S = 1


class Unsuited(Exception):
    """A trial does not apply to this script. The message is a clause that says why."""


@dataclass(eq=False)
class Trial:
    training: Training
    name: str
    switches: Switches = AS_IT_IS
    label: str = "as it is"
    needs: "Trial | None" = None  # the one before it in a chain
    is_lone_baseline: bool = False  # its one rank stands for one worker
    samples: list[Sample] = field(default_factory=list)
    ruled_out: str = ""  # a clause that says why
    has_hung: bool = False
    link_s: float = 0  # for which a rehearsed link is busy in a step
    overrun: float = 0  # a block's real time over its usual one, once that is known

    @property
    def workers(self) -> int:
        return 1 if self.is_lone_baseline else self.training.launch.workers

    @property
    def loads(self) -> bool:
        return bool(self.training.loader) and not self.switches.replay

    @property
    def loader_workers(self) -> int:
        changed = self.switches.loader and self.switches.loader.workers
        return changed or self.training.loader_workers * self.loads

    def lengths(self) -> tuple[int, int]:
        """Untimed and timed steps. After a pause, loader workers and a GPU's host need a step to get ahead."""
        training = self.training
        burst = self.switches.loader.workers if self.switches.loader else 0
        timed = training.block_steps * max(1, math.ceil(burst / training.block_steps))
        if self.link_s > training.step_s:
            timed = training.period * math.ceil(timed * training.step_s / self.link_s / training.period)
        if self.loader_workers and training.keeps_up.get(self.switches.loader):
            # From a full queue, a batch of each worker must be taken before they are as busy as ever.
            return max(1, min(self.loader_workers, int(MOST_UNTIMED_S / training.step_s))), timed
        is_cold = training.step_s < WARMED_BELOW_S[training.launch.first.device != "cpu"]
        return int(is_cold or self.loader_workers > 0), timed

    def usual_s(self) -> float:
        share = self.training.load_share
        step_s = self.training.step_s * (1 if self.loads else max(0.1, 1 - share)) + self.link_s
        return (1 + self.switches.alone) * (sum(self.lengths()) + 2 * share * bool(self.loader_workers)) * step_s

    def cost_s(self) -> float:
        """Of a block of its present length."""
        return (self.overrun or 1) * self.usual_s()

    def _typical_rank(self) -> int:
        """The rank to run alone. Finding it also shows that no hidden collective would wait for the others."""
        own_s = self.training.unsynced_s
        if not own_s:
            reports = run(self.training, self.switches._replace(alone=False), *self.lengths())
            own_s.append([steps.own_s(rank, range(len(rank))) for rank in self.training.split(reports)])
        totals = list(map(sum, zip(*own_s, strict=True)))
        return totals.index(statistics.median_low(totals))

    def run_block(self, number: int) -> bool:
        """Adds a sample of that round, unless an evaluation has taken up the whole block."""
        training = self.training
        switches = self.switches
        lone_rank = self._typical_rank() if switches.alone else None
        reports = run(training, switches, *self.lengths(), number, lone_rank, self.link_s)
        ranks = training.split(reports)
        kept = training.kept(ranks, untouched=switches == AS_IT_IS)
        if not kept:
            return False
        own_s = []
        phases_s = {}
        if lone_rank is not None:
            ranks = [ranks[lone_rank]]
            step_s = steps.own_s(ranks[0], kept)
        elif switches.all_reduce == "dropped":
            own_s = [steps.own_s(rank, kept) for rank in ranks]
            training.unsynced_s.append(own_s)
            step_s = max(own_s)
            phases_s["taking-turns"] = steps.taking_turns_s(ranks, kept)
        else:
            step_s = steps.joint_s(ranks, kept)
        training.time_epoch_start(switches.loader)
        load_s = max(statistics.fmean(rank[n].load_s for n in kept) for rank in ranks)
        if switches.loader and switches.loader not in training.keeps_up:
            training.note_loading(switches.loader, reports, load_s / step_s)
        if switches.all_reduce == "shrunk":
            phases_s["collectives"] = steps.collectives_s(ranks, kept)
        count = len(kept)
        if self.samples and self.samples[-1].round == number:  # it has had two turns in this round
            first = self.samples.pop()
            count += first.steps
            step_s = (step_s * len(kept) + first.elapsed_s) / count
            load_s = (load_s * len(kept) + first.phases_s["load"] * first.steps) / count
        phases_s["load"] = load_s
        self.samples.append(
            Sample(round=number, steps=count, elapsed_s=step_s * count, phases_s=phases_s, rank_step_s=own_s)
        )
        return True

    def point(self, reason: str = "") -> Point:
        """With a `reason`, it is skipped."""
        launch = self.training.launch
        reason = self.ruled_out or reason
        return Point(
            name=self.name,
            workload="script",
            strategy="alone" if self.is_lone_baseline else "script",
            workers=self.workers,
            worker_kind=launch.worker_kind,
            global_batch=max(1, round(self.training.global_batch * self.workers / launch.workers)),
            threads=self.switches.threads or launch.request.threads or launch.first.threads,
            loader_workers=self.loader_workers if self.loads else None,
            status="skipped" if reason else "ok",
            note=reason,
            samples=[] if reason else list(map(self._with_epoch_start, self.samples)),
        )

    def _with_epoch_start(self, sample: Sample) -> Sample:
        """Adds each step's share of what the start of a long epoch costs."""
        training = self.training
        change = self.switches.loader
        if not training.long_epochs:
            return sample
        epoch_steps = training.epoch_steps / (self.workers if change and change.shard else 1)
        loading_s = max(0, training.epoch_start_s(change) - sample.phases_s["load"]) / epoch_steps * self.loads
        extra_s = loading_s + max(0, statistics.fmean(training.epoch_stalls_s or [0])) / epoch_steps
        update = {
            "elapsed_s": sample.elapsed_s + extra_s * sample.steps,
            "phases_s": sample.phases_s | {"epoch-start": loading_s},
            "rank_step_s": [each + extra_s for each in sample.rank_step_s],
        }
        return sample.model_copy(update=update)


def run(
    training: Training,
    switches: Switches,
    untimed: int,
    timed: int,
    number: int | None = None,
    lone: int | None = None,
    link_s: float = 0,
    slower: float = 1,
) -> list[BlockReport]:
    passes = training.passes_per_step
    full = untimed > 0 and training.keeps_up.get(switches.loader, False)
    block = Block(timed * passes, untimed * passes, switches, full=full, round=number, lone_rank=lone)
    reports = training.launch.run(block, slower * (untimed + timed) * (training.step_s + link_s))
    for report in reports:
        if report.skip_reasons:
            raise Unsuited(scrub(harmless.log_line(report.skip_reasons[0])))
    return reports


def timeline(training: Training) -> list[tuple[int, str, float, float]]:
    """A few steps as they are, but for a mark at each all-reduce's start, which sets the wait for it apart."""
    switches = Switches(timeline=True, all_reduce="marked" if training.launch.first.ddp else "")
    count = min(
        max(3, training.period),
        max(1, TIMELINE_PASSES // training.passes_per_step),
        3 * training.block_steps,
        math.ceil(TIMELINE_S / training.step_s),
    )
    reports = run(training, switches, int(training.loader_workers > 0 or training.block_steps > 1), count)
    spans = []
    for rank, report in enumerate(reports[:TIMELINE_RANKS]):
        at_s = 0.0
        before = ""
        for mark, seconds in report.spans:
            phases = {"backward-end": "sync" if before == "backward" else "backward", "new-epoch": "load"}
            spans.append((rank, phases.get(mark, mark), at_s, seconds))
            at_s += seconds
            before = mark
    return spans
