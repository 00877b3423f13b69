"""The commands and the notebooks, from end to end."""

import json
import shutil
from contextlib import closing

import nbformat
import papermill
import pytest

import scalelab
from scalelab.report import pages
from scalelab.report.notebooks import Action, Summary
from scalelab.results import paths
from scalelab.results.format import load_result
from scalelab.results.paths import STUDIES
from tests.helpers import (
    RELEASED,
    assert_shareable,
    command,
    contents,
    edited,
    in_process,
    without_pictures,
    write_notebook,
)


@pytest.mark.slow
def test_the_smoke_report(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "hunter2hunter2")
    command("report", "--profile", "smoke", "-p", "timeout_s", "400", "-p", "pairs", "2", "--out", tmp_path)
    assert set(contents(tmp_path)) == {
        "index.html",
        *(f"{s}.{end}" for s in STUDIES for end in ("html", "ipynb", "json")),
    }
    assert (tmp_path / "index.html").read_text("utf-8").count("<img") == len(STUDIES)
    for study in STUDIES:
        result, page = load_result(tmp_path / f"{study}.json"), without_pictures(tmp_path / f"{study}.html")
        defined = (paths.NOTEBOOKS / f"{study}.ipynb").read_text("utf-8").count('"@study.experiment')
        assert len(result.experiments) == defined
        assert set(result.experiments) >= set(load_result(paths.REFERENCE / f"{study}.json").experiments)
        assert (result.parameters["timeout_s"], result.parameters.get("pairs", 2)) == (400, 2)
        assert all("def " in each.notes["source"] and each.points for each in result.experiments.values())
        assert "This machine:" in page and page.count("<img") >= 5 and "stale" not in page
    assert not (tmp_path / ".unfinished").exists()
    assert_shareable(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "message"), [({"ronds": 3}, "Did you mean rounds"), ({"pairs": "false"}, "pairs` cannot")]
)
def test_papermill_alone_refuses_bad_parameters(tmp_path, given, message):
    with pytest.raises(papermill.PapermillExecutionError, match=message):
        papermill.execute_notebook(
            paths.NOTEBOOKS / "raft-split.ipynb", tmp_path / "out.ipynb", given, progress_bar=False
        )


@pytest.mark.slow
def test_the_gpu_reference_renders_without_torch(rendered):
    assert_shareable(rendered)
    for study in STUDIES:
        stored = load_result(paths.REFERENCE / f"{study}.json")
        assert load_result(rendered / f"{study}.json") == stored
        assert stored.machine.gpus[0].name in (page := without_pictures(rendered / f"{study}.html"))
        assert "stale" not in page and page.count("<img") >= 5
        nbformat.validate(nbformat.read(rendered / f"{study}.ipynb", 4))


@pytest.mark.slow
def test_the_tools_folders_become_one_page_with_the_largest_gain_first(tmp_path):
    examples = paths.ROOT / "docs" / "example"
    for name in ("diagnosis", "tuning", "rehearsal"):
        (tmp_path / name).mkdir()
        shutil.copy(examples / f"{name}.json", tmp_path / name)
    shutil.copy(paths.REFERENCE / "raft-split.json", tmp_path)
    command("report", "--from", tmp_path, "--out", tmp_path / "report")
    assert_shareable(tmp_path / "report")
    index = without_pictures(tmp_path / "report" / "index.html")
    marks = ["What to change", "Apply the patch", "How many GPUs", "worth having", "tuning.ipynb", "raft-split.html"]
    assert sorted(marks, key=index.index) == marks
    assert "index.html" in without_pictures(tmp_path / "report" / "diagnosis.html")


def test_what_a_patch_cures_is_not_advised_again():
    def tool(script, *gains):
        return Summary(
            script=script, actions=[Action(ids=[name], what=name, how="", gain=gain) for name, gain in gains]
        )

    tools = [
        tool("a.py", ("input", 2)),
        tool("a.py", ("input", 3), ("gc", 4), ("leak", 0)),
        tool("b.py", ("input", 1.5)),
    ]
    assert [action.gain for action, _ in pages._ranked(tools)] == [4, 2, 1.5, 0]


@pytest.mark.slow
def test_text_in_a_result_stays_text(tmp_path):
    stored = json.loads((paths.REFERENCE / "raft-split.json").read_bytes())
    stored["machine"]["gpus"][0]["name"] = stored["parameters"]["data"] = "<script>$x^$ {{ 7 * 7 }}</script>"
    (tmp_path / "raft-split.json").write_text(json.dumps(stored))
    command("report", "--from", tmp_path, "--out", tmp_path / "out")
    assert_shareable(tmp_path / "out")
    index = (tmp_path / "out" / "index.html").read_text("utf-8")
    assert "&lt;script&gt;$x^$ {{ 7 * 7 }}" in index
    assert "Not in this report: batch-lr, threads-processes, inter" in index


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["report", "raft"], "no study called 'raft'"),
        (["measure", "-p", "ronds", "3"], "Did you mean rounds"),
        (["measure", "raft-split", "-p", "side", "64"], "128"),
        (["measure", "batch-lr", "-p", "pairs", "5"], "'pairs' is not a parameter of batch-lr"),
        (["report", "absent.ipynb"], "cannot be read"),
        (["measure", "--profile", "fast"], "'fast' is not one of"),
        (["report", "--from", paths.NOTEBOOKS], "holds none of"),
        (["report", "--from", paths.REFERENCE, "-p", "rounds", "3"], "--from measures nothing"),
    ],
)
def test_bad_input_exits_2_before_anything_is_written(tmp_path, monkeypatch, capsys, args, message):
    assert in_process(monkeypatch, *args, "--out", tmp_path / "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_failed_study_spares_the_others_and_its_earlier_page(rendered, tmp_path):
    shutil.copytree(rendered, out := tmp_path / "out")
    before = contents(out)
    failing = write_notebook(tmp_path / "a.ipynb", "1 / 0  # <b>", 'Study("batch-lr", globals())')
    command("report", failing, write_notebook(tmp_path / "plain.ipynb", "print('fine')"), "--out", out, status=1)
    after = contents(out)
    assert {name for name in after if after[name] != before.get(name)} == {"index.html", "plain.html", "plain.ipynb"}
    index = after["index.html"].decode()
    assert "(batch-lr) failed" in index and "from an earlier one" in index and "# &lt;b&gt;" in index
    assert_shareable(out)


@pytest.mark.slow
def test_a_shared_kernel_runs_the_next_notebook_after_one_that_failed(tmp_path):
    from scalelab.report.execute import Kernel, execute
    from scalelab.report.notebooks import Notebook, new_cell

    with closing(Kernel()) as kernel:
        with pytest.raises(scalelab.RunFailed, match="ZeroDivisionError"):
            execute(Notebook(cells=[new_cell("1 / 0")]), tmp_path, kernel)
        in_pieces = new_cell("print(4, end='', flush=True); print(2); display(0); print('below')")
        [cell] = execute(Notebook(cells=[in_pieces]), tmp_path, kernel).cells
    assert [output.get("text") for output in cell.outputs] == ["42\n", None, "below\n"]


@pytest.mark.slow
def test_a_saved_parameter_breaks_no_rendering(tmp_path):
    notebook = edited(paths.NOTEBOOKS / "raft-split.ipynb", tmp_path / "saved.ipynb", "clips = None", "clips = 6")
    command("report", notebook, "--from", "reference", "--out", tmp_path / "out")
    assert load_result(tmp_path / "out" / "raft-split.json") == load_result(paths.REFERENCE / "raft-split.json")


@pytest.mark.slow
def test_an_answers_page_replaces_only_its_own_output_and_starts_one_kernel(tmp_path, monkeypatch):
    (shipped := tmp_path / "notebooks").mkdir()
    monkeypatch.setattr("scalelab.answers.answer.NOTEBOOKS", shipped)
    mine = edited(
        paths.NOTEBOOKS / "forecast.ipynb", shipped / "forecast.ipynb", 'forecast.show("table")', 'forecast.report(".")'
    )
    (shipped / "index.html").write_text("my site")
    before = mine.read_bytes()
    for _ in range(2):
        scalelab.load_answer(RELEASED / "forecast.json").report(shipped)
    assert mine.read_bytes() == before and (shipped / "index.html").read_text() == "my site"
    assert sorted(file.name for file in shipped.glob("*.ipynb")) == ["forecast.ipynb", "forecast.output-1.ipynb"]
