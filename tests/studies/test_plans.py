"""batch-lr's table, on a result whose right answers can be worked out by hand."""

import pytest

import scalelab
from scalelab.results.format import Experiment, Point, Sample, save_result
from scalelab.results.points import select
from scalelab.studies import plans, probes
from scalelab.studies.verdicts import verdict
from tests.helpers import reference, slow_down

STEPS = {16: 1000, 64: 300, 256: 120, 1024: 100}


def point(name, batch, step_s, steps=None, workers=1, kind="gpus", **tags):
    samples = [
        Sample(round=n, steps=steps or 1, elapsed_s=(steps or 1) * step_s, reached=steps and True) for n in range(4)
    ]
    fields = {"workload": "cnn", "strategy": "single", "workers": workers, "worker_kind": kind, "global_batch": batch}
    return Point(name=name, tags=tags, samples=samples, **fields)


def result_with(grad_bytes=5e6, kind="gpus", checked_s=None):
    """One worker's step takes 10 ms, and 1 ms for every 8 samples."""
    result = reference("batch-lr")
    sweep = [point("one worker", batch, 0.01 + batch / 8000) for batch in (8, 128, 1024)]
    rules = [point("tuned", batch, 1, steps, lr=batch / 1000) for batch, steps in STEPS.items()]
    exchange = [point("all-reduce", 2, 0.002, workers=2, kind=kind)]
    result.experiments |= {
        "throughput": Experiment(points=sweep),
        "rules": Experiment(points=rules),
        "exchange": Experiment(points=exchange, facts={"grad_bytes": grad_bytes}),
    }
    if checked_s:
        runs = [point("best plan", 256, step_s, 120, workers, lr=0.256) for workers, step_s in enumerate(checked_s, 1)]
        result.experiments["check"] = Experiment(points=runs)
    return result


def test_time_is_steps_times_a_workers_step_and_the_exchange():
    one, two = (plans.best(result_with(), workers, plans.OWN) for workers in (1, 2))
    assert (one.run.global_batch, one.typical_s) == (256, pytest.approx(120 * 0.042))
    assert (two.run.global_batch, two.typical_s) == (256, pytest.approx(120 * (0.026 + 0.002)))
    wire_s = 2 * 3 / 4 * 5e6 * 8 / 1e9 * 1514 / 1448
    assert plans.best(result_with(), 4, plans.SLOW).typical_s == pytest.approx(120 * (0.018 + wire_s + 2 * 0.002))


def test_a_share_below_the_measured_batches_is_not_guessed():
    slow_down(select((result := result_with()).experiments["throughput"], global_batch=1024), 1000)
    result.experiments["rules"].points[0].samples = point("", 16, 1, 2).samples
    assert [plans.best(result, count, plans.FAST).run.global_batch for count in (2, 4)] == [16, 256]


def test_the_advice_follows_the_link_and_the_gradients():
    said = verdict(result_with(kind="shared-gpu"))[0]
    assert said.startswith(
        "On 1 Gbit/s Ethernet, more workers have no clear modelled gain, so use 1 GPU, a global batch of 256 and a "
        "learning rate of 0.256, with no warm-up. On NVLink, use 8 GPUs, a global batch of 256"
    )
    assert "The modelled gain over one is 3.0×" in said and "replicas" not in said
    said = verdict(result_with(grad_bytes=7e5, kind="shared-gpu"))[0]
    assert said.startswith("On 1 Gbit/s Ethernet, use 4 GPUs") and "and more stop paying" in said


@pytest.mark.parametrize(
    ("checked_s", "lead", "outcome"), [((0.04, 0.02), "2 GPUs", "2.0× faster"), ((0.04, 0.08), "1 GPU", "2.0× slower")]
)
def test_measured_rows_lead_and_outrank_the_model(checked_s, lead, outcome):
    first, second, *_ = verdict(result_with(checked_s=checked_s))[0].split(". ")
    assert first.startswith(f"On this machine, use {lead}, a global batch of 256") and outcome in second


def test_the_table_shows_every_count_and_the_models_error(tmp_path, capsys):
    save_result(result_with(checked_s=(0.042, 0.035)), tmp_path / "batch-lr.json")
    scalelab.open_study("batch-lr", {"stored": tmp_path}).run("check")
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for link in plans.LINKS:
        assert [row.removeprefix(link).split()[0] for row in rows if row.startswith(link)] == ["1", "2", "4", "8"]
    assert "this machine's link 2 256 0.256 0 1.5× -20%" in rows


def test_a_warmed_up_rate_is_advised_and_run_with_its_warm_up(tmp_path):
    (result := result_with()).experiments["rules"].points.append(point("linear with warm-up", 1024, 1, 20, lr=2.0))
    assert "a global batch of 1,024 and a learning rate of 2, after 30 steps of warm-up" in verdict(result)[0]
    save_result(result, tmp_path / "batch-lr.json")
    study = scalelab.open_study("batch-lr", {"stored": tmp_path})
    assert probes.best_plan(study, 2) == {"global_batch": 1024, "lr": 2.0, "warmup": (0.016, 30)}


def test_replicas_that_share_a_card_check_nothing(tmp_path):
    save_result(result_with(kind="shared-gpu"), tmp_path / "batch-lr.json")
    assert "add no compute" in probes.best_plan(scalelab.open_study("batch-lr", {"stored": tmp_path}), 2)["skip"]


def test_step_times_of_another_model_are_not_used():
    for each in (result := result_with()).experiments["throughput"].points:
        each.workload = "resnet18"
    assert verdict(result)[0].startswith("On one worker, use") and "modelled" not in verdict(result)[0]


def test_a_gain_that_is_modelled_from_cores_is_not_promised_for_gpus():
    result = result_with()
    assert "not for GPUs" not in verdict(result)[0]
    result.machine = result.machine.model_copy(update={"gpus": []})
    assert "workers like these CPU cores, and not for GPUs" in verdict(result)[0]
