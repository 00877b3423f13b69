"""What the shipped studies say, on stored GPU samples."""

import math
import random
from unittest.mock import Mock

import pytest

import scalelab
from scalelab.report import display
from scalelab.results import paths
from scalelab.results.format import Experiment, Sample, load_result, save_result
from scalelab.results.paths import STUDIES
from scalelab.results.points import pick, select, speedup, step_ratio, to_target
from scalelab.results.stats import NotMeasured
from scalelab.results.words import interval, workers_were
from scalelab.studies import interconnect, raft_split, threads_processes
from scalelab.studies.verdicts import verdict
from tests.helpers import RELEASED, reference, slow_down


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


def test_raft_leads_with_the_whole_gpu_and_checks_with_partitions():
    said = answer(result := reference("raft-split")).split(". ")
    assert said[0].endswith("so split it over a second GPU")
    assert said[1] == "One whole GPU took 1.99× (1.98 to 1.99) as long for 512 frame pairs as for 256"
    assert "As a check, 2 partitions of one GPU ran 1.5× faster than one of them" in said
    slow_down(select(result.experiments["curve"], "one worker"), 3)
    assert answer(result).split(". ")[:2] == said[:2]


def test_raft_verdicts_turn_with_the_samples(said):
    lines = said(result := reference("raft-split"))
    assert outcome(lines, "should not be faster") == outcome(lines, "must be broken") == "Did not hold"
    slow_down(select(curve := result.experiments["curve"], "two workers"), 3)
    assert outcome(said(result), "should not be faster") == "Held"
    assert "a second worker did not give that gain" in answer(result)
    slow_down(select(curve, "whole GPU", global_batch=256), 1.9)
    assert "the batch leaves compute to spare, so raise it" in answer(result)
    assert "took 1.05×" in answer(result)
    pick(curve, "whole GPU", global_batch=256).samples[0].elapsed_s /= 2
    assert "This run cannot tell whether that pays here" in answer(result)


def test_each_compiled_rung_says_how_many_steps_repay_it(said):
    recipe = pick((result := reference("raft-split")).experiments["savings"], "recipe")
    rungs = {
        "recipe": (1, 2),
        "tuned by hand": (0.5, 2),
        "compiled update block": (0.5, 12),
        "compiled lookup": (0.25, 32),
    }
    result.experiments["compiled"] = ladder = Experiment(points=[])
    for name, (step_s, startup_s) in rungs.items():
        samples = [Sample(round=n, steps=1, elapsed_s=step_s) for n in range(4)]
        facts = {"startup_s": startup_s, "flow_error_px": 0.02, "flow_px": 4}
        ladder.points.append(recipe.model_copy(update={"name": name, "samples": samples, "facts": facts}))
    lines = said(result, cells=True)
    assert "Up to “compiled lookup”, the pipeline ran 4.0× faster" in " ".join(lines)
    assert "With random weights, its mean endpoint error is 0.50% of the mean flow." in " ".join(lines)
    assert "Compiling took 40 s, which 160 steps repay against" in " ".join(lines)
    assert "a rewritten pipeline ran 4.0× faster" in answer(result)


def test_a_last_saving_that_loses_is_not_part_of_the_tuned_pipeline():
    runs = reference("raft-split").experiments["savings"]
    assert raft_split.tuned(runs).name == "channels last"
    slow_down(select(runs, "channels last"), 2)
    assert raft_split.tuned(runs).name == "CUDA graph"
    slow_down(select(runs, "CUDA graph"), 3)  # the last row now beats the one before it, and no earlier one
    assert raft_split.tuned(runs).name == "encode frames once"


def test_a_batch_result_without_plans_names_one_workers_best(said):
    result = reference("batch-lr")
    assert "trains mlp to" in answer(result) and "a batch of 1,024 and a learning rate of 0.16." in answer(result)
    assert "They add no compute" in answer(result) and "rehearsed" not in answer(result)
    assert "Past a batch of about 165," in " ".join(said(result, cells=True))  # as its figure's legend has it
    assert outcome(said(result), "more workers beat one") == "Not tested"  # they shared one GPU
    for point in result.experiments["workers"].points:
        point.worker_kind = "gpus"
    assert outcome(said(result), "more workers beat one") == "Did not hold"
    slow_down(select(result.experiments["workers"], "one worker"), 10)
    assert outcome(said(result), "more workers beat one") == "Held"


def test_the_causes_of_the_gap_multiply_to_the_whole():
    runs = reference("threads-processes").experiments["strategies"]
    whole = speedup(pick(runs, "ddp", workers=8, scaling="weak"), pick(runs, "loop", workers=8, scaling="strong"))
    causes = {name: each.value for name, each in threads_processes.causes_of_gap(runs).items()}
    assert math.prod(causes.values()) == pytest.approx(whole.value)
    for sample in pick(runs, "ddp", workers=8, scaling="weak").samples:  # twice as long, and all of it waiting
        sample.elapsed_s *= 2
        sample.phases_s["sync"] += sum(sample.phases_s.values())
    after = {name: each.value for name, each in threads_processes.causes_of_gap(runs).items()}
    assert after == pytest.approx(causes | {"averaging the gradients": causes["averaging the gradients"] / 2})


def test_thread_verdicts_turn_with_the_samples(said):
    runs = (result := reference("threads-processes")).experiments["strategies"]
    assert "a process of its own and a whole batch. On the CNN, 8 processes" in answer(result)
    assert "8 replicas sharing one GPU stood in for the GPUs" in answer(result)
    assert "the fastest used a thread for each worker" in answer(result)
    slow_down(select(runs, "threads"), 3)
    assert "the fastest used one loop and" in answer(result)
    slow_down(select(runs, "ddp"), 16)
    assert "2.00× slower than one loop" in answer(result)
    assert outcome(said(result), "The GIL") == "Partly held"
    slow_down(select(result.experiments["causes"], "lone processes"), 20)
    assert outcome(said(result), "The GIL") == "Did not hold"


def test_the_link_answer_turns_with_the_samples():
    result = load_result(paths.REFERENCE / "interconnect.json")
    runs = result.experiments["containers"]
    one = pick(runs, "one worker")
    lead, together, apart, enough, *_ = answer(result).split(". ")
    assert "network sockets" in lead and "one container" in lead and "were rehearsed: one GPU" in answer(result)
    assert enough.startswith("Over ethernet-25g they still beat one")
    assert interval(speedup(pick(runs, "one container"), one), "×") in together and "ethernet-10g" in apart
    assert "faster, but one still beat them" in answer(result)
    slow_down(select(result.experiments["remedies"], "one worker"), 10)
    assert "Over ethernet-1g, no_sync() made two GPUs" in answer(result) and "one still beat" not in answer(result)
    slow_down([slow := pick(runs, "two containers", link="ethernet-25g")], 1.5)
    assert f"over ethernet-25g, they had {interval(speedup(slow, one), '×')}" in answer(result)
    assert "still beat one" not in answer(result)


def test_the_rehearsal_is_held_against_the_really_limited_link():
    runs = (result := load_result(paths.REFERENCE / "interconnect.json")).experiments["break-even"]
    for real, factor in zip(select(runs, "limited link"), (0.8, 1, 1.5), strict=True):
        rehearsed = pick(runs, "rehearsed link", link_mbit_s=real.tags["link_mbit_s"])
        rehearsed.samples = [each.model_copy() for each in real.samples]
        slow_down([rehearsed], factor)
    assert "the rehearsed step was off by −20% to +50%" in answer(result)
    real.tags["emulated"] = "You asked for it."
    assert "does not check the rehearsal" in answer(result) and "off by" not in answer(result)


def test_a_rehearsal_beside_cpu_cores_is_not_said_to_have_run_on_the_gpu():
    result = load_result(paths.REFERENCE / "interconnect.json")
    for name, device in {"break-even": "a CPU", "containers": "one NVIDIA"}.items():
        runs = result.experiments[name]
        assert f"rehearsed by one process on {device}" in workers_were(runs.points, runs, result.machine)


def test_ten_models_are_not_said_to_finish_sooner_than_one_by_chance():
    result = load_result(paths.REFERENCE / "gpu-sharing.json")
    runs = result.experiments["many"]
    many, one = (pick(runs, "processes", models=count) for count in (10, 1))
    slow_down([many], 1 / step_ratio(many, one).value)
    assert "10 models in about the time of one (" in answer(result)


def test_a_break_even_needs_rates_on_both_sides():
    slow_down(select(runs := reference("interconnect").experiments["break-even"], "limited link"), 10)
    with pytest.raises(NotMeasured, match="both sides"):
        interconnect.measured_break_even(runs)


@pytest.mark.parametrize(("slower", "expected"), [(1.03, "Did not hold"), (2, "Held")])
def test_the_advice_on_threads_needs_a_material_gain(said, slower, expected):
    slow_down(
        select((result := reference("interconnect")).experiments["remedies"], "fast link, threads not set"), slower
    )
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
    assert "Here they did not come that cheap" in answer(result)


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
    monkeypatch.setattr(display, "shell", Mock)
    monkeypatch.setattr(
        "matplotlib.backends.backend_agg.FigureCanvasAgg.print_png",
        lambda canvas, *_, **__: texts.extend(canvas.figure.findobj(lambda each: hasattr(each, "get_text"))),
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
    assert len(lines) > 5 and not [line for line in lines if "stale" in line or "has no “" in line]


def test_a_setting_that_was_stopped_is_called_slow(said):
    lines = said(load_result(RELEASED / "18ee313/threads-processes.json"), cells=True)
    assert [line for line in lines if "16 threads was so slow that it was stopped" in line]
