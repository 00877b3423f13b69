"""batch-lr: batch size, learning rate, more workers, and a loader that starves them."""

import math
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from scalelab.results import arguments as types
from scalelab.results.format import Experiment, Machine
from scalelab.results.privacy import scrub
from scalelab.strategies.parallel import ddp, single
from scalelab.studies.parameters import Common, ModelName, check_split
from scalelab.studies.session import Session
from scalelab.timing.machine import worker_counts, worker_kind
from scalelab.timing.pool import OutOfMemory
from scalelab.timing.rounds import progress
from scalelab.timing.setting import Setting, Training
from scalelab.timing.training import tune
from scalelab.workloads import vision
from scalelab.workloads.models import classifier
from scalelab.workloads.regions import region_classifier

PILOT_RATES = [0.0025, 0.01, 0.04]
TUNING_SEEDS = [1000, 1001]  # not those of the runs that are reported, or "tuned" would win by luck
STEP_LIMIT = 2  # a larger batch that takes this many times the smallest one's steps has missed the target


class Parameters(Common):
    sweep_model: ModelName
    sweep_batches: types.Sweep
    model: ModelName = "mlp"
    batches: types.Sweep
    target_accuracy: Annotated[float, types.Number, Field(gt=0, lt=1)] | None = None
    max_steps: Annotated[types.Count, Field(ge=30)]
    warmup_steps: types.Count = 30
    seeds: types.Repeats
    workers: types.WorkerCounts
    crop_model: ModelName
    crop_batch: types.Count
    loader_workers: types.Counts

    def check_against(self, machine: Machine) -> None:
        check_split("The second of batches", self.batches[1], self.workers, machine)


def defaults(profile: str, machine: Machine) -> dict[str, Any]:
    gpu, loaders = bool(machine.gpus), [count for count in (1, 2, 4, 8, 12) if count <= machine.cores]
    quick: dict[str, Any] = {
        "rounds": 12,
        "block_s": 0.05,
        "sweep_model": vision.default("resnet18") if gpu else "mlp",
        "sweep_batches": [8, 32, 128, 512, 2048] if gpu else [1, 4, 16, 64, 256, 1024, 4096],
        "batches": [16, 64, 256, 1024],
        "max_steps": 1500,
        "seeds": 5,
        "workers": worker_counts(machine, 2),
        "crop_model": vision.default("resnet18") if gpu else "cnn",
        "crop_batch": 64 if gpu else 32,
        "loader_workers": loaders if gpu else loaders[:3],
    }
    smoke: dict[str, Any] = {
        "rounds": 2,
        "block_s": 0.01,
        "sweep_batches": [8, 64, 512],
        "batches": [16, 64, 256],
        "max_steps": 90,
    }
    smoke |= {"seeds": 2, "crop_batch": 8, "loader_workers": [1]}
    full = {
        "sweep_batches": [8, 32, 128, 512, 2048, 8192, 32768] if gpu else [2**power for power in range(14)],
        "batches": [16, 64, 256, 1024, 4096],
        "workers": worker_counts(machine, 4 if len(machine.gpus) == 1 else 8),
    }
    return quick | {"smoke": smoke, "quick": {}, "full": full}[profile]


def throughput(p: Parameters, session: Session) -> Experiment:
    """One worker at each batch size."""
    workload, kind = classifier(p.sweep_model, p.data), worker_kind(session.machine, 1)
    settings = [Setting("one worker", workload, single, batch, kind, phases=True) for batch in p.sweep_batches]
    if session.machine.gpus:
        return session.utilization_rounds(settings)
    return session.rounds(settings)


def _training(p: Parameters, session: Session, name: str, batch: int, plan: Training) -> Setting:
    kind = worker_kind(session.machine, 1)
    return Setting(
        name, classifier(p.model, p.data), single, batch, kind, loader_workers=0, data_on_device=True, training=plan
    )


def tuning(p: Parameters, session: Session) -> Experiment:
    """Set the target from a short pilot run, then try learning rates a factor of two apart at each batch size."""
    pilot = _training(p, session, "pilot", p.batches[0], Training(p.data, 1.0, p.max_steps // 3, PILOT_RATES[0]))
    points, limit, seeds = [], p.max_steps, TUNING_SEEDS
    with progress(session.title, len(p.batches) + 1) as bar:
        accuracies = [runs[0].accuracy for runs in session.call(tune, pilot, PILOT_RATES, seeds[:1])]
        accuracy, lr = max(zip(accuracies, PILOT_RATES, strict=True))
        target = p.target_accuracy or max(0.01, math.floor(98 * accuracy) / 100)
        facts = {"target_accuracy": target}
        bar.update()
        for batch in p.batches:
            # The likeliest rates go first, because the best so far cuts the others short.
            factors = (1, 0.5, 2, 0.25, 4) if batch == p.batches[0] else (2, 4, 1, 8, 0.5, 16)
            plan = Training(p.data, target, limit, lr)
            setting, rates = _training(p, session, "trial", batch, plan), [lr * factor for factor in factors]
            tried = [replace(setting, training=replace(plan, lr=rate)).as_point() for rate in rates]
            try:
                for point, runs in zip(tried, session.call(tune, setting, rates, seeds), strict=True):
                    point.samples = runs
            except OutOfMemory as failure:
                tried = [tried[0].model_copy(update={"status": "out-of-memory", "note": scrub(str(failure))})]
            if finished := [point for point in tried if [run.reached for run in point.samples] == [True] * len(seeds)]:
                best = min(finished, key=lambda point: sum(run.steps for run in point.samples))
                if batch == p.batches[0]:
                    limit = min(p.max_steps, STEP_LIMIT * max(run.steps for run in best.samples))
            else:
                best = max(tried, key=lambda point: max((run.accuracy or 0 for run in point.samples), default=0))
            best.name, lr = "best", float(best.tags["lr"])
            points += tried
            bar.update()
    return Experiment(points=points, facts=facts | {"step_limit": limit})


def _tuned(p: Parameters, session: Session) -> dict[int, Training]:
    found = session.need("tuning")
    return {
        point.global_batch: Training(
            p.data,
            found.facts["target_accuracy"],
            p.max_steps if point.global_batch == p.batches[0] else int(found.facts["step_limit"]),
            float(point.tags["lr"]),
        )
        for point in found.points
        if point.name == "best"
    }


def rules(p: Parameters, session: Session) -> Experiment:
    """Train to the target at each batch size, under each rule for carrying the smallest batch's rate over."""
    tuned, smallest = _tuned(p, session), p.batches[0]
    base_lr = tuned[smallest].lr
    settings = [_training(p, session, "tuned", smallest, replace(tuned[smallest], noise_scale=True))]
    for batch in p.batches[1:]:
        plan, k = tuned[batch], batch / smallest
        plans = {
            "fixed": replace(plan, lr=base_lr),
            "square root": replace(plan, lr=base_lr * math.sqrt(k)),
            "linear": replace(plan, lr=base_lr * k),
            "linear with warm-up": replace(plan, lr=base_lr * k, warmup=(base_lr, p.warmup_steps)),
            "tuned": plan,
        }
        settings += [_training(p, session, rule, batch, each) for rule, each in plans.items()]
    return session.rounds(settings, p.seeds)


def workers(p: Parameters, session: Session) -> Experiment:
    """Train to the target with DDP, from one worker at the second batch size and its tuned rate."""
    batch, kind = p.batches[1], worker_kind(session.machine, p.workers[-1])
    plan = _tuned(p, session)[batch]
    one = replace(_training(p, session, "one worker", batch, plan), phases=True)
    settings = [one]
    for k in p.workers[1:]:
        many = replace(one, strategy=ddp, workers=k, kind=kind, process_per_worker=True)
        settings += [
            replace(many, name="fixed global batch"),
            replace(many, name="scaled batch", global_batch=batch * k),
            replace(many, name="scaled batch and rate", global_batch=batch * k, training=replace(plan, lr=plan.lr * k)),
        ]
    return session.rounds(settings, p.seeds)


def loader(p: Parameters, session: Session) -> Experiment:
    """Crop every sample out of a JPEG picture: in the training loop, in loader workers, and not at all."""
    workload, kind = region_classifier(p.crop_model, p.data), worker_kind(session.machine, 1)
    ceiling = Setting("already loaded", workload, single, p.crop_batch, kind, phases=True, trace=True)
    settings = [ceiling] + [replace(ceiling, name="cropped", loader_workers=n) for n in [0, *p.loader_workers]]
    if session.machine.gpus:
        return session.utilization_rounds(settings, blocks=2)
    return session.rounds(settings, block_s=8 * p.block_s)


EXPERIMENTS = {"throughput": throughput, "tuning": tuning, "rules": rules, "workers": workers, "loader": loader}
