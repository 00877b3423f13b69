"""`compare` and the tidy tables, on stored samples."""

import json
import math
import random
from pathlib import Path

import pytest
from scipy import stats

import scalelab
from scalelab.compare.rows import WORK, unpaired_ratio
from scalelab.results import paths
from scalelab.results.format import save_result
from scalelab.results.paths import STUDIES
from scalelab.results.points import pick, select
from tests.diagnose.test_causes import ONE, chain, stored
from tests.helpers import LAST_RELEASE, assert_shareable, in_process, reference, slow_down

HEALTHY, STARVED = chain(*[0.042] * 3, (0.042, 0.042), 0.042), chain(0.126, 0.042, 0.042, (0.042, 0.042), 0.042)


@pytest.fixture
def compare(tmp_path):
    def run(a, b):
        for folder, result in (("before", a), ("after", b)):
            save_result(result, tmp_path / folder / f"{result.study}.json")
        return scalelab.compare_results(tmp_path / "before", tmp_path / "after")

    return run


def test_the_interval_is_welchs_over_the_logs():
    top, bottom = [3, 5, 4.5, 9], [1, 1.1, 0.9, 1.05, 1.2, 1]
    expected = stats.ttest_ind(*([math.log(x) for x in each] for each in (top, bottom)), equal_var=False)
    found = unpaired_ratio(top, bottom)
    assert (math.log(found.low), math.log(found.high)) == pytest.approx(tuple(expected.confidence_interval()))
    assert unpaired_ratio([2, 2], [1, 1]).low == pytest.approx(2)


def test_a_diagnosis_before_and_after_a_fix(compare):
    found = compare(stored(ONE, STARVED), stored(ONE, HEALTHY))
    [result] = (answer := found.as_dict())["results"]
    assert (answer["a"], answer["b"]) == ("before", "after")
    assert (
        answer["answer"].startswith("B on 2 CPU cores ran 3.00× faster than A")
        and "from input to scales-well" in answer["answer"]
    )
    assert result["overview"]["verdict"] == {"a": "input", "b": "scales-well"} and "input adds" in result["overview"]
    assert list(found.table.outcome) == ["cannot tell", "faster"]
    assert found.table.ratio_low[1] < 3 < found.table.ratio_high[1] < 3.1


def test_a_larger_batch_is_judged_in_samples_per_second(compare):
    slower_steps = chain(*[0.05] * 3, (0.05, 0.05), 0.05)
    table = compare(stored(ONE, HEALTHY, strong=True), stored(ONE, slower_steps)).table
    assert "batch 10 → 20" in table.setting[1]
    assert (table.ratio[1], table.outcome[1]) == (pytest.approx(2 * 0.042 / 0.05), "faster")


def test_repeated_samples_count_once(compare):
    found = compare(stored(ONE, HEALTHY, notes={"repetition": "samples"}), stored(ONE, HEALTHY))
    assert list(found.table.ratio) == pytest.approx([1, 2]) and "repeat each other" in str(found)


@pytest.mark.parametrize("doubt", [{"others": 1.0}, {"batch_known": 0}])
def test_no_winner_is_named_on_a_busy_machine_or_with_an_unknown_batch(compare, doubt):
    found = compare(stored(ONE, STARVED, **doubt), stored(ONE, HEALTHY))
    assert found.as_dict()["answer"].startswith("We cannot tell") and set(found.table.outcome) == {"cannot tell"}


@pytest.mark.parametrize(
    ("factor", "outcome"), [(1, "cannot tell"), (1.15, "may be drift"), (2, "slower"), (0.5, "faster")]
)
def test_a_difference_must_exceed_what_runs_drift(compare, factor, outcome):
    slow_down(select((b := reference("raft-split")).experiments["stages"]), factor)
    table = compare(reference("raft-split"), b).table
    assert (table.ratio[0], table.outcome[0]) == (pytest.approx(1 / factor, rel=1e-4), outcome)
    assert set(table.outcome[1:]) == {"cannot tell"}


@pytest.mark.parametrize("study", STUDIES)
def test_settings_find_their_counterparts_in_any_order(compare, study):
    a, b = reference(study), reference(study)
    for experiment in b.experiments.values():
        own = experiment.points[1:-1]
        experiment.points[1:-1] = random.Random(0).sample(own, len(own))
    found = compare(a, b)
    assert list(found.table.ratio.dropna()) == pytest.approx([1] * found.table.ratio.count())
    assert not found.table.duplicated(["experiment", "setting"]).any() and "counterpart" not in str(found)


def test_settings_pair_across_batches_and_machines_unless_those_are_swept(compare):
    b = reference("gpu-sharing")
    for point in b.experiments["many"].points:
        point.global_batch *= 2
        point.worker_kind = "cores"
        point.tags["batch"] *= 2
    assert "counterpart" not in str(compare(reference("gpu-sharing"), b))
    b = reference("batch-lr")
    for point in b.experiments["throughput"].points:
        point.global_batch += 1
    assert "throughput" not in set(compare(reference("batch-lr"), b).table.experiment)


@pytest.mark.parametrize("tags", [[{}, {"amp": True}], [{"lr": 0.1}, {"lr": 0.2}], [{"batch": 1}, {"batch": 2}]])
def test_namesakes_that_differ_in_one_tag_are_kept_apart(compare, tags):
    result = reference("raft-split")
    [point] = result.experiments["stages"].points
    result.experiments["stages"].points = [point.model_copy(update={"tags": each}, deep=True) for each in tags]
    slow_down(result.experiments["stages"].points[1:], 3)
    assert list(compare(result, result).table.query("experiment == 'stages'").ratio) == pytest.approx([1, 1])


@pytest.mark.parametrize(("commit", "ratios"), [("8b926ee", [0.18, 0.15]), ("18ee313", [2.22, 2.17])])
def test_a_difference_that_an_earlier_version_stored_opens(commit, ratios):
    difference = scalelab.load_answer(Path(__file__).parent / "stored" / f"{commit}.json")
    assert list(difference.table.ratio) == pytest.approx(ratios, abs=0.01)
    difference.show()


def test_times_are_better_when_lower_and_targets_must_match(compare):
    a, b = reference("batch-lr"), reference("batch-lr")
    for run in pick(b.experiments["workers"], "one worker").samples:  # as fast a step, but three times as many
        run.steps, run.elapsed_s = 3 * run.steps, 3 * run.elapsed_s

    def row():
        return compare(a, b).table.query("experiment == 'workers'").iloc[0]

    assert (row().unit, row().ratio) == ("s to target", pytest.approx(1 / 3, rel=1e-4))
    b.experiments["tuning"].facts["target_accuracy"] += 0.01
    assert (row().outcome, row().note) == ("different work", "They differ in target accuracy.")


def test_a_run_that_misses_the_target_is_never_faster(compare):
    b = reference("batch-lr")
    slow_down([point := pick(b.experiments["workers"], "one worker")], 0.1)
    point.samples[0].reached = False
    row = compare(reference("batch-lr"), b).table.query("experiment == 'workers'").iloc[0]
    assert row.outcome == "cannot tell" and row.note.startswith("B: “one worker” missed the target in 1 of")


def test_shorter_clips_are_not_a_faster_machine(compare):
    b = reference("raft-split")
    b.parameters["pairs"] //= 4
    for name in ("stages", "split", "savings"):
        slow_down(b.experiments[name].points, 0.25)
    found = compare(reference("raft-split"), b)
    assert set(found.table.query("experiment != 'curve'").outcome) == {"different work"}
    assert "not clearly faster or slower" in str(found) and "median is 1.00×" in " ".join(str(found).split())


NOT_HIDDEN_WORK = {
    "how it is measured": "device rounds block_s timeout_s time_limit_s seeds max_steps compile_raft",
    "renames the workload or the target": "model sweep_model crop_model raft target_accuracy target_loss",
    "shows in the setting": "workers loader_workers models model_counts link_mbit_s emulate message_kib call_steps",
    "is rehearsed, and shows in the setting": "gpus link links sharded_batch",
    "a batch size": "batch batches sweep_batches crop_batch op_batches clips split_pairs large_batch pair_batch",
    "another way to the same result": "warmup_steps worker_batch global_batch weights",
}


@pytest.mark.parametrize("study", STUDIES)
def test_every_parameter_is_known_to_change_the_work_or_not(study):
    unknown = (
        set(scalelab.open_study(study).result.parameters) - set(WORK) - set(" ".join(NOT_HIDDEN_WORK.values()).split())
    )
    assert not unknown, "Add these to WORK if they change what a sample costs, and else to NOT_HIDDEN_WORK."


def test_a_raft_result_without_the_width_of_i3d_had_the_default():
    default = scalelab.open_study("raft-split").result.parameters["i3d_width"]
    assert reference("raft-split").parameters["i3d_width"] == default


def test_a_busy_run_gives_no_median(compare):
    for experiment in (b := reference("raft-split")).experiments.values():
        slow_down(experiment.points, 3)
        experiment.other_cpu_cores = 12
    answer = compare(reference("raft-split"), b).as_dict()["answer"]
    assert answer.startswith("We cannot tell") and "median" not in answer


def test_signs_of_another_job_are_in_the_answer(compare):
    b = stored(ONE, HEALTHY)
    assert "Check that" not in compare(stored(ONE, STARVED), b).as_dict()["answer"]
    b.experiments["script"].facts["grad_bytes"] = 12345
    assert "the models' sizes differ" in compare(stored(ONE, STARVED), b).as_dict()["answer"]


def test_two_sides_are_named_by_what_tells_them_apart(tmp_path):
    for name in ("v1", "v2"):
        save_result(stored(ONE, HEALTHY), tmp_path / name / "results" / "diagnosis.json")
    assert scalelab.compare_results(tmp_path / "v1/results", tmp_path / "v2/results").result.names == ("v1", "v2")


def test_what_else_changed_is_said(compare):
    b = reference("raft-split")
    b.parameters["side"], b.experiments["stages"].points[0].worker_kind = 128, "cores"
    b.experiments["curve"].points.pop()
    (lost := b.experiments["split"].points[1]).status, lost.samples = "out-of-memory", []
    text = " ".join(str(found := compare(reference("raft-split"), b)).split())
    assert "they did different work" in text and "gpus → cores" in text and "counterpart: 1 setting of A" in text
    assert found.table.note.str.contains("They differ in side").all()
    assert "out of memory" in found.table[found.table.ratio.isna()].note.item()


@pytest.mark.slow
def test_the_command_and_its_page(tmp_path, monkeypatch, capsys):
    for name, two in (("a", STARVED), ("b", HEALTHY)):
        result = stored(ONE, two)
        result.machine = result.machine.model_copy(update={"cpu": "<script>\x1b[2J$x^$"})
        save_result(result, tmp_path / f"{name}.json")
    files, out = (tmp_path / "a.json", tmp_path / "b.json"), tmp_path / "out"
    assert in_process(monkeypatch, "compare", *files, "--json", "--out", out) == 0
    loaded = scalelab.load_answer(out / "difference.json")
    assert json.loads(capsys.readouterr().out) == loaded.as_dict() and "\x1b" not in str(loaded)
    assert (out / "difference.html").read_text("utf-8").count("<img") == 1
    assert_shareable(out)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ("reference/batch-lr.json", "holds raft-split and reference/batch-lr.json holds batch-lr"),
        ("absent.json", "cannot be read"),
        ("./reference", "cannot be read"),
        ("x" * 300, "cannot be read"),
        (".", "holds none of"),
        ("forecast.json", "holds no measurements"),
        ("cut.json", "unfinished"),
    ],
)
def test_what_cannot_be_compared(tmp_path, monkeypatch, b, message):
    monkeypatch.chdir(tmp_path)
    scalelab.forecast_scaling(step_s=1, worker_batch=1, grad_mb=1, intra=1).save("forecast.json")
    save_result(reference("raft-split").model_copy(update={"experiments": {}}), tmp_path / "cut.json")
    with pytest.raises(scalelab.BadInput, match=message):
        scalelab.compare_results("reference/raft-split.json", b)


def test_a_folder_called_reference_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert paths.located("reference") == paths.REFERENCE
    save_result(stored(ONE, HEALTHY), tmp_path / "reference" / "diagnosis.json")
    assert set(scalelab.load_table("reference").study) == {"diagnosis"}


def test_tidy_tables():
    points = [point for study in STUDIES for each in reference(study).experiments.values() for point in each.points]
    settings, samples = scalelab.load_table(LAST_RELEASE), scalelab.load_table(LAST_RELEASE, rows="samples")
    assert (len(settings), len(samples)) == (len(points), sum(len(point.samples) for point in points))
    assert not samples.map(lambda cell: isinstance(cell, list | dict)).any().any()
    first = points[0].samples[0]
    assert samples.samples_per_s[0] == pytest.approx(points[0].global_batch * first.steps / first.elapsed_s)
    assert settings.step_s_low[0] < settings.step_s[0] < settings.step_s_high[0]
    with pytest.raises(scalelab.BadInput, match="rows is"):
        scalelab.load_table(paths.REFERENCE, rows="rounds")
