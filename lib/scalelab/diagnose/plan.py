"""Which trials suit a script, which of them fit in the budget, and when there are rounds enough."""

from collections.abc import Callable
from itertools import chain as flatten
from itertools import zip_longest

from scalelab.causes.breakdown import FAULTS, NOTICEABLE, Breakdown
from scalelab.causes.chain import STAGES, mean_step
from scalelab.cures import REMEDIES
from scalelab.harness.budget import Budget
from scalelab.harness.messages import Switches
from scalelab.harness.training import Training
from scalelab.harness.trial import Trial
from scalelab.links.link import FREE
from scalelab.results.points import GOOD_EFFICIENCY, maybe
from scalelab.results.stats import mean

FEWEST_ROUNDS = 3
ENOUGH_ROUNDS = 5
# Once the verdict stands, it stops when the steps' intervals are this narrow, or when it has taken this long.
NARROW = 1.04
PATIENCE_S = 19
LONE_PATIENCE_S = 9
Groups = list[list[Trial]]


def _chain(training: Training, replay: bool) -> list[Trial]:
    """The costs, switched off one more each time. The first is data loading's, if it can be replayed."""
    launch = training.launch
    shards = launch.replicas_per_gpu
    if launch.worker_kind == "rehearsed":
        stages = [("shrunk", Switches(fabric=FREE), "with a free link")]
    elif launch.workers == 1 or training.ranks[0].sharding not in ("", "FSDP") or training.exchanges_nothing:
        stages = []
    elif len(launch.ranks) == 1:
        stages = [("in turn", Switches(shards=shards), "without replicas")]
        stages += [("one shard", Switches(shards=1), "with one shard")] * (shards > 1)
    else:
        stages = [
            ("shrunk", Switches(all_reduce="shrunk"), "with a tiny all-reduce"),
            ("unsynced", Switches(all_reduce="dropped"), "without the all-reduce"),
            ("alone", Switches(all_reduce="dropped", alone=True), "one at a time"),
        ]
    trials = [Trial(training, "replayed", Switches(replay=True), "without data loading")] * replay
    for name, switches, label in stages:
        trials.append(Trial(training, name, switches._replace(replay=replay), label, trials[-1] if trials else None))
    return trials


def groups_for(trainings: list[Training], top: Training | None, lone_baseline: bool, replay: bool) -> Groups:
    """The most needed first. `trainings` go by worker count, and the first is the baseline."""
    plain = [Trial(training, "as is") for training in trainings]
    if top and lone_baseline:
        plain += [Trial(top, "as is", last.switches, is_lone_baseline=True) for last in _chain(top, False)[-1:]]
    chains = [_chain(each, replay) for each in trainings if each is top or (each is trainings[0] and not lone_baseline)]
    groups = [plain, *(list(filter(None, stage)) for stage in zip_longest(*chains))]
    for remedy in REMEDIES:
        switches = top and remedy.switches(top)
        if top and switches:
            groups.append([Trial(top, remedy.name, switches, remedy.label)])
    return groups


class Plan:
    """Groups of trials within the budget, of which `reserve_s` is kept for later."""

    def __init__(self, groups: Groups, budget: Budget, reserve_s: float) -> None:
        self.groups = groups
        self.budget = budget
        self.reserve_s = reserve_s

    def fits(self, rounds: float, more: list[Trial] | None = None) -> bool:
        round_s = sum(trial.cost_s() for trial in flatten(*self.groups, more or []) if not trial.ruled_out)
        return 1.1 * rounds * round_s <= self.budget.left() - self.reserve_s

    def shrink_blocks(self, rounds: int, least: Callable[[Training], int]) -> None:
        for training in [trial.training for trial in self.groups[0]] * 8:
            if not self.fits(rounds):
                training.block_steps = least(training) * max(1, training.block_steps // least(training) // 2)

    def next_round(self, done: int, scales: bool) -> Groups:
        """Empty if there is no time for one."""
        while done < FEWEST_ROUNDS and len(self.groups) > 1 and not self.fits(FEWEST_ROUNDS - done):
            self.groups.pop()
        if done == 0:
            self.shrink_blocks(2, lambda _: 1)
        if done >= 2 and not self.fits(1):
            return []
        # A verdict on scaling rests on the script as it is, so that gets two turns where there is time.
        has_time = self.fits(max(1, 2 * ENOUGH_ROUNDS - done), self.groups[0])
        return self.groups + self.groups[:1] * (scales and has_time)

    def with_live_input(self, top: Training, breakdown: Breakdown) -> list[Trial]:
        """Where input and another cost overlap, taking that other one alone away may gain less than it costs."""
        seconds = {name: mean(cost.values()) for name, cost in breakdown.chain.costs.items()}
        large = {name for name, each in seconds.items() if each.value + each.low > NOTICEABLE * top.step_s}
        return [
            Trial(top, f"{trial.name}, loading", trial.switches._replace(replay=False), trial.label)
            for trial in flatten(*self.groups)
            if trial.training is top and trial.needs and {"input", STAGES[trial.name]} <= large - {"contention"}
        ]


def is_settled(breakdown: Breakdown, spent_s: float) -> bool:
    efficiency = breakdown.efficiency
    patience_s = PATIENCE_S if efficiency else LONE_PATIENCE_S
    if breakdown.busy:
        return True
    if breakdown.runner_up and spent_s < 2 * patience_s:
        return False
    if efficiency and breakdown.verdict not in ("scales-well", *FAULTS) and breakdown.doubt in ("", "drift"):
        if breakdown.verdict == "cannot-tell" and abs(breakdown.unexplained_s) < NOTICEABLE * breakdown.step_s:
            return False
        if efficiency.high > GOOD_EFFICIENCY:  # stopping at a lucky moment would blame a sound script
            return False
    means = filter(None, (maybe(mean_step, point) for point in breakdown.experiment.points))
    return spent_s > patience_s or all(each.high < NARROW * each.value for each in means)
