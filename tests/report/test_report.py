"""The commands and the notebooks, from end to end."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import papermill
import pytest
from scalelab.studies.catalog import QUESTIONS, module_of

from scalelab import cli
from scalelab.errors import RunFailed
from scalelab.results import paths
from scalelab.results.format import load_result


def scalelab(*args):
    return subprocess.run([sys.executable, "-m", "scalelab", *map(str, args)], capture_output=True, text=True)


def in_process(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["scalelab", *map(str, args)])
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    try:
        cli.main()
    except SystemExit as ended:
        return ended.code
    return 0


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file() and file.name[0] != "."}


def assert_shareable(folder):
    for name, content in contents(folder).items():
        text = re.sub(r"iVBOR[\w+/=]+", "", content.decode())
        assert not [path for path in (Path.home(), paths.ROOT, folder.parent, sys.prefix) if f"{path}/" in text], name
        assert "hunter2hunter2" not in text
        if name.endswith(".html"):
            assert not re.search(r"<script|<link|@import|(src|href)=\"(https?:)?//", text), name


def test_the_smoke_report(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "hunter2hunter2")
    ended = scalelab("report", "--profile", "smoke", "--out", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert set(contents(tmp_path)) == {
        "index.html",
        *(f"{s}.{end}" for s in QUESTIONS for end in ("html", "ipynb", "json")),
    }
    assert (tmp_path / "index.html").read_text("utf-8").count("<img") == len(QUESTIONS)
    assert not (tmp_path / ".unfinished").exists()
    assert_shareable(tmp_path)


@pytest.mark.parametrize("study", QUESTIONS)
def test_a_notebook_measures_from_top_to_bottom(study, tmp_path):
    notebook = papermill.execute_notebook(
        paths.NOTEBOOKS / f"{study}.ipynb", tmp_path / "out.ipynb", {"profile": "smoke"}, progress_bar=False
    )
    shown = "".join(
        out.get("data", {}).get("text/html", "") for cell in notebook.cells for out in cell.get("outputs", [])
    )
    assert "This machine:" in shown and "What the forum said" in shown


@pytest.mark.parametrize(
    ("name", "given", "pictures"),
    [
        ("diagnosis", {"script": str(Path(__file__).parent / "scripts" / "single.py"), "budget_s": 30}, 2),
        ("explanation", {"files": ["times.csv"]}, 1),
        ("forecast", {}, 2),
        ("difference", {"b": "reference/raft-split.json"}, 4),
    ],
)
def test_the_other_notebooks_work_from_their_parameters(name, given, pictures, tmp_path):
    (tmp_path / "times.csv").write_text("gpus,img/s\n1,10\n2,15")
    notebook = papermill.execute_notebook(
        paths.NOTEBOOKS / f"{name}.ipynb", tmp_path / "out.ipynb", given, progress_bar=False, cwd=tmp_path
    )
    assert (
        sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))
        == pictures
    )


@pytest.mark.parametrize(
    ("given", "message"), [({"ronds": 3}, "Did you mean rounds"), ({"pairs": "false"}, "pairs cannot")]
)
def test_papermill_alone_refuses_bad_parameters(tmp_path, given, message):
    with pytest.raises(papermill.PapermillExecutionError, match=message):
        papermill.execute_notebook(
            paths.NOTEBOOKS / "raft-split.ipynb", tmp_path / "out.ipynb", given, progress_bar=False
        )


def test_the_gpu_reference_renders_without_a_gpu(rendered):
    assert_shareable(rendered)
    for study in QUESTIONS:
        stored = load_result(paths.REFERENCE / f"{study}.json")
        assert load_result(rendered / f"{study}.json") == stored
        assert stored.machine.gpus[0].name in (rendered / f"{study}.html").read_text("utf-8")
        nbformat.validate(nbformat.read(rendered / f"{study}.ipynb", 4))


def test_text_in_a_result_stays_text(tmp_path):
    stored = json.loads((paths.REFERENCE / "raft-split.json").read_bytes())
    stored["machine"]["gpus"][0]["name"] = stored["parameters"]["data"] = "<script>$x^$ {{ 7 * 7 }}</script>"
    (tmp_path / "raft-split.json").write_text(json.dumps(stored))
    assert scalelab("report", "--from", tmp_path, "--out", tmp_path / "out").returncode == 0
    assert_shareable(tmp_path / "out")
    index = (tmp_path / "out" / "index.html").read_text("utf-8")
    assert "&lt;script&gt;$x^$ {{ 7 * 7 }}" in index
    assert "Not in this report: batch-lr, threads-processes, inter" in index


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["report", "raft"], "no study called 'raft'"),
        (["measure", "-p", "ronds", "3"], "Did you mean rounds"),
        (["measure", "--profile", "fast"], "'fast' is not one of"),
        (["report", "--from", paths.NOTEBOOKS], "holds none of"),
        (["report", "--from", paths.REFERENCE, "-p", "rounds", "3"], "--from measures nothing"),
    ],
)
def test_bad_input_exits_2_before_anything_is_written(tmp_path, monkeypatch, capsys, args, message):
    assert in_process(monkeypatch, *args, "--out", tmp_path / "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.fixture
def replayed(monkeypatch):
    """Experiments hand over the stored run instead of measuring, log their calls, and raise what `faults` holds."""
    calls, faults = [], {}
    for study in QUESTIONS:
        for name, stored in load_result(paths.REFERENCE / f"{study}.json").experiments.items():

            def experiment(_, session, name=name, stored=stored, study=study):
                calls.append(name)
                if name in faults:
                    raise faults[name]
                reference = load_result(paths.REFERENCE / f"{study}.json")
                session.result.machine, session.result.parameters = reference.machine, reference.parameters
                return stored

            monkeypatch.setitem(module_of(study, "studies").EXPERIMENTS, name, experiment)
    return calls, faults


def test_a_failed_study_spares_the_others_and_its_earlier_page(rendered, tmp_path, monkeypatch, replayed):
    shutil.copytree(rendered, out := tmp_path / "out")
    before = contents(out)
    replayed[1]["rules"] = RunFailed(f"Worker 0 failed in {Path.home()}/model.py <b>")
    assert in_process(monkeypatch, "report", "batch-lr", "raft-split", "--out", out) == 1
    after = contents(out)
    assert {name for name in after if after[name] != before[name]} == {"index.html", *(n for n in after if "raft" in n)}
    index = after["index.html"].decode()
    assert "(batch-lr) failed" in index and "from an earlier one" in index and "model.py &lt;b&gt;" in index
    assert_shareable(out)


def test_an_interrupted_run_resumes(tmp_path, monkeypatch, replayed):
    (calls, faults), command = replayed, ["measure", "raft-split", "--out", tmp_path]
    (tmp_path / "raft-split.json").write_text("earlier")

    def run(*more):
        calls.clear()
        return in_process(monkeypatch, *command, *more), calls

    faults["split"] = KeyboardInterrupt()
    assert run() == (130, ["stages", "curve", "split"])
    assert (tmp_path / "raft-split.json").read_text() == "earlier"
    assert run("-p", "rounds", "7") == (130, ["stages", "curve", "split"])
    assert run("--fresh") == (130, ["stages", "curve", "split"])
    faults.clear()
    assert run() == (0, ["split", "savings"])
    assert len(load_result(tmp_path / "raft-split.json").experiments) == 4
    assert run() == (0, ["stages", "curve", "split", "savings"])
