"""One cause has one cost on a page, and what is said of the GPU's idle time. The samples are made up."""

from types import SimpleNamespace

import pytest

from scalelab.causes import utilisation
from scalelab.causes.facts import Facts
from scalelab.diagnose.diagnosis import Diagnosis
from scalelab.results.format import Experiment, Gpu, LineCost, Point, Sample, Share, Usage, new_result
from tests.helpers import CPU

H100 = CPU.model_copy(update={"gpus": [Gpu(name="NVIDIA H100 80GB HBM3", memory_bytes=8e10, multiprocessors=132)]})


def point(name, step_ms, load_ms=0):
    samples = [
        Sample(round=n, steps=1, elapsed_s=step_ms / 1000 * (1 + n % 2 / 999), phases_s={"load": load_ms / 1000})
        for n in range(6)
    ]
    return Point(
        name=name, workload="", strategy="script", workers=1, worker_kind="gpus", global_batch=8, samples=samples
    )


def line(number, kind, ms, **more):
    return LineCost(stack=[("train.py", number)], kind=kind, samples_s=[ms / 1000] * 3, ranks=[0], **more)


def diagnosed(points, lines=(), usage=None, **facts):
    experiment = Experiment(points=points, lines=list(lines), usage=usage, places={"forward": ("train.py", 2)})
    Facts(surveyed_step_s=1, ranks=1, replicas_per_card=1, **facts).add_to(experiment)
    result = new_result("diagnosis", "custom", {"script": "train.py"}, H100)
    result.experiments["script"] = experiment
    diagnosis = Diagnosis(result)
    answer = diagnosis.as_dict()
    costs = {each["line"]: round(1000 * each["seconds"]) for each in answer["lines"]}
    return diagnosis, answer, costs, {each["id"]: each for each in answer["findings"]}


def test_a_sleep_keeps_its_cost_when_the_rest_was_traced_on_a_busy_machine():
    _, _, costs, _ = diagnosed([point("as is", 100)], [line(1, "other", 60, sleeps=True), line(2, "forward", 76)])
    assert costs == {1: 60, 2: 40}


def test_loading_costs_the_same_in_the_verdict_the_finding_and_the_lines():
    lines = [line(1, "input", 24, part="call"), line(2, "forward", 70), line(3, "input", 6, part="prepare")]
    _, answer, costs, findings = diagnosed([point("as is", 100, 20), point("replayed", 65)], lines)
    assert "35% of that" in answer["answer"] and "35% of a step" in findings["input-bound"]["message"]
    assert costs == {1: 35, 2: 60, 3: 5}


def test_batches_of_known_shapes_that_run_faster_are_not_taken_for_data_loading():
    _, answer, _, findings = diagnosed([point("as is", 400, 4), point("replayed", 300)], uneven=True)
    assert answer["input_share"]["value"] == pytest.approx(0.01, rel=0.01)
    assert findings.keys() == {"new-shapes"} and "24% less" in findings["new-shapes"]["message"]


def test_the_wait_for_launches_is_never_more_than_the_gpus_idle_time(monkeypatch):
    monkeypatch.setattr(utilisation, "utilisation", lambda _: SimpleNamespace(gpu_busy=0.05))
    chain = SimpleNamespace(is_whole=True, remaining={0: 0.11})
    source = SimpleNamespace(beside_training=list)
    breakdown = SimpleNamespace(step_s=0.1, top=SimpleNamespace(workers=8), chain=chain, source=source)
    assert utilisation.launching_s(breakdown) == pytest.approx(0.095)


def test_a_gpu_that_waits_for_launches_gets_its_ceiling_and_its_syncs():
    syncs = [Share(amount=1, place=("train.py", 9))]
    usage = Usage(on_gpu=True, kernels=400, kernels_s=0.004, syncs=syncs, flops={"bfloat16": 989e9}, tokens=1000)
    _, answer, _, findings = diagnosed([point("as is", 10), point("replayed", 10)], usage=usage)
    assert [answer[key] for key in ("gpu_busy", "mfu", "tokens_per_s")] == pytest.approx([0.4, 0.1, 1e5], rel=0.01)
    assert "2.5×" in findings["launch-bound"]["message"] and "train.py:9" in findings["launch-bound"]["message"]


@pytest.mark.parametrize(("replayed_ms", "lines"), [(4.5, []), (10, [line(1, "other", 5.5), line(2, "forward", 4.5)])])
def test_a_gpu_that_waits_for_data_or_for_a_chore_is_not_launch_bound(replayed_ms, lines):
    usage = Usage(on_gpu=True, kernels=400, kernels_s=0.004)
    assert "launch-bound" not in diagnosed([point("as is", 10), point("replayed", replayed_ms)], lines, usage)[3]


@pytest.mark.parametrize(("knob", "said"), [("--workers", "--workers=4"), ("data.workers", "key data.workers to 4")])
def test_advice_names_the_users_own_flag_or_key(knob, said):
    tried = point("loader", 50).model_copy(update={"loader_workers": 4})
    points = [point("as is", 100, 50), point("replayed", 50), tried]
    assert said in diagnosed(points, usage=Usage(knobs={"workers": knob}))[3]["input-bound"]["remedy"]


def test_the_terminal_names_the_budget_that_would_do_beside_other_advice():
    diagnosis, *_ = diagnosed([point("as is", 100, 50), point("replayed", 50)], needed_s=100)
    assert "a budget of 110 seconds" in " ".join(str(diagnosis).split())


def test_a_launch_bound_job_with_micro_batches_is_told_its_two_flags():
    usage = Usage(on_gpu=True, kernels=400, kernels_s=0.004, knobs={"batch": "--bs", "accumulation": "--accum"})
    findings = diagnosed([point("as is", 10), point("replayed", 10)], usage=usage, passes_per_step=8)[3]
    assert "raise --bs, and lower --accum" in findings["launch-bound"]["remedy"]


def test_a_remedy_whose_timings_scatter_is_not_said_to_be_useless():
    tried = point("grouped", 100)
    for sample, step_s in zip(tried.samples, [0.04, 0.2] * 3, strict=True):
        sample.elapsed_s = step_s
    padding = diagnosed([point("as is", 90), tried], usage=Usage(padding_share=0.4))[3]["padding"]
    assert "vary too much" in padding["remedy"] and "did not help" not in padding["message"]
