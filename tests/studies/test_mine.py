"""The reader's own model in the shipped studies."""

import re

import nbformat
import pytest

import scalelab
from scalelab import BadInput
from scalelab.errors import Interrupted
from scalelab.results import paths
from scalelab.studies.digests import digest, inputs
from tests.helpers import command, edited, without_pictures
from tests.studies.test_study import OPENING, PARAMETERS, cell  # noqa: F401

NET = "class MyNet(nn.Linear):\n    def __init__(self):\n        super().__init__(6, 2)"
DATA = "import torch\nrows = torch.utils.data.TensorDataset(torch.rand(9, 6), torch.zeros(9).long())"
MINE = "mine = workload(MyNet, rows)"
TIMED = "@study.experiment\ndef timed():\n    yield Setting('one', mine, batch=2)\n"
BERT = """
import torch
from transformers import BertConfig, BertForSequenceClassification
sizes = dict(vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
model = BertForSequenceClassification(BertConfig(**sizes))
data = [{"text": "words", "input_ids": [1 + n % 2] * (3 + n % 4), "label": n % 2} for n in range(120)]
device = torch.device("cpu")
def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([row["label"] for row in rows])}
loader = torch.utils.data.DataLoader(data, batch_size=8, collate_fn=pad)
mine = workload(model, loader, optimizer=torch.optim.AdamW)"""


@pytest.mark.parametrize(("again", "named"), [(NET.replace("2", "3"), "MyNet"), (DATA, "rows")])
def test_an_edited_model_or_rebuilt_data_is_noticed_and_the_advice_works(cell, untimed, again, named):  # noqa: F811
    assert cell(NET, DATA, MINE, TIMED, NET, "timed.bars()") == ""
    advice = f"mine still holds the earlier {named}. Run the cell that sets mine again"
    assert f"{named} changed since it ran. {advice}" in cell(again, "timed.bars()")
    with pytest.raises(BadInput, match=advice):
        cell(TIMED)
    assert untimed == ["timed"] and "Run its cell again" in cell(MINE, "timed.bars()")
    assert cell(TIMED, "timed.bars()") == "" and untimed == ["timed"] * 2


def test_a_module_of_an_edited_class_is_noticed_through_a_new_workload(cell):  # noqa: F811
    made = "mine = workload(net, rows)"
    cell(NET, DATA, "net = MyNet()", made, TIMED, NET.replace("2", "3"), made)
    with pytest.raises(BadInput, match="net still holds the earlier MyNet"):
        cell(TIMED)


def test_a_name_that_is_used_again_for_something_else_is_no_edit(cell):  # noqa: F811
    local = NET + "\n    def forward(self, x):\n        return super().forward(x)"
    assert cell(local, "x = 9", DATA.replace("9", "x"), "x = 'a picture'", MINE, TIMED, "timed.bars()") == ""
    assert cell(TIMED.replace("timed", "rows"), "timed.bars()") == ""


def test_an_interrupt_shows_one_line(cell):  # noqa: F811
    with pytest.raises(Interrupted) as raised:
        cell("@study.experiment\ndef slow():\n    raise KeyboardInterrupt")
    [line] = raised.value._render_traceback_()
    assert isinstance(raised.value, KeyboardInterrupt) and line.endswith("Run the cell again.")


@pytest.mark.slow
def test_a_real_kernel_measures_the_edited_class_or_says_why_not():
    kernel, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()

    def run(*sources):
        shown = []
        for source in sources:
            client.execute_interactive(source, output_hook=lambda message: shown.append(message["content"]))
        return "".join(each.get("evalue") or each.get("text") or str(each.get("data", "")) for each in shown)

    counted = (
        "@study.experiment\ndef size():\n    study.record(n=mine.model().out_features)\n    yield Setting('a', mine)"
    )
    try:
        assert "n is 2" in run(PARAMETERS, OPENING, NET, DATA, MINE, counted, "print('n is', size.runs.facts['n'])")
        assert "MyNet changed since it ran" in run(NET.replace("2", "3"), "size.compare('a')")
        assert "mine still holds the earlier MyNet" in run(counted)
        said = run(MINE, counted, "size.compare('a'); print('n is', size.runs.facts['n'])")
        assert "n is 3" in said and "stale" not in said
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()


def with_bert(study, folder):
    return edited(paths.NOTEBOOKS / f"{study}.ipynb", folder / "copy.ipynb", "mine = None", BERT)


@pytest.mark.slow
@pytest.mark.parametrize("study", ["batch-lr", "threads-processes", "raft-split", "interconnect"])
def test_a_hugging_face_model_runs_under_the_usual_names_and_its_page_is_its_own(study, tmp_path):
    command("report", with_bert(study, tmp_path), "--profile", "smoke", "-p", "device", "cpu", "--out", tmp_path / "a")
    ran = scalelab.load_table(tmp_path / "a").query("status == 'ok' and experiment != 'all-reduce'")
    assert set(ran.workload) == {"BertForSequenceClassification"} and ran.experiment.nunique() >= 3
    command("report", "--from", tmp_path / "a", "--out", tmp_path / "b")
    for folder in "ab":
        page = without_pictures(tmp_path / folder / f"{study}.html")
        prose = re.sub(r"(?s)<pre>.*?</pre>", "", page)
        assert not re.findall("stale|has no “|fashion|tiny-cnn|SGD|JPEG|MLP|mobilenet|raft_|AdamW", prose)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("study", ["batch-lr", "threads-processes", "raft-split", "interconnect"])
def test_a_hugging_face_model_runs_on_a_gpu(study, tmp_path):
    command("measure", with_bert(study, tmp_path), "--profile", "smoke", "--out", tmp_path / "a")
    ran = scalelab.load_table(tmp_path / "a").query("status == 'ok' and experiment != 'all-reduce'")
    assert set(ran.workload) == {"BertForSequenceClassification"} and ran.experiment.nunique() >= 3
    assert "gpus" in set(ran.worker_kind)


@pytest.mark.slow
def test_a_study_that_cannot_take_dicts_says_so_before_it_measures(tmp_path):
    said = command("measure", with_bert("gpu-sharing", tmp_path), "--out", tmp_path, status=2)
    assert "each sample must be one tensor and a target" in said and "many" not in said


@pytest.mark.parametrize("study", paths.STUDIES)
def test_a_notebook_ends_by_saying_how_to_make_its_page(study):
    assert "study.report()" in nbformat.read(paths.NOTEBOOKS / f"{study}.ipynb", 4).cells[-1].source


def test_a_digest_is_the_same_under_every_python(cell):  # noqa: F811
    cell(NET, DATA, MINE, TIMED)
    assert inputs(cell.namespace["timed"].runs).names["MyNet"] == digest(["type", NET])
