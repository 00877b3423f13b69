"""What crosses between cards in a step. Fake tensors stand in for the cards, and two real ones repeat the count."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

from scalelab.results.format import Gpu
from scalelab.strategies.job import Job, Worker
from scalelab.strategies.parallel import loop, single, threads
from scalelab.timing import runner
from scalelab.timing.setting import Setting
from scalelab.workloads.recipe import Workload
from tests.helpers import CPU
from tests.strategies.test_strategies import from_notebook

rebuilding_threads, unsynced = from_notebook("threads-processes", "rebuilding_threads unsynced")
inference, stage_per_worker = from_notebook("raft-split", "inference stage_per_worker")
MACHINE = CPU.model_copy(update={"gpus": [Gpu(name="card", memory_bytes=1, multiprocessors=1)] * 2})
BATCH, FEATURES, HIDDEN, CLASSES = 16, 7, 5, 3
pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
WEIGHTS = HIDDEN * CLASSES + CLASSES  # the trainable ones


class Copies(TorchDispatchMode):
    """Counts the numbers that go from one GPU to another, and notes the GPUs that compute."""

    def __init__(self):
        super().__init__()
        self.moved, self.used = Counter(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **(kwargs or {}))
        if "copy" in func.__name__:
            targets, sources = (made, args[0]) if func.__name__.startswith("_to_copy") else args[:2]
            for source, target in zip(tree_leaves(sources), tree_leaves(targets), strict=True):
                if source.is_cuda and target.is_cuda and source.device != target.device:
                    self.moved[source.device.index, target.device.index] += source.numel()
        elif func.__name__.startswith("addmm"):
            self.used.add(made.device.index)
        return made


def moved(module, device):
    """torch cannot swap fake weights in place."""
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(weight.detach().to(device), weight.requires_grad))
    return module


def give_gradients(node):
    """The autograd engine needs real cards. A backward pass crosses between them only where the forward pass did."""
    if hasattr(node, "variable"):
        node.variable.grad = torch.zeros_like(node.variable)
    for earlier, _ in node.next_functions if node else []:
        give_gradients(earlier)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu(n=2))])
def one_step(request, monkeypatch):
    """Counts the third step of a strategy on two GPUs, as one of its processes sees it."""

    def in_turn(job, work):  # a dispatch mode sees only its own thread
        made = []
        for index, worker in enumerate(job.workers):
            with worker.active():
                made.append(work(index))
        return made

    def model():
        return nn.Sequential(nn.Linear(FEATURES, HIDDEN).requires_grad_(False), nn.Linear(HIDDEN, CLASSES))

    def count(strategy, rank=0, **given):
        data = TensorDataset(torch.zeros(64, FEATURES), torch.zeros(64, dtype=torch.long))
        options = {"workers": 2, "global_batch": BATCH, "data_on_device": True} | given
        setting = Setting("x", Workload("x", model, lambda: data), strategy, **options).on(MACHINE)
        built = runner.Runner(setting, rank)
        built.run(2)
        with Copies() as copies:
            built.run(1)
        built.close()
        return dict(copies.moved), copies.used

    monkeypatch.setattr(Job, "on_threads", in_turn)
    if fake := request.param == "fake":
        monkeypatch.setattr(nn.Module, "to", moved)
        monkeypatch.setattr(torch.Tensor, "backward", lambda loss: give_gradients(loss.grad_fn))
        monkeypatch.setattr(runner, "worker_at", lambda kind, index: Worker(torch.device("cuda", index)))
    with FakeTensorMode(allow_non_fake_inputs=True) if fake else nullcontext():
        yield count


@pytest.mark.parametrize("loader_workers", [None, 0])
@pytest.mark.parametrize("strategy", [loop, threads, rebuilding_threads])
def test_only_gradients_and_weights_cross(one_step, strategy, loader_workers):
    assert one_step(strategy, loader_workers=loader_workers) == ({(1, 0): WEIGHTS, (0, 1): WEIGHTS}, {0, 1})


@pytest.mark.parametrize("strategy", [unsynced, inference])
def test_nothing_crosses_without_an_exchange(one_step, strategy):
    assert one_step(strategy) == ({}, {0, 1})


def test_a_process_keeps_to_its_own_card(one_step):
    assert one_step(single, rank=1, processes=True) == ({}, {1})


def test_only_features_cross_between_stages(one_step):
    assert one_step(stage_per_worker, data_on_device=False, loader_workers=0) == ({(1, 0): BATCH * HIDDEN}, {0, 1})


def test_the_count_sees_a_batch_that_starts_on_the_first_card(one_step):
    def forgetful(job):
        step = unsynced(job)
        return lambda batch: step(tuple(batch))

    assert one_step(forgetful)[0] == {(0, 1): BATCH // 2 * (FEATURES + 1)}
