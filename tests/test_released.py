"""What a release offered keeps working. The files in released/ were written by releases, and never change."""

import json

import papermill
import pytest

import scalelab
from scalelab.results.paths import STUDIES
from tests.helpers import LAST_RELEASE, RELEASED, command
from tests.interface import interface


@pytest.mark.parametrize("group", ["names", "commands", "notebooks"])
def test_names_arguments_flags_and_parameters_stay(group):
    now = interface()[group]
    for name, offered in json.loads((RELEASED / "interface.json").read_text())[group].items():
        assert [each for each in now[name] if each in offered] == offered, name


@pytest.mark.parametrize(
    ("kind", "key", "said"),
    [
        ("diagnosis", "verdict", "input"),
        ("explanation", "findings", "socket-on-one-host"),
        ("forecast", "answer", "workers"),
    ],
)
def test_a_format_1_answer_opens_whole(kind, key, said):
    answer = scalelab.load_answer(file := RELEASED / f"{kind}.json")
    assert answer.result.model_dump(mode="json", exclude_unset=True) == json.loads(file.read_bytes())
    assert said in str(answer.as_dict()[key]) and str(answer)


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("batch-lr", "3.00× slower than one (2.91 to 3.09)"),
        ("threads-processes", "15.0× faster than one loop that splits a batch (14.4 to 15.7)"),
        ("raft-split", "1.96× (1.95 to 1.96) as long for 512"),
        ("interconnect", "under 5,400 Mbit/s (4,300 to 7,200)"),
        ("gpu-sharing", "0.95× (0.86 to 1.05)"),
        ("8b926ee/batch-lr", "3.41× slower than one (3.21 to 3.61)"),
        ("8b926ee/threads-processes", "8.00× faster than one loop that splits a batch (7.89 to 8.11)"),
        ("8b926ee/raft-split", "1.99× (1.98 to 1.99) as long for 512"),
        ("8b926ee/interconnect", "under 6,300 Mbit/s (5,200 to 8,000)"),
        ("8b926ee/gpu-sharing", "1.12× (1.03 to 1.23)"),
    ],
)
def test_a_format_1_study_opens_whole(file, said, capsys):
    study = scalelab.open_study((file := RELEASED / f"{file}.json").stem, {"stored": file})
    assert study.result.model_dump(mode="json", exclude_unset=True) == json.loads(file.read_bytes())
    assert said in scalelab.compare_results(file, file).as_dict()["results"][0]["overview"]["answer"]["a"]
    for name, experiment in study.result.experiments.items():
        study.run(name)
        assert len(study.table(name)) == len(experiment.points)
    capsys.readouterr()
    study.verdict()
    assert said in (shown := capsys.readouterr().out) and "What the forum said" in shown and "stale" not in shown


def shown(notebook, kind):
    return [
        out["data"][kind] for cell in notebook.cells for out in cell.get("outputs", []) if kind in out.get("data", {})
    ]


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES)
def test_a_released_notebook_shows_a_stored_study(study, tmp_path):
    given = {"stored": str(LAST_RELEASE / f"{study}.json")}
    notebook = papermill.execute_notebook(LAST_RELEASE / f"{study}.ipynb", None, given, progress_bar=False)
    assert len(shown(notebook, "image/png")) >= 5 and "What the forum said" in shown(notebook, "text/plain")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["diagnosis", "explanation", "forecast"])
def test_a_released_notebook_shows_a_stored_answer(kind):
    given = {"stored": str(RELEASED / f"{kind}.json")}
    assert shown(
        papermill.execute_notebook(LAST_RELEASE / f"{kind}.ipynb", None, given, progress_bar=False), "text/html"
    )


@pytest.mark.slow
def test_a_released_notebook_measures_and_becomes_a_page(tmp_path):
    command("report", LAST_RELEASE / "raft-split.ipynb", "--profile", "smoke", "-p", "rounds", "3", "--out", tmp_path)
    result = scalelab.load_result(tmp_path / "raft-split.json")
    assert list(result.experiments) == ["stages", "curve", "split", "savings", "compiled"]
    assert len(result.experiments["stages"].points[0].samples) == 3
    assert "@study.experiment" in result.experiments["curve"].notes["source"]
    assert "What the forum said" in (tmp_path / "raft-split.html").read_text("utf-8")
