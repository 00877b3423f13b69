import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import scalelab
from scalelab.cli import cli
from scalelab.links.fit import fitted
from scalelab.results import paths
from scalelab.results.format import save_result
from scalelab.results.words import number
from scalelab.studies import batch_lr
from tests.diagnose.test_causes import chain, stored
from tests.helpers import run_copy

# Two workers exchange for 0.01 s within a node, and 0.1 s between nodes.
TYPED = {"step_s": 0.2, "worker_batch": 10, "grad_mb": 1000, "gpus_per_node": 2, "intra": 100, "inter": 10}


def forecast(**given):
    answer = scalelab.forecast_scaling(**TYPED | given).as_dict()
    return answer, {row["workers"]: row for row in answer["forecast"]}


def test_the_band_runs_from_no_overlap_to_full_and_widens_with_each_doubling():
    answer, rows = forecast(workers=[1, 2, 4], overlap=0.25)
    assert [rows[4][key] for key in ("low", "samples_per_s", "high")] == pytest.approx(
        [40 / 0.35 / 1.07**2, 40 / 0.3, 40 / 0.2]
    )
    assert (rows[1]["low"], rows[1]["high"], rows[2]["low"]) == pytest.approx((50, 50, 20 / 0.21 / 1.07))
    assert answer["modelled"] is True and answer["answer"].startswith("Modelled")


def test_returns_diminish_where_the_ring_leaves_the_node():
    answer, rows = forecast()
    assert list(rows) == [2**power for power in range(1, 11)] and answer["diminishing_returns_workers"] == 2
    assert answer["answer"] == (
        "Modelled, not measured: 1,024 workers would train 510× faster than one, at 25,600 samples per second "
        "(13,000 to 51,200). Data loading and stragglers may cost more, since a full node was not measured. "
        "Returns diminish at 2 workers: twice as many would train only 1.20× faster. The limit is the link between "
        "the nodes: get a faster one, accumulate gradients, or raise the per-GPU batch. "
        "scalelab rehearse runs your own script at these counts, on one GPU."
    )
    assert "2 workers would train 3.0× slower than one" in forecast(intra=1, workers=2)[0]["answer"]
    assert forecast(inter=100)[0]["diminishing_returns_workers"] is None


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"grad_mb": 28_000}, "would not fit on a GPU of 80 GB"),
        ({"intra": 1}, "The limit is the link within a node"),
        ({"grad_mb": 0, "critical_batch": 80}, "The limit is the critical batch size"),
        ({"grad_mb": 0, "global_batch": 20, "curve": {10: 0.2, 20: 0.25}}, "The limit is the small per-GPU batch"),
    ],
)
def test_the_answer_names_the_limit(given, said):
    assert said in forecast(**given)[0]["answer"]


def test_a_typed_step_wins_over_a_curve():
    _, rows = forecast(global_batch=40, curve={10: 0.1, 20: 0.15}, grad_mb=0, workers=[2, 4])
    assert [row["step_s"] for row in rows.values()] == pytest.approx([0.3, 0.2])


def test_a_cpus_step_is_not_taken_for_a_gpus(tmp_path):
    assert "The step is a CPU's" in diagnosed(tmp_path, {"as is": 0.1, "replayed": 0.1}, {})[0]


def test_strong_scaling_follows_the_curve_and_not_the_batch():
    _, rows = forecast(global_batch=64, curve="16:0.1,32:0.12,64:0.2", grad_mb=0, step_s=None)
    assert list(rows) == [2, 4, 8, 16, 32, 64]
    assert [rows[count]["samples_per_s"] for count in (2, 4, 8)] == pytest.approx([64 / 0.12, 640, 640])
    assert rows[8]["high"] == pytest.approx(1280) and rows[8]["extrapolated"] and not rows[4]["extrapolated"]


def test_time_to_accuracy_stops_falling_past_the_critical_batch():
    answer, rows = forecast(critical_batch=80, fewest_steps=100, grad_mb=0)
    assert (rows[8]["time_to_accuracy_s"], rows[8]["sooner_to_accuracy"]) == pytest.approx((40, 4.5))
    assert answer["diminishing_returns_workers"] == 8


def test_inputs_from_results_and_files(tmp_path):
    (tmp_path / "tests.txt").write_text(
        "# busbw\n8 2 float sum -1 40.0 0.00 0.00\n100000000 1 float sum -1 5000 20.00 30.00"
    )
    save_result(stored({"as is": 0.2, "replayed": 0.2}, {"as is": 0.3}), tmp_path / "diagnosis.json")
    found = scalelab.forecast_scaling(
        diagnosis=tmp_path, intra=tmp_path / "tests.txt", inter=paths.REFERENCE, critical_batch=paths.REFERENCE
    ).result
    assert (found.curve, found.grad_bytes, found.intra.gbytes_s) == ([(10, pytest.approx(0.2))], 4e6, 30)
    runs = scalelab.load_result(paths.REFERENCE / "interconnect.json").experiments["all-reduce"]
    assert 1e9 * found.inter.gbytes_s == pytest.approx(fitted(runs, "NCCL, sockets")[1].value)
    rules = scalelab.load_result(paths.REFERENCE / "batch-lr.json").experiments["rules"]
    assert found.critical_batch == batch_lr.critical_batch(rules)[0].value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hello", "not the plain text of an nccl-tests table"),
        ("8 2 float sum -1 40.0 0.00 0.00", "with a large message"),
        ("# Rank 0 Pid 1 on a device 0\n100000000 1 float sum -1 5000 20.00 30.00", "run on one host"),
    ],
)
def test_nccl_tests_output_that_shows_no_link_between_nodes_is_refused(tmp_path, text, message):
    (tmp_path / "tests.txt").write_text(text)
    with pytest.raises(scalelab.BadInput, match=message):
        forecast(inter=tmp_path / "tests.txt")


def test_nccl_tests_output_as_powershell_saves_it_gives_the_same_link(tmp_path):
    answers = []
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "tests.txt").write_text("100000000 1 float sum -1 5000 20.00 30.00\n", encoding)
        answers.append(forecast(inter=tmp_path / "tests.txt")[1])
    assert answers[0] == answers[1]


def test_a_full_nodes_rate_is_the_ceiling_of_its_workers():
    answer, rows = forecast(gpus_per_node=8, grad_mb=0, node_samples_per_s=150, workers=[2, 4, 8, 32])
    assert [row["samples_per_s"] for row in rows.values()] == pytest.approx([100, 150, 150, 600])
    assert [row["at_most"] for row in rows.values()] == [False, False, False, True]
    assert rows[8]["low"] == pytest.approx(150) and "more than one node was not measured" in answer["answer"]


def diagnosed(tmp_path, *times, **options):
    save_result(stored(*times, **options), tmp_path / "diagnosis.json")
    answer = scalelab.forecast_scaling(diagnosis=tmp_path, intra=1e6, inter=1e6, workers=[2, 8, 1024]).as_dict()
    return answer["answer"], *answer["forecast"]


@pytest.mark.parametrize(
    ("one", "two", "lack"),
    [
        ({"as is": 0.1, "replayed": 0.04}, chain(0.15, 0.04, 0.04, (0.04, 0.04), 0.04), "needs faster data loading"),
        ({"as is": 0.1, "replayed": 0.1}, chain(0.15, 0.15, 0.15, (0.15, 0.15), 0.1), "needs more cores"),
    ],
)
def test_a_job_that_waits_for_input_or_cores_may_gain_nothing_from_a_full_node(tmp_path, one, two, lack):
    answer, measured, node, last = diagnosed(tmp_path, one, two)
    assert measured["samples_per_s"] == pytest.approx(20 / 0.15, rel=0.001)
    assert node["low"] < measured["samples_per_s"] and node["at_most"]
    assert lack in answer and f"as little as {number(last['low'])}" in answer and "doubling" not in answer


def test_one_worker_that_waits_for_input_is_warned_of(tmp_path):
    answer, _, node, _ = diagnosed(tmp_path, {"as is": 0.1, "replayed": 0.04}, {})
    assert "needs faster data loading" in answer and "doubling" not in answer and node["low"] < 100


def test_a_measured_slowdown_stays_and_nothing_is_added_to_it(tmp_path):
    times = {"as is": 0.1, "replayed": 0.1}, chain(0.13, 0.13, 0.13, (0.1, 0.13), 0.1)
    _, two, _, last = diagnosed(tmp_path, *times)
    assert (two["step_s"], last["step_s"]) == pytest.approx((0.13, 0.13), rel=0.001) and last["at_most"]


def test_a_node_that_is_slower_than_one_worker_leaves_that_worker_its_step():
    _, rows = forecast(grad_mb=0, node_samples_per_s=25, workers=[1, 2])
    assert [(row["samples_per_s"], row["efficiency"]) for row in rows.values()] == [(50, 1), (25, 0.25)]


@pytest.mark.parametrize(("commit", "said"), [("8b926ee", "waits for its input"), ("18ee313", "needs faster data")])
def test_a_forecast_that_an_earlier_version_stored_opens_with_its_warning(commit, said):
    answer = scalelab.load_answer(Path(__file__).parent / "stored" / f"{commit}.json")
    assert said in " ".join(str(answer).split())
    answer.show()


def test_ranks_that_share_a_card_say_nothing_of_a_node(tmp_path):
    times = {"as is": 0.1, "replayed": 0.1}, chain(0.2, 0.2, 0.2, (0.2, 0.2), 0.1)
    answer, two, *_ = diagnosed(tmp_path, *times, replicas_per_card=2)
    assert two["efficiency"] == pytest.approx(1, rel=0.001) and "a full node was not measured" in answer


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"global_batch": 64}, "Strong scaling needs"),
        ({"curve": {10: 0.2, 20: 0.3}, "worker_batch": None, "global_batch": 20}, "needs `worker_batch`"),
        ({"grad_mb": 140_000}, "No GPU could hold this model. .* over 560 GB"),
        ({"global_batch": 4, "curve": {1: 0.1, 4: 0.2}, "workers": [8], "step_s": None}, "cannot be split among 8"),
        ({"global_batch": 4, "curve": "fast"}, "`curve` is a file or pairs"),
        ({"step_s": 0}, "step_s`? cannot be .*a positive number"),
        ({"step_s": float("nan")}, "step_s`? cannot be .*a positive number"),
        ({"step_s": None}, "`step_s`"),
        ({"grad_mb": None}, "`grad_mb`"),
        ({"overlap": 1.5}, "overlap`? cannot be 1.5"),
        ({"inter": -1}, "inter`? cannot be -1"),
        ({"inter": "wifi"}, "not a positive number, a file or a preset"),
        ({"inter": None, "workers": [4]}, "`inter`"),
        ({"workers": [0]}, r"workers`? cannot be \[0\]"),
        ({"workers": "many"}, "workers`? cannot be 'many'"),
        ({"workers": True}, "workers`? cannot be True"),
        ({"curve": [0.1, 0.2]}, "`curve` is a file or pairs"),
        ({"curve": [(8, 0.1, 3)]}, "`curve` is a file or pairs"),
        ({"curve": {8: None}}, "`curve` is a file or pairs"),
        ({"curve": 8}, "`curve` is a file or pairs"),
        ({"diagnosis": 3}, "diagnosis`? cannot be 3"),
        ({"intra": [3]}, "intra`? cannot be"),
        ({"intra": "-3"}, "-3 is not a positive number"),
        ({"critical_batch": "-3"}, "critical_batch`? cannot be -3"),
        ({"fewest_steps": 9}, "`fewest_steps` needs `critical_batch`"),
        ({"gpus_per_node": None}, "gpus_per_node`? cannot be None"),
        ({"node_samples_per_s": 1e4}, "cannot be far over 100, which is linear scaling"),
        ({"workers": [2048]}, "up to 1,024"),
        ({"diagnosis": paths.REFERENCE / "batch-lr.json"}, "not of diagnosis"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(scalelab.BadInput, match=message) as refusal:
        forecast(**given)
    assert "--" not in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("loose", "exact"),
    [
        ({"workers": 16}, {"workers": [16]}),
        ({"workers": "8,4"}, {"workers": [4, 8]}),
        ({"workers": range(2, 4)}, {"workers": [2, 3]}),
        ({"step_s": "0.2", "grad_mb": "1000", "intra": "100", "gpus_per_node": "2"}, {}),
        ({"curve": [(32, 0.3), ["8", 0.1]]}, {"curve": {8: 0.1, 32: 0.3}}),
        ({"curve": ", ".join(f"{n}:0.25" for n in range(1, 60))}, {"curve": dict.fromkeys(range(1, 60), 0.25)}),
    ],
)
def test_an_argument_whose_meaning_is_plain_is_accepted(loose, exact):
    assert forecast(**loose) == forecast(**exact)


@pytest.mark.parametrize("name", inspect.signature(scalelab.forecast_scaling).parameters)
def test_no_argument_of_the_wrong_kind_gets_through(name):
    for wrong in (object(), [None], {"a": "b"}, True, float("inf"), "nonsense", 1j):
        with pytest.raises(scalelab.BadInput):
            forecast(**{"critical_batch": 80, name: wrong})


def test_the_command_takes_a_number_for_a_link_and_names_its_flags():
    options = "forecast --step-s 0.2 --worker-batch 10 --grad-mb 1000 --intra 3 --json --workers"
    assert (
        json.loads(CliRunner().invoke(cli, f"{options} 2,4").stdout)
        == forecast(intra=3, inter=None, gpus_per_node=8, workers=[2, 4])[0]
    )
    assert str(CliRunner().invoke(cli, f"{options} 16").exception).endswith("give --inter.")


def test_a_link_that_is_given_twice_is_refused():
    options = "forecast --step-s 0.2 --worker-batch 10 --grad-mb 100 --intra nvlink-a100 --intra-gbytes-s 5"
    assert str(CliRunner().invoke(cli, options).exception) == "Give --intra or --intra-gbytes-s, and not both."


@pytest.mark.slow
def test_the_command_without_torch_and_its_page(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from scalelab.cli import main; main()"
    options = "--step-s 0.2 --worker-batch 10 --grad-mb 1000 --gpus-per-node 2 --intra-gbytes-s 100 --inter-gbytes-s 10"
    command = [
        sys.executable,
        "-c",
        code,
        "forecast",
        *options.split(),
        "--workers",
        "4,8",
        "--json",
        "--out",
        tmp_path,
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert (
        json.loads(ended.stdout)
        == forecast(workers=[4, 8])[0]
        == scalelab.load_answer(tmp_path / "forecast.json").as_dict()
    )
    page = (tmp_path / "forecast.html").read_text("utf-8")
    assert page.count("<img") == 2 and "modelled, not measured" in page


@pytest.mark.slow
def test_the_notebook_runs_as_shipped(tmp_path):
    text, figures = run_copy("forecast", tmp_path)
    assert text.startswith("Modelled, not measured: 1,024 workers") and figures == 2
