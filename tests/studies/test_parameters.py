"""The shipped notebooks' parameters."""

import pytest

import scalelab
from scalelab import open_study
from scalelab.errors import BadInput
from scalelab.report import notebooks
from scalelab.results import paths
from scalelab.results.format import Gpu
from scalelab.results.paths import STUDIES
from tests.helpers import CPU


@pytest.mark.parametrize(
    ("study", "given", "message"),
    [
        ("batch-lr", {"seed": 3}, "Did you mean seeds"),
        ("batch-lr", {"rounds": "false"}, "rounds` cannot be 'false'"),
        ("batch-lr", {"max_steps": True}, "not true or false"),
        ("batch-lr", {"rounds": 1}, "greater than or equal to 2"),
        ("batch-lr", {"block_s": "nan"}, "block_s` cannot be"),
        ("batch-lr", {"target_accuracy": 82}, "less than 1"),
        ("batch-lr", {"batches": "16,sixty"}, "batches` cannot be"),
        ("batch-lr", {"model": "resnet"}, "the models are"),
        ("batch-lr", {"data": "fashion"}, "nor a folder"),
        ("batch-lr", {"device": "gpu"}, "'cpu' or 'cuda'"),
        ("threads-processes", {"workers": "1"}, "2 or more"),
        ("threads-processes", {"workers": "1,3", "batch": 32, "device": "cpu"}, "split evenly over 3"),
        ("threads-processes", {"stored": "reference", "batch": 4}, "does not go with batch"),
        ("threads-processes", {"profile": "fast"}, "'smoke', 'quick' or 'full'"),
        ("threads", {}, "Did you mean|There are"),
        ("raft-split", {"side": 64}, "128"),
        ("raft-split", {"clips": 3}, "multiple of 2"),
        ("raft-split", {"weights": "pretrain"}, "state-dict file"),
        ("raft-split", {"frames_folder": "absent"}, "not a folder"),
    ],
)
def test_bad_parameters_are_refused(study, given, message):
    with pytest.raises(BadInput, match=message):
        open_study(study, given)


@pytest.mark.parametrize("typed", ["2,1", "[1, 2]", "1 2", "2", 2, (1, 2)])
def test_a_list_may_be_typed_in_several_ways(typed):
    assert open_study("threads-processes", {"workers": typed}).result.parameters["workers"] == [1, 2]


def test_a_stored_path_loses_its_folders(tmp_path):
    (folder := tmp_path / "our client's project").mkdir()
    (folder / "raft.pt").touch()
    study = open_study("raft-split", {"weights": folder / "raft.pt"})
    assert study.result.parameters["weights"] == "…/raft.pt"


@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.parametrize("profile", ["smoke", "quick", "full"])
@pytest.mark.parametrize(("cores", "gpus"), [(1, 0), (2, 0), (12, 0), (8, 1), (8, 2), (64, 6), (64, 8)])
def test_every_profile_fills_every_parameter_on_every_machine(study, profile, cores, gpus, monkeypatch):
    devices = [Gpu(name="a GPU", memory_bytes=2**34, multiprocessors=80)] * gpus
    machine = CPU.model_copy(update={"cores": cores, "gpus": devices})
    monkeypatch.setattr("scalelab.studies.study.describe_machine", lambda _: machine)
    values = open_study(study, {"profile": profile}).result.parameters
    listed = notebooks.declared(notebooks.read_notebook(paths.NOTEBOOKS / f"{study}.ipynb"))
    assert values.keys() == listed.keys() - {"profile", "stored"}
    assert {name for name in values if values[name] is None} <= {
        "target_accuracy",
        "target_loss",
        "link_mbit_s",
        "frames_folder",
    }
    assert gpus < 2 or max(values.get("workers", [1])) <= gpus


@pytest.mark.parametrize("file", sorted(paths.NOTEBOOKS.glob("*.ipynb")), ids=lambda file: file.stem)
def test_a_shipped_notebook_has_no_outputs_and_imports_only_public_names(file):
    cells = notebooks.read_notebook(file).code_cells
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert not any("from scalelab." in cell.source or "import scalelab." in cell.source for cell in cells)


def test_a_typo_in_the_parameters_cell_counts_only_until_it_is_corrected():
    history = ["# Parameters. Mine\nronds = 3"]
    namespace = {"get_ipython": None, "In": history, "ronds": 3, "rounds": 5, "my_own": 1}
    with pytest.raises(BadInput, match="Did you mean rounds"):
        scalelab.open_study("raft-split", namespace)
    history.append("# Parameters. Mine\nrounds = 5")
    assert scalelab.open_study("raft-split", namespace).result.parameters["rounds"] == 5
    opened = scalelab.open_study("raft-split", namespace)
    namespace["rounds"] = 6
    with pytest.raises(BadInput, match="rounds changed after the study's cell ran"):
        opened.run("stages")
