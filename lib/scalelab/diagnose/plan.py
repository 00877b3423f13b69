"""Which experiments suit a script, in the order in which they are given up when time is short."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from scalelab.diagnose.launch import Launch
from scalelab.diagnose.warmup import StepStats
from scalelab.diagnose.wire import Message
from scalelab.results.format import WorkerKind

WARMED_BELOW_S = 0.03  # on a CPU, a longer step loses less to cold caches than an untimed one takes of the budget
MOST_UNTIMED_S = 1.0
NOTICEABLE_LOAD_SHARE = 0.05
MOST_LOADER_WORKERS = 16
SOCKET_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_P2P_LEVEL", "NCCL_HOSTID", "NCCL_NET")
NETWORK_SWITCHES = ("NCCL_IB_DISABLE", "NCCL_NET")


CHANGES = {
    "as is": "as it is",
    "no gc": "without gc.collect()",
    "no empty_cache": "without empty_cache()",
    "no anomaly": "without anomaly detection",
    "sampler": "with a DistributedSampler",
    "loader": "with persistent loader workers",
    "no_sync": "with no_sync()",
    "threads": "with fewer threads",
    "nccl": "with NCCL",
    "transport": "with NCCL's own transport",
}
EXPERIMENTS = {
    "replayed": "without data loading",
    "shrunk": "with a tiny all-reduce",
    "unsynced": "without the all-reduce",
    "alone": "one at a time",
    "in turn": "without replicas",
}


def said(trial: str) -> str:
    return (CHANGES | EXPERIMENTS).get(trial.removesuffix(", loading"), trial)


@dataclass
class Run:
    """A launch with what is known of it."""

    launch: Launch
    base: Message  # part of each of its orders
    stats: StepStats
    restarts: int = 0
    waste: list[str] = field(default_factory=list)  # what it does that an experiment can leave out
    starts_s: dict[str, float] = field(default_factory=dict)  # an epoch's first batch, by remedy

    def epoch_start_s(self, remedy: Message) -> float:
        """The wait for an epoch's first batch: in the script's own new epochs, or else in one that we began."""
        if self.stats.epoch_waits_s and not remedy:
            return statistics.fmean(self.stats.epoch_waits_s)
        return self.starts_s.get(str(remedy), 0)


@dataclass
class Trial:
    """One setting: a run with some switches thrown."""

    run: Run
    name: str
    switches: Message
    workers: int
    needs: str = ""  # the trial before it in the chain

    @property
    def key(self) -> tuple[str, int]:
        return self.name, self.workers

    @property
    def loads(self) -> bool:
        return bool(self.run.stats.loader) and not self.switches.get("replay")

    @property
    def loader_workers(self) -> int:
        return self.switches.get("loader", {}).get("workers", self.run.stats.loader["workers"]) if self.loads else 0

    def steps(self) -> tuple[int, int]:
        """Untimed and timed ones. After a pause, loader workers and a GPU's host need a step to get ahead."""
        stats = self.run.stats
        burst = self.switches.get("loader", {}).get("workers", 1)
        timed = stats.block_steps if stats.block_steps >= burst else stats.block_steps * -(-burst // stats.block_steps)
        if self.loader_workers and stats.keeps_up.get(str(self.switches.get("loader", {}))):
            # From a full queue, a batch of each worker must be taken before they are as busy as ever.
            return max(1, min(self.loader_workers, int(MOST_UNTIMED_S / stats.step_s))), timed
        on_gpu = self.run.launch.hellos[0]["device"] != "cpu"
        return int(on_gpu or stats.step_s < WARMED_BELOW_S or self.loader_workers > 0), timed

    def usual_s(self) -> float:
        stats = self.run.stats
        turns = 2 if "alone" in self.switches else 1
        step_s = stats.step_s * (1 if self.loads else max(0.1, 1 - stats.load_share))
        return turns * (sum(self.steps()) + (2 * stats.load_share if self.loader_workers else 0)) * step_s


def ranks_per_machine(launch: Launch) -> Counter[int]:
    return Counter(launch.cluster.descriptions[hello["node"]]["machine"] for hello in launch.hellos)


def cores_per_rank(launch: Launch) -> float:
    """Of the cores that the ranks may use together, since a launcher may bind each to some."""
    cpus: dict[int, set[int]] = defaultdict(set)
    quotas = {}
    for hello in launch.hellos:
        node = launch.cluster.descriptions[hello["node"]]
        cpus[node["machine"]].update(hello["cpus"] or range(node["cores"]))
        quotas[node["machine"]] = max(1, int(node["quota"] or len(cpus[node["machine"]])))
    return min(min(len(cpus[each]), quotas[each]) / ranks for each, ranks in ranks_per_machine(launch).items())


def replicas_per_card(launch: Launch) -> int:
    return max(Counter(card for hello in launch.hellos for card in hello["cards"]).values(), default=0)


def worker_kind(launch: Launch) -> WorkerKind:
    if launch.hellos[0]["cards"]:
        return "shared-gpu" if replicas_per_card(launch) > 1 else "gpus"
    return "cores" if cores_per_rank(launch) >= 1 else "shared-cores"


def syncs_per_step(run: Run) -> float:
    """How often DDP all-reduces for one update. Only accumulation counts: a GAN's passes each have an update."""
    report, passes = run.stats.reports[0], run.stats.passes_per_step
    if not report["synced"] or len({each[-1] % passes for each in report["updates"] if each}) > 1:
        return 1
    return float(sum(done > report["passes"] - passes for done in report["synced"]))


def exchanges_nothing(run: Run) -> bool:
    return run.stats.apart or (len(run.launch.hellos) > 1 and not run.launch.hellos[0]["backend"])


def chain(run: Run, replay: bool) -> list[Trial]:
    """The costs beyond input, switched off one more each time."""
    launch, kept = run.launch, {"replay": True} if replay else {}
    if launch.workers == 1 or run.stats.reports[0]["sharding"] not in ("", "FSDP") or exchanges_nothing(run):
        return []
    stages: dict[str, Message]
    if len(launch.hellos) == 1:
        stages = {"in turn": {"shards": replicas_per_card(launch)}, "one shard": {"shards": 1}}
        if replicas_per_card(launch) == 1:
            del stages["one shard"]
    else:
        stages = {
            "shrunk": {"exchange": "shrunk"},
            "unsynced": {"exchange": "dropped"},
            "alone": {"exchange": "dropped", "alone": None},
        }
    before = ["replayed" if replay else "", *stages]
    return [Trial(run, name, kept | stages[name], launch.workers, before[at]) for at, name in enumerate(stages)]


def remedies(run: Run) -> list[Trial]:
    launch, stats, first = run.launch, run.stats, run.launch.hellos[0]
    found: dict[str, Message] = {f"no {name}": {"without": name} for name in run.waste}
    can_shard = first["backend"] and stats.loader.get("batch_size") and not stats.loader["streams"]
    if stats.repetition in ("samples", "epochs") and can_shard:
        found["sampler"] = {"loader": {"shard": True}}
    if first["threads"] > max(1, cores_per_rank(launch)):
        found["threads"] = {"threads": max(1, int(cores_per_rank(launch)))}
    if syncs_per_step(run) > 1:
        found["no_sync"] = {"sync_every": stats.passes_per_step}
    if stats.loader:
        workers, restart_share = stats.loader["workers"], run.epoch_start_s({}) / (stats.epoch_steps or math.inf)
        if stats.load_share > NOTICEABLE_LOAD_SHARE:  # enough of them to load a batch in the time of the rest of a step
            enough = math.ceil(1.25 * max(1, workers) / max(0.05, 1 - stats.load_share) - (workers == 0))
            most = min(MOST_LOADER_WORKERS, max(8, int(cores_per_rank(launch))))
            workers = max(workers, min(most, max(2, enough)))
        if workers > stats.loader["workers"] or (
            workers and not stats.loader["persistent"] and restart_share > NOTICEABLE_LOAD_SHARE * stats.step_s
        ):
            found["loader"] = {"loader": {"workers": workers}}
    can_meet = replicas_per_card(launch) == 1 or launch.shares_gpus
    if first["ddp"] and first["device"] == "cuda" and first["backend"] == "gloo" and can_meet:
        found["nccl"] = {"exchange": "nccl"}
    return [Trial(run, name, switches, launch.workers) for name, switches in found.items()]


def trial_groups(runs: list[Run], top: Run | None, lone_baseline: bool, replay: bool) -> list[list[Trial]]:
    """Groups of trials, the most needed first. `runs` go by worker count, and the first is the baseline."""
    ends = [run for run in runs if run is top or (run is runs[0] and not lone_baseline)]
    plain = [Trial(run, "as is", {}, run.launch.workers) for run in runs]
    replayed = [Trial(run, "replayed", {"replay": True}, run.launch.workers) for run in ends] if replay else []
    chains = [chain(run, replay) for run in ends]
    if top and lone_baseline and (last := chain(top, replay=False)[-1:]):
        plain.append(Trial(top, "as is", last[0].switches, 1))
    stages = [[each[at] for each in chains if at < len(each)] for at in range(3)]
    cures = [[trial] for trial in remedies(top)] if top else []
    parts = []
    if top and len(top.launch.hellos) == 1 and top.launch.workers > 1:
        parts = [[Trial(top, "parts", {"parts": True}, top.launch.workers)]]
    return [group for group in [plain, replayed, *stages, *cures, *parts] if group]


def nccl_switches(launch: Launch, names: tuple[str, ...]) -> dict[str, str]:
    """Those of these settings that the user has made, each with the file that sets it, or "" for the environment."""
    given = {name: setting for name, setting in launch.hellos[0]["nccl"].items() if name in names and setting[0]}
    return {
        name: file
        for name, (value, file) in given.items()
        if not value.startswith("scalelab-") and (value != "0" or not name.endswith("_DISABLE"))
    }
