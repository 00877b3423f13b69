"""Whole tunings of fine-tunings. Each chosen cure counts as a gain here, so that no test rests on a timing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scalelab
from scalelab import RunFailed
from scalelab.tune import curves, search
from tests.helpers import assert_shareable, without_pictures
from tests.tune.test_tune import advice, only, outcomes, project  # noqa: F401

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FOUR = ("no-checkpointing", "larger-micro-batches", "pad-to-longest", "fused-attention")


@pytest.fixture
def scripts(project, monkeypatch):  # noqa: F811
    shutil.copytree(Path(__file__).parent / "scripts", project, dirs_exist_ok=True)
    monkeypatch.setattr(search.Search, "_prove", lambda _: None)
    monkeypatch.setattr(curves, "MOST_STEPS", 50)
    return project


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["plain_loop.py", "fine_tuning.py"])
def test_four_cures_train_the_same_in_a_plain_loop_and_under_the_trainer(scripts, monkeypatch, name, device):
    only(monkeypatch, *FOUR)
    monkeypatch.setattr(search.Search, "_offers", once_each(search.Search._offers))
    tuning = scalelab.tune_script(sys.executable, [name, device], budget_s=1800, out="out")
    assert {each["id"] for each in tuning.as_dict()["changes"]} == set(FOUR), str(tuning)
    assert device == "cuda" or set(map(outcomes(tuning.as_dict()).get, FOUR)) == {"exact"}
    assert tuning.result.diagnosis.experiments["script"].usage.padding_share > 0.7
    assert "similar length" in advice(tuning)["group-by-length"]["remedy"]
    assert "group" not in tuning.patch.read_text()
    subprocess.run(["patch", "-p1", "-i", tuning.patch], check=True)
    compile(Path(name).read_text(), name, "exec")


def once_each(offers):
    return lambda found: (each for each in offers(found) if each.cure.id not in found.outcomes)


def rewrite(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def kept_on_eight(*command):
    ranks = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    tuning = scalelab.tune_script(sys.executable, [*ranks, *command], gpus=8, budget_s=1800, out="out")
    assert "patch -p1" in str(tuning)
    return {each["id"] for each in tuning.as_dict()["changes"]}


@pytest.mark.parametrize("device", DEVICES)
def test_fsdps_cures_over_a_rehearsed_link(scripts, monkeypatch, device):
    only(monkeypatch, "no-resharding", "fsdp-no-sync")
    assert kept_on_eight("sharded.py", device) == {"no-resharding", "fsdp-no-sync"}


@pytest.mark.gpu
def test_fsdps_cures_with_its_wrapper(scripts, monkeypatch):
    only(monkeypatch, "no-resharding", "fsdp-no-sync")
    rewrite("sharded.py", "import fully_shard", "import FullyShardedDataParallel")
    loop = "for layer in [*model, model]:\n    fully_shard(layer, mesh=mesh)"
    rewrite("sharded.py", loop, "model = FullyShardedDataParallel(model)")
    assert kept_on_eight("sharded.py", "cuda") == {"no-resharding", "fsdp-no-sync"}


@pytest.mark.gpu
def test_weights_stay_gathered_under_the_trainer(scripts, monkeypatch):
    only(monkeypatch, "no-resharding")
    rewrite("fine_tuning.py", "gradient_checkpointing=True", 'fsdp="full_shard auto_wrap"')
    assert kept_on_eight("fine_tuning.py", "cuda") == {"no-resharding"}


@pytest.mark.gpu
def test_cuda_graphs_under_the_trainer(scripts, monkeypatch):
    only(monkeypatch, "cuda-graphs")
    rewrite("fine_tuning.py", "gradient_checkpointing=True,", "")
    rewrite("fine_tuning.py", "gradient_accumulation_steps=4,", "")
    monkeypatch.setattr(search.Search, "_compare_curves", lambda _: None)
    tuning = scalelab.tune_script(sys.executable, ["fine_tuning.py", "cuda"], budget_s=1800, out="out")
    assert tuning.patch and 'torch_compile_mode="reduce-overhead"' in tuning.patch.read_text(), str(tuning)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cure_that_rounds_is_trained_beside_three_seeds_and_drawn(scripts, monkeypatch, device):
    only(monkeypatch, "bf16")
    tuning = scalelab.tune_script(sys.executable, ["plain_loop.py", device], budget_s=1800, out="out")
    losses = tuning.result.curves
    assert [len(each) for each in losses.values()] == [50] * 4 and len(set(map(tuple, losses.values()))) == 4
    assert outcomes(tuning.as_dict())["bf16"] == "rounding" and "Over 50 steps" in tuning.as_dict()["answer"]
    if device == "cpu":
        assert "The loss in a longer run" in without_pictures(tuning.report("out"))
        assert_shareable(scripts / "out")


def test_an_interrupt_keeps_what_was_proven(scripts, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    only(monkeypatch, "no-checkpointing")
    monkeypatch.setattr(search.Search, "_prove", interrupt)
    Path("out").mkdir()
    Path("out/tuning.ipynb").write_text("the user's own")
    with pytest.raises(KeyboardInterrupt):
        scalelab.tune_script(sys.executable, ["plain_loop.py", "cpu"], budget_s=1800, out="out")
    assert "+            x = block(x, mask)" in Path("out/tune.patch").read_text()
    assert Path("out/tuning.ipynb").read_text() == "the user's own"
    assert "search's own" in scalelab.load_answer("out/tuning.json").as_dict()["answer"]
    assert "patch -p1 < out/tune.patch" in capsys.readouterr().err


def test_a_start_up_counts_against_the_budget(scripts):
    Path("train.py").write_text("import time\ntime.sleep(3600)")
    with pytest.raises(RunFailed, match="counts every start-up"):
        scalelab.tune_script(sys.executable, ["train.py"], budget_s=6, startup_s=3600, out="out")
