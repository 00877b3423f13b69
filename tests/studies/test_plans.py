"""batch-lr's plans, on a result whose right answers can be worked out by hand."""

import pytest

import scalelab
from scalelab.results.format import Experiment, Point, Sample, save_result
from scalelab.results.points import select
from scalelab.studies.batch_lr import FOUR, ONE, YOURS, best_plan
from scalelab.studies.verdicts import verdict
from tests.helpers import reference, slow_down

STEPS = {16: 1000, 64: 300, 256: 120, 1024: 100}


def point(name, batch, step_s, steps=None, workers=1, kind="gpus", **tags):
    samples = [
        Sample(round=n, steps=steps or 1, elapsed_s=(steps or 1) * step_s, reached=steps and True) for n in range(4)
    ]
    fields = {"workload": "cnn", "strategy": "single", "workers": workers, "worker_kind": kind, "global_batch": batch}
    return Point(name=name, tags=tags, samples=samples, **fields)


def result_with(pcie_s=0.005):
    """A worker's step takes 10 ms, and 1 ms for every 8 samples. NVLink adds nothing."""
    result = reference("batch-lr")
    steps = []
    for batch in STEPS:
        steps.append(point(ONE, batch, 0.01 + batch / 8000))
        steps.append(point(FOUR, batch, 0.01 + batch / 32000 + pcie_s, None, 4, "rehearsed", link="pcie3"))
        steps.append(point(YOURS, batch, 0.01 + batch / 64000, None, 8, "rehearsed", link="nvlink-h100"))
    rules = [point("tuned", batch, 1, count, lr=batch / 1000) for batch, count in STEPS.items()]
    result.experiments |= {"rules": Experiment(points=rules), "plans": Experiment(points=steps)}
    return result


def test_time_is_the_trained_steps_times_the_rehearsed_step():
    plans = [best_plan(result_with(), name) for name in (ONE, FOUR, YOURS)]
    assert [plan.run.global_batch for plan in plans] == [256] * 3
    assert [plan.time.value for plan in plans] == pytest.approx([120 * 0.042, 120 * 0.023, 120 * 0.014])


def test_a_batch_that_did_not_fit_is_not_advised():
    for each in select((result := result_with()).experiments["plans"], YOURS, global_batch=256):
        each.status, each.samples = "out-of-memory", []
    assert best_plan(result, YOURS).run.global_batch == 1024


def test_the_answer_follows_the_rehearsed_link():
    lead, split, one, four, yours, stand_in, *_ = verdict(result_with())[0].split(". ")
    assert lead.startswith("Splitting a small batch") and "fill one GPU" in lead
    assert split.startswith("4 GPUs over pcie3 that split a batch of 16 ran 1.3× slower than one")
    assert one.endswith("soonest with a batch of 256 and a learning rate of 0.256")
    assert "4 GPUs over pcie3 ran 1.8" in four and "8 GPUs over nvlink-h100 ran 3.0" in yours
    assert stand_in.startswith("Those workers were rehearsed: one GPU ran")
    assert "a batch of 1,024 and a learning rate of 1.024), 4 GPUs over pcie3 ran 4.8" in verdict(result_with(0.2))[0]


def test_the_table_has_each_ones_best(tmp_path, capsys):
    slow_down(select((result := result_with()).experiments["plans"], YOURS), 2)
    save_result(result, tmp_path / "batch-lr.json")
    scalelab.open_study("batch-lr", {"stored": tmp_path}).run("plans")
    assert "8 GPUs over nvlink-h100, 1.5×, a batch of 256 and a learning rate of 0.256" in capsys.readouterr().out


def test_a_warmed_up_rate_is_advised_with_its_warm_up():
    (result := result_with()).experiments["rules"].points.append(point("linear with warm-up", 1024, 1, 20, lr=2.0))
    assert "a batch of 1,024 and a learning rate of 2 after 30 steps of warm-up" in verdict(result)[0]


def test_a_target_loss_and_cores_are_named():
    result = result_with()
    result.experiments["tuning"].facts = {"target_loss": 2.5}
    result.machine = result.machine.model_copy(update={"gpus": []})
    assert "to a loss of 2.5" in verdict(result)[0] and "one CPU core, which stood in for a GPU" in verdict(result)[0]
