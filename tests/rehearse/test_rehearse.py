"""Rehearsals of real scripts. They check what is counted, found and left behind, and never how long anything took."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scalelab
from scalelab.cures import CURES
from scalelab.diagnose import experiment as diagnosing
from scalelab.rehearse import experiment
from tests.diagnose.test_diagnose import SCRIPTS, nothing_is_left  # noqa: F401
from tests.helpers import assert_shareable, in_process

pytestmark = pytest.mark.slow

JOB = Path(__file__).parent / "job.py"
PARALLEL = Path(__file__).parents[2] / "benchmarks" / "scripts" / "parallel.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ON_CPU = "CUDA_VISIBLE_DEVICES="
WEIGHT_BYTES = 4 * (100 * 16 + 16 * 100 + 100)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    for name in ("PATIENCE_S", "BLOCK_S"):
        monkeypatch.setattr(experiment, name, 0)
    monkeypatch.setattr("scalelab.harness.tracing.TRACE_S", 0.2)
    monkeypatch.setattr(experiment, "LOOK_S", 0.1)
    monkeypatch.chdir(tmp_path)
    shutil.copy(JOB, tmp_path)


@pytest.fixture
def no_baseline(monkeypatch):
    add = experiment.Experiment._add
    monkeypatch.setattr(experiment.Experiment, "_add", lambda self, words, gpus: gpus != 1 and add(self, words, gpus))


def rehearse(*command, **options):
    return scalelab.rehearse_script(command[0], command[1:], **options).as_dict()


def line_of(comment):
    return next(n for n, line in enumerate(JOB.read_text().splitlines(), 1) if line.endswith(f"# {comment}"))


def sent(run):
    return {f"{each['kind']} {each['group_size']}": [each["calls"], each["bytes"]] for each in run["collectives"]}


def found(answer):
    return {finding["id"]: finding for finding in answer["findings"]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_ddp_job_on_each_count_and_link(device, tmp_path):
    Path("last.pt").write_text("kept")
    command = [*TORCHRUN, "--nproc-per-node", 8, "job.py", device, "chore", "saves"]
    options = {"gpus": [8, 64], "inter": ["ib-8x400g", 0.001], "cores_per_gpu": 1, "price": 2}
    rehearsal = scalelab.rehearse_script(command[0], command[1:], **options)
    answer = rehearsal.as_dict()
    node, fast, slow = answer["runs"]
    assert [(run["gpus"], run["nodes"], run["intra"], run["inter"]) for run in answer["runs"]] == [
        (8, 1, "nvlink-h100", None),
        (64, 8, "nvlink-h100", "ib-8x400g"),
        (64, 8, "nvlink-h100", "0.001 GB/s"),
    ]
    assert (sent(node), sent(slow)) == ({"all_reduce 8": [1, WEIGHT_BYTES]}, {"all_reduce 64": [1, WEIGHT_BYTES]})
    assert slow["lines"][0]["where"] == {"file": "job.py", "line": line_of("backward")}
    assert slow["collectives"][0]["seconds"] == pytest.approx(2 * 63 / 64 * WEIGHT_BYTES / 1e6, rel=0.03)
    assert slow["step_s"] > 0.5 * slow["collectives"][0]["seconds"]  # a busy machine only makes it longer
    assert fast["global_batch"] == 320 and fast["tokens_per_s"] == pytest.approx(12 * fast["samples_per_s"])
    assert fast["epoch_hours"] * 3600 == pytest.approx(20 * fast["step_s"])
    assert fast["low"] <= fast["step_s"] < fast["high"] and fast["speedup"] and fast["peak_memory_bytes"]
    assert found(answer)["rank-0-work"]["where"]["line"] == line_of("chore")
    assert "epoch-not-split" not in found(answer) and {job.cores for job in rehearsal.result.jobs} == {1}
    assert Path("last.pt").read_text() == "kept"
    rehearsal.save(tmp_path / "out" / "rehearsal.json")
    assert scalelab.load_answer(tmp_path / "out" / "rehearsal.json").as_dict()["runs"][1]["global_batch"] == 320
    assert_shareable(tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "replicas"),
    [("ddp", 4), ("fsdp1", 4), ("fsdp2", 4), ("hsdp", 4), ("tp", 1), ("fsdp2+tp", 2), ("functional", 4)],
)
def test_it_sends_what_four_real_ranks_do(kind, replicas, no_baseline):
    command = [*TORCHRUN, "--standalone", "--nproc-per-node", "4", PARALLEL, kind]
    real = subprocess.check_output([*command, "--count"], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    [run] = rehearse(ON_CPU, *command)["runs"]
    assert sent(run) == json.loads(real) != {}
    assert run["global_batch"] == 8 * replicas


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fsdp1", "hsdp", "fsdp2+tp", "functional --compile", "ddp --compile"])
def test_every_kind_runs_on_a_gpu(kind, no_baseline):
    [run] = rehearse(sys.executable, PARALLEL, *kind.split(), gpus=4, intra=0.001)["runs"]
    assert run["collectives"] and run["step_s"] > 0.5 * sum(each["seconds"] for each in run["collectives"])


def test_a_groups_place_decides_its_link(no_baseline):
    command = [ON_CPU, *TORCHRUN, "--nnodes", 4, "--nproc-per-node", 2, PARALLEL, "hsdp"]
    [run] = rehearse(*command, intra=1, inter=0.1)["runs"]
    assert (run["gpus"], run["nodes"]) == (8, 4)
    each = {each["kind"]: each["seconds"] * 1e9 / each["bytes"] for each in run["collectives"]}
    # The replicas' two groups share the network. Gloo all-reduces for a reduce-scatter, and waits in an all-gather.
    assert each == pytest.approx({"all_gather": 3 / 4, "reduce_scatter": 1, "all_reduce": 2 * 1.5 / 0.1})


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_a_trainer_needs_no_launcher(framework, no_baseline):
    [run] = rehearse(ON_CPU, sys.executable, SCRIPTS / "frameworks.py", framework, "out", gpus=16)["runs"]
    assert run["global_batch"] == 16 * 8 and run["step_s"] and sent(run)["all_reduce 16"][1] >= 36
    assert not Path("out").exists()


@pytest.mark.parametrize(("does", "sample_tokens"), [("packs", 12), ("flat", None)])
def test_samples_and_tokens_of_other_shapes_of_input(does, sample_tokens, no_baseline):
    answer = rehearse(sys.executable, "job.py", does, "short", gpus=[8, 64])
    [run] = answer["runs"]
    assert run["global_batch"] == 40 and "On 64 GPUs" in found(answer)["not-rehearsed"]["message"]
    assert run["tokens_per_s"] == (sample_tokens and pytest.approx(sample_tokens * run["samples_per_s"]))


@pytest.mark.parametrize("tool", [scalelab.rehearse_script, scalelab.diagnose_script])
def test_looking_at_a_script_keeps_none_of_its_tensors(tool, no_baseline):
    answer = tool(TORCHRUN[0], [*TORCHRUN[1:], "--nproc-per-node", 2, JOB.with_name("frugal.py")], budget_s=30)
    assert "a tensor was kept" not in answer.result.model_dump_json()


def test_a_diagnosis_counts_a_short_epochs_last_batch_as_what_it_holds():
    answer = scalelab.diagnose_script("job.py", ["few"], workers=2, budget_s=20).as_dict()
    assert [count["global_batch"] for count in answer["scaling"]] == [5, round(56 / 6)]


def test_a_short_epochs_last_batch_counts_as_what_it_holds(no_baseline):
    rehearsal = scalelab.rehearse_script("job.py", ["few"], gpus=8)
    [run] = rehearsal.as_dict()["runs"]
    assert run["samples_per_s"] * run["epoch_hours"] * 3600 == pytest.approx(56)
    assert rehearsal.result.jobs[0].unloaded_samples


def test_accelerate_launch_gives_the_count(no_baseline):
    script = (SCRIPTS / "frameworks.py").read_text().replace("cpu=True, ", "")
    Path("train.py").write_text(script.replace("from helpers import summarise", "summarise = id"))
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 4]
    [run] = rehearse(ON_CPU, *launcher, "train.py", "accelerate", "out")["runs"]
    assert (run["global_batch"], sent(run)["all_reduce 4"]) == (32, [1, 36])


def test_a_script_that_spawns_its_own_ranks_keeps_its_count():
    answer = rehearse(sys.executable, "job.py", "spawns")
    assert [(run["gpus"], run["speedup"]) for run in answer["runs"]] == [(4, None)]
    assert "its own world size of 4" in found(answer)["not-rehearsed"]["message"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_out_of_memory_is_an_answer_with_the_count_from_which_it_fits(device):
    answer = rehearse(*[ON_CPU] * (device == "cpu"), sys.executable, "job.py", device, "large", "fsdp", gpus=8)
    [run] = answer["runs"]
    assert (run["fits"], run["step_s"], run["samples_per_s"], answer["fewest_gpus"]) == (False, None, None, 16)
    assert "It fits on 16 GPUs" in answer["answer"] and "from 16" in found(answer)["out-of-memory"]["remedy"]


def test_a_variant_is_rehearsed_beside_it_and_a_missing_sampler_is_named():
    answer = rehearse(sys.executable, "job.py", "unsplit", gpus=4, tries="fsdp")
    assert [(run["arguments"], sorted(sent(run))) for run in answer["runs"]] == [
        ("", ["all_reduce 4"]),
        ("fsdp", ["all_gather 4", "all_reduce 4", "reduce_scatter 4"]),  # the GradScaler all-reduces
    ]
    assert answer["answer"].startswith("On 4 GPUs, each rank reads the whole data set")


@pytest.mark.parametrize(
    ("does", "comment", "said"),
    [("pipeline", "receives", "pipeline stages"), ("message", "listens", "a message"), ("file", "polls", "file")],
)
def test_what_one_rank_cannot_stand_for_is_refused_with_its_line(does, comment, said):
    with pytest.raises(scalelab.BadInput, match=rf"cannot be rehearsed.*{said}.* at job.py:{line_of(comment)}\."):
        rehearse(sys.executable, "job.py", does, gpus=[2, 8])


@pytest.mark.parametrize(("options", "said"), [({"gpus": 8}, "does not join a process group"), ({}, "Say how many")])
def test_a_script_that_trains_alone_gets_no_number(options, said):
    with pytest.raises(scalelab.BadInput, match=said):
        rehearse(sys.executable, "job.py", "alone", **options)


def test_the_command_writes_a_page(monkeypatch, capsys):
    assert in_process(monkeypatch, "rehearse", "--gpus", "8", "--json", "--out", "out", "job.py") == 0
    answer = json.loads(capsys.readouterr().out)
    page = Path("out/rehearsal.html").read_text("utf-8")
    assert "Rehearsed on a CPU" in answer["answer"] and "Rehearsed on a CPU" in page and page.count("<img") == 3
    assert_shareable(Path("out").absolute())


def test_a_diagnosis_on_one_device_gives_the_command():
    diagnosis = scalelab.diagnose_script(sys.executable, ["job.py", "alone"], budget_s=30)
    assert str(diagnosis).endswith(f"scalelab rehearse --gpus 8,64 {sys.executable} job.py alone")
    assert "scalelab rehearse --gpus 8,64" in diagnosis.as_dict()["answer"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fault", ["", "unsplit"])
def test_a_diagnosis_rehearses_ranks_that_would_share_a_gpu_unless_they_show_a_fault(device, fault, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(diagnosing, "_shares_nccl_gpu", lambda _: True)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    answer = scalelab.diagnose_script("job.py", [device, fault], workers=2, budget_s=60).as_dict()
    if fault:
        assert answer["verdict"] == "duplicate-data" and answer["worker_kind"] != "rehearsed"
        return
    assert (answer["worker_kind"], answer["workers"], answer["scaling_mode"]) == ("rehearsed", 2, "weak")
    assert "it was rehearsed" in answer["answer"] and "nvlink-h100" in found(answer)["rehearsed"]["message"]
    assert "communication" in {cause["id"] for cause in answer["causes"]}
    assert {"imbalance", "contention"} <= answer["not_measured"].keys()


def test_tune_tries_its_cures_for_the_exchange_over_a_rehearsed_link(monkeypatch, tmp_path):
    monkeypatch.setattr("scalelab.tune.search.CURES", [cure for cure in CURES if cure.id == "half-exchange"])
    monkeypatch.setattr("scalelab.tune.experiment.DIAGNOSIS_S", 15)
    monkeypatch.setattr("scalelab.tune.search.TRY_S", 3)
    tuning = scalelab.tune_script("job.py", gpus=16, inter=0.0002, out=tmp_path / "out")
    assert "half-exchange" in tuning.result.experiments
    assert "Rehearsed on 16 GPUs over nvlink-h100 + 0.0002 GB/s" in tuning.as_dict()["answer"]
