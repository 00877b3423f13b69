"""A faster strategy counts only if it computes the same thing as a plain loop over the same shards."""

import uuid

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import scalelab
from scalelab.strategies.job import trainable
from scalelab.strategies.parallel import dataparallel, ddp, loop, single, threads
from scalelab.timing import remote
from scalelab.timing.runner import SGD, Runner, index_batches
from scalelab.timing.setting import Setting
from scalelab.workloads.recipe import Workload
from tests.helpers import CPU

STEPS, BATCH = 4, 12


def from_notebook(study, names):
    namespace = scalelab.open_study(study)._namespace
    return [namespace[name] for name in names.split()]


graphed_loop, rebuilding_threads, traced_threads, unsynced = from_notebook(
    "threads-processes", "graphed_loop rebuilding_threads traced_threads unsynced"
)
stage_per_worker, stages_in_turn = from_notebook("raft-split", "stage_per_worker stages_in_turn")


def model():
    torch.manual_seed(0)
    frozen = nn.Conv2d(1, 3, 3).requires_grad_(False)
    trained = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(64, 5))
    return nn.Sequential(frozen, trained).double()


def data():
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(60, 1, 8, 8, generator=generator).double(), torch.arange(60) % 5)


def plain_loop(shards, used=None):
    """Each step's gradients and the final weights, by the book. `used` is how many of the shards count."""
    net, (inputs, targets), seen = model(), data().tensors, []
    optimizer = SGD(trainable(net))
    indices = index_batches(60, Setting("x", WORKLOAD, global_batch=BATCH).on(CPU), 0, 0)
    for _ in range(STEPS):
        parts = next(indices).chunk(shards)[:used]
        for part in parts:
            (nn.functional.cross_entropy(net(inputs[part]), targets[part]) / len(parts)).backward()
        seen.append([weight.grad.clone() for weight in trainable(net)])
        optimizer.step()
        optimizer.zero_grad()
    return seen, [weight.detach() for weight in trainable(net)]


def run_in_worker(steps):
    setting, seen = remote._settings[0], []
    runner = Runner(setting, remote._rank(), remote._group(setting))
    weights = trainable(runner.job.model)
    runner.job.optimizer.register_step_pre_hook(lambda *_: seen.append([w.grad.to("cpu", copy=True) for w in weights]))
    phases = runner.run(steps).phases_s
    runner.close()
    return seen, [weight.detach().cpu() for weight in weights], set(phases)


def run(pool, strategy, kind, workers, steps=STEPS, **options):
    given = {"global_batch": BATCH, "kind": kind, "workers": workers, "loader_workers": 0}
    setting = Setting("x", WORKLOAD, strategy, **given, **options).on(CPU)
    ranks = {"processes": setting.process_count, "timeout_s": 200}
    pool.call(remote.install, {0: setting}, setting.process_count, str(pool.folder / uuid.uuid4().hex), **ranks)
    replies = pool.call(run_in_worker, steps, **ranks)
    pool.call(remote.release, **ranks)
    return replies


WORKLOAD = Workload("test", model, data)
ONE_GPU, TWO_GPUS = pytest.mark.gpu, pytest.mark.gpu(n=2)
CASES = [
    *[(strategy, "cores", 1) for strategy in (single, stages_in_turn)],
    *[(strategy, "cores", 3) for strategy in (loop, threads, ddp, rebuilding_threads, traced_threads)],
    *[pytest.param(strategy, "gpus", 1, marks=ONE_GPU) for strategy in (single, stages_in_turn, graphed_loop, ddp)],
    *[pytest.param(strategy, "partitions", 2, marks=ONE_GPU) for strategy in (loop, threads)],
    *[
        pytest.param(strategy, kind, workers, marks=mark)
        for kind, workers, mark in [("shared-gpu", 3, ONE_GPU), ("gpus", 2, TWO_GPUS)]
        for strategy in (loop, threads, dataparallel, ddp, rebuilding_threads, graphed_loop)
    ],
]
TWO_WORKERS = ["cores", pytest.param("partitions", marks=ONE_GPU), pytest.param("gpus", marks=TWO_GPUS)]


@pytest.mark.parametrize(("strategy", "kind", "workers"), CASES)
def test_gradients_and_weights_are_those_of_a_plain_loop(pool, strategy, kind, workers):
    for gradients, weights, _ in run(pool, strategy, kind, workers):
        torch.testing.assert_close((gradients, weights), plain_loop(workers))


def test_batchnorm_makes_a_split_batch_differ_from_a_whole_one():
    assert not torch.allclose(plain_loop(1)[1][0], plain_loop(3)[1][0], atol=1e-5)


@pytest.mark.parametrize("kind", TWO_WORKERS)
def test_a_stage_per_worker_trains_the_same_one_batch_later(pool, kind):
    [(gradients, weights, _)] = run(pool, stage_per_worker, kind, 2, STEPS + 1)
    torch.testing.assert_close((gradients, weights), plain_loop(1))


@pytest.mark.parametrize("kind", TWO_WORKERS)
def test_the_unsynced_control_exchanges_nothing(pool, kind):
    [(gradients, weights, _)] = run(pool, unsynced, kind, 2)
    torch.testing.assert_close((gradients, weights), plain_loop(2, used=1))


@pytest.mark.parametrize("kind", ["cores", pytest.param("shared-gpu", marks=ONE_GPU)])
@pytest.mark.parametrize("strategy", [loop, threads, ddp])
def test_every_phase_is_marked(pool, strategy, kind):
    assert run(pool, strategy, kind, 2)[0][2] == {"load", "copy", "forward", "backward", "sync", "update"}


@pytest.mark.parametrize("options", [{}, {"no_sync": True}, {"bucket_mb": 1e-4}, {"half": True}])
def test_accumulation_computes_a_plain_loop_over_its_micro_batches(pool, options):
    tolerance = {"atol": 2e-3, "rtol": 0} if "half" in options else {}
    torch.testing.assert_close(
        run(pool, ddp, "cores", 2, micro_batches=2, **options)[0][:2], plain_loop(4), **tolerance
    )


def test_one_worker_accumulates_the_same(pool):
    torch.testing.assert_close(run(pool, single, "cores", 1, micro_batches=4)[0][:2], plain_loop(4))


def test_a_strategy_that_marks_no_phase_is_not_taken_for_loading(pool):
    assert run(pool, lambda job: lambda batch: None, "cores", 1)[0][2] == {"load", "step"}
