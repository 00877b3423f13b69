"""Inside a worker process: real training to a target accuracy, through the same strategies and the same timer."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import Subset, TensorDataset

from scalelab.errors import BadInput
from scalelab.results.format import Sample
from scalelab.strategies.job import trainable
from scalelab.timing.runner import Runner
from scalelab.timing.setting import Setting
from scalelab.workloads.batches import Batch, as_tensors, map_tensors
from scalelab.workloads.images import MAX_TEST, MAX_TRAIN
from scalelab.workloads.recipe import Workload

# Accuracy is checked after every 8% more steps, so a run's length is known to that share at any batch size.
CHECK_SHARE = 0.08
CHECK_STEPS = 3
DIVERGED_LOSS = 100  # guessing among a million classes would lose 14
NOISE_CHECKPOINTS = 4
NOISE_CHUNKS = 50
EVALUATION_BATCH = 200
HOPELESS_ERRORS = 3  # a check ends once it is this many standard errors short of the target


def with_test_set(workload: Workload) -> Workload:
    """Data that comes without a test set gives up a random sixth for one."""
    if workload.test:
        return workload
    data = workload.data()
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([max(1, len(order) // 6)])
    test, train = (TensorDataset(*data[x]) if type(data) is TensorDataset else Subset(data, x.tolist()) for x in parts)
    return replace(workload, data=lambda: train, test=lambda: test)


def _scheduled(setting: Setting, rank: int, group: Any, seed: int) -> Runner:
    runner = Runner(setting, rank, group, seed)
    done = itertools.count()

    def warm_up(optimizer: Any, *_: Any) -> None:
        start_lr, steps = setting.warmup
        share = min(1, next(done) / steps)
        for settings in optimizer.param_groups:
            settings["lr"] = start_lr + (settings.setdefault("peak_lr", settings["lr"]) - start_lr) * share

    if setting.warmup:
        runner.job.optimizer.register_step_pre_hook(warm_up)
    return runner


def train(setting: Setting, seed: int, rank: int = 0, group: Any = None) -> Sample:
    """One run, until the target, the step limit or divergence. Its time leaves out the accuracy checks."""
    setting = setting.replace(workload=with_test_set(setting.workload))
    runner = _scheduled(setting, rank, group, seed)
    limit = setting.max_steps
    test = runner.job.workers[0].take(as_tensors(setting.workload.test(), setting.workload.collate, MAX_TEST))
    if test[1].is_floating_point() or test[1].dim() != 1:
        raise BadInput("Training to a target accuracy needs a classifier, with one class number as each target.")
    steps = 0
    elapsed_s = 0.0
    accuracy = 0.0
    loss = 0.0
    spent_s: dict[str, float] = defaultdict(float)
    while steps < limit and accuracy < setting.target_accuracy and loss < DIVERGED_LOSS:  # NaN ends it too
        block = runner.run(min(max(CHECK_STEPS, int(steps * CHECK_SHARE)), limit - steps))
        steps += block.steps
        elapsed_s += block.elapsed_s
        for phase, seconds in block.phases_s.items():
            spent_s[phase] += seconds * block.steps
        accuracy, loss = _evaluate(runner, test, setting.target_accuracy if steps < limit else 0)
    runner.close()
    reached = accuracy >= setting.target_accuracy
    return Sample(
        round=0,
        steps=steps,
        elapsed_s=elapsed_s,
        phases_s={phase: seconds / steps for phase, seconds in spent_s.items()},
        reached=reached,
        accuracy=accuracy,
        noise_scale=_mean_noise_scale(setting, seed, steps) if setting.noise_scale and reached else None,
    )


@torch.no_grad()
def _evaluate(runner: Runner, test: Batch, target: float) -> list[float]:
    """Accuracy and loss. Whole checks would take longer than the training, so a hopeless one is cut short."""
    model = runner.job.model.eval()
    parts = math.ceil(len(test[1]) / EVALUATION_BATCH)
    hits = []
    losses = []
    for index in range(parts):
        inputs, labels = map_tensors(itemgetter(slice(index, None, parts)), test)  # spread over sorted classes too
        scores = model(inputs)
        hits.append(scores.argmax(1) == labels)
        losses.append(runner.job.loss(scores, labels))
        seen = torch.cat(hits)
        figures = torch.stack([seen.double().mean(), torch.stack(losses).double().mean()])
        if figures[0] < target - HOPELESS_ERRORS * math.sqrt(target * (1 - target) / len(seen)):
            break
    model.train()
    if runner.job.group is not None:  # BatchNorm's statistics differ by rank, and all ranks must stop together
        dist.broadcast(figures, 0, group=runner.job.group)
    return figures.tolist()


def try_rates(setting: Setting, rates: list[float], seeds: list[int]) -> list[list[Sample]]:
    """Each rate's runs. A rate is dropped as soon as it has used more steps than the best before it needed."""
    fewest = math.inf
    trials = []
    for lr in rates:
        runs: list[Sample] = []
        for seed in seeds:
            limit = int(min(setting.max_steps, fewest - sum(run.steps for run in runs)))
            trial = setting.replace(lr=lr, max_steps=max(1, limit))
            runs.append(train(trial, seed).model_copy(update={"round": len(runs)}))
            if not runs[-1].reached:
                break
        else:
            fewest = min(fewest, sum(run.steps for run in runs))
        trials.append(runs)
    return trials


def _mean_noise_scale(setting: Setting, seed: int, steps: int) -> float:
    """Repeat a run, and average the noise scale over even checkpoints along it."""
    runner = _scheduled(setting, 0, None, seed)
    samples = as_tensors(setting.workload.data(), setting.workload.collate, MAX_TRAIN)
    total = 0.0
    for _ in range(NOISE_CHECKPOINTS):
        runner.run(max(1, steps // NOISE_CHECKPOINTS))
        total += noise_scale(runner.job.model, runner.job.loss, runner.job.workers[0].take(samples))
    runner.close()
    return total / NOISE_CHECKPOINTS


def noise_scale(model: torch.nn.Module, loss: Any, data: Batch) -> float:
    """McCandlish et al.'s simple noise scale: the variance of one sample's gradient over the squared mean gradient."""
    inputs, targets = data
    size = max(2, len(targets) // NOISE_CHUNKS)
    parts = torch.randperm(len(targets))[: len(targets) // size * size].split(size)
    total = torch.zeros(())
    squares = 0.0
    for part in parts:
        pieces = torch.autograd.grad(
            loss(model(map_tensors(itemgetter(part), inputs)), targets[part]), trainable(model)
        )
        gradient = torch.cat([piece.flatten() for piece in pieces]).double()
        total = total + gradient
        squares += gradient.square().sum().item()
    signal = (total / len(parts)).square().sum().item()
    return size * (squares - len(parts) * signal) / (len(parts) - 1) / signal
