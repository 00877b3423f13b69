"""What the shipped studies say, on stored GPU samples."""

import random

import pytest

import scalelab
from scalelab.report import display
from scalelab.results import paths
from scalelab.results.format import load_result, save_result
from scalelab.results.paths import STUDIES
from scalelab.results.points import pick, select, to_target
from scalelab.results.stats import NotMeasured
from scalelab.studies import interconnect, raft_split
from scalelab.studies.verdicts import verdict
from tests.helpers import reference, slow_down


@pytest.fixture
def said(tmp_path, capsys):
    """Runs the cells of a result's notebook over it, or only its verdict. Gives the lines that they say."""

    def run(result, cells=False):
        save_result(result, tmp_path / f"{result.study}.json")
        study = scalelab.open_study(result.study, {"stored": tmp_path})
        capsys.readouterr()
        for name in result.experiments if cells else []:
            study.run(name)
        study.verdict()
        return capsys.readouterr().out.splitlines()

    return run


def outcome(lines, claim):
    [line] = [line for line in lines if claim in line]
    return next(
        each for each in ("Held", "Partly held", "Did not hold", "Cannot tell", "Not tested") if f" {each}. " in line
    )


def answer(result):
    return verdict(result)[0]


def test_a_setting_with_a_failed_seed_gets_no_average():
    (point := pick(reference("batch-lr").experiments["rules"], "fixed", batch=64)).samples[0].reached = False
    with pytest.raises(NotMeasured, match="missed the target in 1 of"):
        to_target(point)


def test_the_raft_prediction_ignores_the_splits_own_samples():
    curve = reference("raft-split").experiments["curve"]
    split = pick(curve, "two workers", most="global_batch")
    predicted, measured = raft_split.predicted(curve, split), raft_split.measured(curve, split)
    slow_down([split], 2)
    assert raft_split.predicted(curve, split) == predicted
    assert raft_split.measured(curve, split).value == pytest.approx(measured.value / 2)


def test_a_split_batch_is_set_against_the_whole_one(said):
    sentence = "With global batch 512, “two workers” ran 1.49× faster than “one worker” (1.46 to 1.51)."
    assert sentence in said(reference("raft-split"), cells=True)


def test_raft_verdicts_turn_with_the_samples(said):
    lines = said(result := reference("raft-split"))
    assert outcome(lines, "should not be faster") == outcome(lines, "must be broken") == "Did not hold"
    assert "use up all the compute" in answer(result)
    slow_down(select(result.experiments["curve"], "two workers"), 3)
    assert outcome(said(result), "should not be faster") == "Held"
    assert answer(result).startswith("At this size, a second worker was not clearly faster")


def test_a_last_saving_that_loses_is_not_part_of_the_tuned_pipeline():
    runs = reference("raft-split").experiments["savings"]
    assert raft_split.tuned(runs).name == "channels last"
    slow_down(select(runs, "channels last"), 2)
    assert raft_split.tuned(runs).name == "CUDA graph"


def test_batch_verdicts_turn_with_the_samples(said):
    result = reference("batch-lr")
    assert answer(result).startswith("Do not split")
    assert outcome(said(result), "more workers beat one") == "Did not hold"
    slow_down(select(result.experiments["workers"], "one worker"), 10)
    assert answer(result).startswith("More workers pay here")
    assert outcome(said(result), "more workers beat one") == "Held"


def test_gil_verdicts_turn_with_the_samples(said):
    result = reference("threads-processes")
    assert outcome(said(result), "The GIL") == "Partly held"
    slow_down(select(result.experiments["causes"], "lone processes"), 20)
    assert outcome(said(result), "The GIL") == "Did not hold" and "is not the limit" in answer(result)


def test_the_answer_admits_it_when_processes_lose_to_threads():
    result = reference("threads-processes")
    assert "slower than threads" not in answer(result)
    slow_down(select(result.experiments["op-size"], "ddp"), 10)
    assert "processes ran 7.3× slower than threads" in answer(result)


def test_the_link_prediction_ignores_the_limited_runs():
    predicted = interconnect.predicted_s(runs := reference("interconnect").experiments["break-even"], 1000)
    slow_down(select(runs, "limited link"), 10)
    assert interconnect.predicted_s(runs, 1000) == predicted
    with pytest.raises(NotMeasured, match="both sides"):
        interconnect.measured_break_even(runs)


def test_an_emulated_link_is_called_so(said):
    result = reference("interconnect")
    assert "emulated" not in answer(result)
    for each in select(result.experiments["break-even"], "limited link"):
        each.tags["emulated"] = "You asked for it."
    assert "an emulated link" in answer(result) and "tests little" in " ".join(said(result, cells=True))


@pytest.mark.parametrize(("slower", "expected"), [(1.03, "Did not hold"), (2, "Held")])
def test_the_advice_on_threads_needs_a_material_gain(said, slower, expected):
    slow_down(select((result := reference("interconnect")).experiments["remedies"], "threads not set"), slower)
    assert outcome(said(result), "OMP_NUM_THREADS") == expected


def test_sharing_verdicts_turn_with_the_samples(said):
    lines = said(result := reference("gpu-sharing"))
    assert [outcome(lines, each) for each in ("Without MPS", "small models.", "either")] == [
        "Held",
        "Held",
        "Did not hold",
    ]
    slow_down(select(result.experiments["many"], "processes", models=10), 10)
    assert [outcome(said(result), each) for each in ("Without MPS", "small models.")] == ["Did not hold"] * 2
    assert "fill the gaps" not in answer(result)


@pytest.mark.parametrize("load", [{"other_cpu_cores": 15.0}, {"other_gpu_pct": 40.0}])
def test_other_programs_raise_a_caution(load):
    result = reference("raft-split")
    assert verdict(result)[1] == []
    result.experiments["curve"] = result.experiments["curve"].model_copy(update=load)
    assert "during “curve”" in verdict(result)[1][0]


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("load", [reference, lambda study: load_result(paths.REFERENCE / f"{study}.json")])
def test_order_and_added_settings_change_no_sentence(said, study, load):
    def sentences(result):
        return {sentence.strip(". ") for line in said(result, cells=True) for sentence in line.split(". ")}

    before = sentences(result := load(study))
    for experiment in result.experiments.values():
        added = [
            each.model_copy(update={"name": f"my {each.name}", "kernels": []}, deep=True) for each in experiment.points
        ]
        slow_down(added, 0.1)
        experiment.points = random.Random(0).sample([*experiment.points, *added], 2 * len(added))
    assert answer(result) == answer(load(study))
    assert len(before) > 12 and before <= sentences(result)


def out_of_memory(study, share, seed):
    result, generator = reference(study), random.Random(seed)
    for each in (each for experiment in result.experiments.values() for each in experiment.points):
        if generator.random() < share:
            each.status, each.samples = "out-of-memory", []
    return result


@pytest.mark.parametrize("study", STUDIES)
def test_without_samples_nothing_is_claimed(said, study):
    lines = said(result := out_of_memory(study, 1, 0), cells=True)
    assert answer(result).startswith("This run cannot answer the question.")
    assert not [line for line in lines if any(word in line for word in ("× faster", "× slower", "Held", "not hold"))]


@pytest.mark.parametrize("study", STUDIES)
def test_points_that_ran_out_of_memory_never_change_a_ratio(said, study):
    def ratios(result):
        lines = said(result, cells=True)
        return {each.strip(". ") for line in lines for each in line.split(". ") if "”" in each and "×" in each}

    whole, kept = ratios(reference(study)), [ratios(out_of_memory(study, 0.3, seed)) for seed in range(3)]
    assert all(each <= whole for each in kept) and any(kept) and any(each < whole for each in kept)


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES)
def test_figures_mark_what_ran_out_of_memory(said, study, monkeypatch):
    texts = []
    monkeypatch.setattr(display, "shell", lambda: True)
    monkeypatch.setattr(display, "show_html", lambda *_: None)
    monkeypatch.setattr(display, "show_panel", lambda _: None)
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig",
        lambda figure, *_, **__: texts.extend(figure.findobj(lambda each: hasattr(each, "get_text"))),
    )
    said(out_of_memory(study, 0.5, 0), cells=True)
    assert "out of memory" in {each.get_text() for each in texts}


@pytest.mark.parametrize("study", STUDIES)
def test_an_experiment_that_a_result_lacks_is_named(said, study, tmp_path, capsys):
    for name in reference(study).experiments:
        del (result := reference(study)).experiments[name]
        save_result(result, file := tmp_path / "part.json")
        scalelab.open_study(study, {"stored": file}).run(name)
        assert f"The stored result has no “{name}”" in capsys.readouterr().out
        assert "What the forum said" in said(result)


@pytest.mark.parametrize("study", STUDIES)
def test_the_reference_was_measured_by_the_cells_as_they_are(said, study):
    lines = said(load_result(paths.REFERENCE / f"{study}.json"), cells=True)
    assert len(lines) > 5 and not [line for line in lines if "stale" in line or "has no" in line]
