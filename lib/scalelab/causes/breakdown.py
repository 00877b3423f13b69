"""A diagnosis in numbers: the speed-up, where the rest of the step went, and the verdict."""

from collections.abc import Iterator
from statistics import fmean, median

from scalelab.answers.times import duration
from scalelab.causes import lines
from scalelab.causes.chain import by_rank, chain, less, mean_step, measured, times, worker_batch
from scalelab.causes.facts import Facts
from scalelab.results.findings import Where, other_load
from scalelab.results.format import Point, Result, Usage
from scalelab.results.points import GOOD_EFFICIENCY, maybe, ok, select, speedup, step_times
from scalelab.results.stats import ByRound, Estimate, exact, mean, ratio

STUDY = "diagnosis"
EXPERIMENT = "script"
LEAST_GOOD_EFFICIENCY = 0.7
DRIFT = 1.15
CLOSE = 0.75
NOTICEABLE = 0.05  # of a step
FAULTS = ("no-gradient-exchange", "duplicate-data", "epoch-not-split")  # verdicts that hold whatever the timings
# The setting that takes only this cause away.
ISOLATING = {
    "input": "replayed",
    "communication": "shrunk, loading",
    "imbalance": "unsynced, loading",
    "contention": "threads",
    "dataparallel": "in turn, loading",
}


def _drift(top: ByRound, base: ByRound, share: float) -> tuple[float, float] | None:
    """The efficiency in the earlier and in the later rounds, if they differ by more than noise."""
    values = [share * base[number] / top[number] for number in sorted(top) if number in base]
    early = values[: len(values) // 2]
    late = values[-len(early) :]
    means = fmean(early), fmean(late)
    apart = len(early) >= 3 and (max(early) < min(late) or max(late) < min(early))
    return means if apart and max(means) > DRIFT * min(means) else None


class Breakdown:
    baseline: Point | None = None
    speedup: Estimate | None = None
    efficiency: Estimate | None = None
    ideal_s = 0.0  # or 0 if it is not known
    scaling = ""  # "weak", "strong" or "mixed"
    input_share: Estimate | None = None
    unexplained_s = 0.0
    new_shapes_s: float = 0  # that replayed batches save beyond their loading
    halves: tuple[float, float] | None = None  # the efficiency in the earlier and the later rounds, if it drifts
    stream_steps: tuple[float, float] | None = None  # in an epoch of a stream, at the largest count and the baseline
    epoch_stays = False  # each rank reads as many samples of a stream in an epoch as a rank of the baseline
    doubt = ""  # what has held a verdict back: "baseline", "slow-rank", "drift" or "shared-gpu"
    runner_up = ""  # a cause that may be as large as the verdict's

    def __init__(self, result: Result) -> None:
        self.experiment = experiment = result.experiments[EXPERIMENT]
        self.facts = Facts.of(experiment)
        plain = sorted(select(experiment, "as is"), key=lambda point: point.workers)
        self.top = plain[-1]
        self.counts = [point for point in ok(plain) if len(point.samples) >= 2]  # the baseline first
        self.step_s = mean_step(self.top).value if self.top in self.counts else self.facts.surveyed_step_s
        self.busy = other_load(experiment, result.machine)  # what other programs used, if they competed with the job
        self.chain = chain(experiment, self.top.workers)
        self.usage = (experiment.usage or Usage()).model_copy()
        self.usage.capacity_bytes = self.usage.capacity_bytes or result.machine.memory_bytes
        self.machine = result.machine
        self._find_loading()
        costs = experiment.lines
        if self.top.samples:
            costs = lines.scaled(costs, min(self.step_s, median(step_times(self.top).values())), self._proven())
        self.source = lines.Source(experiment, costs)
        self.causes: dict[str, Estimate] = {}  # the seconds beyond each one's share of the ideal step, largest first
        self.step_s_without: dict[str, float] = {}  # by cause
        self._find_input()
        if self.counts and self.counts[0] is not self.top:
            self._compare_epochs(self.counts[0])
        if self.top in self.counts[1:] and self.facts.batch_known and maybe(speedup, self.top, self.counts[0]):
            self._compare(self.counts[0])
        self.verdict = self._verdict()
        if self.verdict not in (*FAULTS, "cannot-tell"):
            self.doubt = self._doubt()
        if self.doubt:
            self.verdict = "cannot-tell"
        ranked = list(self.causes)
        if len(ranked) > 1 and self.verdict == ranked[0]:
            first, second, *_ = self.causes.values()
            if second.high > first.low and second.value > CLOSE * first.value:
                self.runner_up = ranked[1]

    def measured(self, name: str) -> Point | None:
        """A setting at the largest count."""
        return measured(self.experiment, name, self.top.workers)

    def cause_s(self, name: str) -> float:
        return self.causes[name].value if name in self.causes else 0

    @property
    def loading_s(self) -> float:
        return self.input_share.value * self.step_s if self.input_share else 0

    def place(self, *topics: str) -> Where | None:
        """The line that made the first of these settings that is known."""
        places = self.experiment.places
        return next((Where(*places[topic]) for topic in topics if topic in places), None)

    def duration(self, seconds: float) -> str:
        """A part of the step, in the step's unit."""
        return duration(seconds, self.step_s)

    def _share(self, seconds: Estimate) -> Estimate:
        return seconds.scaled(1 / self.step_s).clipped(0, 1)

    def _find_loading(self) -> None:
        """By replaying batches. The wait for them is a surer figure where that cannot tell, or their shapes differ."""
        saved = self.chain.costs.get("input")
        share = self._share(mean(saved.values())) if saved else None
        waits_s = {
            each.round: each.phases_s.get("load", 0) + each.phases_s.get("epoch-start", 0) for each in self.top.samples
        }
        self.input_share = share
        if len(waits_s) > 1 and not self.facts.no_loader:
            is_clear = share and (share.low > 0 or share.high <= NOTICEABLE)
            beyond = mean(less(saved, waits_s).values()) if saved and self.facts.uneven else exact(0)
            if beyond.value > NOTICEABLE * self.step_s or not is_clear:
                self.input_share = self._share(mean(waits_s.values()))
            self.new_shapes_s = beyond.value * (beyond.low > NOTICEABLE * self.step_s and not self.top.loader_workers)

    def _proven(self) -> Iterator[lines.Proven]:
        """The costs that an experiment has measured, for the lines to agree with."""
        costs = self.experiment.lines
        if self.loading_s > NOTICEABLE * self.step_s:
            yield [cost for cost in costs if cost.kind == "input" and cost.part != "prepare"], self.loading_s
        for topic in ("gc", "empty_cache"):
            point = self.measured(f"no {topic}")
            place = self.experiment.places.get(topic)
            if point and place and ratio(step_times(self.top), step_times(point)).low > 1:
                yield [cost for cost in costs if cost.stack[-1] == place], self.step_s - mean_step(point).value

    def _find_input(self) -> None:
        inputs = [cost for cost in self.source.costs if cost.kind == "input"]
        if self.facts.no_loader and inputs:
            self.input_share = self._share(lines.total(inputs))
        if self.top.workers == 1 and self.counts:
            self.ideal_s = self.step_s
            replayed = self.measured("replayed")
            if self.input_share:  # all of it is part of the ideal step, which is this one
                self.causes["input"] = exact(0)
                self.step_s_without["input"] = (
                    mean_step(replayed).value if replayed and not self.facts.uneven else self.step_s - self.loading_s
                )

    def _compare_epochs(self, baseline: Point) -> None:
        own, base = (self.experiment.facts.get(f"stream_steps_{point.workers}") for point in (self.top, baseline))
        if own and base:
            self.stream_steps = own, base
            self.epoch_stays = own * worker_batch(self.top) > 0.9 * base * worker_batch(baseline)

    def _compare(self, baseline: Point) -> None:
        more = self.top.workers / baseline.workers
        share = worker_batch(self.top) / worker_batch(baseline)
        self.baseline = baseline
        self.speedup = speedup(self.top, baseline)
        self.efficiency = self.speedup.scaled(1 / more)
        self.ideal_s = share * mean_step(baseline).value
        self.scaling = "weak" if abs(share - 1) < 0.05 else "strong" if abs(share * more - 1) < 0.05 else "mixed"
        self.halves = _drift(step_times(self.top), step_times(baseline), share)

        own, remaining, whole = self.chain
        base, base_remaining, base_whole = chain(self.experiment, baseline.workers)
        if baseline.strategy == "alone":  # its step without loading is the last of the chain; fixed costs do not show
            base = {"input": less(times(baseline), remaining)} if whole else {}
            base_whole = False
        added = {}
        for name, cost in own.items():
            if name in base:
                added[name] = less(cost, base[name], share)
            elif baseline.workers == 1 and name != "input":
                added[name] = cost
        if whole and base_whole and ("input" in own) == ("input" in base):
            added["fixed-cost"] = less(remaining, base_remaining, share)
            if self.facts.sharding and self.scaling == "weak" and "communication" in added:  # FSDP packs its shards
                added["communication"] = less(added["communication"], added["fixed-cost"], -1)
                added["fixed-cost"] = dict.fromkeys(added["fixed-cost"], 0)
        if "input" not in own and self.input_share and self.facts.baseline_input_share is not None:
            # Without a loader to replay, it is known from the lines, and the chain has counted it as something else.
            loading = {number: self.input_share.value * each for number, each in times(self.top).items()}
            own = own | {"input": loading}
            added["input"] = less(loading, times(baseline), share * self.facts.baseline_input_share)
            hiding = [name for name in ("contention", "fixed-cost") if added.get(name)]
            for name in sorted(hiding, key=lambda name: -fmean(added[name].values()))[:1]:
                added[name] = less(added[name], added["input"])
        for name, cost in added.items():
            if len(cost) >= 2:
                self.causes[name] = mean(cost.values())
                self.step_s_without[name] = self._without(name, own.get(name, cost))
        self.causes = dict(sorted(self.causes.items(), key=lambda cause: -cause[1].value))
        self.unexplained_s = round(self.step_s - self.ideal_s - sum(map(self.cause_s, added)), 9) + 0.0

    def _without(self, name: str, cost: ByRound) -> float:
        """The whole step with one cause gone: measured where one change does that, else the step less the cost."""
        point = self.measured(ISOLATING.get(name, ""))
        if not point:
            return max(0.0, self.step_s - fmean(cost.values()))
        all_reduce_s = fmean(self.chain.costs["communication"].values()) if name == "imbalance" else 0
        return fmean(times(point).values()) + max(0.0, all_reduce_s)

    @property
    def artefacts(self) -> list[str]:
        """Causes that come from ranks that share a GPU. One is always late, and NCCL joins them through sockets."""
        if self.facts.replicas_per_card < 2 or self.facts.ranks < 2:
            return []
        line = self.source.straggling(self.cause_s("imbalance"))
        is_scripts = line and line.parts[0].kind in ("other", "input") and len(line.ranks) < self.facts.ranks
        through_sockets = self.facts.forced_sockets and self.facts.backend != "gloo"
        return ["contention", *["imbalance"] * (not is_scripts), *["communication"] * through_sockets]

    @property
    def flattery(self) -> float:
        """The share of the baseline's step that a rank of the largest count, on its own, saved for no known reason."""
        if self.causes.get("fixed-cost", exact(0)).high >= 0 or (self.scaling != "weak" and not self.facts.apart):
            return 0  # a smaller batch may well fit the caches better
        unsynced = self.measured("unsynced")
        late_s = [fmean(less(rank, times(unsynced)).values()) for rank in by_rank(unsynced)] if unsynced else []
        # The baseline has rank 0's chores. Where no line makes a rank late, it may be as unlucky as any of them.
        has_chores = self.source.straggling(max(late_s, default=0))
        return max(0, -self.cause_s("fixed-cost") - max([0, *(late_s[:1] if has_chores else late_s)])) / self.ideal_s

    def _doubt(self) -> str:
        if not self.efficiency:
            return ""
        if self.verdict in self.artefacts and self.verdict != "contention":
            return "shared-gpu"
        if self.verdict == "fixed-cost" and self.scaling == "weak":  # the same batch cannot be too small in one of them
            return "slow-rank"
        if self.verdict == "scales-well" and self.efficiency.value * (1 - self.flattery) < GOOD_EFFICIENCY:
            return "baseline"
        return "drift" if self.halves and min(self.halves) < GOOD_EFFICIENCY <= max(self.halves) else ""

    def _verdict(self) -> str:
        if self.usage.out_of_memory:
            return "out-of-memory"
        if self.facts.trains_apart:
            return "no-gradient-exchange"
        if self.facts.repetition in ("samples", "epochs"):
            return "duplicate-data"
        if self.epoch_stays and not self.facts.streams_differ:
            return "epoch-not-split"
        if self.top.workers == 1 and self.facts.model_cards < 2 and not self.busy:
            return "single-device"
        if self.busy or not self.efficiency:
            return "cannot-tell"
        if self.efficiency.value >= GOOD_EFFICIENCY:
            return "scales-well" if self.efficiency.low > LEAST_GOOD_EFFICIENCY else "cannot-tell"
        for name, largest in list(self.causes.items())[:1]:
            # A larger cause may hide in what could not be measured.
            if largest.low > 0 and largest.value > self.unexplained_s:
                return name
        return "cannot-tell"
