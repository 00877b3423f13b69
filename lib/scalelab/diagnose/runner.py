"""Runs a trial's block and keeps its sample. Starts the script again when it ends, or when a trial breaks it."""

import statistics
import time
from collections import defaultdict

from scalelab.answers import harmless
from scalelab.diagnose import steps, tracing, warmup
from scalelab.diagnose.failures import Crashed, Ended, Hung, last_line
from scalelab.diagnose.plan import Run, Trial, worker_kind
from scalelab.diagnose.wire import Message
from scalelab.errors import RunFailed
from scalelab.results.format import Point, Sample
from scalelab.results.privacy import scrub

MOST_RESTARTS, FEWEST_STEPS = 6, 12
TIMELINE_RANKS, TIMELINE_PASSES = 16, 24
UNEVEN = "some of the script's collectives involve only some of the ranks"
UNSEEN = "compiled or native code starts collectives that cannot be timed"
Key = tuple[str, int]


class Unsuited(Exception):
    """A trial does not apply to this script. The message is a clause that says why."""


class TrialRunner:
    def __init__(self) -> None:
        self.trials: dict[Key, Trial] = {}
        self.samples: dict[Key, list[Sample]] = defaultdict(list)
        self.ruled_out: dict[Key, str] = {}
        self.hung: set[str] = set()  # trials, by name
        self.cost_s: dict[Key, float] = {}
        self.timeline: list[tuple[int, str, float, float]] = []
        self.starts = 0
        self._own_s: dict[int, list[list[float]]] = defaultdict(list)  # by run, each unsynced block's time by rank
        self._broken = False

    def cost(self, trial: Trial) -> float:
        """Of a block of its present length."""
        return self.cost_s.get(trial.key, 1) * trial.usual_s()

    def measure(self, trial: Trial, number: int) -> None:
        if trial.needs and (reason := self.ruled_out.get((trial.needs, trial.workers))):
            self.ruled_out[trial.key] = reason
        if trial.key in self.ruled_out:
            return
        self.trials[trial.key] = trial
        for _ in range(3):  # an evaluation may take up a whole block
            if not trial.run.launch.may_hang:
                self._restart(trial.run)
            try:
                self._restart(trial.run)
                began = time.monotonic()
                sample = self._block(trial, number)
                took = (time.monotonic() - began) / trial.usual_s()
                self.cost_s[trial.key] = took if trial.key in self.cost_s else min(took, 1.5)
            except Unsuited as reason:
                self.ruled_out[trial.key] = str(reason)
                return
            except Ended as ending:
                check_restartable(trial.run, ending)
                continue
            except (Crashed, Hung) as failure:
                if trial.run.launch.may_hang:
                    self.rule_out(trial, failure)
                    return
                if not trial.switches:
                    raise
                if self._broken:  # a second time, so it is likely the script's own doing
                    raise RunFailed(
                        f"{failure}\nIt failed twice, this time in the “{trial.name}” experiment."
                    ) from None
                self._broken = True
                self.rule_out(trial, failure)
                return
            if sample:
                kept = self.samples[trial.key]
                kept.append(_merged(kept.pop(), sample) if kept and kept[-1].round == number else sample)
                return

    def rule_out(self, trial: Trial, failure: RunFailed) -> None:
        self.trials[trial.key] = trial
        self.ruled_out[trial.key] = f"the script failed during that experiment ({last_line(failure)})"
        if isinstance(failure, Hung):
            self.hung.add(trial.name)

    def forget(self, trials: list[Trial], number: int) -> None:
        for trial in trials:
            self.samples[trial.key] = [sample for sample in self.samples[trial.key] if sample.round != number]

    def trace(self, run: Run) -> tracing.Trace | str:
        """Its lines, or a clause that says why there are none."""
        most_steps = tracing.MOST_BLOCKS * tracing.MOST_STEPS
        for _ in range(2):
            if 5 * tracing.FEWEST_STEPS * run.stats.step_s > run.launch.budget.left():
                return "the budget was too small"
            self._restart(run)
            try:
                return tracing.trace(run, most_steps)
            except Ended as ending:
                check_restartable(run, ending)
                most_steps = max(2, run.launch.passes // run.stats.passes_per_step - 2 * warmup.WATCHED_STEPS)
            except (Crashed, Hung) as failure:
                return f"the script failed while they were traced ({last_line(failure)})"
        return "the script ended too soon"

    def _restart(self, run: Run) -> None:
        if run.launch.number is None:
            run.restarts, self.starts = run.restarts + 1, self.starts + 1
            run.launch.start()
            with run.launch.budget.aside():
                warmup.warm_up(run.launch, run.base)

    def _run(self, run: Run, switches: Message, untimed: int, timed: int) -> list[Message]:
        passes = run.stats.passes_per_step
        order = run.base | switches | {"untimed": untimed * passes, "passes": timed * passes}
        order["full"] = untimed > 0 and run.stats.keeps_up.get(str(switches.get("loader", {})), False)
        replies = run.launch.run(order, (untimed + timed) * run.stats.step_s)
        run.stats.note_end(replies)
        if skip_reasons := [text for reply in replies for text in reply["skip_reasons"]]:
            raise Unsuited(scrub(harmless.log_line(skip_reasons[0])))
        if any(reply.get("uneven") for reply in replies):
            raise Unsuited(UNEVEN)
        return replies

    def _unsynced(self, run: Run, replies: list[Message], kept: list[int]) -> list[float]:
        if any(reply["unseen"] for reply in replies):
            raise Unsuited(UNSEEN)
        own_s = [steps.own_s(steps.split(reply, run.stats.passes_per_step), kept) for reply in replies]
        self._own_s[id(run)].append(own_s)
        return own_s

    def _typical_rank(self, trial: Trial) -> int:
        """The rank to run alone. Finding it also shows that no hidden collective would wait for the others."""
        if not self._own_s[id(trial.run)]:
            switches = {name: value for name, value in trial.switches.items() if name != "alone"}
            self._unsynced(trial.run, self._run(trial.run, switches, *trial.steps()), list(range(trial.steps()[1])))
        totals = [sum(each) for each in zip(*self._own_s[id(trial.run)], strict=True)]
        return totals.index(statistics.median_low(totals))

    def _block(self, trial: Trial, number: int) -> Sample | None:
        run, switches = trial.run, trial.switches
        if "alone" in switches:
            switches = switches | {"alone": self._typical_rank(trial)}
        replies = self._run(run, switches | {"round": number}, *trial.steps())
        ranks = [steps.split(reply, run.stats.passes_per_step) for reply in replies]
        if not (kept := run.stats.kept(ranks, untouched=not switches)):
            return None
        own_s = []
        if "alone" in switches:
            ranks = [ranks[switches["alone"]]]
            step_s = steps.own_s(ranks[0], kept)
        elif switches.get("exchange") == "dropped":
            step_s = max(own_s := self._unsynced(run, replies, kept))
        else:
            step_s = steps.joint_s(ranks, kept)
        time_epoch_start(run, remedy := switches.get("loader", {}))
        phases_s = {"load": max(statistics.fmean(rank[n].load_s for n in kept) for rank in ranks)}
        if remedy and str(remedy) not in run.stats.keeps_up:
            run.stats.note_loading(remedy, replies, phases_s["load"] / step_s)
        if trial.name == "unsynced":
            phases_s["taking-turns"] = steps.taking_turns_s(ranks, kept)
        if trial.name == "shrunk":
            phases_s["collectives"] = steps.exchange_s(ranks, kept)
        phases_s |= {part: seconds / sum(trial.steps()) for part, seconds in replies[0].get("parts", {}).items()}
        return Sample(round=number, steps=len(kept), elapsed_s=step_s * len(kept), phases_s=phases_s, rank_step_s=own_s)

    def draw_timeline(self, run: Run) -> None:
        """A few steps as they are, but for a mark at each all-reduce's start, which sets the wait for it apart."""
        stats = run.stats
        switches = {"timeline": True} | ({"exchange": "marked"} if run.launch.hellos[0]["ddp"] else {})
        count = min(max(3, stats.period), max(1, TIMELINE_PASSES // stats.passes_per_step), 3 * stats.block_steps)
        replies = self._run(run, switches, int(stats.loader.get("workers", 0) > 0 or stats.block_steps > 1), count)
        for rank, reply in enumerate(replies[:TIMELINE_RANKS]):
            at_s, before = 0.0, ""
            for mark, seconds in reply["spans"]:
                phase = {"backward-end": "sync" if before == "backward" else "backward", "new-epoch": "load"}.get(
                    mark, mark
                )
                if self.timeline and self.timeline[-1][:2] == (rank, phase):
                    self.timeline[-1] = (*self.timeline[-1][:3], self.timeline[-1][3] + seconds)
                else:
                    self.timeline.append((rank, phase, at_s, seconds))
                at_s, before = at_s + seconds, mark

    def points(self) -> list[Point]:
        return [self.point(trial) for trial in self.trials.values()]

    def point(self, trial: Trial, reason: str = "") -> Point:
        run, reason = trial.run, self.ruled_out.get(trial.key, reason)
        share = trial.workers / run.launch.workers
        return Point(
            name=trial.name,
            workload="script",
            strategy="alone" if share < 1 else "script",
            workers=trial.workers,
            worker_kind=worker_kind(run.launch),
            global_batch=max(1, round(run.stats.global_batch * share)),
            threads=(run.launch.hellos[0] | run.base | trial.switches)["threads"],
            loader_workers=trial.loader_workers if trial.loads else None,
            status="skipped" if reason else "ok",
            note=reason,
            samples=[] if reason else [_with_epoch_start(sample, trial) for sample in self.samples[trial.key]],
        )


def _merged(first: Sample, second: Sample) -> Sample:
    """Two blocks of one round."""
    count = first.steps + second.steps
    load_s = sum(each.phases_s["load"] * each.steps for each in (first, second)) / count
    return Sample(
        round=first.round, steps=count, elapsed_s=first.elapsed_s + second.elapsed_s, phases_s={"load": load_s}
    )


def check_restartable(run: Run, ending: Ended) -> None:
    """A script that ends is started again, unless it is too short for that to lead anywhere."""
    if run.launch.passes < FEWEST_STEPS * run.stats.passes_per_step or run.restarts >= MOST_RESTARTS:
        raise ending


def observe(run: Run) -> None:
    """Learn how long its blocks must be. A script that ends on the way is started again for its first block."""
    try:
        warmup.observe(run.launch, run.stats, run.base)
        time_epoch_start(run, {})
    except Ended as ending:
        check_restartable(run, ending)


def time_epoch_start(run: Run, remedy: Message) -> None:
    """Begin an epoch to see how long its first batch takes, if that matters and is not known yet."""
    stats = run.stats
    if not stats.epoch_steps or str(remedy) in run.starts_s or (stats.epoch_waits_s and not remedy):
        return
    if max(stats.loader["first_wait_s"], run.epoch_start_s({})) < 0.01 * stats.step_s * stats.epoch_steps:
        return
    usual_s = stats.loader["first_wait_s"] + stats.step_s
    tries = 2 if usual_s < 0.02 * run.launch.budget.seconds else 1
    times_s = [max(run.launch.ask("restart", usual_s, loader=remedy)) for _ in range(tries)]
    run.starts_s[str(remedy)] = statistics.fmean(times_s)


def _with_epoch_start(sample: Sample, trial: Trial) -> Sample:
    """Adds each step's share of what the start of a long epoch costs."""
    stats, remedy = trial.run.stats, trial.switches.get("loader", {})
    if not stats.long_epochs or not stats.epoch_steps:
        return sample
    epoch_steps = stats.epoch_steps / (trial.workers if remedy.get("shard") else 1)
    loading_s = max(0, trial.run.epoch_start_s(remedy) - sample.phases_s["load"]) / epoch_steps if trial.loads else 0.0
    extra_s = loading_s + max(0, statistics.fmean(stats.epoch_stalls_s or [0])) / epoch_steps
    update = {
        "elapsed_s": sample.elapsed_s + extra_s * sample.steps,
        "phases_s": sample.phases_s | {"epoch-start": loading_s},
        "rank_step_s": [each + extra_s for each in sample.rank_step_s],
    }
    return sample.model_copy(update=update)
