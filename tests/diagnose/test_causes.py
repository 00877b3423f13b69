"""A diagnosis's arithmetic, verdicts and planning, on stored samples."""

import random
from types import SimpleNamespace

import pytest

from scalelab.diagnose import plan, samples, steps
from scalelab.diagnose.diagnosis import Diagnosis
from scalelab.results.format import Experiment, Machine, Point, Sample, new_result

MACHINE = Machine(system="", cpu="", cores=2, memory_bytes=1, gpus=[], python="", torch="")
ZERO = (
    "syncs_per_step replicas_per_card forced_sockets data_parallel streams epoch_steps evaluation_s restarts needed_s"
)
FACTS = dict.fromkeys(ZERO.split(), 0) | {"batch_known": 1, "ranks": 2, "one_machine": 1, "grad_bytes": 4e6}
FACTS |= {"wanted_cores": 2, "allowed_cores": 2, "cores_per_rank": 1, "surveyed_step_s": 1}
ONE = {"as is": 0.04, "replayed": 0.04}


def stored(one, two, strong=False, noise=0.001, others=0, notes=None, **facts):
    """Step times by setting at one and two workers. A pair is each rank's own, and a text says why there is none."""
    points = []
    for workers, times in ((1, one), (2, two)):
        for name, time in times.items():
            point = Point(
                name=name,
                workload="",
                strategy="script",
                workers=workers,
                worker_kind="cores",
                global_batch=10 * (1 if strong else workers),
            )
            if isinstance(time, str):
                point.status, point.note = "skipped", time
            for number, wobble in enumerate([] if point.note else [0, 1, -1, 2, -2]):
                ranks = [
                    each * (1 + noise * wobble * (workers - 1))
                    for each in (time if isinstance(time, tuple) else [time])
                ]
                point.samples.append(
                    Sample(round=number, steps=1, elapsed_s=max(ranks), rank_step_s=ranks if len(ranks) > 1 else [])
                )
            points.append(point)
    result = new_result("diagnosis", "custom", {"script": "train.py"}, MACHINE)
    result.experiments["script"] = Experiment(
        points=points, facts=FACTS | facts, other_cpu_cores=others, notes=notes or {}
    )
    return result


def chain(*times):
    return dict(zip(["as is", "replayed", "shrunk", "unsynced", "alone"], times, strict=True))


def answer(*args, **options):
    found = Diagnosis(stored(*args, **options)).as_dict()
    return found, {cause["id"]: cause for cause in found["causes"]}, {each["id"]: each for each in found["findings"]}


def test_input_counts_only_beyond_its_share_of_the_ideal_step():
    found, causes, findings = answer(
        {"as is": 0.09, "replayed": 0.04}, chain(0.144, 0.044, 0.042, (0.041, 0.041), 0.04)
    )
    assert (found["verdict"], found["speedup"]["value"]) == ("input", pytest.approx(1.25, rel=1e-3))
    assert (causes["input"]["seconds"], causes["input"]["step_s_without"]) == pytest.approx((0.05, 0.044))
    assert sum(cause["seconds"] for cause in causes.values()) == pytest.approx(0.054) and found["unexplained_s"] == 0
    assert findings["input-bound"]["severity"] == "problem"


@pytest.mark.parametrize(
    ("two", "options", "verdict"),
    [
        (chain(0.044, 0.044, 0.04, (0.04, 0.04), 0.04), {}, "scales-well"),
        (chain(0.049, 0.049, 0.04, (0.04, 0.04), 0.04), {"noise": 0.1}, "cannot-tell"),
        (chain(0.08, 0.08, 0.04, (0.04, 0.04), 0.04), {}, "communication"),
        (chain(0.08, 0.08, 0.08, (0.08, 0.04), 0.04), {}, "imbalance"),
        (chain(0.08, 0.08, 0.08, (0.08, 0.08), 0.04), {}, "contention"),
        (chain(0.04, 0.04, 0.04, (0.04, 0.04), 0.04), {"strong": True}, "fixed-cost"),
        ({"as is": 0.08, "replayed": 0.08, "in turn": 0.02}, {"strong": True}, "dataparallel"),
        (chain(0.08, 0.08, 0.07, "no time", "no time"), {}, "cannot-tell"),
        (chain(0.08, 0.08, 0.05, "no time", "no time"), {}, "communication"),
        (chain(0.08, 0.08, 0.04, (0.04, 0.04), 0.04), {"others": 0.9}, "cannot-tell"),
        (chain(0.08, 0.08, 0.04, (0.04, 0.04), 0.04), {"others": 9, "allowed_cores": 64}, "communication"),
        (
            chain(0.04, 0.04, 0.04, (0.04, 0.04), 0.04),
            {"others": 1, "notes": {"repetition": "epochs"}},
            "duplicate-data",
        ),
        ({"as is": "no time"}, {}, "cannot-tell"),
        ({}, {}, "single-device"),
    ],
)
def test_verdicts(two, options, verdict):
    assert answer(ONE, two, **options)[0]["verdict"] == verdict
    assert str(Diagnosis(stored(ONE, two, **options))).startswith(f"Verdict: {verdict}. ")


def test_the_late_rank_is_named_and_the_other_sets_the_pace():
    _, causes, findings = answer(ONE, chain(0.09, 0.09, 0.08, (0.08, 0.04), 0.04))
    assert (
        causes["imbalance"]["step_s_without"] == pytest.approx(0.05)
        and "Rank 0 is a straggler" in findings["imbalance"]["message"]
    )


@pytest.mark.parametrize(
    ("step_s", "said"),
    [
        (0.05, "are 1.6× faster than one worker ("),
        (0.336, "are 4.2× slower than one worker ("),
        (0.08, "are not clearly"),
    ],
)
def test_the_headline_says_faster_or_slower(step_s, said):
    assert f"2 CPU cores {said}" in answer(ONE, {"as is": step_s}, noise=0.005)[0]["answer"]


def with_more_loader_workers(step_s, phase):
    result = stored({"as is": 0.1, "replayed": 0.088, "loader": step_s}, {})
    plain, _, cured = result.experiments["script"].points
    plain.loader_workers, cured.loader_workers = 2, 7
    for sample in plain.samples:
        sample.phases_s = {phase: 0.012}
    return Diagnosis(result)


def test_advice_that_was_tried_and_did_not_help_is_not_given():
    diagnosis = with_more_loader_workers(0.1, "epoch-start")
    [finding] = diagnosis.findings
    assert (finding.message, finding.remedy) == (
        "Data loading costs 12% of a step, mostly at the start of each epoch. More loader workers did not help.",
        "",
    )
    assert "Do first" not in str(diagnosis)
    [finding] = with_more_loader_workers(0.1, "load").findings
    assert finding.remedy.startswith("Make a sample cheaper") and "num_workers" not in finding.remedy
    [finding] = with_more_loader_workers(0.088, "load").findings
    assert "num_workers=7" in finding.remedy and "1.1× faster" in finding.remedy
    finding = answer({"as is": 0.04, "threads": 0.04}, {})[2]["thread-oversubscription"]
    assert finding["message"].endswith("Fewer threads did not help.") and not finding["remedy"]


def test_a_busy_machine_is_not_the_scripts_fault():
    _, _, findings = answer(ONE, chain(0.08, 0.08, 0.08, (0.08, 0.08), 0.04) | {"threads": 0.05}, others=1)
    assert [name for name, each in findings.items() if each["severity"] != "info"] == ["busy-machine"]


def test_a_speed_up_above_linear_is_explained():
    _, _, findings = answer(ONE, chain(0.016, 0.016, 0.015, (0.015, 0.015), 0.015), strong=True)
    assert "smaller batch" in findings["superlinear"]["message"]
    assert (
        "already fully busy"
        in answer(ONE, chain(0.02, 0.02, 0.02, (0.02, 0.02), 0.02), strong=True)[2]["linear"]["message"]
    )


def test_sockets_within_a_machine_are_a_fault_unless_scalelab_forced_them():
    for forced in (0, 1):
        result = stored(ONE, {"as is": 0.08}, forced_sockets=forced)
        result.experiments["script"].points[-1].log = ["Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0"]
        assert ("socket-on-one-host" in {finding.id for finding in Diagnosis(result).findings}) != forced


def test_a_slow_checkpoint_is_a_cost():
    finding = answer(ONE, {"as is": 0.05}, checkpoint_s=40, checkpoint_steps=200)[2]["checkpoint"]
    assert finding["severity"] == "problem" and "every 200 steps, that is 80% of the training" in finding["message"]
    assert answer(ONE, {"as is": 0.05}, checkpoint_s=4, checkpoint_steps=2000)[2]["checkpoint"]["severity"] == "warning"
    assert "had not ended" in answer(ONE, {"as is": 0.05}, unfinished_checkpoint_s=30)[2]["checkpoint"]["message"]


def test_a_model_on_several_cards_is_not_single_device():
    found, _, findings = answer(ONE, {}, model_cards=2)
    assert found["verdict"] == "cannot-tell" and "over 2 GPUs" in found["answer"] and "model-spread" in findings


@pytest.mark.parametrize(
    ("cpus", "quota", "each"), [([[0, 1], [2, 3]], None, 2), ([[0, 1], [0, 1]], None, 1), ([[0, 1], [2, 3]], 2, 1)]
)
def test_ranks_that_are_bound_to_cores_have_those_to_themselves(cpus, quota, each):
    cluster = SimpleNamespace(descriptions=[{"machine": 0, "cores": 8, "quota": quota}])
    launch = SimpleNamespace(cluster=cluster, hellos=[{"node": 0, "cpus": own} for own in cpus])
    assert plan.cores_per_rank(launch) == each


@pytest.mark.parametrize("period", [7, 10, 16])
def test_a_block_holds_whole_periods_of_a_stall(period):
    rng = random.Random(period)
    steady = [rng.uniform(0.045, 0.055) for _ in range(3 * period)]
    assert steps.block_length([time + 0.3 if at % period == 2 else time for at, time in enumerate(steady)], 4) == period
    assert steps.block_length(steady, 4) == 4


def test_of_a_collective_the_wait_stays_and_the_exchange_goes():
    early = steps.split({"spans": [("compute", 1), ("collective", 5), ("backward-end", 1)]}, 1)
    late = steps.split({"spans": [("compute", 4), ("collective", 2), ("backward-end", 1)]}, 1)
    assert (steps.joint_s([early, late], [0]), steps.own_s(early, [0]), steps.own_s(late, [0])) == (5, 2, 5)


def rank(indices, contents, length, model_rows=4):
    batches = [(done, 4, contents[4 * done : 4 * done + 4]) for done in range(4)]
    loader = {"batches": batches, "indices": [indices[at : at + 4] for at in range(0, 16, 4)], "length": length}
    loader |= {"streams": False, "batch_size": 4, "samples": 400, "draws_at_random": False, "drawn": 4 * length}
    inputs = [
        (done, [model_rows, 9], [sample + indices[0] + model_rows for sample in seen]) for done, _, seen in batches
    ]
    return {"sharding": "", "loader": loader, "inputs": inputs}


A, B = list(range(16)), list(range(100, 116))


@pytest.mark.parametrize(
    ("ranks", "datasets", "kind"),
    [
        ([rank(A, A, 100), rank(A, A, 100)], None, "samples"),
        ([rank(A, A, 50), rank(B, B, 50)], None, ""),
        ([rank(A, A, 50), rank(B, A, 50)], None, ""),  # a sampler, over samples made up from one seed
        ([rank(A, A, 100), rank(A, B, 100)], [[1, 2], [1, 2]], "samples"),  # each rank augments differently
        ([rank(A, A, 100), rank(B, B, 100)], [[1, 2], [1, 2]], "epochs"),
        ([rank(A, A, 100), rank(A, B, 100)], [[1, 2], [3, 4]], ""),  # each rank has a data set of its own
        ([rank(A, A, 100), rank(A, B, 100)], [[1, 1], [1, 1]], ""),  # samples are noise, whatever the index
        ([rank(A, A, 100, 2), rank(B, A, 100, 2)], None, ""),  # each rank takes its half of the batch
    ],
)
def test_whether_ranks_repeat_each_other(ranks, datasets, kind):
    assert samples.repetition(ranks, 1, lambda: [(each, []) for each in datasets]) == kind


def test_subsets_repeat_each_other_if_they_overlap():
    ranks = [rank(A, A, 100), rank(B, B, 100)]
    assert samples.repetition(ranks, 1, lambda: [([1, 2], [0, 1, 2, 4]), ([1, 2], [0, 2, 3, 4])]) == "epochs"
    assert samples.repetition(ranks, 1, lambda: [([1, 2], [0, 2, 4, 6]), ([1, 2], [1, 3, 5, 7])]) == ""


def test_batches_that_a_rank_hands_out_or_skips_are_not_its_own():
    ranks = [rank(A, A, 100), rank(B, A, 100)]
    for each in ranks:
        each["loader"]["batches"] *= 2
    assert (samples.global_batch(ranks, 1), samples.repetition(ranks, 1, None)) == (8, "")
    ranks[1]["loader"] = None
    assert samples.global_batch(ranks, 1) == 8


def test_a_batch_along_the_second_axis():
    def launch(shape):
        return [{"loader": None, "inputs": [(0, shape, []), (1, shape, [])]}]

    assert samples.time_major([launch([32, 64]), launch([32, 16])]) == [2, 0.5]
    assert samples.time_major([launch([64, 8]), launch([32, 8])]) == [1, 1]
