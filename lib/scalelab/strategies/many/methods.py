"""Ways to train several models on one device. A trainer is what one stream runs: one model, or a stack of them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from scalelab.errors import BadInput
from scalelab.strategies.job import Job, Step, for_training, trainable
from scalelab.workloads.batches import Batch, as_tensors, shuffled
from scalelab.workloads.images import MAX_TRAIN
from scalelab.workloads.recipe import Workload

STEPS_PER_GRAPH = 8  # a replay costs the host about as long as a small model's step takes the GPU
STEPS_PER_UPLOAD = 256
LR, MOMENTUM = 0.01, 0.9  # of the models that a study times
BETAS, EPSILON = (0.9, 0.999), 1e-8  # Adam's, as in torch


@dataclass(frozen=True)
class Plan:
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
class Member:
    model: nn.Module
    seed: int
    lr: float


@dataclass(frozen=True)
class Trainer:
    train: Callable[[Tensor], Tensor]  # sample indices (steps, models, batch) to losses (steps, models)
    seeds: list[int]
    stream: Any = None
    finish: Callable[[], None] = lambda: None  # leaves the trained weights in the members' own modules


def separate(member: Member, plan: Plan, capturable: bool = False) -> Trainer:
    """An ordinary training loop, with torch's own optimizer."""
    weights, options = trainable(member.model), {"lr": member.lr, "weight_decay": plan.weight_decay}
    optimizer: Any = (
        torch.optim.Adam(weights, capturable=capturable, **options)  # type: ignore[arg-type]
        if plan.optimizer == "adam"
        else torch.optim.SGD(weights, momentum=plan.momentum, **options)  # type: ignore[arg-type]
    )
    optimizer._warned_capturable_if_run_uncaptured = True  # the first steps run outside the graph on purpose

    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = plan.loss(member.model(inputs[0]), targets[0])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()[None]

    return Trainer(_each_step(step, plan), [member.seed])


def stacked(members: list[Member], plan: Plan) -> Trainer:
    """All the models as one, whose every tensor has a model axis. vmap makes each operation serve them all."""
    models = [member.model for member in members]
    template, (weights, buffers) = copy.deepcopy(models[0]), stack_module_state(models)
    names = [name for name, weight in weights.items() if weight.requires_grad]
    if len({weights[name].dtype for name in names}) > 1:
        raise TypeError("its weights have different dtypes")

    # The weights become views of one flat tensor, so that an update is a few kernels however many layers there are.
    stored = [_as_stored(weights[name].detach()) for name in names]
    flat = torch.cat([each.flatten() for each in stored])
    for name, part, like in zip(names, flat.split([each.numel() for each in stored]), stored, strict=True):
        weights[name] = _as_stored(part.view(like.shape)).detach().requires_grad_()
    lr = flat.new_tensor([member.lr for member in members])
    update = _flat_optimizer(flat, torch.cat([lr.repeat_interleave(each[0].numel()) for each in stored]), plan)

    forward = vmap(lambda own, inputs: functional_call(template, own, (inputs,)), randomness="different")
    loss_of_each, ones = _stacked_loss(plan), torch.ones_like(lr)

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

    return Trainer(_each_step(step, plan), [member.seed for member in members], finish=finish)


def _as_stored(stack: Tensor) -> Tensor:
    """A stack of matrices is stored transposed, as its gradient arrives, which saves a copy of it in every step."""
    return stack.mT if stack.dim() == 3 else stack


def _stacked_loss(plan: Plan) -> Callable[[Any, Tensor], Tensor]:
    plain_labels = plan.targets.dim() == 1 and not plan.targets.is_floating_point() and bool(plan.targets.min() >= 0)
    if plan.loss is not nn.functional.cross_entropy or not plain_labels:
        return vmap(plan.loss, randomness="different")

    def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:  # under vmap it falls apart into many more kernels
        each = nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="none")
        return each.view_as(labels).mean(1)

    return cross_entropy


def _flat_optimizer(weights: Tensor, lr: Tensor, plan: Plan) -> Callable[[Tensor], None]:
    """torch's SGD and Adam, with a learning rate for each element, which those do not take."""
    mean, square = torch.zeros_like(weights), torch.zeros_like(weights) if plan.optimizer == "adam" else None
    # Each beta to the power of the step, on the device so that a graph advances them.
    powers = [torch.ones((), dtype=torch.float64, device=weights.device) for _ in BETAS]

    def update(gradient: Tensor) -> None:
        if plan.weight_decay:
            gradient.add_(weights, alpha=plan.weight_decay)
        if square is None:
            direction = torch.add(gradient, mean, alpha=plan.momentum, out=mean) if plan.momentum else gradient
            weights.addcmul_(direction, lr, value=-1)
            return
        first, second = (1 - power.mul_(beta) for power, beta in zip(powers, BETAS, strict=True))
        mean.lerp_(gradient, 1 - BETAS[0])
        square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        spread = (square / second).sqrt_().add_(EPSILON).mul_(first)
        weights.addcdiv_(mean * lr, spread, value=-1)

    return update


def _each_step(step: Callable[[Tensor, Tensor], Tensor], plan: Plan) -> Callable[[Tensor], Tensor]:
    return lambda indices: torch.stack([step(plan.inputs[each], plan.targets[each]) for each in indices])


def on_own_stream(trainer: Trainer) -> Trainer:
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    return replace(trainer, stream=stream)


def graphed(trainer: Trainer) -> Trainer:
    """The trainer as a CUDA graph. Graphs that run side by side must each be captured on a stream of their own."""
    trainer, graph = on_own_stream(trainer), torch.cuda.CUDAGraph()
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


def advancing(trainer: Trainer, plan: Plan, at_once: int) -> Callable[[int], Tensor]:
    """Returns a function that takes the trainer's next steps, `at_once` of them or, the last time, fewer."""

    def index_blocks() -> Iterator[Tensor]:
        steps = STEPS_PER_UPLOAD // at_once * at_once or at_once
        for orders in zip(
            *(shuffled(len(plan.inputs), steps * plan.batch, seed) for seed in trainer.seeds), strict=True
        ):
            block = torch.stack([order.view(steps, plan.batch) for order in orders], dim=1)
            yield from block.to(plan.inputs.device).split(at_once)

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


METHODS: dict[str, Callable[[list[Member], Plan], list[Trainer]]] = {  # for small models, the fastest comes first
    "vmap in a graph": lambda members, plan: [graphed(stacked(members, plan))],
    "graphs on streams": lambda members, plan: [graphed(separate(each, plan, capturable=True)) for each in members],
    "vmap": lambda members, plan: [stacked(members, plan)],
    "in turn": lambda members, plan: [separate(each, plan) for each in members],
}


def seeded(build: Callable[[], nn.Module], seed: int, device: torch.device) -> nn.Module:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    return for_training(build().to(device))


def many_models(
    job: Job, nets: list[Workload], steps: int, model_batch: int, method: str = "in turn", threaded: bool = False
) -> Step:
    """A strategy: one call takes `steps` steps of every model. A worker that is a process takes its own only."""
    device, first = job.workers[0].device, nets[0]
    inputs, targets = job.workers[0].take(as_tensors(first.data(), first.collate, MAX_TRAIN))
    plan = Plan(inputs, targets, model_batch, first.loss or nn.functional.cross_entropy, momentum=MOMENTUM)
    seeds = range(len(nets)) if job.group is None else [dist.get_rank()]
    members = [Member(seeded(nets[seed].model, seed, device), seed, LR) for seed in seeds]
    if method == "streams":
        own = [on_own_stream(trainer) for trainer in METHODS["in turn"](members, plan)]
    else:
        own = METHODS[method](members, plan)
    advances = [advancing(trainer, plan, steps) for trainer in own]
    threads = [job.cleanup.enter_context(ThreadPoolExecutor(1)) for _ in own] if threaded else []

    def step(_: Batch) -> None:
        if threaded:
            for future in [thread.submit(advance, steps) for thread, advance in zip(threads, advances, strict=True)]:
                future.result()
        else:
            for advance in advances:
                advance(steps)
        join(own)

    return step
