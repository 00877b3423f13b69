"""Cost by line. The tracer runs on a clock that only the traced code advances, so every figure is exact."""

import gc
import statistics
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from scalelab.harness import shown, tracing
from scalelab.harness.inside import rank_info, source, tracer
from scalelab.harness.inside.tensors import is_batch
from scalelab.harness.inside.tracer import Tracer, sequence_number
from scalelab.results.format import Experiment, Usage
from scalelab.timing import clock

TEXT = Path(__file__).read_text().splitlines()


@pytest.fixture
def now(monkeypatch):
    times = SimpleNamespace(host=0.0, device=0.0, asleep=0.0)
    clocks = SimpleNamespace(perf_counter=lambda: times.host, thread_time=lambda: times.host - times.asleep)
    for module in (clock, tracer):
        monkeypatch.setattr(module, "time", clocks)
    return times


def test_a_line_whose_thread_hardly_runs_is_known_to_sleep(now):
    def step():
        now.host, now.asleep = 0.06, 0.06  # sleeps
        now.host = 0.1  # computes

    running = tracer.Tracer(None, compiles=False)
    running.start()
    step()
    running.end_pass()
    running.stop()
    assert [cost[2::2] for cost in running.report(set()).costs if cost[2]] == [(0.06, 0.06), (pytest.approx(0.04), 0)]


def traced(step, stream=None):
    """Seconds by the comments on the lines of each stack, and by kind."""
    running = tracer.Tracer(stream, compiles=False)
    running.start()
    try:
        step()
        running.end_pass()
    finally:
        running.stop()
    if isinstance(stream, torch.cuda.Stream):
        torch.cuda.synchronize()
    found = Counter()
    for _, (stack, kind, _), seconds, *_ in running.report(set()).costs:
        marks = [TEXT[line - 1].partition("  # ")[2] for file, line in stack if file == __file__]
        found[" > ".join(filter(None, marks)), kind] += seconds
    return {key: seconds for key, seconds in found.items() if seconds}


def test_each_line_gets_its_own_time_and_kind(now):
    def spend(seconds):
        now.host += seconds

    class Net(nn.Module):
        def forward(self, x):
            spend(1)  # inside
            return x * weight

    def chore():
        spend(8)  # helper

    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: spend(4))

    def step():
        y = Net()(torch.ones(3))  # model
        loss = y.sum() * (vars(now).update(host=now.host + 2) or 1)  # loss
        loss.backward()  # backward
        with pytest.raises(ZeroDivisionError):
            sorted([0], key=lambda each: 1 / each)
        chore()  # call

    assert traced(step) == {
        ("model > inside", "forward"): 1,
        ("loss", "forward"): 2,
        ("backward", "backward"): 4,
        ("call > helper", "other"): 8,
    }


def test_on_a_device_the_line_that_launches_pays_and_not_the_one_that_waits(now, monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            self.at = None

        def record(self, _):
            self.at = now.device = max(now.device, now.host)

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(source, "own_file", lambda frame: __file__ * (frame.f_code.co_name == "step"))

    def step():
        now.host, now.device = now.host + 0.001, now.device + 5  # kernel
        now.host = now.device  # item
        now.host += 2  # host

    assert traced(step, stream="a stream") == pytest.approx({("kernel", "other"): 5, ("host", "other"): 2})


@pytest.mark.gpu
def test_on_a_gpu_a_matmul_costs_more_than_the_item_that_waits_for_it():
    x = torch.randn(16384, 16384, device="cuda")
    (x @ x)[0, 0].item()

    def step():
        y = x @ x  # matmul
        y[0, 0].item()  # item

    found = traced(step, torch.cuda.current_stream())
    assert found["matmul", "other"] > found["item", "other"]


def concluded(ranks, untraced_s=1e9, elements=None):
    """Each rank is {(line, kind): [seconds, or (seconds, events), in each step]}."""
    costs = [
        {
            (((("train.py", line),), kind, ""), n): cost if isinstance(cost, tuple) else (cost, 0)
            for (line, kind), steps in rank.items()
            for n, cost in enumerate(steps)
        }
        for rank in ranks
    ]
    count = len(next(iter(ranks[0].values())))
    costs = [{key: np.append(cost, 0) for key, cost in rank.items()} for rank in costs]
    found = tracing.Trace(costs, elements or [[1] * count] * len(ranks))
    once = tracing.conclude(found, list(range(count)), untraced_s)
    return {line.stack[-1][1]: line for line in found.lines}, found.sizes._asdict(), once


def test_waiting_is_charged_to_the_late_ranks_line_and_spread_over_its_period():
    chore = [30 * (n % 10 == 3) for n in range(25)]  # three of them in two and a half periods
    early = {(1, "forward"): [2] * 25, (2, "backward"): [4 + each for each in chore]}
    late = {(1, "forward"): [2] * 25, (2, "backward"): [4] * 25, (3, "other"): chore}
    lines, _, once = concluded([early, late])
    assert {number: statistics.fmean(line.samples_s) for number, line in lines.items()} == {1: 2, 2: 4, 3: 3}
    assert (lines[3].ranks, lines[3].every, lines[3].late_share, once) == ([1], 10, 1, False)
    assert (lines[1].ranks, lines[1].every, lines[1].late_share) == ([0, 1], 1, 0)


def test_a_costly_line_that_ran_once_asks_for_more_steps():
    assert concluded([{(1, "backward"): [1] * 20, (2, "other"): [9 * (n == 5) for n in range(20)]}])[2]


def test_what_tracing_costs_is_taken_from_the_lines_that_it_slowed():
    lines, *_ = concluded([{(1, "backward"): [0.05] * 5, (2, "other"): [(0.11, 100_000)] * 5}], untraced_s=0.06)
    assert [statistics.fmean(lines[n].samples_s) for n in (1, 2)] == pytest.approx([0.05, 0.01])


def test_the_late_rank_is_matched_with_the_larger_batch():
    sizes = [[10, 40, 10, 40, 40, 10], [40, 10, 10, 10, 10, 40]]
    longest = list(map(max, *sizes))
    ranks = [{(1, "forward"): own, (2, "backward"): [3 * a - b for a, b in zip(longest, own)]} for own in sizes]  # noqa: B905
    assert concluded(ranks, elements=sizes)[1] == {"uneven_steps": 5, "larger_was_late": 5, "size_ratio": 4}
    assert concluded(ranks, elements=sizes[::-1])[1]["larger_was_late"] == 0


def test_the_lines_that_make_a_batch(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "def other():\n    x = 1\n"
        "for step in steps:\n    at = draw(step)\n    x, y = cut(\n        at)\n"
        "    loss = model(x)\n    note = log(loss)\n"
    )
    assert source.argument_names((str(script), 7)) == {"x"}
    assert {line for _, line in source.lines_behind((str(script), 7), {"x"})} == {3, 4, 5, 6}


def test_looking_for_the_batch_copies_no_data_set():
    huge = np.broadcast_to(np.float32(0), (8, 2**40))
    assert is_batch({"x": huge}, 8) and not is_batch(SimpleNamespace(data=huge), 8) and not is_batch(huge, 4)
    assert not is_batch(np.zeros(8, ">f4"), 8) and not is_batch(torch.ones(8, requires_grad=True), 8)


def test_a_function_that_is_watched_can_still_be_pickled_and_called_at_exit():
    program = (
        "import atexit, gc, pickle; from scalelab.harness.inside.waste import WasteWatch as W; W().attach(); "
        "assert pickle.loads(pickle.dumps(gc.collect)) is gc.collect; atexit.register(gc.collect)"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0 and "Error" not in ended.stderr


def test_a_linked_home_is_not_spelled_out(tmp_path, monkeypatch):
    (tmp_path / "nfs" / "ann").mkdir(parents=True)
    (tmp_path / "home").symlink_to(tmp_path / "nfs" / "ann")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    experiment = Experiment(points=[])
    shown.add_source(experiment, [], {"loader": (str(tmp_path / "home" / "t.py"), 1)}, Usage())
    assert experiment.places == {"loader": ("~/t.py", 1)}


def test_nccl_takes_settings_from_its_file_unless_the_environment_has_them(tmp_path, monkeypatch):
    (file := tmp_path / "nccl.conf").write_text("# NCCL_NET=Socket\nNCCL_IB_DISABLE=1\nNCCL_P2P_DISABLE=1\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(file))
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    found = rank_info.nccl_settings()
    assert (found["NCCL_IB_DISABLE"], found["NCCL_P2P_DISABLE"]) == (("1", "nccl.conf"), ("0", ""))
    assert "NCCL_NET" not in found


def test_a_line_that_runs_again_leaves_the_garbage_collector_one_object_a_mark():
    tracer = Tracer(None, compiles=False)
    tracer._recorded = sequence_number()
    gc.disable()
    try:
        before = len(gc.get_objects())
        for _ in range(1000):
            tracer._mark()
        added = len(gc.get_objects()) - before
    finally:
        gc.enable()
    assert len(tracer.clock.marks) == 1000 and added < 1100
