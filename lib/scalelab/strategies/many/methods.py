"""Ways to train several models on one device. A trainer is what one stream runs: one model, or a stack of them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from scalelab.errors import BadInput
from scalelab.strategies.job import for_training, trainable
from scalelab.workloads.batches import shuffled

STEPS_PER_GRAPH = 8  # a replay costs the host about as long as a small model's step takes the GPU
STEPS_PER_UPLOAD = 256
# Adam's, as in torch.
BETAS = (0.9, 0.999)
EPSILON = 1e-8


@dataclass(frozen=True)
class SharedTraining:
    """What all the models share. The data is on the device."""

    inputs: Tensor
    targets: Tensor
    batch: int
    loss: Callable[[Any, Any], Tensor] = nn.functional.cross_entropy
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0
    weight_decay: float = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.inputs, Tensor) and isinstance(self.targets, Tensor)):
            raise BadInput("To train many models, each item of the data must be one input tensor and one target.")


@dataclass(frozen=True)
class SeededModel:
    model: nn.Module
    seed: int
    lr: float


@dataclass(frozen=True)
class Trainer:
    train: Callable[[Tensor], Tensor]  # sample indices (steps, models, batch) to losses (steps, models)
    seeds: list[int]
    stream: Any = None
    finish: Callable[[], None] = lambda: None  # leaves the trained weights in the members' own modules


def separate(member: SeededModel, shared: SharedTraining, capturable: bool = False) -> Trainer:
    """An ordinary training loop, with torch's own optimizer."""
    weights = trainable(member.model)
    options = {"lr": member.lr, "weight_decay": shared.weight_decay}
    optimizer: Any = (
        torch.optim.Adam(weights, capturable=capturable, **options)  # type: ignore[arg-type]
        if shared.optimizer == "adam"
        else torch.optim.SGD(weights, momentum=shared.momentum, **options)  # type: ignore[arg-type]
    )
    optimizer._warned_capturable_if_run_uncaptured = True  # the first steps run outside the graph on purpose

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = shared.loss(member.model(inputs[0]), targets[0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()[None]

    return Trainer(_each_step(step, shared), [member.seed])


def stacked(members: list[SeededModel], shared: SharedTraining) -> Trainer:
    """All the models as one, whose every tensor has a model axis. vmap makes each operation serve them all."""
    models = [member.model for member in members]
    template = copy.deepcopy(models[0])
    weights, buffers = stack_module_state(models)
    names = [name for name, weight in weights.items() if weight.requires_grad]
    if len({weights[name].dtype for name in names}) > 1:
        raise TypeError("its weights have different dtypes")

    # The weights become views of one flat tensor, so that an update is a few kernels however many layers there are.
    stored = [_as_stored(weights[name].detach()) for name in names]
    flat = torch.cat([each.flatten() for each in stored])
    for name, part, like in zip(names, flat.split([each.numel() for each in stored]), stored, strict=True):
        weights[name] = _as_stored(part.view(like.shape)).detach().requires_grad_()
    lr = flat.new_tensor([member.lr for member in members])
    update = _flat_optimizer(flat, torch.cat([lr.repeat_interleave(each[0].numel()) for each in stored]), shared)

    forward = vmap(lambda own, inputs: functional_call(template, own, (inputs,)), randomness="different")
    loss_of_each = _stacked_loss(shared)
    ones = torch.ones_like(lr)

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        losses = loss_of_each(forward((weights, buffers), inputs), targets)
        gradients = torch.autograd.grad(losses, [weights[name] for name in names], ones.to(losses.dtype))
        update(torch.cat([_as_stored(gradient).flatten() for gradient in gradients]))
        return losses.detach()

    @torch.no_grad()
    def finish() -> None:
        for index, model in enumerate(models):
            for name, own in itertools.chain(model.named_parameters(), model.named_buffers()):
                own.copy_((weights | buffers)[name][index])

    return Trainer(_each_step(step, shared), [member.seed for member in members], finish=finish)


def _as_stored(stack: Tensor) -> Tensor:
    """A stack of matrices is stored transposed, as its gradient arrives, which saves a copy of it in every step."""
    return stack.mT if stack.dim() == 3 else stack


def _stacked_loss(shared: SharedTraining) -> Callable[[Any, Tensor], Tensor]:
    plain_labels = (
        shared.targets.dim() == 1 and not shared.targets.is_floating_point() and bool(shared.targets.min() >= 0)
    )
    if shared.loss is not nn.functional.cross_entropy or not plain_labels:
        return vmap(shared.loss, randomness="different")

    def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:  # under vmap it falls apart into many more kernels
        each = nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="none")
        return each.view_as(labels).mean(1)

    return cross_entropy


def _flat_optimizer(weights: Tensor, lr: Tensor, shared: SharedTraining) -> Callable[[Tensor], None]:
    """torch's SGD and Adam, with a learning rate for each element, which those do not take."""
    mean = torch.zeros_like(weights)
    square = torch.zeros_like(weights) if shared.optimizer == "adam" else None
    # Each beta to the power of the step, on the device so that a graph advances them.
    powers = [torch.ones((), dtype=torch.float64, device=weights.device) for _ in BETAS]

    def update(gradient: Tensor) -> None:
        if shared.weight_decay:
            gradient.add_(weights, alpha=shared.weight_decay)
        if square is None:
            direction = torch.add(gradient, mean, alpha=shared.momentum, out=mean) if shared.momentum else gradient
            weights.addcmul_(direction, lr, value=-1)
            return
        first, second = (1 - power.mul_(beta) for power, beta in zip(powers, BETAS, strict=True))
        mean.lerp_(gradient, 1 - BETAS[0])
        square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        spread = (square / second).sqrt_().add_(EPSILON).mul_(first)
        weights.addcdiv_(mean * lr, spread, value=-1)

    return update


def _each_step(step: Callable[[Tensor, Tensor], Tensor], shared: SharedTraining) -> Callable[[Tensor], Tensor]:
    return lambda indices: torch.stack([step(shared.inputs[each], shared.targets[each]) for each in indices])


def on_own_stream(trainer: Trainer) -> Trainer:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return replace(trainer, stream=stream)


def graphed(trainer: Trainer) -> Trainer:
    """The trainer as a CUDA graph. Graphs that run side by side must each be captured on a stream of their own."""
    trainer = on_own_stream(trainer)
    graph = torch.cuda.CUDAGraph()
    slots: list[Tensor] = []  # the graph's input and output

    def train(indices: Tensor) -> Tensor:
        if slots and indices.shape == slots[0].shape:
            slots[0].copy_(indices)
            graph.replay()
            return slots[1].clone()
        losses = trainer.train(indices)  # real steps, which also set up what a capture could not
        if not slots:
            slots.append(indices.clone())
            with torch.cuda.graph(graph, stream=trainer.stream):
                slots.append(trainer.train(slots[0]))
        return losses

    return replace(trainer, train=train)


def advancing(trainer: Trainer, shared: SharedTraining, at_once: int) -> Callable[[int], Tensor]:
    """Returns a function that takes the trainer's next steps, `at_once` of them or, the last time, fewer."""

    def index_blocks() -> Iterator[Tensor]:
        steps = STEPS_PER_UPLOAD // at_once * at_once or at_once
        for orders in zip(
            *(shuffled(len(shared.inputs), steps * shared.batch, seed) for seed in trainer.seeds), strict=True
        ):
            block = torch.stack([order.view(steps, shared.batch) for order in orders], dim=1)
            yield from block.to(shared.inputs.device).split(at_once)

    blocks = index_blocks()

    def advance(steps: int) -> Tensor:
        with torch.cuda.stream(trainer.stream) if trainer.stream else nullcontext():
            return trainer.train(next(blocks)[:steps])

    return advance


def join(trainers: list[Trainer]) -> None:
    """Make the current stream wait for the trainers' streams."""
    for trainer in trainers:
        if trainer.stream:
            torch.cuda.current_stream().wait_stream(trainer.stream)


METHODS: dict[
    str, Callable[[list[SeededModel], SharedTraining], list[Trainer]]
] = {  # for small models, the fastest comes first
    "vmap in a graph": lambda members, shared: [graphed(stacked(members, shared))],
    "graphs on streams": lambda members, shared: [graphed(separate(each, shared, capturable=True)) for each in members],
    "vmap": lambda members, shared: [stacked(members, shared)],
    "in turn": lambda members, shared: [separate(each, shared) for each in members],
}


def seeded(build: Callable[[], nn.Module], seed: int, device: torch.device) -> nn.Module:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    return for_training(build().to(device))
