"""Statistics and wording, on made-up samples and on the stored GPU run."""

import random
import subprocess
import sys

import pytest
from scalelab.analysis import batch_lr, interconnect, raft_split
from scalelab.analysis.verdict import verdict
from scalelab.studies.catalog import QUESTIONS, module_of

from scalelab.results import link, paths
from scalelab.results.curves import fit_critical_batch, knee
from scalelab.results.format import Point, Sample, load_result
from scalelab.results.points import pick, select
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import interval, versus


def reference(study):
    return load_result(paths.REFERENCE / f"{study}.json")


def point(batch, step_s):
    samples = [Sample(round=n, steps=1, elapsed_s=step_s * noise) for n, noise in enumerate([0.99, 1, 1.01])]
    return Point(name="", workload="", strategy="", workers=1, worker_kind="cores", global_batch=batch, samples=samples)


def slow_down(points, factor):
    for each in points:
        for sample in each.samples:
            sample.elapsed_s *= factor


def outcomes(result):
    return [claim.outcome for claim in verdict(result).claims]


def test_a_ratio_is_a_t_interval_over_paired_logs():
    found = ratio({0: 10, 1: 200, 2: 4000, 3: 7}, {0: 10, 1: 100, 2: 1000})
    margin = 2 ** (4.302653 / 3**0.5)  # the logs to base 2 are 0, 1 and 2
    assert (found.value, found.low, found.high) == pytest.approx((2, 2 / margin, 2 * margin))
    with pytest.raises(NotMeasured):
        ratio({0: 1}, {0: 2})


def test_intervals_cover_95_percent_at_three_rounds_under_drift():
    generator, covered = random.Random(0), 0
    for _ in range(3000):
        drift = [generator.uniform(50, 75) for _ in range(3)]
        a, b = ({n: each * generator.lognormvariate(0, 0.1) for n, each in enumerate(drift)} for _ in "ab")
        covered += ratio(a, b).side_of(1) == 0
    assert 0.935 < covered / 3000 < 0.965


@pytest.mark.parametrize(
    ("values", "unit", "text"),
    [
        ((1.8312, 1.7044, 1.9611), "×", "1.83× (1.70 to 1.96)"),
        ((1.0121, 1.0023, 1.0221), "×", "1.012× (1.002 to 1.022)"),
        ((187.3, 158.8, 221.2), "", "190 (160 to 220)"),
        ((0.3812, 0.3301, 0.4344), " s", "0.38 s (0.33 to 0.43)"),
        ((30.4, 26.1, 34.8), "%", "30% (26 to 35)"),
        ((106.2, 99.8, 113.1), "×", "106× (100 to 113)"),
        ((0, 0, 0), "%", "0%"),
        ((1.0191, 1.0003, 1.0391), "×", "1.0191× (1.0003 to 1.0391)"),
    ],
)
def test_digits_follow_the_noise(values, unit, text):
    assert interval(Estimate(*values), unit) == text


def test_no_difference_is_claimed_while_the_interval_holds_one():
    assert versus("a", "b", Estimate(1.5, 0.99, 2.2)).startswith("we cannot tell a from b")
    assert versus("a", "b", Estimate(1.5, 1.1, 2)).startswith("a ran faster")
    assert versus("a", "b", Estimate(0.5, 0.4, 0.6)).startswith("a ran slower")


@pytest.mark.parametrize(
    ("step_s", "where"),
    [(lambda n: max(24, n), "within"), (lambda n: 24 + n, "within"), (lambda n: n, "below"), (lambda n: 24, "above")],
)
def test_the_knee(step_s, where):
    found = knee([point(2**power, step_s(2**power)) for power in range(10)])
    assert found.where == where
    assert where != "within" or found.batch.value == pytest.approx(24, rel=0.05)


def test_the_critical_batch_is_recovered():
    assert fit_critical_batch({n: 50 * (1 + 300 / n) for n in (8, 64, 512, 4096)}) == pytest.approx((300, 50), rel=0.01)


def test_a_setting_with_a_failed_seed_gets_no_average():
    runs = reference("batch-lr").experiments["rules"]
    pick(runs, "fixed").samples[0].reached = False
    with pytest.raises(NotMeasured, match="missed the target in 1 of"):
        batch_lr.steps_by_seed(pick(runs, "fixed"))


def test_the_raft_prediction_ignores_the_splits_own_samples():
    curve = reference("raft-split").experiments["curve"]
    split = select(curve, "two workers")[-1]
    predicted, measured = raft_split.predicted(curve, split), raft_split.measured(curve, split)
    slow_down([split], 2)
    assert raft_split.predicted(curve, split) == predicted
    assert raft_split.measured(curve, split).value == pytest.approx(measured.value / 2)


def test_raft_verdicts_turn_with_the_samples():
    result = reference("raft-split")
    assert outcomes(result) == ["did not hold", "did not hold"]
    slow_down(select(result.experiments["curve"], "two workers"), 3)
    assert outcomes(result) == ["partly held", "not tested"]
    assert "ran slower" in verdict(result).answer and "exhaust" not in verdict(result).answer


def test_a_last_saving_that_loses_is_not_part_of_the_tuned_pipeline():
    runs = reference("raft-split").experiments["savings"]
    slow_down([runs.points[-2]], 0.5)
    assert raft_split.tuned(runs) is runs.points[-2]
    slow_down([runs.points[-2]], 4)
    assert raft_split.tuned(runs) is runs.points[-3]


def test_batch_verdicts_turn_with_the_samples():
    result = reference("batch-lr")
    assert verdict(result).answer.startswith("Do not split")
    slow_down(select(result.experiments["workers"], "one worker"), 10)
    assert verdict(result).answer.startswith("More workers pay here")
    assert outcomes(result)[2] == "held"


def test_gil_verdicts_turn_with_the_samples():
    result = reference("threads-processes")
    assert outcomes(result)[1] == "partly held"
    slow_down(select(result.experiments["causes"], "lone processes"), 20)
    assert outcomes(result)[1] == "did not hold"
    assert "is not the limit" in verdict(result).answer


def test_the_answer_admits_it_when_processes_lose_to_threads():
    result = reference("threads-processes")
    assert "processes ran slower than threads" not in verdict(result).answer
    slow_down(select(result.experiments["op-size"], "ddp"), 10)
    assert "processes ran slower than threads" in verdict(result).answer


def test_latency_and_bandwidth_are_recovered():
    assert link.fit_link({n: 2e-4 + n / 5e9 for n in (1e3, 1e6, 1e9)}) == pytest.approx((2e-4, 1 / 5e9))


def test_the_link_model():
    assert link.bus_bytes(100, workers=4) == 150
    assert link.send_s(1448e3, mbit_s=1514 * 8 / 1000) == pytest.approx(1)
    assert [link.step_s(1, 4, 0.5, hidden_s) for hidden_s in (0, 0.25, 9)] == [3, 2, 1]
    assert 4 * link.send_s(1e7, link.break_even_mbit_s(0.3, 4, 1e7)) == pytest.approx(0.3)


def test_the_link_prediction_ignores_the_limited_runs():
    runs = reference("interconnect").experiments["break-even"]
    predicted = interconnect.predicted_s(runs, 1000), interconnect.predicted_break_even(runs)
    slow_down(select(runs, "limited link"), 10)
    assert (interconnect.predicted_s(runs, 1000), interconnect.predicted_break_even(runs)) == predicted
    with pytest.raises(NotMeasured, match="both sides"):
        interconnect.measured_break_even(runs)


def test_an_emulated_link_is_called_so_in_the_answer():
    result = reference("interconnect")
    assert "emulated" not in verdict(result).answer
    for each in select(result.experiments["break-even"], "limited link"):
        each.tags["emulated"] = "You asked for it."
    assert "an emulated link" in verdict(result).answer
    assert "tests little" in interconnect.break_even(result)[0]


@pytest.mark.parametrize(("slower", "outcome"), [(1.03, "did not hold"), (2, "partly held")])
def test_the_advice_on_threads_needs_a_material_gain(slower, outcome):
    result = reference("interconnect")
    slow_down(select(result.experiments["remedies"], "threads not set"), slower)
    assert outcomes(result)[0] == outcome


def test_sharing_verdicts_turn_with_the_samples():
    result = reference("gpu-sharing")
    assert outcomes(result)[:2] == ["held", "partly held"]
    slow_down(select(result.experiments["many"], "processes", models=10), 10)
    assert outcomes(result)[:2] == ["did not hold", "did not hold"]
    assert "fill the gaps" not in verdict(result).answer


@pytest.mark.parametrize("load", [{"other_cpu_cores": 4.0}, {"other_gpu_pct": 40.0}])
def test_other_programs_raise_a_caution(load):
    result = reference("raft-split")
    assert not verdict(result).cautions
    result.experiments["curve"] = result.experiments["curve"].model_copy(update=load)
    assert "during “curve”" in verdict(result).cautions[0]
    assert verdict(result).findings[0].id == "busy-machine"


@pytest.mark.parametrize("study", QUESTIONS)
@pytest.mark.parametrize("share", [0.2, 0.6, 1])
def test_any_points_may_run_out_of_memory(study, share):
    for seed in range(10):
        result, generator = reference(study), random.Random(seed)
        for each in (each for experiment in result.experiments.values() for each in experiment.points):
            if generator.random() < share:
                each.status, each.samples = "out-of-memory", []
        assert verdict(result).answer
        assert all(write(result) for write in module_of(study, "analysis").SECTIONS.values())
    assert all(panel.png for draw in module_of(study, "report.figures").FIGURES.values() for panel in draw(result))


def test_rendering_imports_no_torch():
    code = (
        "import sys, scalelab, scalelab.cli, scalelab.report.pages\n"
        "for name in scalelab.catalog.QUESTIONS:\n"
        "    scalelab.open_study(name, {'stored': scalelab.paths.REFERENCE / f'{name}.json'}).verdict()\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.DEVNULL).returncode == 0
