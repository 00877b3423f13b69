"""Whole tunings of real scripts. Each chosen cure counts as a gain here, so that no test rests on a timing."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import scalelab
from scalelab import BadInput, RunFailed
from scalelab.cures import CURES, Cure, loading
from scalelab.cures.source import edits
from scalelab.harness.launch import Launch
from scalelab.tune import experiment, search, versions
from tests.diagnose.test_diagnose import nothing_is_left, snapshot  # noqa: F401
from tests.helpers import assert_shareable, in_process, run_copy

slow = pytest.mark.slow


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "project", tmp_path / "project")
    (folder / "weights.pt").write_text("precious")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(versions, "MOST_ROUNDS", 3)
    monkeypatch.setattr(versions, "LONG_EPOCH_END_S", 600)
    monkeypatch.setattr(search, "PROOF_BLOCK_S", 0.1)
    monkeypatch.setattr(search, "SURE_GAIN", 0)
    monkeypatch.setattr(search.Search, "_no_help", lambda *_: "")
    return folder


def only(monkeypatch, *names, more=()):
    cures = [*(cure for cure in CURES if cure.id in names), *more]
    monkeypatch.setattr(search, "CURES", [replace(cure, saves_s=lambda _: 100) for cure in cures])


def outcomes(answer):
    return {each["id"]: each.get("numerics") or each["why"] for each in answer["changes"] + answer["rejected"]}


def advice(tuning):
    return {each["id"]: each for each in tuning.as_dict()["advice"]}


@slow
def test_a_patch_over_two_files_from_the_command_line(project, monkeypatch, capsys, tmp_path):
    def other_rate(script):
        return [script.call("optimizer", "SGD").set_keyword("lr", "0.2")]

    def typo(script):
        return [script.call("optimizer", "SGD").set_keyword("fuzed", "True")]

    more = [Cure(each.__name__, "", None, each, lambda _: [], "exact", ()) for each in (other_rate, typo)]
    only(monkeypatch, "gc-in-loop", "loader-workers", more=more)
    monkeypatch.setattr(loading, "_more_workers", lambda _: 2)
    before, out = snapshot(project), tmp_path / "out"
    words = ["--json", "--budget", 900, "--out", out, sys.executable, "train.py", "--token", "hunter2hunter2"]
    assert in_process(monkeypatch, "tune", *words) == 0
    assert snapshot(project) == before
    found = outcomes(answer := json.loads(capsys.readouterr().out))
    assert (found["gc-in-loop"], found["loader-workers"]) == ("exact", "exact")
    assert "computes something else" in found["other_rate"] and "unexpected keyword argument 'fuzed'" in found["typo"]
    assert {(each["file"], each["line"]) for each in answer["changes"]} == {("train.py", 21), ("parts/loop.py", 24)}
    checks = scalelab.load_answer(out / "tuning.json").result.checks
    assert len(checks["original"].losses) == 5 and checks["patched"].losses == checks["original"].losses
    assert Path(answer["patch"]).resolve() == out / "tune.patch" and "hunter2" not in answer["command"]
    assert_shareable(out)

    subprocess.run(["patch", "-p1", "-i", answer["patch"]], check=True)
    assert "gc" not in Path("parts/loop.py").read_text() and "num_workers=2" in Path("train.py").read_text()
    subprocess.run([sys.executable, "train.py", "--epochs", "2"], check=True)


@slow
def test_spawned_ranks_run_the_patched_source(project, monkeypatch, tmp_path):
    only(monkeypatch, "no-sync", "half-exchange")
    found = scalelab.tune_script(f"{sys.executable} train.py --spawn", budget_s=900, out=tmp_path / "out")
    assert outcomes(found.as_dict()) == {"no-sync": "exact"} and found.result.crossed_epoch
    assert "only float16" in advice(found)["half-exchange"]["remedy"] and "comm_hook" not in found.patch.read_text()
    assert 'nullcontext() if number % 4 == 3 else getattr(model, "no_sync"' in found.patch.read_text()
    assert "Beyond the patch and its speed-up, there is advice" in " ".join(str(found).split())


CROPS = """import numpy as np, torch
class Crops(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, _):
        return torch.tensor([np.random.rand()])
loader = torch.utils.data.DataLoader(Crops(), 4, worker_init_fn={seeding})
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range({epochs}):
    for x in loader:
        model(x * {scale}).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@slow
def test_workers_that_get_one_seed_are_seen_by_the_rule_and_by_the_check(project, monkeypatch):
    Path("train.py").write_text(CROPS.format(seeding="lambda _: np.random.seed(0)", epochs=1, scale=1))
    only(monkeypatch, "loader-workers")
    monkeypatch.setattr(loading, "_more_workers", lambda _: 2)
    found = scalelab.tune_script(sys.executable, ["train.py"], budget_s=900, out="out")
    answer, said = found.as_dict(), advice(found)["loader-workers"]
    assert (answer["patch"], answer["speedup"], answer["changes"], said["where"]["line"]) == (None, None, [], 7)
    assert "numbers of its own" in said["remedy"] and "did change what is trained" in said["remedy"]
    assert "num_workers=2" in said["remedy"] and said["speedup"]["value"] > 0
    assert answer["answer"].startswith("There is no patch, but advice with a gain")
    assert found.result.crossed_epoch is False  # it ends with its only epoch
    assert "It is not in the patch" in found.report("out").read_text()


@slow
def test_a_change_that_shows_only_in_the_second_epoch_is_caught(project, monkeypatch):
    def other_scale(script):
        file, _ = script.call("loader", "Loader")
        [name] = [each for each in file.find(edits.cst.Name, 12) if each.value == "epoch"]
        return [edits.replace(file, name, "0")]

    Path("train.py").write_text(CROPS.format(seeding=None, epochs=2, scale="(1 + epoch)"))
    only(monkeypatch, more=[Cure("other-scale", "", None, other_scale, lambda _: [], "exact", ())])
    found = scalelab.tune_script(sys.executable, ["train.py"], budget_s=900, out="out")
    assert found.result.crossed_epoch and "computes something else" in outcomes(found.as_dict())["other-scale"]


def test_a_tuning_from_before_there_was_advice_still_opens():
    found = scalelab.load_answer(Path(__file__).parents[2] / "docs/example/tuning.json")
    assert [each["id"] for each in found.as_dict()["changes"]] == ["bf16", "torch-compile"]
    assert "Caution (torch-compile)" in str(found)


@slow
def test_with_nothing_to_gain_there_is_no_patch_and_an_earlier_one_goes(project, monkeypatch):
    only(monkeypatch, "bf16")
    Path("tune.patch").write_text("earlier")
    found = scalelab.tune_script(sys.executable, ["train.py"], exact=True, out=".")
    answer = found.as_dict()
    assert (answer["patch"], answer["speedup"], answer["changes"]) == (None, None, [])
    assert answer["answer"].startswith("There is no patch") and "lowers the precision" in outcomes(answer)["bf16"]
    assert not Path("tune.patch").exists() and found.report("out").is_file()


@slow
@pytest.mark.parametrize("together", [True, False])
def test_the_users_own_ideas_are_compared_by_samples(project, monkeypatch, together):
    monkeypatch.setattr(Launch, "has_room_for", lambda *_: together)
    monkeypatch.setattr(versions, "LAUNCHES_IN_TURN", 2)
    found = scalelab.tune_script(sys.executable, ["train.py"], tries=["--batch 12", "--no-such-flag"], budget_s=900)
    answer, proof = found.as_dict(), found.result.experiments["proof"]
    assert [point.global_batch for point in proof.points] == [16, 48] and proof.facts["in_turn"] != together
    [idea] = answer["tries"]
    assert idea["batch_differs"] and "48 samples, not 16" in answer["answer"] and answer["patch"] is None
    steps = [[each.elapsed_s / each.steps for each in point.samples] for point in proof.points]
    ratios = [3 * before / after for before, after in zip(*steps, strict=True)]
    assert min(ratios) <= answer["speedup"]["value"] <= max(ratios)
    assert "unrecognized arguments" in outcomes(answer)["--no-such-flag"]
    assert found.report("out").is_file()


@slow
def test_arguments_that_never_reach_the_script_are_no_comparison(project):
    Path("run.sh").write_text(f"{sys.executable} train.py\n")
    with pytest.raises(RunFailed, match="does not pass added arguments on"):
        scalelab.tune_script("bash run.sh", tries="--batch 12")


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"tries": [" "]}, "needs arguments"),
        ({"tries": ['--name "a']}, "no closing quotation"),
        ({"budget_s": 0}, "budget_s"),
        ({"out": "train.py/out"}, "Cannot write to"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(project, given, said):
    with pytest.raises(BadInput, match=said):
        scalelab.tune_script("train.py", **given)


@slow
def test_the_notebook_runs_as_shipped(tmp_path):
    text, _ = run_copy("tuning", tmp_path, budget_s=60, exact=True)
    assert "patch" in text and "A step takes" in text


ON_A_GPU = """import torch
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(8, (4096,)))
layers = [torch.nn.Conv2d(3, 64, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(64 * 900, 8)]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
loader = DataLoader(data, batch_size=128, shuffle=True)
for epoch in range(10_000):
    for images, labels in loader:
        images, labels = images.cuda(), labels.to("cuda")
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.empty_cache()
"""


@pytest.mark.gpu
def test_the_cures_that_only_a_gpu_has(project, monkeypatch, tmp_path):
    (project / "train.py").write_text(ON_A_GPU)
    only(monkeypatch, "pinned-memory", "empty-cache-in-loop", "tf32", "cudnn-benchmark")
    monkeypatch.setattr(experiment, "DIAGNOSIS_S", 15)
    tuning = scalelab.tune_script("train.py", out=tmp_path / "out")
    found = outcomes(tuning.as_dict())
    assert (found["pinned-memory"], found["empty-cache-in-loop"], found["tf32"]) == ("exact", "exact", "rounding")
    subprocess.run(["patch", "-p1", "-i", tuning.patch], check=True)
    patched = (project / "train.py").read_text()
    assert patched.count("non_blocking=True") == 2
    assert "pin_memory=True" in patched and "cudnn.benchmark = True" in patched and "empty_cache" not in patched


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_the_advice_on_fused_says_resumes_a_checkpoint_under_a_grad_scaler(device):
    def weights_after_resuming(fused, marked):
        weight = torch.nn.Parameter(torch.ones(4, device=device))
        scaler = torch.amp.GradScaler(device)

        def step(optimizer):
            optimizer.zero_grad()
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        earlier = torch.optim.AdamW([weight])
        step(earlier)
        saved = earlier.state_dict()
        saved["param_groups"][0]["fused"] = marked
        resumed = torch.optim.AdamW([weight], fused=fused)
        resumed.load_state_dict(saved)
        step(resumed)
        return weight

    torch.testing.assert_close(weights_after_resuming(True, True), weights_after_resuming(None, None))
    with pytest.raises((AssertionError, RuntimeError)):
        weights_after_resuming(True, None)
