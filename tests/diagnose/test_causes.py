"""A diagnosis's arithmetic, verdicts and findings, on stored samples."""

import pytest

from scalelab.diagnose import listing
from scalelab.diagnose.diagnosis import Diagnosis
from scalelab.report import display
from scalelab.results.format import Experiment, LineCost, Machine, Point, Sample, new_result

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


@pytest.mark.parametrize(("wobble", "said"), [(0.001, True), (0.1, False)])
def test_the_answer_gives_the_share_of_loading_only_if_it_is_known(wobble, said):
    result = stored({"as is": 1, "replayed": 0.89}, {})
    for sample in result.experiments["script"].points[1].samples:
        sample.elapsed_s += wobble * (sample.round - 2)
    assert ("data loading is 11%" in Diagnosis(result).as_dict()["answer"]) == said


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


def with_lines(result, *lines, **places):
    """Each line is (its stack's numbers, kind, seconds), and then any other fields."""
    experiment = result.experiments["script"]
    for numbers, kind, seconds, *more in lines:
        fields = {"ranks": [0, 1]} | (more[0] if more else {})
        stack = [("train.py", number) for number in numbers]
        experiment.lines.append(LineCost(stack=stack, kind=kind, samples_s=[seconds] * 3, **fields))
    experiment.places = {topic: ("train.py", number) for topic, number in places.items()}
    experiment.source = {"train.py": {number: f"    line({number}) # <b>" for number in range(1, 99)}}
    diagnosis = Diagnosis(result)
    return diagnosis, {each["id"]: each for each in diagnosis.as_dict()["findings"]}


TRAINING = [([90, 10], "forward", 0.015), ([90, 11], "backward", 0.025)]
WASTEFUL = {"as is": 0.16, "replayed": 0.16}, chain(0.16, 0.16, 0.16, (0.16, 0.16), 0.16)


def test_a_step_that_scales_well_and_is_mostly_waste_says_so_first():
    diagnosis, findings = with_lines(stored(*WASTEFUL), ([90, 12, 50], "other", 0.12), *TRAINING)
    found = diagnosis.as_dict()
    assert found["answer"].startswith("75% of each step goes to train.py:12. It scales well.")
    assert findings["costly-line"]["where"] == {"file": "train.py", "line": 12}
    assert [found["lines"][0][key] for key in ("line", "code", "ranks")] == [50, "line(50) # <b>", [0, 1]]
    assert sum(each["seconds"] for each in found["lines"]) == pytest.approx(found["step_s"])
    assert "train.py:50  line(50)" in str(diagnosis)
    page = display.part("source", listing.source_rows(diagnosis.breakdown, diagnosis.findings), "")
    assert "line(50) # &lt;b&gt;" in page and "120 ms" in page and "line(30)" not in page


def test_waste_that_an_experiment_left_out_is_named_once_with_its_cure():
    result = stored(WASTEFUL[0], WASTEFUL[1] | {"no gc": 0.04})
    diagnosis, findings = with_lines(result, ([90, 12], "other", 0.12), *TRAINING, gc=12)
    assert diagnosis.as_dict()["answer"].startswith("75% of each step goes to gc.collect(), at train.py:12.")
    assert findings["gc-in-loop"]["step_s_after"] == pytest.approx(0.04) and "costly-line" not in findings


def test_time_that_no_line_of_the_users_led_to_does_not_inflate_the_others():
    result = stored(*WASTEFUL)
    result.experiments["script"].lines = [LineCost(stack=[("", 0)], kind="input", samples_s=[0.12], ranks=[0, 1])]
    assert [each["seconds"] for each in with_lines(result, *TRAINING)[0].as_dict()["lines"]] == pytest.approx(
        [0.025, 0.015]
    )


STRAGGLES = ONE, chain(0.08, 0.08, 0.08, (0.04, 0.08), 0.04)
CHORE = [90, 13, 60], "other", 0.04, {"ranks": [1], "late_share": 1, "every": 10}


def test_a_straggler_gets_its_line_or_its_sampler():
    _, findings = with_lines(stored(*STRAGGLES), CHORE, *TRAINING)
    assert (
        "train.py:13 (on rank 1, every 10 steps)" in findings["imbalance"]["message"] and "costly-line" not in findings
    )
    for late, line in ((19, {"file": "train.py", "line": 5}), (10, None)):
        result = stored(*STRAGGLES, uneven_steps=20, larger_was_late=late, size_ratio=4)
        finding = with_lines(result, *TRAINING, sampler=5)[1]["imbalance"]
        assert finding["where"] == line and ("larger batch" in finding["message"]) == bool(line)


def test_the_latency_of_a_tiny_all_reduce_is_no_imbalance():
    result = stored(ONE, chain(0.06, 0.06, 0.058, (0.04, 0.04), 0.04), noise=0)
    for sample in result.experiments["script"].points[-2].samples:
        sample.phases_s["taking-turns"] = 0.003
    found = {cause["id"]: cause["seconds"] for cause in Diagnosis(result).as_dict()["causes"]}
    assert (found["communication"], found["imbalance"]) == pytest.approx((0.017, 0.003))


def test_without_a_loader_input_comes_from_the_lines():
    notes, two = {"no-loader": "it has none"}, {"as is": 0.08, "shrunk": 0.08, "unsynced": (0.08, 0.08), "alone": 0.08}
    result = stored({"as is": 0.1}, two, strong=True, notes=notes, baseline_input_share=0.6)
    diagnosis, findings = with_lines(result, ([9, 3], "input", 0.06), ([11], "backward", 0.02))
    causes = {cause["id"]: cause["seconds"] for cause in diagnosis.as_dict()["causes"]}
    assert (diagnosis.verdict, findings["input-bound"]["where"]["line"]) == ("input", 9)
    assert (causes["input"], causes["fixed-cost"] + causes["contention"]) == pytest.approx((0.03, 0), abs=1e-6)


@pytest.mark.parametrize(
    ("steps", "strong", "verdict"),
    [
        (64, False, "epoch-not-split"),
        (32, False, "scales-well"),
        (128, True, "epoch-not-split"),
        (0, False, "scales-well"),
    ],
)
def test_a_stream_is_split_if_each_rank_reads_less_of_it(steps, strong, verdict):
    found, _, findings = answer(ONE, {"as is": 0.04}, strong, stream_steps_1=64, stream_steps_2=steps)
    assert found["verdict"] == verdict and ("stream-not-counted" in findings) == (not steps)


def test_ranks_that_draw_their_own_samples_do_not_read_one_stream():
    notes = {"streams-differ": "yes"}
    found, _, findings = answer(ONE, {"as is": 0.04}, notes=notes, stream_steps_1=64, stream_steps_2=64)
    assert (found["verdict"], findings["epoch-not-split"]["severity"]) == ("scales-well", "info")


def test_an_update_that_is_written_by_hand_is_no_waste():
    result = with_lines(stored(*WASTEFUL), ([12], "other", 0.12), *TRAINING)[0].result
    result.experiments["script"].source["train.py"][12] = "weight -= lr * weight.grad"
    assert "costly-line" not in {finding.id for finding in Diagnosis(result).findings}


@pytest.mark.parametrize(
    ("two", "lines", "verdict"),
    [
        (STRAGGLES[1], [], "cannot-tell"),
        (chain(0.08, 0.08, 0.04, (0.04, 0.04), 0.04), [], "cannot-tell"),
        (chain(0.08, 0.08, 0.08, (0.08, 0.08), 0.04), [], "contention"),
        (STRAGGLES[1], [CHORE], "imbalance"),
    ],
)
def test_the_script_is_not_blamed_for_sharing_a_card(two, lines, verdict):
    diagnosis, _ = with_lines(stored(ONE, two, replicas_per_card=2, forced_sockets=1), *lines, *TRAINING)
    blamed = [each.id for each in diagnosis.findings if each.severity == "problem"]
    assert (diagnosis.verdict, blamed) == (verdict, ["imbalance"] if lines else [])
    assert ("share one GPU" in diagnosis.as_dict()["answer"]) == (not lines)


def test_a_baseline_that_is_slower_than_a_rank_on_its_own_proves_no_good_scaling():
    slow = {"as is": 0.052, "replayed": 0.052}
    found, _, findings = answer(slow, chain(0.064, 0.064, 0.064, (0.064, 0.064), 0.04))
    assert (
        found["verdict"] == "cannot-tell" and "only 77% of the baseline's time" in findings["parts-disagree"]["message"]
    )
    chores = stored(slow, chain(0.054, 0.054, 0.052, (0.052, 0.04), 0.04))  # one worker has rank 0's chores too
    assert (
        with_lines(chores, ([13], "other", 0.012, {"ranks": [0], "late_share": 1}), *TRAINING)[0].verdict
        == "scales-well"
    )


def test_a_batch_of_the_same_size_is_not_too_small():
    found, _, findings = answer(ONE, chain(0.08, 0.08, 0.08, (0.08, 0.08), 0.08))
    assert (found["verdict"], set(findings)) == ("cannot-tell", {"parts-disagree"})
    assert "40.0 ms more than the baseline" in findings["parts-disagree"]["message"]


def test_a_verdict_on_the_border_says_so():
    said = [answer(ONE, {"as is": step_s})[0]["answer"] for step_s in (0.0495, 0.042)]
    assert ["another run may judge it differently" in each for each in said] == [True, False]


def test_a_verdict_that_holds_in_only_half_of_the_rounds_is_none():
    result = stored(ONE, {"as is": 0.04})
    for point, times in zip(
        result.experiments["script"].points[::2], ([0.04] * 12, [0.041] * 6 + [0.052] * 6), strict=True
    ):
        point.samples = [Sample(round=number, steps=1, elapsed_s=each) for number, each in enumerate(times)]
    diagnosis = Diagnosis(result)
    assert (
        diagnosis.verdict == "cannot-tell"
        and "98% of linear in the earlier rounds, and 77%" in diagnosis.findings[0].message
    )


def test_a_remedy_that_slowed_the_script_is_not_what_to_do_first():
    said = str(with_more_loader_workers(0.21, "load"))
    assert "num_workers" not in said and "More loader workers did not help" in " ".join(said.split())


def test_nccls_own_switches_are_named_with_their_file():
    for log, facts, name in (
        ("NET/Socket/0", {"one_machine": 0}, "socket-between-hosts"),
        ("SHM/direct", {}, "no-p2p"),
    ):
        notes = {"network-switches": "NCCL_IB_DISABLE in nccl.conf", "socket-switches": "NCCL_P2P_DISABLE in nccl.conf"}
        result = stored(ONE, {"as is": 0.08}, notes=notes, **facts)
        result.experiments["script"].points[-1].log = [f"Channel 00/0 : 0[0] -> 1[1] [send] via {log}"]
        assert "_DISABLE in nccl.conf" in with_lines(result)[1][name]["remedy"]
