"""A notebook as a study, cell by cell as in JupyterLab. Samples are made up, and nothing is timed."""

import sys

import pytest

import scalelab
from scalelab import BadInput
from scalelab.studies.cells import new_namespace, run_cell

PARAMETERS = "# Parameters\nprofile = 'smoke'\nstored = None\nrounds = 4\nbatches = [8, 32]"
OPENING = """
from torch import nn
from scalelab import Setting, Study, strategies, workload
study = Study("mine", globals())
"""
MODEL = "class Net(nn.Linear):\n    def __init__(self):\n        super().__init__(784, 10)"
FIRST = """@study.experiment
def first():
    for batch in batches:
        yield (one := Setting("one", workload(Net), batch=batch))
        yield one.vary("two", workers=2)
"""
SECOND = """@study.experiment
def second():
    yield Setting("large", workload("mlp"), batch=2 * first.values("batch")[-1])
"""


@pytest.fixture
def cell(untimed, capsys):
    """Runs cells in one namespace, which is its attribute, and gives what they said."""

    def run(*sources):
        capsys.readouterr()
        for source in sources:
            run_cell(source, run.namespace)
        return capsys.readouterr().out

    run.namespace = new_namespace()
    run(PARAMETERS, OPENING, MODEL)
    return run


def test_a_cell_measures_and_its_result_holds_it(cell, tmp_path):
    cell(FIRST, f"study.save({str(tmp_path / 'mine.json')!r})")
    result = scalelab.load_result(tmp_path / "mine.json")
    assert result.experiments["first"].notes["source"] == FIRST.strip() and result.parameters["batches"] == [8, 32]
    assert [(p.name, p.strategy, p.global_batch, len(p.samples)) for p in result.experiments["first"].points] == [
        ("one", "single", 8, 4),
        ("two", "ddp", 16, 4),
        ("one", "single", 32, 4),
        ("two", "ddp", 64, 4),
    ]


def test_with_stored_the_body_is_not_called_and_parameters_are_the_stored_ones(cell, untimed, tmp_path):
    cell(FIRST, f"study.save({str(tmp_path / 'mine.json')!r})")
    said = cell(PARAMETERS.replace("None", repr(str(tmp_path))).replace("8, 32", "1"), OPENING, FIRST, "print(batches)")
    assert untimed == ["first"] and said == "[8, 32]\n" and len(cell.namespace["first"].table) == 4


@pytest.mark.parametrize(
    ("edit", "named"),
    [((MODEL, FIRST.replace("=2", "=4")), "its cell"), ((MODEL.replace("10", "11"), FIRST), "Net")],
)
def test_stored_samples_of_other_code_say_so_and_so_do_those_that_used_them(cell, tmp_path, edit, named):
    cell(FIRST, SECOND, f"study.save({str(tmp_path / 'mine.json')!r})")
    cell(PARAMETERS.replace("None", repr(str(tmp_path))), OPENING)
    assert cell(MODEL, "# a remark\n" + FIRST + "first.bars()", SECOND) == ""
    said = cell(*edit, SECOND)
    assert said.splitlines() == [
        f"“{a}” is stale: it was measured with another version of {b}."
        for a, b in (("first", named), ("second", "“first”"))
    ]


def test_what_used_an_experiment_that_ran_again_is_measured_again(cell, untimed):
    cell(FIRST, SECOND, "second.bars()")
    assert untimed == ["first", "second"]
    assert "“second” used the earlier “first”" in cell(FIRST.replace("batch=batch", "batch=3 * batch"))
    assert "measured again" in cell("study.verdict()") and untimed == ["first", "second"] * 2
    assert cell.namespace["second"].values("batch") == [192]


def test_an_edited_class_makes_the_views_say_so(cell, untimed):
    assert cell(FIRST, MODEL, "first.bars()") == ""
    assert cell(MODEL.replace("10", "11"), "first.bars(); first.phases()").count("“first” is stale: Net changed") == 1
    assert cell(FIRST, "first.bars()") == "" and untimed == ["first", "first"]


def test_an_edited_module_makes_the_views_say_so(cell, tmp_path, monkeypatch):
    (file := tmp_path / "my_blocks.py").write_text("WIDTH = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert cell("import my_blocks", FIRST.replace("batch=batch", "batch=batch * my_blocks.WIDTH"), "first.bars()") == ""
    file.write_text("WIDTH = 2")
    assert "my_blocks.py changed" in cell("first.bars()")
    del sys.modules["my_blocks"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("workload(lambda: nn.Linear(784, 8))", "workload(lambda: nn.Linear(784, 80))"),
        ("workload(nn.Linear(784, 8))", "workload(nn.Linear(784, 8).half())"),
        ("workload(Net, (torch.rand(9, 4), torch.rand(9)))", "workload(Net, (torch.rand(9, 5), torch.rand(9)))"),
        ("workload(Net, loss=nn.CrossEntropyLoss())", "workload(Net, loss=nn.CrossEntropyLoss(label_smoothing=0.1))"),
        ("torch.float32", "torch.bfloat16"),
        ("np.array([8, 16])", "np.array([8, 32])"),
        ("{'a', 'b'}", "{'a', 'c'}"),
        ("partial(Net, 1)", "partial(Net, 2)"),
    ],
)
def test_a_value_is_stale_when_it_changes_and_not_when_it_is_built_again(cell, before, after):
    cell(
        "import torch, numpy as np; from functools import partial",
        f"thing = {before}",
        FIRST + "        assert thing is not None",
    )
    assert cell(MODEL, f"thing = {before}", "first.bars()") == ""
    assert "thing changed" in cell(f"thing = {after}", "first.bars()")


def test_a_name_like_a_shipped_one_needs_its_experiment_for_its_verdict(cell):
    assert cell(OPENING.replace("mine", "our-interconnect"), FIRST, "study.verdict()").startswith("With batch 8")


@pytest.mark.parametrize("change", ["rounds = 5", "batches.append(64)", PARAMETERS + "\nblock_s = 1"])
def test_a_parameter_that_changes_after_the_study_is_refused(cell, untimed, change):
    with pytest.raises(BadInput, match="changed after the study's cell ran"):
        cell(change, FIRST)
    assert untimed == []
    cell(OPENING, FIRST)


def test_running_the_same_parameters_again_keeps_the_defaults(cell):
    parameters = PARAMETERS.replace("[8, 32]", "None")
    cell(parameters, OPENING + "study.defaults(batches=[2], smoke={'batches': [4]})", parameters, FIRST)
    assert cell.namespace["first"].values("batch") == [4]


def test_secrets_and_paths_stay_out_of_the_result(cell, monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "hunter2hunter2")
    parameters = PARAMETERS + "\nhf_token = 'abc'\nfolders = ['/our client/images']\nhub = 'org/model'"
    cell(parameters, OPENING, "# hunter2hunter2\n" + FIRST)
    result = cell.namespace["study"].result
    assert [result.parameters[name] for name in ("hf_token", "folders", "hub")] == [
        "<secret>",
        ["…/images"],
        "org/model",
    ]
    assert "hunter2" not in result.model_dump_json()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield Setting('a', Net())", "must be a workload"),
        ("yield Setting('a', workload(Net), btach=4)", "Did you mean batch"),
        ("yield Setting('a', workload(Net), batch='many')", "cannot be 'many'"),
        ("yield Setting('a', workload(Net), global_batch=5, workers=2)", "split evenly"),
        ("yield Setting('a', workload(Net), strategies.single, workers=2)", "need a strategy"),
        ("yield Setting('a', workload(Net), link_mbit_s=10)", "two processes"),
        ("yield Setting('a', workload('resnet'))", "Did you mean resnet18"),
        ("yield Setting('a', workload(Net, 'fashion'))", "nor a folder"),
        ("yield from [Setting('a', workload(Net))] * 2", "own name or tags"),
        ("yield Setting('a', workload(Net), num_workers=2)", "called loader_workers"),
        ("yield Setting('a', workload(Net), tags={'workers': 7})", "Rename the tag"),
        ("yield Setting('a', workload(Net)).vary(tags=['x'])", "tags` cannot be"),
        ("yield Setting('a', workload(Net, loss=nn.MSELoss))", "Give loss as"),
        ("yield Setting('a', workload(Net, learning_rate=3))", "unexpected keyword argument 'learning_rate'"),
        ("pass", "must yield"),
    ],
)
def test_a_bad_setting_names_its_cause_without_a_traceback(cell, body, message):
    with pytest.raises(BadInput, match=message) as raised:
        cell(f"@study.experiment\ndef bad():\n    {body}")
    assert raised.value._render_traceback_() == [f"BadInput: {raised.value}"]
    assert cell(FIRST, "study.verdict()").startswith("With batch 8, “two” ran")  # the failed cell blocks nothing


@pytest.mark.parametrize("name", ["../up", "index", "Diagnosis", "", None])
def test_a_name_that_cannot_be_a_files_is_refused(name):
    with pytest.raises(BadInput, match="a name for its files"):
        scalelab.Study(name, {})


def test_open_study_runs_the_shipped_cell(untimed):
    study = scalelab.open_study("interconnect", {"profile": "smoke", "emulate": True, "device": "cpu"})
    assert untimed == []
    study.run("remedies")
    assert untimed == ["remedies"] and set(study.table("remedies").link.dropna()) == {"ethernet-1g"}
    assert 'slow.vary("no_sync()", no_sync=True)' in study.result.experiments["remedies"].notes["source"]
