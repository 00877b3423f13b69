"""All that a diagnosis has measured so far, and the result file that holds it."""

from itertools import pairwise
from statistics import fmean

from scalelab.causes.breakdown import EXPERIMENT
from scalelab.causes.facts import Facts
from scalelab.cures.transport import NETWORK_SWITCHES, nccl_switches
from scalelab.diagnose.plan import ENOUGH_ROUNDS, FEWEST_ROUNDS
from scalelab.harness import batches, tracing
from scalelab.harness.bench import Bench
from scalelab.harness.failures import refused_hosts
from scalelab.harness.load import Load
from scalelab.harness.messages import Note
from scalelab.harness.shown import add_source
from scalelab.harness.startup import Launches
from scalelab.harness.training import Training
from scalelab.harness.trial import Trial
from scalelab.harness.warmup import WARMUP_SHARE
from scalelab.results.format import Point, Result
from scalelab.results.privacy import scrub

NO_TIME = "the budget was too small"


def _listed(switches: dict[str, str]) -> str:
    return ", ".join(f"{name} in {scrub(file)}" if file else name for name, file in switches.items())


class Record:
    def __init__(self, blank: Result, launches: Launches, load: Load) -> None:
        self.blank = blank
        self.launches = launches
        self.started = [launches.top]
        self.budget = launches.top.budget
        self.bench = Bench(load, self.budget)
        self.trainings: list[Training] = []  # the largest count, and then the others from the baseline up
        self.trials: list[Trial] = []
        self.extras: list[Trial] = []  # those that it can do without
        self.log: list[str] = []
        self.spans: list[tuple[int, str, float, float]] = []
        self.stream_steps: dict[str, float] = {}  # in an epoch, as a fact for each worker count
        self.streams_differ = False
        self.gpu_pct = 0.0
        self.no_lines = self.apart = self.unfinished = ""

    @property
    def top(self) -> Training:
        return self.trainings[0]

    def _points(self) -> list[Point]:
        factors = dict(zip(self.trainings, batches.time_major([each.ranks[0] for each in self.trainings]), strict=True))
        trials = self.trials + [trial for trial in self.extras if trial.samples] or [Trial(self.top, "as is")]
        points = [trial.point(self.unfinished or NO_TIME if len(trial.samples) < 2 else "") for trial in trials]
        for trial, point in zip(trials, points, strict=True):
            point.global_batch = round(point.global_batch * factors.get(trial.training, 1))
            if (point.name, point.workers) == ("as is", self.top.launch.workers):
                point.spans = self.spans
                point.log = self.log
        return points

    def _needed_s(self) -> float:
        """The budget that would have covered every trial, or 0 if this one has."""
        lacks_baseline = self.unfinished and self.launches.smaller and all(t.training is self.top for t in self.trials)
        counts = [len(trial.samples) for trial in self.trials if not trial.ruled_out] or [0]
        if not lacks_baseline and min(counts) >= 2 and counts[0] >= FEWEST_ROUNDS:
            return 0
        round_s = sum(trial.cost_s() for trial in self.trials) or 10 * self.top.step_s
        return (1.1 * ENOUGH_ROUNDS * round_s + 8 * self.top.step_s) / (1 - 4 * WARMUP_SHARE)

    def _facts(self) -> Facts:
        top = self.top
        launch = top.launch
        watched = top.ranks[0]
        gaps = [b - a for a, b in pairwise([0, *sorted(launch.saved_at)])] or [0]
        baseline_lines = [training.lines for training in self.trainings[1:2] if training.lines]
        no_loader = "another thread reads its DataLoader" if watched.loader else "it has no DataLoader"
        return Facts(
            **top.batch_sizes._asdict(),
            surveyed_step_s=top.step_s,
            ranks=len(launch.ranks),
            machines=len({launch.cluster.nodes[rank.node].group for rank in launch.ranks}),
            one_machine=len(launch.ranks_per_machine) == 1,
            passes_per_step=top.passes_per_step,
            syncs_per_step=top.syncs_per_step,
            grad_bytes=watched.grad_bytes,
            cores_per_rank=launch.cores_per_rank,
            replicas_per_card=launch.replicas_per_gpu,
            forced_sockets=launch.request.shares_gpus > 0,
            data_parallel=launch.first.data_parallel,
            model_cards=watched.model_gpus * (launch.workers == 1),
            streams=bool(top.loader and top.loader.streams),
            uneven=top.is_uneven,
            epoch_steps=top.epoch_steps,
            checkpoint_s=fmean(top.checkpoints_s or [0]),
            checkpoint_steps=gaps[-1] / top.passes_per_step,
            unfinished_checkpoint_s=max(each.saving_s for each in [launch, *self.launches.smaller]),
            evaluation_s=fmean(top.evaluations_s or [0]),
            baseline_input_share=tracing.input_share(*baseline_lines) if baseline_lines else None,
            transport_hung=any(trial.has_hung and trial.name == "transport" for trial in self.trials),
            repeated_rounds=len(self.bench.repeats_s),
            restarts=self.bench.restarts,
            needed_s=self._needed_s(),
            repetition=top.repetition,
            sharding=watched.sharding,
            backend=launch.first.backend,
            trainer="transformers" * watched.under_hf_trainer,
            socket_switches=_listed(nccl_switches(launch)),
            network_switches=_listed(nccl_switches(launch, NETWORK_SWITCHES)),
            debug_variables=" ".join(top.debug_variables),
            trains_apart="yes" * top.exchanges_nothing,
            streams_differ="yes" * self.streams_differ,
            busy_programs=", ".join(self.bench.load.programs),
            blocked_write=scrub(next((each.write.path for each in launch.obstacles if each.write), "")),
            blocked_connection=scrub(", ".join(refused_hosts(launch.obstacles))),
            rehearsed_links=scrub(launch.rehearsed_links),
            asks_for_rank=Note.ASKS_FOR_RANK in launch.notes,
            no_loader="" if top.loader else no_loader,
            no_lines="" if top.lines else self.no_lines,
            apart=self.apart,
            unfinished=self.unfinished,
        )

    def result(self) -> Result:
        experiment = self.bench.experiment(self._points(), self.trainings)
        experiment.other_gpu_pct = max(self.gpu_pct, experiment.other_gpu_pct or 0) or None
        experiment.notes |= self.launches.notes
        experiment.facts |= self.stream_steps
        self._facts().add_to(experiment)
        add_source(experiment, self.top.lines, self.top.places, self.top.usage)
        return self.blank.model_copy(update={"experiments": {EXPERIMENT: experiment}})
