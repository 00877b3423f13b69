"""Inside a worker process: real training to a target, through the same strategies and the same timer."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from scalelab.errors import BadInput
from scalelab.results.format import Sample
from scalelab.strategies.job import trainable
from scalelab.timing.runner import Runner, explained
from scalelab.timing.setting import Setting
from scalelab.workloads.batches import PACKED, Batch, as_tensors, map_tensors
from scalelab.workloads.images import MAX_TEST, MAX_TRAIN
from scalelab.workloads.keywords import scores
from scalelab.workloads.recipe import Workload

# Accuracy is checked after every 8% more steps, so a run's length is known to that share at any batch size.
CHECK_SHARE = 0.08
CHECK_STEPS = 3
DIVERGED = 100  # guessing among a million classes would lose 14
PILOT_FACTORS = [0.25, 1, 4]
LOSS_MARGIN = 0.05  # of the pilot's fall in loss
MAX_DICTS = 512  # held-out rows, since a model that takes dicts is seldom small
NO_CLASSES = "A target accuracy needs one class number as each target. For this model, give target_loss."
NOISE_CHECKPOINTS = 4
NOISE_CHUNKS = 50
EVALUATION_BATCH = 200
SMALL_EVALUATION_BATCH = 16  # a language model scores every word at every place
LEAST_PARTS = 4  # whose losses tell their own spread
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


def _test_batch(runner: Runner) -> Batch:
    workload = runner.setting.workload
    most = MAX_DICTS if workload.has_dicts else MAX_TEST
    test = as_tensors(workload.test(), workload.collate, most)
    if torch.is_tensor(test[1]) and len(test[1]) == 1 < len(workload.test()):
        raise BadInput(f"The held-out data cannot be checked in parts. {PACKED}")
    return runner.job.workers[0].take(test)


def _has_classes(targets: Any) -> bool:
    return torch.is_tensor(targets) and targets.dim() == 1 and not targets.is_floating_point()


def train(setting: Setting, seed: int, rank: int = 0, group: Any = None) -> Sample:
    """One run, until the target, the step limit or divergence. Its time leaves out the checks."""
    setting = setting.replace(workload=with_test_set(setting.workload))
    runner = _scheduled(setting, rank, group, seed)
    limit = setting.max_steps
    test = _test_batch(runner)
    if setting.target_accuracy and not _has_classes(test[1]):
        raise BadInput(NO_CLASSES)
    diverged: float = DIVERGED * max(1, abs(setting.target_loss or 0))
    steps = 0
    elapsed_s = 0.0
    spent_s: dict[str, float] = defaultdict(float)
    while True:
        block = runner.run(min(max(CHECK_STEPS, int(steps * CHECK_SHARE)), limit - steps))
        steps += block.steps
        elapsed_s += block.elapsed_s
        for phase, seconds in block.phases_s.items():
            spent_s[phase] += seconds * block.steps
        accuracy, loss = _evaluate(runner, test, setting if steps < limit else None)
        if steps <= CHECK_STEPS and not setting.target_accuracy:  # a regression can start from any loss
            diverged = max(diverged, DIVERGED * loss)
        reached = accuracy >= setting.target_accuracy if setting.target_accuracy else loss <= setting.target_loss
        if reached or steps >= limit or not loss < diverged:  # NaN ends it too
            break
    runner.close()
    return Sample(
        round=0,
        steps=steps,
        elapsed_s=elapsed_s,
        phases_s={phase: seconds / steps for phase, seconds in spent_s.items()},
        reached=reached,
        accuracy=accuracy if setting.target_accuracy else None,
        loss=loss if math.isfinite(loss) else None,
        noise_scale=_mean_noise_scale(setting, seed, steps) if setting.noise_scale and reached else None,
    )


def _is_hopeless(goal: Setting, hits: Tensor, losses: Tensor) -> bool:
    if goal.target_accuracy:
        error = math.sqrt(goal.target_accuracy * (1 - goal.target_accuracy) / len(hits))
        return bool(hits.mean() < goal.target_accuracy - HOPELESS_ERRORS * error)
    if len(losses) < LEAST_PARTS:
        return False
    return bool(losses.mean() > goal.target_loss + HOPELESS_ERRORS * losses.std() / math.sqrt(len(losses)))


@torch.no_grad()
def _evaluate(runner: Runner, test: Batch, goal: Setting | None = None) -> list[float]:
    """Accuracy and loss. Whole checks would take longer than the training, so one far from its `goal` is cut short."""
    model = runner.job.model.eval()
    has_classes = _has_classes(test[1])
    is_plain = has_classes and not runner.setting.workload.has_dicts
    parts = math.ceil(len(test[1]) / (EVALUATION_BATCH if is_plain else SMALL_EVALUATION_BATCH))
    hits = []
    losses = []
    for index in range(parts):
        inputs, labels = map_tensors(itemgetter(slice(index, None, parts)), test)  # spread over sorted classes too
        outputs = model(inputs)
        losses.append(runner.job.loss(outputs, labels))
        hits.append(scores(outputs).argmax(-1) == labels if has_classes else losses[-1].new_zeros(1))
        seen = torch.cat(hits).double(), torch.stack(losses).double()
        if goal and _is_hopeless(goal, *seen):
            break
    model.train()
    figures = torch.stack([each.mean() for each in seen])
    if runner.job.group is not None:  # BatchNorm's statistics differ by rank, and all ranks must stop together
        dist.broadcast(figures, 0, group=runner.job.group)
    return figures.tolist()


def _by_guessing(labels: Tensor) -> float:
    """The accuracy that a model can reach by luck, if it names the commonest class or any other."""
    share = labels.unique(return_counts=True)[1].max().item() / len(labels)
    return float(share + 2 * math.sqrt(share * (1 - share) / len(labels)))


def pilot(setting: Setting, seed: int) -> tuple[float, dict[str, float]]:
    """The best of three rates around the optimizer's own, and a target that is just short of what it reached.

    That is a loss, unless the model is a classifier that did better than guessing.
    """
    setting = setting.replace(workload=with_test_set(setting.workload))
    outcomes = []
    with explained(setting):
        for factor in PILOT_FACTORS:
            runner = Runner(setting, seed=seed)
            test = _test_batch(runner)
            _, first_loss = _evaluate(runner, test)
            for settings in runner.job.optimizer.param_groups:
                settings["lr"] *= factor
            runner.run(setting.max_steps)
            outcomes.append((*_evaluate(runner, test), settings["lr"]))
            runner.close()
    if _has_classes(test[1]) and setting.target_loss is None:
        accuracy, _, lr = max(outcomes, key=itemgetter(0))
        accuracy = math.floor(98 * accuracy) / 100
        if setting.target_accuracy or accuracy > _by_guessing(test[1]):
            return lr, {"target_accuracy": setting.target_accuracy or accuracy}
    if setting.target_accuracy:
        raise BadInput(NO_CLASSES)
    learning = [(loss, lr) for _, loss, lr in outcomes if loss < first_loss]
    if not learning:
        rates = ", ".join(f"{lr:g}" for *_, lr in outcomes)
        raise BadInput(f"The held-out loss did not fall at any of the rates {rates}. Give an optimizer that suits it.")
    loss, lr = min(learning)
    target = loss + LOSS_MARGIN * (first_loss - loss)
    return lr, {"target_loss": target if setting.target_loss is None else setting.target_loss}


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
    workload = setting.workload
    samples = as_tensors(workload.data(), workload.collate, MAX_DICTS if workload.has_dicts else MAX_TRAIN)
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
        value = loss(model(map_tensors(itemgetter(part), inputs)), targets[part])
        pieces = torch.autograd.grad(value, trainable(model), materialize_grads=True)
        gradient = torch.cat([piece.flatten() for piece in pieces]).double()
        total = total + gradient
        squares += gradient.square().sum().item()
    signal = (total / len(parts)).square().sum().item()
    return size * (squares - len(parts) * signal) / (len(parts) - 1) / signal
