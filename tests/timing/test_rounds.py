"""The timed loop and the rounds, tested by what they count."""

import itertools
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

from scalelab import workload
from scalelab.errors import BadInput, RunFailed
from scalelab.results.format import Gpu
from scalelab.strategies.job import Worker
from scalelab.strategies.parallel import ddp, single, threads
from scalelab.timing import timed_loop
from scalelab.timing.machine import describe_machine
from scalelab.timing.rounds import run_rounds
from scalelab.timing.runner import batches, index_batches
from scalelab.timing.setting import Setting
from scalelab.timing.training import _evaluate, _scheduled, noise_scale, train, try_rates, with_test_set
from tests import helpers

CPU = Worker(torch.device("cpu"))
MLP = Setting("mlp", workload("mlp"), batch=32)
QUICKLY = {"rounds": 2, "block_s": 0.001}


def varied(setting=MLP, **changes):
    return setting.vary(**changes).on(helpers.CPU)


def test_phases_add_up_on_a_scripted_clock(monkeypatch):
    now = [0.0]
    scripted = SimpleNamespace(perf_counter=lambda: now[0], process_time=lambda: now[0] / 2)
    monkeypatch.setattr(timed_loop, "time", scripted)
    monkeypatch.setattr("scalelab.timing.clock.time", scripted)
    clock = timed_loop.Timer([CPU], phases=True)

    def loading():
        while True:
            now[0] += 3
            yield None

    def step(_):
        for phase, seconds in [("sync", 1), ("update", 4), ("sync", 2)]:
            now[0] += seconds
            clock.mark(phase)

    sample = clock.time(step, loading(), 4)
    assert (sample.elapsed_s, sample.cpu_cores) == (40, 0.5)
    assert sample.phases_s == {"load": 3, "sync": 3, "update": 4}
    assert [pct for _, pct in clock.busy_trace()[:10]] == [0] * 3 + [100] * 7


def test_ranks_share_out_each_epoch_without_repeats():
    setting = varied(global_batch=10, workers=2)
    shards = [torch.cat(list(itertools.islice(index_batches(50, setting, rank, 0), 5))) for rank in (0, 1)]
    assert sorted(torch.cat(shards).tolist()) == list(range(50))
    assert len(next(index_batches(7, varied(), 0, 0))) == 32


def test_loader_workers_deliver_the_same_batches():
    inline, loaded = (list(itertools.islice(batches(varied(loader_workers=n), [CPU], 0, 0), 3)) for n in (0, 1))
    torch.testing.assert_close(inline, loaded)


@pytest.mark.parametrize("other", [{"mps": False}, {"link_mbit_s": 100, "workers": 2}])
def test_cudnn_benchmark_is_refused_with_what_needs_other_workers(other):
    with pytest.raises(BadInput, match="cannot be combined"):
        varied(cudnn_benchmark=True, **other)


def test_an_uneven_split_is_refused():
    with pytest.raises(BadInput, match="split evenly"):
        varied(global_batch=32, workers=3)


def test_each_round_has_every_setting_once_in_a_new_order(pool, tmp_path):
    def logging(name):
        def step(_):
            with (tmp_path / "log").open("a") as log:
                log.write(name)
            time.sleep(0.06)  # too long a step for calibration or settling

        return lambda job: step

    experiment = run_rounds([varied(strategy=logging(name)) for name in "abcd"], "", 8, 0.001)
    log = (tmp_path / "log").read_text()
    orders = [log[start : start + 4] for start in range(8, len(log), 4)]
    assert log[:8] == "aabbccdd"  # the warm-up
    assert [sorted(order) for order in orders] == [list("abcd")] * 8
    assert len(set(orders)) > 1
    assert [sample.round for sample in experiment.points[0].samples] == list(range(8))


def test_ddp_listens_on_loopback_only(pool):
    def listening(job):
        addresses = {link.laddr.ip for link in psutil.Process().net_connections("inet")}
        assert addresses and addresses <= {"127.0.0.1", "::1"}, addresses
        return ddp(job)

    setting = varied(strategy=listening, workers=2, processes=True)
    assert len(run_rounds([setting], "", **QUICKLY).points[0].samples) == 2


@pytest.mark.parametrize("kind", ["cores", pytest.param("gpus", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_out_of_memory_marks_one_point_and_spares_the_rest(pool, kind):
    def greedy(job):
        return lambda _: torch.empty(2**55, device=job.workers[0].device)

    settings = [
        MLP.vary(kind=kind, **each).on(describe_machine()) for each in ({}, {"strategy": greedy}, {"skip": "No."})
    ]
    points = run_rounds(settings, "", **QUICKLY).points
    assert [(point.status, len(point.samples)) for point in points] == [("ok", 2), ("out-of-memory", 0), ("skipped", 0)]


@pytest.mark.slow
def test_a_crawling_setting_with_a_budget_is_marked_and_one_without_fails(pool):
    crawling = varied(name="crawler", strategy=lambda job: lambda _: time.sleep(1000))
    points = run_rounds([varied(crawling, budget_s=1), varied()], "", **QUICKLY).points
    assert [point.status for point in points] == ["timeout", "ok"]
    with pytest.raises(RunFailed, match=r"While measuring crawler.*Timed out"):
        run_rounds([crawling], "", timeout_s=5, **QUICKLY)


def training(**changes):
    return varied(**{"target_accuracy": 0.7, "max_steps": 300, "lr": 0.02} | changes)


def test_training_stops_at_the_target_the_limit_or_divergence():
    reached, limited, diverged = (train(s, 0) for s in [training(), training(max_steps=4), training(lr=1e4)])
    assert reached.reached and reached.accuracy >= 0.7 and reached.steps < 300
    assert (limited.reached, limited.steps) == (False, 4)
    assert not diverged.reached and diverged.steps < 30


@pytest.mark.slow
def test_ddp_at_a_fixed_global_batch_takes_the_steps_of_one_worker(pool):
    one, two = run_rounds([training(), training(global_batch=32, workers=2)], "", 2, 0.01).points
    assert [run.steps for run in one.samples] == [run.steps for run in two.samples]


def test_a_setting_that_misses_the_target_gets_no_further_seeds(pool):
    reached, missed = run_rounds([training(), training(max_steps=4)], "", 3, 0.01).points
    assert [run.reached for run in reached.samples] == [True] * 3 and [run.reached for run in missed.samples] == [False]


def test_only_a_hopeless_accuracy_check_is_cut_short():
    labels, seen = torch.arange(1000) // 500, []  # sorted by class, and the model is right on the first class alone
    model = nn.Linear(1, 2)
    model.register_forward_hook(lambda _, inputs, out: seen.append(len(out)) or torch.tensor([1.0, 0]).expand_as(out))
    one = Setting("one", workload("mlp"))
    runner = SimpleNamespace(
        setting=one, job=SimpleNamespace(model=model, loss=nn.functional.cross_entropy, group=None)
    )
    for target, samples in [(0.9, 200), (0.52, 1000), (0, 1000)]:
        seen.clear()
        goal = one.vary(target_accuracy=target) if target else None
        assert _evaluate(runner, (torch.zeros(1000, 1), labels), goal)[0] == 0.5 and sum(seen) == samples


@pytest.mark.slow
def test_without_a_compiler_only_the_compiled_setting_is_skipped(pool):
    def compiled(job):
        from torch._inductor import config

        config.cpp.cxx = ("no-such-compiler",)
        config.force_disable_caches = True
        job.model.compile()
        return single(job)

    points = run_rounds([varied(strategy=compiled), varied()], "", **QUICKLY).points
    assert [point.status for point in points] == ["skipped", "ok"] and "no compiler" in points[0].note


def test_warm_up_climbs_to_the_rate():
    setting = training(lr=0.05, warmup=(0.01, 4))
    runner, rates = _scheduled(setting, 0, None, 0), []
    runner.job.optimizer.register_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    runner.run(6)
    assert rates == pytest.approx([0.01, 0.02, 0.03, 0.04, 0.05, 0.05])


def test_tuning_cuts_short_a_rate_that_cannot_win():
    good, crawling = try_rates(training(), [0.02, 1e-6], [0, 1])
    assert [run.reached for run in good] == [True, True]
    assert [(run.reached, run.steps) for run in crawling] == [(False, sum(run.steps for run in good))]


def test_the_noise_scale_of_a_known_distribution():
    # Each sample's gradient is the sample itself: mean 1 and variance 9 in every direction.
    torch.manual_seed(0)
    data = 1 + 3 * torch.randn(20_000, 200), torch.zeros(20_000)
    assert noise_scale(nn.Linear(200, 1, bias=False), lambda out, _: out.mean(), data) == pytest.approx(9, rel=0.05)


@pytest.mark.parametrize(
    ("gpus", "given", "expected"),
    [
        (0, {}, ("cores", False, "gloo", 32)),
        (0, {"workers": 8}, ("shared-cores", True, "gloo", 256)),
        (1, {"workers": 2}, ("shared-gpu", True, "gloo", 64)),
        (2, {"workers": 2, "global_batch": 8}, ("gpus", True, "nccl", 8)),
        (2, {"workers": 2, "strategy": threads}, ("gpus", False, "nccl", 64)),
        (2, {"workers": 2, "kind": "cores"}, ("cores", True, "gloo", 64)),
    ],
)
def test_kind_processes_and_backend_follow_from_the_strategy_and_the_machine(gpus, given, expected):
    cards = [Gpu(name="card", memory_bytes=1, multiprocessors=1)] * gpus
    found = MLP.vary(**given).on(helpers.CPU.model_copy(update={"gpus": cards}))
    assert (found.kind, found.processes, found.backend, found.global_batch) == expected


def test_a_model_with_dict_inputs_trains_to_a_target():
    class Keyed(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs["x"])

    data = [({"x": row}, int(row[0] > 0)) for row in torch.randn(300, 2, generator=torch.Generator().manual_seed(0))]
    run = train(training(workload=workload(lambda: Keyed(2, 2), data), lr=0.1, noise_scale=True), 0)
    assert run.reached and run.noise_scale > 0


def test_a_sixth_of_ones_own_data_is_held_out():
    split = with_test_set(workload(nn.Linear(1, 2), [(torch.tensor([float(n)]), n % 2) for n in range(60)]))
    train_set, test_set = ({item.item() for item, _ in part} for part in (split.data(), split.test()))
    assert len(test_set) == 10 and train_set == set(range(60)) - test_set


def test_a_cudnn_failure_on_a_partition_skips_only_that_setting(monkeypatch):
    def fail(*_):
        raise RunFailed("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")

    monkeypatch.setattr("scalelab.timing.rounds._Rounds._install", fail)
    monkeypatch.setattr("scalelab.timing.telemetry.gpu_uuids", lambda _: [])
    assert run_rounds([varied().replace(kind="partitions")], "", **QUICKLY).points[0].status == "skipped"
    with pytest.raises(RunFailed, match="CUDNN"):
        run_rounds([varied().replace(kind="gpus")], "", **QUICKLY)


@pytest.mark.gpu
def test_the_first_setting_on_a_gpu_is_not_charged_the_libraries_workspace():
    twins = [MLP.vary(name, kind="gpus").on(describe_machine()) for name in ("first", "second")]
    first, second = (point.facts["peak_bytes"] for point in run_rounds(twins, "", **QUICKLY).points)
    assert first == pytest.approx(second, abs=2**20)
