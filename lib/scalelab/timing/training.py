"""Inside a worker process: real training to a target accuracy, through the same strategies and the same timer."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from scalelab.results.format import Sample
from scalelab.strategies.job import trainable
from scalelab.timing.runner import Runner
from scalelab.timing.setting import Setting, Training
from scalelab.workloads.images import load_images
from scalelab.workloads.workload import Batch

# Accuracy is checked after every 8% more steps, so a run's length is known to that share at any batch size.
CHECK_SHARE, CHECK_STEPS = 0.08, 3
DIVERGED_LOSS = 100  # guessing among a million classes would lose 14
NOISE_CHECKPOINTS, NOISE_CHUNKS = 4, 50
EVALUATION_BATCH = 500


def _scheduled(setting: Setting, plan: Training, rank: int, group: Any, seed: int) -> Runner:
    runner = Runner(setting, rank, group, seed)
    step, (start_lr, warmup_steps), done = runner.step, plan.warmup or (plan.lr, 1), 0

    def scheduled_step(batch: Batch) -> None:
        nonlocal done
        runner.job.optimizer.param_groups[0]["lr"] = start_lr + (plan.lr - start_lr) * min(1, done / warmup_steps)
        step(batch)
        done += 1

    runner.step = scheduled_step
    return runner


def train(setting: Setting, seed: int, rank: int = 0, group: Any = None) -> Sample:
    """One run, until the target, the step limit or divergence. Its time leaves out the accuracy checks."""
    plan = setting.training
    assert plan
    runner = _scheduled(setting, plan, rank, group, seed)
    test = runner.job.workers[0].take(load_images(plan.data).test.tensors)
    steps, elapsed_s, best, loss = 0, 0.0, 0.0, 0.0
    spent_s: dict[str, float] = defaultdict(float)
    while steps < plan.max_steps and best < plan.target_accuracy and loss < DIVERGED_LOSS:  # NaN ends it too
        block = runner.run(min(max(CHECK_STEPS, int(steps * CHECK_SHARE)), plan.max_steps - steps))
        steps, elapsed_s = steps + block.steps, elapsed_s + block.elapsed_s
        for phase, seconds in block.phases_s.items():
            spent_s[phase] += seconds * block.steps
        accuracy, loss = _evaluate(runner, test)
        best = max(best, accuracy)
    runner.close()
    reached = best >= plan.target_accuracy
    noise = _mean_noise_scale(setting, plan, seed, steps) if plan.noise_scale and reached else None
    phases_s = {phase: seconds / steps for phase, seconds in spent_s.items()}
    return Sample(
        round=0, steps=steps, elapsed_s=elapsed_s, phases_s=phases_s, reached=reached, accuracy=best, noise_scale=noise
    )


def _evaluate(runner: Runner, test: Batch) -> tuple[float, float]:
    model, (images, labels) = runner.job.model.eval(), test
    with torch.no_grad():
        scores = torch.cat([model(chunk) for chunk in images.split(EVALUATION_BATCH)])
        figures = torch.stack([(scores.argmax(1) == labels).double().mean(), runner.job.loss(scores, labels).double()])
    model.train()
    if runner.job.group is not None:  # BatchNorm's statistics differ by rank, and all ranks must stop together
        dist.broadcast(figures, 0, group=runner.job.group)
    accuracy, loss = figures.tolist()
    return accuracy, loss


def tune(setting: Setting, rates: list[float], seeds: list[int]) -> list[list[Sample]]:
    """Each rate's runs. A rate is dropped as soon as it has used more steps than the best before it needed."""
    plan = setting.training
    assert plan
    fewest, trials = math.inf, []
    for lr in rates:
        runs: list[Sample] = []
        for seed in seeds:
            limit = int(min(plan.max_steps, fewest - sum(run.steps for run in runs)))
            trial = replace(setting, training=replace(plan, lr=lr, max_steps=max(1, limit)))
            runs.append(train(trial, seed).model_copy(update={"round": len(runs)}))
            if not runs[-1].reached:
                break
        else:
            fewest = min(fewest, sum(run.steps for run in runs))
        trials.append(runs)
    return trials


def _mean_noise_scale(setting: Setting, plan: Training, seed: int, steps: int) -> float:
    """Repeat a run, and average the noise scale over even checkpoints along it."""
    runner = _scheduled(setting, plan, 0, None, seed)
    data, scales = runner.job.workers[0].take(load_images(plan.data).train.tensors), []
    for _ in range(NOISE_CHECKPOINTS):
        runner.run(max(1, steps // NOISE_CHECKPOINTS))
        scales.append(noise_scale(runner.job.model, runner.job.loss, data))
    runner.close()
    return sum(scales) / len(scales)


def noise_scale(model: torch.nn.Module, loss: Any, data: Batch, chunks: int = NOISE_CHUNKS) -> float:
    """McCandlish et al.'s simple noise scale: the variance of one sample's gradient over the squared mean gradient."""
    inputs, targets = data
    size = max(2, len(inputs) // chunks)
    parts = torch.randperm(len(inputs))[: len(inputs) // size * size].split(size)
    total, squares = torch.zeros(()), 0.0
    for part in parts:
        pieces = torch.autograd.grad(loss(model(inputs[part]), targets[part]), trainable(model))
        gradient = torch.cat([piece.flatten() for piece in pieces]).double()
        total, squares = total + gradient, squares + gradient.square().sum().item()
    signal = (total / len(parts)).square().sum().item()
    return size * (squares - len(parts) * signal) / (len(parts) - 1) / signal
