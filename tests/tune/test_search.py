"""What the search keeps, on a bench that computes its samples in place of running a script."""

import math
import time
from contextlib import nullcontext
from dataclasses import astuple
from types import SimpleNamespace

import pytest

from scalelab.cures import Cure
from scalelab.harness import survey
from scalelab.harness.budget import Budget, OutOfTime
from scalelab.harness.failures import Crashed
from scalelab.harness.messages import Memory, Recorded
from scalelab.harness.training import Training
from scalelab.results.format import Experiment, Point, Sample
from scalelab.tune import numerics, search
from scalelab.tune.stored import INTERIM, NUDGED, PROOF, REDRAWN, gain_in
from scalelab.tune.summary import Summary
from scalelab.tune.versions import Version, _lengthen
from tests.harness.test_samples import LOADER, WATCHED


def record(off=0.0):
    return [Recorded([2 + off, 1.0], [[1 + off]], set(), False, 1, 0, False, False, 0)]


class Bench:
    """A cure adds its name to the command. `step_s` and `off` get the set of those that a version has."""

    def __init__(self, step_s, off, seconds, nudged_off):
        self.step_s, self.off, self.nudged_off, self.budget = (
            step_s,
            off,
            nudged_off,
            Budget(seconds, 1, time.monotonic() + seconds),
        )
        self.stop, self.started, self.start_s, self.has_room_for = lambda *_: None, [], 4, lambda *_: False

        self.budget.within = lambda _: nullcontext()

    def start(self, *versions, **_):
        for version in versions:
            self.record(version)

    def record(self, version):
        self.started.append(version.arguments)
        has = set(version.arguments)
        version.records = record(self.nudged_off(has, version.nudge) if version.nudge else self.off(has))
        version.records = [version.records[0]._replace(calmed=version.calm)]
        version.training = SimpleNamespace(step_s=0.1, load_share=0, waste=[], is_uneven=True, lengths={})
        version.training.launch = SimpleNamespace(has_room_for=lambda _: True)

    def compare(self, versions, *_, proof=False):
        self.budget.deadline -= 10
        kind = {"workload": "", "strategy": "", "workers": 1, "worker_kind": "gpus", "global_batch": 1}
        points = [Point(name=each.name, **kind) for each in versions]
        for turn, (point, each) in enumerate(zip(points, versions, strict=True)):
            seconds = self.step_s(set(each.arguments) | ({"proof"} if proof else set()))
            point.samples = [Sample(round=n, steps=1, elapsed_s=seconds * (1 + (n + turn) % 2 / 999)) for n in range(6)]
        return Experiment(points=points)


@pytest.fixture
def run(monkeypatch):
    def run(
        cures,
        step_s,
        off=lambda _: 0,
        exact=False,
        seconds=1e4,
        nudged_off=lambda *_: 0,
        unsafe=(),
        curves=None,
        **traits,
    ):
        def rule(name):
            return lambda _: ["", "Check this." * (name in unsafe)]

        made = [
            Cure(
                name,
                name,
                lambda _, at=at: 0.01 / (1 + at / 9),
                lambda _, name=name: [name],
                rule(name),
                rounds,
                (),
                **traits,
            )
            for at, (name, rounds) in enumerate(cures.items())
        ]
        monkeypatch.setattr(search, "CURES", made[::-1])
        (bench := Bench(step_s, off, seconds, nudged_off)).start(original := Version("original"))
        bench.original = original
        script = SimpleNamespace(
            original=original.training, now=original.training, on_gpu=True, exact=exact, trainer=""
        )
        vars(script).update(regrouped=[], lacked_memory=False, capacity_bytes=100)
        monkeypatch.setattr(search.ideas, "offered", lambda _: [])
        monkeypatch.setattr(search.curves, "run", lambda *_: curves or {})
        written = []
        (found := search.Search(bench, script, lambda now: written.append(list(now.kept)))).run()
        found.written = written
        return found

    return run


def test_a_change_that_a_later_one_makes_needless_is_dropped(run):
    found = run(
        {"first": "exact", "second": "exact"}, lambda has: 0.5 if "second" in has else 0.9 if "first" in has else 1
    )
    assert list(found.kept) == ["second"] and found.versions.started[1] == ["first"]
    assert found.outcomes["first"].why.startswith("It did not help beside the other changes")
    assert gain_in(found.experiments[PROOF]).value == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("step_s", [lambda _: 1, lambda has: 0.5 if has == {"cure"} else 1], ids=["never", "by luck"])
def test_without_a_gain_that_holds_there_is_no_patch(run, step_s):
    found = run({"cure": "exact"}, step_s)
    assert not found.kept and PROOF not in found.experiments and not found.best.arguments
    assert found.outcomes["cure"].status == "rejected" and "did not help" in found.outcomes["cure"].why


@pytest.mark.parametrize(("original_s", "claim"), [(1, (2.5, 2, 1 / 0.3)), (0.6, (2, 2, 2))], ids=["alone", "with all"])
def test_a_patched_script_that_changes_its_pace_is_claimed_at_its_mean(run, original_s, claim):
    times = {(): 1, ("cure",): 0.5, ("proof",): original_s, ("cure", "proof"): 0.3}
    found = run({"cure": "exact"}, lambda has: times[tuple(sorted(has))])
    found.experiments[PROOF].facts["batch_known"] = 0
    stored = SimpleNamespace(experiments=found.experiments, diagnosis=None, outcomes=[], extra_warmup_s=0)
    stored.machine = SimpleNamespace(cores=2)
    assert astuple(Summary(stored).speedup) == pytest.approx(claim, rel=0.01)


def test_a_proof_outlasts_the_empty_queue_of_loader_workers_that_barely_keep_up():
    def block_steps(keeps_up, most_s):
        ranks = [WATCHED._replace(loader=LOADER._replace(workers=14))]
        training = Training(None, 1, 0.05, ranks, keeps_up={None: keeps_up})
        _lengthen(training, 1, most_s)
        return training.block_steps

    assert [block_steps(False, 6), block_steps(False, 2), block_steps(False, 0), block_steps(True, 6)] == [
        84,
        40,
        20,
        20,
    ]


def faster(has):
    return 0.5 ** len(has - {"proof"})


@pytest.mark.parametrize(
    ("rounds", "off", "exact", "outcome"),
    [
        ("exact", 0, True, "exact"),
        ("exact", 0.01, False, "computes something else"),
        ("measured", 0, False, "exact"),
        ("measured", 0.01, False, "rounding"),
        ("measured", 0.01, True, "computes something else"),
        ("rounding", 0, False, "rounding"),
        ("rounding", 0, True, "lowers the precision"),
        ("rounding", 0.5, False, "computes something else"),
        ("rounding", math.nan, False, "NaN"),
    ],
)
def test_a_faster_cure_must_compute_the_same(run, rounds, off, exact, outcome):
    found = run({"cure": rounds}, faster, lambda has: off if has else 0, exact).outcomes["cure"]
    assert outcome in (found.numerics if found.status == "kept" else found.why)


def test_where_any_rounding_grows_fast_a_rounding_cure_gets_that_much_room(run):
    found = run({"cure": "rounding"}, faster, lambda has: 0.5 if has else 0, nudged_off=lambda *_: 0.4)
    assert list(found.kept) == ["cure"] and found.checks.shown[NUDGED].loss_gap == pytest.approx(0.2)


@pytest.mark.parametrize(("again", "status"), [({5: 0.1}, "kept"), ({}, "rejected")])
def test_a_rounding_cure_is_rejected_only_if_it_differs_in_every_draw_of_its_dropout(run, again, status):
    def nudged_off(has, draw):
        return again.get(draw, 0.9) if has else 0.02 * draw

    found = run({"cure": "rounding"}, faster, lambda has: 0.9 if has else 0, nudged_off=nudged_off, records=True)
    assert found.outcomes["cure"].status == status
    assert (REDRAWN in found.checks.shown) == (status == "kept")


def test_an_exact_cure_gets_no_room_from_a_rounding_one_before_it(run):
    found = run({"half": "rounding", "workers": "exact"}, faster, lambda has: 0.001 * len(has))
    assert list(found.kept) == ["half"] and "computes something else" in found.outcomes["workers"].why


def summary_of(found):
    for each in found.experiments.values():
        each.facts["batch_known"] = 0
    stored = SimpleNamespace(experiments=found.experiments, outcomes=list(found.outcomes.values()), diagnosis=None)
    vars(stored).update(extra_warmup_s=0, machine=SimpleNamespace(cores=2))
    return Summary(stored)


def test_a_cure_that_is_not_shown_safe_is_timed_and_stays_out_of_the_headline(run):
    found = run({"doubtful": "exact", "safe": "exact"}, faster, unsafe=["doubtful"])
    summary = summary_of(found)
    assert found.best.arguments == summary.arguments == ["safe"]
    assert summary.speedup.value == pytest.approx(2, rel=0.01)
    advice = summary.as_advice(*summary.advised)
    assert (advice.id, advice.remedy) == ("doubtful", "Check this. The change: `doubtful`")
    assert advice.step_s_after == pytest.approx(0.5, rel=0.01)


def test_advice_needs_a_gain_and_says_if_it_changed_the_result(run):
    assert run({"cure": "exact"}, lambda _: 1, unsafe=["cure"]).outcomes["cure"].status == "rejected"
    advice = run({"cure": "exact"}, faster, lambda has: len(has), unsafe=["cure"]).outcomes["cure"]
    assert (advice.status, advice.why) == ("advice", "Check this. As it was timed, it did change what is trained.")


def test_a_crash_is_listed_and_the_search_goes_on(run):
    def off(has):
        if "bad" in has:
            raise Crashed("It crashed.\n  | RuntimeError: BCELoss is unsafe to autocast")
        return 0

    found = run({"bad": "rounding", "good": "exact"}, faster, off)
    assert list(found.kept) == ["good"]
    assert found.outcomes["bad"].why == "With it, the script crashed: RuntimeError: BCELoss is unsafe to autocast"


def test_a_short_budget_takes_the_likeliest_and_lists_the_rest(run):
    found = run(dict.fromkeys("abcd", "exact"), faster, seconds=32)
    assert [each.status for each in found.outcomes.values()] == ["kept", "kept", "untried", "untried"]
    assert list(found.kept) == ["a", "b"] and PROOF in found.experiments


def test_an_overflow_that_the_original_has_too_is_no_difference():
    original = [record()[0]._replace(losses=[math.inf, 2], moves=[[0], [1]])]
    assert numerics.gap(original, original) == (0, 0)
    assert numerics.gap(original, [original[0]._replace(losses=[math.inf, 2.2])]).loss == pytest.approx(0.1)


def test_what_is_proven_is_written_after_each_cure_and_stands_if_the_proof_finds_no_time(run, monkeypatch):
    monkeypatch.setattr(search.Search, "_prove", lambda _: None)
    found = run(dict.fromkeys("ab", "exact"), faster)
    assert found.written[:2] == [["a"], ["a", "b"]]
    summary = summary_of(found)
    assert summary.speedup.value == pytest.approx(4, rel=0.01) and found.experiments[PROOF].facts[INTERIM]


def test_a_cure_that_outlasts_its_share_is_given_up_and_the_next_is_tried(run):
    def off(has):
        if "slow" in has:
            raise OutOfTime
        return 0

    found = run({"slow": "exact", "quick": "exact"}, faster, off)
    assert list(found.kept) == ["quick"] and "its share of the budget" in found.outcomes["slow"].why


def test_compiling_goes_behind_a_cure_that_promises_less(run, monkeypatch):
    monkeypatch.setattr(Cure, "compiles", lambda cure, _: cure.id == "compile")
    assert run({"compile": "exact", "cheap": "exact"}, faster).versions.started[1] == ["cheap"]


@pytest.mark.parametrize(("off", "kept"), [(lambda _: 0, ["a", "b"]), (lambda has: "b" in has, ["a"])])
def test_short_of_time_promising_cures_share_a_launch_or_else_go_one_by_one(run, monkeypatch, off, kept):
    monkeypatch.setattr(search, "PROMISING", 0.05)
    found = run(dict.fromkeys("ab", "exact"), faster, off, seconds=27)
    assert found.versions.started[1] == ["a", "b"] and list(found.kept) == kept
    assert summary_of(found).with_whom(found.outcomes["a"]) == " together" * (len(kept) > 1)


def curves_with(offset):
    falling = [5 - step / 100 for step in range(300)]
    shifts = {"original": 0, "patched": offset, "original, seed 2": 0.05, "original, seed 3": -0.03}
    return {name: [loss + shift for loss in falling] for name, shift in shifts.items()}


@pytest.mark.parametrize(("offset", "status"), [(0.1, "kept"), (-1, "kept"), (0.3, "advice")])
def test_a_rounding_cure_whose_loss_falls_behind_the_seeds_spread_is_only_advice(run, offset, status):
    found = run({"workers": "exact", "half": "rounding"}, faster, curves=curves_with(offset))
    assert found.outcomes["half"].status == status and found.outcomes["workers"].status == "kept"
    assert gain_in(found.experiments[PROOF]).value == pytest.approx(4 if status == "kept" else 2, rel=0.01)


@pytest.mark.parametrize(("peak", "read", "status"), [(80, True, "kept"), (90, True, "rejected"), (9, False, "advice")])
def test_a_cure_that_takes_memory_leaves_a_margin_on_the_largest_batch(run, monkeypatch, peak, read, status):
    monkeypatch.setattr(survey, "largest_batch", lambda _: Memory(peak, peak))
    monkeypatch.setattr(survey, "read_lengths", lambda *_: read)
    assert run({"cure": "exact"}, faster, takes_memory=True).outcomes["cure"].status == status


def test_losses_in_other_micro_batches_are_compared_by_step():
    [original] = record()
    halves, wholes = ([original._replace(losses=losses)] for losses in ([1.0, 2.0] * 5, [3.0] * 5))
    assert numerics.gap(halves, wholes).loss == 0 < numerics.gap(halves, [original._replace(losses=[1.5] * 5)]).loss
