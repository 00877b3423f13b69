"""Statistics, curves and wording, on made-up samples."""

import random

import pytest

from scalelab.results.curves import fit_critical_batch, knee
from scalelab.results.findings import other_load
from scalelab.results.format import Experiment, Point, Sample
from scalelab.results.stats import Estimate, NotMeasured, ratio
from scalelab.results.words import interval, rounded, versus
from tests.helpers import CPU


def point(batch, step_s):
    samples = [Sample(round=n, steps=1, elapsed_s=step_s * noise) for n, noise in enumerate([0.99, 1, 1.01])]
    return Point(name="", workload="", strategy="", workers=1, worker_kind="cores", global_batch=batch, samples=samples)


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
    assert versus("a", "b", Estimate(1.5, 1.1, 2)) == "a ran 1.5× faster than b"
    assert versus("a", "b", Estimate(0.5, 0.4, 0.625), headline=True) == "a ran 2.0× slower than b (1.6 to 2.5)"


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


@pytest.mark.parametrize(("workers", "others", "busy"), [(4, 0.3, False), (4, 0.5, True), (1, 2, False), (1, 3, True)])
def test_a_study_and_a_diagnosis_agree_on_a_busy_machine(workers, others, busy):
    study = Experiment(points=[point(8, 1).model_copy(update={"workers": workers})], other_cpu_cores=others)
    diagnosis = Experiment(points=[], other_cpu_cores=others, facts={"allowed_cores": 4, "wanted_cores": workers})
    assert bool(other_load(study, CPU)) == bool(other_load(diagnosis, CPU)) == busy


@pytest.mark.parametrize("unit", ["", "×", "%"])
def test_a_printed_value_lies_within_its_printed_interval(unit):
    generator = random.Random(0)
    for _ in range(3000):
        value = 10 ** generator.uniform(-2, 4)
        down, up = (1 + 10 ** generator.uniform(-4, 0.5) for _ in range(2))
        printed, low, high = (
            float(each.replace(",", "")) for each in rounded(Estimate(value, value / down, value * up), unit)
        )
        assert low <= printed <= high
