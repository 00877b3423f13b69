"""`measure` and `report` on notebooks that are not ours."""

import os
import re
import signal
import subprocess
import sys
import time

import nbformat
import papermill
import psutil
import pytest

import scalelab
from scalelab.results import paths
from tests.helpers import assert_shareable, command, contents, edited, in_process, without_pictures, write_notebook
from tests.studies.test_study import FIRST, MODEL, OPENING, PARAMETERS, SECOND
from tests.timing.test_pool import gone

THIRD = "@study.experiment\ndef third():\n    yield Setting('apart', workload('mlp'))"
FAILING = "import os\nassert not os.path.exists('fail')"


@pytest.fixture
def measure(untimed, monkeypatch, tmp_path):
    """Writes a notebook and measures it. Gives the exit status and the experiments that ran."""

    def run(*sources, more=()):
        untimed.clear()
        notebook = write_notebook(tmp_path / "notes" / "any name.ipynb", *sources)
        return in_process(monkeypatch, "measure", notebook, "--out", tmp_path / "out", *more), list(untimed)

    return run


def test_a_stopped_run_resumes_with_all_that_is_not_stale(measure, tmp_path, monkeypatch):
    def run(model=MODEL, first=FIRST, third=THIRD, more=()):
        return measure(PARAMETERS, OPENING, model, first, SECOND, third, FAILING, more=more)

    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "fail").touch()
    everything = ["first", "second", "third"]
    assert run() == (1, everything) and not (tmp_path / "out" / "mine.json").exists()
    assert run() == (1, [])
    assert run(third=THIRD + "  # edited") == (1, ["third"])
    assert run(first=FIRST.replace("=2", "=4")) == (1, everything)
    assert run() == run(model=MODEL.replace("10", "11")) == run() == (1, ["first", "second"])
    assert run(more=["-p", "rounds", "3"]) == run(more=["--fresh"]) == (1, everything)
    monkeypatch.setattr("scalelab.studies.digests.library", lambda: "a later scalelab")
    assert run() == (1, everything)
    (tmp_path / "notes" / "fail").unlink()
    assert run() == (0, []) and list(scalelab.load_result(tmp_path / "out" / "mine.json").experiments) == everything
    assert run() == (0, everything) and not (tmp_path / "out" / ".unfinished").exists()


@pytest.mark.parametrize(
    ("saved", "typed", "value"),
    [
        ("[1, 2]", "32,64", [32, 64]),
        ("[1, 2]", "[32, 64]", [32, 64]),
        ("[1, 2]", "32", [32]),
        ("[1, 2]", "32 64", [32, 64]),
        ("['a']", "mlp,deep-mlp", ["mlp", "deep-mlp"]),
        ("'a'", "007", "007"),
        ("'é'", "'); import os #", "'); import os #"),
        ("0.1", "1e-3", 0.001),
        ("True", "false", False),
        ("None", "4", 4),
    ],
)
def test_p_takes_the_kind_of_the_saved_value(measure, tmp_path, saved, typed, value):
    parameters = f"{PARAMETERS}\nbefore = 'ü'; given = {saved}  # a remark\nderived = [given]"
    assert measure(parameters, OPENING, THIRD, more=["-p", "given", typed])[0] == 0
    assert scalelab.load_result(tmp_path / "out" / "mine.json").parameters["derived"] == [value]


@pytest.mark.parametrize(
    ("sources", "more", "status", "message"),
    [
        ((PARAMETERS, OPENING, THIRD), ["-p", "batchs", "1"], 2, "Did you mean batches"),
        ((PARAMETERS, OPENING, THIRD), ["-p", "rounds", "few"], 2, "rounds cannot be 'few'"),
        ((PARAMETERS, "x = 1"), [], 2, "nothing to measure"),
        ((PARAMETERS, OPENING, "1 / 0"), [], 1, "(?s)stopped at code cell 3.*1 / 0.*ZeroDivisionError"),
        (
            (OPENING, "%matplotlib inline\n!nvidia-smi\n%time x = 1", "assert x", THIRD),
            ["-p", "rounds", "3"],
            0,
            "left out",
        ),
    ],
)
def test_what_a_notebook_may_hold(measure, capsys, sources, more, status, message):
    assert measure(*sources, more=more)[0] == status
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    "sources",
    [
        ("profile = 'quick'; rounds = 3; rows = []" + OPENING, THIRD, "rows.append(1); third.bars()"),
        ("rounds = 3", OPENING, "# parameters of the model\ndepth = 2", THIRD),
        (
            "import torch",
            "# Parameters\nrounds = 3\ndevice = torch.device('cpu')\nn = 1",
            OPENING,
            THIRD,
            "for n in 4, 5: third.bars()",
        ),
        ("rounds = 3", "%%bash\nls -l", "gpus = !nproc\n!pip list \\\n  -v", OPENING, "%%time\n" + THIRD),
    ],
)
def test_parameters_work_however_a_notebook_is_laid_out(measure, tmp_path, sources):
    assert measure(*sources, more=["--profile", "smoke"]) == (0, ["third"])
    result = scalelab.load_result(tmp_path / "out" / "mine.json")
    assert (result.profile, len(result.experiments["third"].points[0].samples)) == ("smoke", 3)


@pytest.mark.parametrize("name", ["mine.json", "mine.html"])
def test_other_files_of_the_studys_name_stay(measure, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    assert measure(OPENING, THIRD) == (2, []) and (tmp_path / "out" / name).read_text() == "{}"


def test_two_runs_of_any_study_compare(measure, tmp_path):
    for name, model in (("before", MODEL), ("after", MODEL.replace("10", "11"))):
        measure(PARAMETERS, OPENING, model, FIRST)
        (tmp_path / "out" / "package.json").write_text("{}")
        (tmp_path / "out").rename(tmp_path / name)
    found = scalelab.compare_results(tmp_path / "before", tmp_path / "after")
    assert len(found.table) == 4 and "Net changed from A to B" in " ".join(str(found).split())


def design_notebook(folder, *more):
    """The one in docs/notebooks.md."""
    cells = re.findall(r"```python\n(.*?)```", (paths.ROOT / "docs" / "notebooks.md").read_text("utf-8"), re.DOTALL)
    return write_notebook(folder / "wide-layers.ipynb", "# Do wide layers scale?", *cells[:3], *more)


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """It was run into its own folder, and a cell of it asks for a page."""
    notebook = design_notebook(folder := tmp_path_factory.mktemp("wide"), "study.report('.')")
    before = notebook.read_bytes()
    command("report", notebook.name, "--profile", "smoke", "-p", "widths", "16,32", "--out", ".", cwd=folder)
    assert notebook.read_bytes() == before
    return folder


def answer(page):
    return re.search('class="answer">(.*)</p>', page.read_text("utf-8"))[1]


@pytest.mark.slow
def test_any_notebook_becomes_a_page(reported):
    assert {name.removeprefix("wide-layers") for name in contents(reported)} == {
        "index.html",
        ".html",
        ".json",
        ".ipynb",
        ".output-1.ipynb",
    }
    assert list(scalelab.load_table(reported).width) == [16, 16, 32, 32]
    page = (reported / "wide-layers.html").read_text("utf-8")
    assert "<h1>Do wide layers scale?</h1>" in page and page.count("<img") == 1 and 'href="index.html"' in page
    assert "With width 16" in answer(reported / "wide-layers.html") and "wide-layers.output-1.ipynb" in page
    assert_shareable(reported)


@pytest.mark.slow
def test_from_renders_again_without_measuring(reported, tmp_path):
    for out, named in (("named", [reported / "wide-layers.ipynb"]), ("general", [])):
        command("report", *named, "--from", reported, "--out", tmp_path / out)
        assert (tmp_path / out / "wide-layers.json").read_bytes() == (reported / "wide-layers.json").read_bytes()
        assert answer(tmp_path / out / "wide-layers.html") == answer(reported / "wide-layers.html")
        page = without_pictures(tmp_path / out / "wide-layers.html")
        assert "stale" not in page and "one.vary(" in page
        assert_shareable(tmp_path / out)


@pytest.mark.slow
def test_the_linked_notebook_runs_further_and_is_then_the_users(reported, tmp_path):
    linked = nbformat.read(reported / "wide-layers.output-1.ipynb", 4)
    linked.cells[
        -1
    ].source = f"{THIRD}\nprint(widths, len(third.table), 'stored' in globals() and stored)\nstudy.report('.')"
    nbformat.write(linked, mine := tmp_path / "wide-layers.ipynb")
    before = mine.read_bytes()
    done = papermill.execute_notebook(mine, None, cwd=tmp_path, progress_bar=False)
    assert "[16, 32] 1 None" in "".join(out.get("text", "") for out in done.cells[-1].outputs)
    assert mine.read_bytes() == before and "apart" in (tmp_path / "wide-layers.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_kernel_and_workers_end_with_the_command(tmp_path, ending):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); from scalelab.cli import main; main()"
    )
    arguments = ["report", design_notebook(tmp_path), "-p", "rounds", "100000", "--out", tmp_path / "out"]
    with subprocess.Popen(
        [sys.executable, "-c", code, *arguments], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as running:
        while len(started := psutil.Process(running.pid).children(recursive=True)) < 3 and running.poll() is None:
            time.sleep(0.2)
        running.send_signal(ending)
    assert running.returncode == (130 if ending == signal.SIGINT else -ending)
    assert all(gone(each.pid) for each in started)


OWN = """
import torch
class MyNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    def forward(self, x):
        return self.layers(x)
class Signs(torch.utils.data.Dataset):
    rows = torch.randn(240, 6)
    def __len__(self):
        return 240
    def __getitem__(self, index):
        return self.rows[index], int(self.rows[index, 0] > 0)
mine = workload(MyNet, Signs())"""


@pytest.mark.slow
@pytest.mark.parametrize("study", paths.STUDIES)
def test_one_line_runs_a_shipped_study_on_ones_own_model_without_jupyter(study, tmp_path):
    for name in ("IPython", "ipykernel", "nbformat", "papermill", "matplotlib"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not installed')")
    notebook = edited(paths.NOTEBOOKS / f"{study}.ipynb", tmp_path / "copy.ipynb", "mine = None", OWN)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command("measure", notebook, "--profile", "smoke", "-p", "device", "cpu", "--out", tmp_path, env=environment)
    ran = scalelab.load_table(tmp_path / f"{study}.json").query(
        "status == 'ok' and experiment not in ['all-reduce', 'exchange', 'pair']"
    )
    assert set(ran.workload) == {"MyNet"} and ran.experiment.nunique() >= 2
