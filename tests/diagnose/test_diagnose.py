"""Diagnoses of real scripts. They check what is counted, found and left behind, and never how long anything took."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import scalelab
from scalelab.harness import launch
from scalelab.harness.bench import Bench
from scalelab.harness.load import Load
from scalelab.harness.node import Running
from scalelab.sandbox.inside.settings import VARIABLE
from scalelab.timing.environments import Unavailable
from scalelab.timing.network import SUBNET, linked_namespaces
from tests.helpers import without_pictures

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "scripts"
CHAIN = {"input", "communication", "imbalance", "contention", "fixed-cost"}
# The command line with three rounds, however noisy the machine is.
QUICK_CLI = "from scalelab import cli; from scalelab.diagnose import experiment; experiment.MOST_ROUNDS = 3; "
QUICK_CLI += "from scalelab.harness import bench; bench.MOST_REPEATED_S = 0; cli.main()"


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch, tmp_path):  # tmp_path first, so that it is not made inside the private folder
    monkeypatch.setattr("scalelab.diagnose.experiment.MOST_ROUNDS", 3)
    monkeypatch.setattr("scalelab.harness.bench.MOST_REPEATED_S", 0)
    with tempfile.TemporaryDirectory() as private:
        monkeypatch.setenv("TMPDIR", private)
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{private}/compiled")
        monkeypatch.setattr(tempfile, "tempdir", private)
        yield private
        assert not script_processes(private)
        assert not list(Path(private).glob("scalelab-*"))


def script_processes(private):
    found = psutil.process_iter(["environ"])
    return [process for process in found if private in (process.info["environ"] or {}).get(VARIABLE, "")]


def diagnose(script, *args, **options):
    found = scalelab.diagnose_script(SCRIPTS / script, args, **{"budget_s": 600, "workers": [1, 2]} | options)
    return found.as_dict(), found.result.experiments["script"]


def ids(answer, key="findings"):
    return {each["id"]: each for each in answer[key]}


def batches(answer):
    return [(row["workers"], row["global_batch"]) for row in answer["scaling"]]


def marked(place):
    """The comment on a line of a test script."""
    file, line = (place["file"], place["line"]) if isinstance(place, dict) else place
    return Path(file).expanduser().read_text().splitlines()[line - 1].partition("  # ")[2]


def under_torchrun(*args):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    found = scalelab.diagnose_script(sys.executable, [*launcher, SCRIPTS / "chores.py", *args], budget_s=600)
    return found.as_dict(), found.result.experiments["script"]


def snapshot(folder):
    return {
        file: file.is_file() and (file.read_bytes(), file.stat().st_mtime_ns, file.stat().st_mode)
        for file in folder.rglob("*")
    }


def test_a_script_with_everything_from_the_command_line(tmp_path):
    (saved := tmp_path / "checkpoints" / "old-run").mkdir(parents=True)
    for name in ("../last.pt", "../best.safetensors", "../epoch-0.pt", "../epoch-999.pt", "model.pt"):
        (saved / name).write_text("precious")
    before, out = snapshot(saved.parent), tmp_path / "out"
    command = [
        "diagnose",
        "--json",
        "--budget",
        "600",
        "--out",
        out,
        SCRIPTS / "everything.py",
        saved.parent,
        "--key=s3cr3t",
    ]
    ended = subprocess.run([sys.executable, "-c", QUICK_CLI, *command], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert snapshot(saved.parent) == before

    answer = json.loads(ended.stdout)
    assert answer["verdict"] == "duplicate-data"
    assert (answer["scaling_mode"], batches(answer)) == ("weak", [(1, 16), (2, 32)])
    assert set(ids(answer, "causes")) == CHAIN
    total = sum(cause["seconds"] for cause in answer["causes"]) + answer["unexplained_s"]
    assert total == pytest.approx(answer["step_s"] - answer["ideal_step_s"], abs=1e-8)
    assert ids(answer)["duplicate-data"]["step_s_after"] and ids(answer)["sync-every-microbatch"]["step_s_after"]
    stored = scalelab.load_answer(out / "diagnosis.json")
    assert stored.as_dict()["step_s"] == pytest.approx(answer["step_s"], rel=1e-4)
    assert stored.result.experiments["script"].facts["restarts"] == 0
    page = without_pictures(out / "diagnosis.html")
    assert page.count("<img") == 4 and "$ …/everything.py …/checkpoints --key=&lt;secret&gt;" in page
    for written in (page, (out / "diagnosis.json").read_text("utf-8")):
        assert not [text for text in ("s3cr3t", str(tmp_path), str(SCRIPTS)) if text in written]


def test_a_module_that_spawns_its_own_workers(monkeypatch):
    monkeypatch.chdir(SCRIPTS)
    answer = scalelab.diagnose_script("spawns", module=True, budget_s=600).as_dict()
    assert (answer["baseline"], batches(answer)) == ("alone", [(1, 4), (2, 8)])
    assert set(ids(answer, "causes")) == CHAIN - {"fixed-cost"} and set(answer["not_measured"]) == {"fixed-cost"}
    assert "baseline-alone" in ids(answer) and "duplicate-data" not in ids(answer)
    assert ids(answer)["thread-oversubscription"]["step_s_after"]


@pytest.mark.parametrize(
    ("variant", "causes"), [("compiled hooked", CHAIN), ("bare", CHAIN - {"input"}), ("fsdp", CHAIN)]
)
def test_what_cannot_be_measured_is_named(variant, causes):
    answer, _ = diagnose("plain.py", *variant.split())
    assert (answer["scaling_mode"], batches(answer)) == ("strong", [(1, 24), (2, 24)])
    assert set(ids(answer, "causes")) == causes and set(answer["not_measured"]) == CHAIN - causes
    assert "duplicate-data" not in ids(answer)


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_frameworks(framework, tmp_path):
    pytest.importorskip(framework)
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1" / "model.safetensors").write_text("precious")
    before = snapshot(tmp_path)
    answer, measured = diagnose("frameworks.py", framework, tmp_path)
    assert snapshot(tmp_path) == before
    assert batches(answer) == [(1, 8), (2, 16)] and set(ids(answer, "causes")) == CHAIN
    assert not {"duplicate-data", "sync-every-microbatch"} & set(ids(answer))
    assert measured.facts["restarts"] == 0
    stacks = {tuple(map(marked, line.stack[-2:])): line.kind for line in measured.lines}
    assert stacks["hook", "sort"] == "other" and marked(measured.places["loader"]) == "loader"
    assert framework == "accelerate" or {marks[-1]: kind for marks, kind in stacks.items()}["loader"] == "input"
    assert framework != "transformers" or marked(measured.places["checkpoint"]) == "checkpoint"


def test_lines_and_the_places_of_settings():
    answer, measured = under_torchrun("chore", "anomaly")
    [chore] = [line for line in measured.lines if marked(line.stack[-1]) == "sort"]
    assert (marked(chore.stack[-2]), chore.kind, chore.ranks) == ("chore", "other", [1])
    assert {"forward", "backward", "other"} <= {line.kind for line in measured.lines}
    assert [marked(measured.places[topic]) for topic in ("anomaly", "loader", "sampler")] == [
        "anomaly",
        "loader",
        "sampler",
    ]
    assert marked(ids(answer)["debug-variable"]["where"]) == "variable"
    assert "no anomaly" in {point.name for point in measured.points} and "s3cr3t" not in measured.model_dump_json()
    assert set(answer["lines"][0]) >= {"file", "line", "code", "seconds", "low", "high", "ranks"}


@pytest.mark.parametrize(
    ("args", "fault", "mark"),
    [
        ("inner", "no-gradient-exchange", "forward"),
        ("no-group", "no-gradient-exchange", "optimizer"),
        ("averages", None, ""),
        ("stream", "epoch-not-split", "stream"),
        ("stream split", None, ""),
    ],
)
def test_faults_that_hold_whatever_the_timings(args, fault, mark):
    answer, _ = under_torchrun(*args.split())
    assert {"no-gradient-exchange", "epoch-not-split", "duplicate-data"} & set(ids(answer)) == {fault} - {None}
    assert not fault or (answer["verdict"], marked(ids(answer)[fault]["where"])) == (fault, mark)


@pytest.mark.parametrize("stays", [False, True])
def test_disturbed_rounds_are_repeated_unless_the_load_stays(stays, monkeypatch):
    """The counter of others' time is made up: it runs until the second try at a round, or for good."""
    rounds, counter, own_round = [], [0.0], Bench.measure

    def others_cpu_s(_):
        counter[0] += 1000 * (stays or len(rounds) < 2)
        return {0: (counter[0], 2)}

    def counted(self, groups, number):
        rounds.append(number)
        monkeypatch.setattr("scalelab.harness.bench.MOST_REPEATED_S", 600 if len(rounds) < 3 else 0)
        own_round(self, groups, number)

    monkeypatch.setattr(Load, "_others_s", others_cpu_s)
    monkeypatch.setattr(Bench, "measure", counted)
    monkeypatch.setattr("scalelab.harness.node.Node.busiest", lambda _: [(1.0, "indexer", 4321)])
    said = []
    monkeypatch.setattr("scalelab.harness.load.warn", said.append)
    monkeypatch.setattr("scalelab.harness.startup.say", said.append)
    answer, measured = diagnose("single.py", "--read-s", 0.02, workers=[1])
    assert rounds == ([0, 0, 0, 1, 2] if stays else [0, 0, 1, 2]) and len(measured.points[0].samples) == 3
    assert answer["verdict"] == ("cannot-tell" if stays else "single-device")
    assert "(indexer)" in ids(answer)["busy-machine"]["message"] if stays else "rounds-repeated" in ids(answer)
    assert "indexer (process 4321)" in said[0] and said[1].startswith("Starting the script")


def test_a_single_device_script_that_ends_and_waits_for_input():
    answer, measured = diagnose("single.py", "--read-s", 0.1, "--fate", "end", "--at", 50, workers=None)
    assert answer["speedup"] is None and answer["workers"] == 1
    assert answer["verdict"] == ("cannot-tell" if "busy-machine" in ids(answer) else "single-device")
    assert ids(answer)["input-bound"]["step_s_after"] and "dataparallel-unused" in ids(answer)
    assert measured.facts["restarts"] > 0


def test_a_small_budget_reports_what_it_has():
    answer, measured = diagnose("single.py", "--read-s", 1, workers=[1], budget_s=5)
    assert "with a budget of" in ids(answer)["budget-too-small"]["remedy"]
    assert answer["step_s"] >= 1 and measured.facts["needed_s"] > 5


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        ("crash", r"crashed after \d.*ValueError: a bad label"),
        ("hang", r"hangs after \d.*in wait_for_ever"),
        ("end", r"ended after \d.*more epochs"),
        ("never-backward", "no training step"),
        ("never-update", "never updated its weights"),
    ],
)
def test_a_failing_script_is_quoted(fate, message, monkeypatch):
    def limit_s(self):
        """Runs out when the script has got far enough, however long a busy machine takes for that."""
        if fate == "never-update":
            return 0 if self.passes > 5 else 600
        return 0 if "own words" in self.gather(Running.outputs)[0] else 600

    monkeypatch.setattr(launch, "LEAST_PATIENCE_S", 10 if fate == "hang" else 600)
    if fate.startswith("never"):
        monkeypatch.setattr(launch.Launch, "startup_limit_s", limit_s)
    with pytest.raises(scalelab.RunFailed, match=f"(?s){message}") as failure:
        diagnose("single.py", "--fate", fate, "--workers", 2, startup_s=1 if fate.startswith("never") else 600)
    assert "the script's own words" in str(failure.value)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_script_ends_with_scalelab(how, tmp_path, nothing_is_left):
    command = ["diagnose", "--out", tmp_path, SCRIPTS / "single.py", "--workers", "2", "--fate", "never-backward"]
    # A test run in the background passes on its indifference to Ctrl-C.
    as_in_a_terminal = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {QUICK_CLI}"
    with subprocess.Popen([sys.executable, "-c", as_in_a_terminal, *command]) as running:
        while len(script_processes(nothing_is_left)) < 3 and running.poll() is None:
            time.sleep(0.1)
        reaper, *_ = psutil.Process(running.pid).children()
        running.send_signal(how)
    assert running.returncode == (130 if how == signal.SIGINT else -how)
    while reaper.is_running() and reaper.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.1)


def test_two_machines_under_torchrun(tmp_path):
    try:
        with linked_namespaces() as place:
            nodes = []
            for node in (0, 1):
                inside, interfaces = place(node)
                torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
                torchrun += [f"--master-addr={SUBNET}.1", "--no-python", sys.executable, "-c", QUICK_CLI]
                command = ["diagnose", "--json", "--budget", "600", "--out", tmp_path, SCRIPTS / "plain.py"]
                started = [*inside, sys.executable, *torchrun, *command]
                nodes.append(subprocess.Popen(started, env=os.environ | interfaces, stdout=subprocess.PIPE))
            first, second = (node.communicate()[0] for node in nodes)
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert [node.returncode for node in nodes] == [0, 0] and not second
    answer = json.loads(first)
    assert batches(answer) == [(1, 24), (2, 24)] and set(ids(answer, "causes")) == CHAIN
    assert scalelab.load_result(tmp_path / "diagnosis.json").experiments["script"].facts["machines"] == 2


@pytest.mark.gpu
def test_data_parallel_on_one_card():
    answer, _ = diagnose("single.py", "--replicas", "0,0", workers=None)
    assert (answer["scaling_mode"], batches(answer)) == ("strong", [(1, 4), (2, 4)])
    assert set(ids(answer, "causes")) == {"input", "dataparallel", "contention", "fixed-cost"}
    assert "shared-gpu" in ids(answer)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_two_ranks_with_sync_batch_norm_share_a_card(backend, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    answer, _ = diagnose("plain.py", "cuda", backend)
    if backend == "nccl":
        assert answer["worker_kind"] == "rehearsed" and "communication" in ids(answer, "causes")
    else:
        assert set(ids(answer, "causes")) == CHAIN and "shared-gpu" in ids(answer)
    assert "socket-on-one-host" not in ids(answer)
    assert bool(ids(answer).get("gloo-on-gpus", {}).get("step_s_after")) == (backend == "gloo")
