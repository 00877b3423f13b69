"""The user's own command is what runs, whichever launcher it has. Nothing here depends on how long anything took."""

import os
import select
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import scalelab
from scalelab.harness.launch import Launch
from scalelab.harness.node import Running
from tests.diagnose.test_diagnose import SCRIPTS, batches, ids, nothing_is_left, snapshot  # noqa: F401

pytestmark = pytest.mark.slow
TORCHRUN = "torchrun --nproc-per-node 2"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    shutil.copy(SCRIPTS / "awkward.py", tmp_path / "train.py")
    shutil.copy(SCRIPTS / "awkward.py", tmp_path / "src" / "inner.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def diagnose(command, **options):
    before = snapshot(Path.cwd())
    found = scalelab.diagnose_script(command, budget_s=600, **options)
    assert snapshot(Path.cwd()) == before
    return found.as_dict()


@pytest.mark.parametrize(
    ("command", "counts"),
    [
        ("env A=1 python -m torch.distributed.run --nproc-per-node 3 --master-port 1 train.py plain", [1, 3]),
        ("accelerate launch --multi_gpu --num_processes 2 train.py plain", [1, 2]),
        ("PYTHONPATH=src python -m inner no-rank", [1]),
        ("train.py slurm", [1, 2]),
    ],
)
def test_the_commands_own_count_is_the_largest(command, counts):
    answer = diagnose(command)
    assert batches(answer) == [(count, 4 * count) for count in counts] and answer["command"] == command.replace(
        "slurm", "…"
    )


def test_a_shell_script_that_sets_up_its_run(project):
    (project / "run.sh").write_text(
        f"set -euo pipefail\nexport PYTHONPATH=src\nrm -rf train.py\nmkdir -p runs/1\ncp run.sh runs/1\n"
        f"{TORCHRUN} -m inner plain 2>&1 | tee runs/1/log\n"
    )
    assert batches(diagnose("bash run.sh")) == [(1, 4), (2, 8)]


def test_a_blocked_write_names_the_path_and_the_option(project):
    (project / "run.sh").write_text("python train.py plain > train.log\n")
    with pytest.raises(scalelab.RunFailed, match=f"add `writable` {project}/train.log"):
        diagnose("bash run.sh")


def test_a_script_that_goes_on_without_a_blocked_write_is_told_so(project):
    (project / "run.sh").write_text("date > started.log\npython train.py no-rank\n")
    assert "started.log was blocked" in ids(diagnose("bash run.sh"))["blocked-write"]["message"]


def test_a_script_that_needs_a_host_stops_until_it_is_opened(project):
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        port = server.getsockname()[1]
        (project / "run.sh").write_text(f"exec 3<>/dev/tcp/127.0.0.1/{port} || $1\npython train.py no-rank\n")
        with pytest.raises(scalelab.RunFailed, match=f"add `allow_hosts` 127.0.0.1:{port}") as failure:
            diagnose("bash run.sh exit")
        assert "writable" not in str(failure.value)
        assert f"127.0.0.1:{port}" in ids(diagnose("bash run.sh true"))["blocked-connection"]["message"]
        assert not select.select([server], [], [], 0)[0]
        assert "blocked-connection" not in ids(diagnose("bash run.sh exit", allow_hosts=f"localhost:{port}"))
        assert select.select([server], [], [], 0)[0]


def test_a_script_that_refuses_a_count_in_words_of_its_own_is_not_started_again(monkeypatch):
    monkeypatch.setattr("scalelab.diagnose.experiment.say", (said := []).append)
    answer = diagnose(f"{TORCHRUN} train.py misconfigured")
    assert answer["baseline"] == "alone" and "asked for two cards" in ids(answer)["baseline-alone"]["message"]
    assert not [each for each in said if "starting it alone" in each]


def test_more_ranks_than_gpus_share_them_whatever_the_error_says(monkeypatch):
    monkeypatch.setattr("scalelab.harness.node.gpu_count", lambda: 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = scalelab.diagnose_script(f"{TORCHRUN} train.py one-card", budget_s=600)
    assert found.result.experiments["script"].facts["forced_sockets"]


@pytest.mark.parametrize("when", ["start", "rounds"])
def test_a_hang_with_p2p_is_that_trials_finding(when, monkeypatch):
    def limit_s(launch):
        return 0 if launch.may_hang and "hanging" in str(launch.gather(Running.rank_outputs)) else 600

    own_converse = Launch._converse

    def converse(launch, order, *args):
        if launch.may_hang and getattr(order, "round", None) is not None:
            monkeypatch.setattr("scalelab.harness.launch.LEAST_PATIENCE_S", 1)
            for process in launch.cluster._node.commands[launch.number].pythons():
                process.suspend()
        try:
            return own_converse(launch, order, *args)
        finally:
            monkeypatch.setattr("scalelab.harness.launch.LEAST_PATIENCE_S", 600)

    monkeypatch.setattr(Launch, "startup_limit_s", limit_s)
    monkeypatch.setattr(Launch, "_converse", converse)
    monkeypatch.setattr("scalelab.harness.node.telling_lines", lambda _: ["Channel 00 : 0[0] -> 1[1] via SHM/direct"])
    answer = diagnose(f"NCCL_P2P_DISABLE=1 {TORCHRUN} train.py p2p-hangs-at-{when}", startup_s=1)
    assert "Keep NCCL_P2P_DISABLE" in ids(answer)["transport-hangs"]["message"]
    assert answer["baseline"] == "script" and answer["speedup"] and not {"no-p2p", "counts-left-out"} & set(ids(answer))


def test_a_console_script_in_an_environment_without_scalelab(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "theirs"], check=True)
    [packages] = project.glob("theirs/lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "scalelab" not in each.name:
            (packages / each.name).symlink_to(each)
    python, tool = project / "theirs" / "bin" / "python", project / "theirs" / "bin" / "trainer"
    assert subprocess.run([python, "-Bc", "import scalelab"], capture_output=True).returncode
    check = "import sys; assert sys.prefix.endswith('theirs')"
    tool.write_text(f"#!{python}\n{check}\n{(project / 'train.py').read_text()}")
    tool.chmod(0o700)
    assert batches(scalelab.diagnose_script(f"PATH={tool.parent} trainer no-rank", budget_s=600).as_dict()) == [(1, 4)]


@pytest.mark.parametrize("how", ["exclusive", "adam"])
def test_counts_that_do_not_fit_side_by_side_run_in_turn(how):
    answer = diagnose(f"{TORCHRUN} train.py {how}")
    assert answer["baseline"] == "script" and "not-interleaved" in ids(answer)


def test_a_fixed_world_size_is_compared_with_one_rank_alone():
    answer = diagnose(f"{TORCHRUN} train.py fixed-world")
    assert answer["baseline"] == "alone" and "world size of 2" in ids(answer)["baseline-alone"]["message"]


def test_a_script_that_ends_ahead_of_gloos_threads_has_not_crashed():
    with pytest.raises(scalelab.RunFailed, match=r"^The script ended after 2"):
        diagnose(f"{TORCHRUN} train.py ends", workers=[2])


def test_a_quoted_error_keeps_no_secret():
    found = scalelab.diagnose_script(
        f"MY_TOKEN=s3cr3t-a {TORCHRUN} train.py refuses --hf_token s3cr3t-b --x s3cr3t-c", budget_s=600
    )
    assert "one is too few" in str(found.as_dict())
    assert "s3cr3t" not in f"{found.as_dict()}{found.result.model_dump_json()}"


@pytest.mark.parametrize("how", ["exports", "spawn", "forkserver"])
def test_exports_and_loader_workers_of_any_kind(how):
    answer = diagnose(f"python train.py {how}")
    assert batches(answer) == [(1, 4)] and answer["input_share"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("python train.py full-disk", "is full.*set TMPDIR"),
        ("torchrun --nnodes 2 train.py plain", "put scalelab inside the launcher"),
        ("sh -c 'python -c \"import time; time.sleep(600)\" & sleep 1'", "in the background.*remove the &"),
        ("python -I train.py plain", "a Python that scalelab is not in"),
        ("sh -c 'PATH=$PATH; srun python train.py plain'", "srun -n 1 scalelab diagnose"),
    ],
)
def test_what_cannot_be_diagnosed_is_named(command, message, project, monkeypatch):
    (project / "src" / "srun").touch(0o700)
    monkeypatch.setenv("PATH", f"{project / 'src'}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(scalelab.RunFailed, match=message):
        scalelab.diagnose_script(command, budget_s=600)
