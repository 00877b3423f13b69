import ast

import nbformat
import pytest
from scalelab.studies.catalog import PROFILES, QUESTIONS, module_of
from scalelab.studies.resume import open_sessions
from scalelab.studies.session import Session, parameter_names

import scalelab
from scalelab.errors import BadInput
from scalelab.results import paths
from scalelab.results.format import Gpu
from scalelab.timing.machine import describe_machine


@pytest.mark.parametrize(
    ("study", "given", "message"),
    [
        ("batch-lr", {"seed": 3}, "Did you mean seeds"),
        ("batch-lr", {"rounds": "false"}, "rounds cannot be 'false'"),
        ("batch-lr", {"max_steps": True}, "not true or false"),
        ("batch-lr", {"rounds": 1}, "greater than or equal to 2"),
        ("batch-lr", {"block_s": "nan"}, "block_s cannot be"),
        ("batch-lr", {"target_accuracy": 82}, "less than 1"),
        ("batch-lr", {"batches": "16,sixty"}, "batches cannot be"),
        ("batch-lr", {"model": "resnet"}, "the models are"),
        ("batch-lr", {"data": "fashion"}, "nor a folder"),
        ("batch-lr", {"device": "gpu"}, "'cpu' or 'cuda'"),
        ("threads-processes", {"workers": "1"}, "2 or more"),
        ("threads-processes", {"workers": "1,3", "batch": 32, "device": "cpu"}, "split evenly over 3"),
        ("raft-split", {"side": 64}, "128"),
        ("raft-split", {"clips": 3}, "multiple of 2"),
        ("raft-split", {"weights": "pretrain"}, "state-dict file"),
        ("raft-split", {"frames_folder": "absent"}, "not a folder"),
    ],
)
def test_bad_parameters_are_refused(study, given, message):
    with pytest.raises(BadInput, match=message):
        Session(study, "quick", given)


@pytest.mark.parametrize("typed", ["2,1", "[1, 2]", "1 2", "2", 2, (1, 2)])
def test_a_list_may_be_typed_in_several_ways(typed):
    assert Session("threads-processes", "quick", {"workers": typed}).parameters.workers == [1, 2]


def test_a_parameter_goes_to_the_studies_that_have_it():
    first, second = open_sessions(["batch-lr", "raft-split"], "smoke", {"rounds": "3", "pairs": "5"})
    assert (first.parameters.rounds, second.parameters.rounds, second.parameters.pairs) == (3, 3, 5)
    with pytest.raises(BadInput, match="'pairs' is not a parameter of batch-lr"):
        open_sessions(["batch-lr"], "smoke", {"pairs": "5"})


def test_a_stored_path_loses_its_folders(tmp_path):
    (folder := tmp_path / "our client's project").mkdir()
    (folder / "raft.pt").touch()
    session = Session("raft-split", "smoke", {"weights": folder / "raft.pt"})
    assert session.result.parameters["weights"] == "…/raft.pt"


@pytest.mark.parametrize("study", QUESTIONS)
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(("cores", "gpus"), [(1, 0), (2, 0), (12, 0), (8, 1), (8, 2), (64, 6), (64, 8)])
def test_every_profile_suits_every_machine(study, profile, cores, gpus):
    cards = [Gpu(name="card", memory_bytes=2**34, multiprocessors=80)] * gpus
    machine = describe_machine("cpu").model_copy(update={"cores": cores, "gpus": cards})
    module = module_of(study, "studies")
    parameters = module.Parameters(**module.defaults(profile, machine))
    parameters.check_against(machine)
    assert parameters.rounds >= 2


@pytest.mark.parametrize("study", QUESTIONS)
def test_a_notebook_lists_its_parameters_runs_its_experiments_and_has_no_outputs(study):
    cells = [c for c in nbformat.read(paths.NOTEBOOKS / f"{study}.ipynb", 4).cells if c.cell_type == "code"]
    [cell] = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    listed = {line.targets[0].id for line in ast.parse(cell.source).body}
    assert listed == {"profile", "stored", *parameter_names(study)}
    experiments = list(module_of(study, "studies").EXPERIMENTS)
    assert [c.source for c in cells if c.source.startswith("study.run")] == [f'study.run("{e}")' for e in experiments]
    assert (
        list(module_of(study, "analysis").SECTIONS) == list(module_of(study, "report.figures").FIGURES) == experiments
    )
    assert not any(cell.outputs or cell.execution_count for cell in cells)


def test_a_typo_in_the_parameters_cell_counts_only_until_it_is_corrected():
    history = ["# Parameters. Mine\nronds = 3"]
    namespace = {"get_ipython": None, "In": history, "ronds": 3, "rounds": 5, "my_own": 1}
    with pytest.raises(BadInput, match="Did you mean rounds"):
        scalelab.open_study("raft-split", namespace)
    history.append("# Parameters. Mine\nrounds = 5")
    assert scalelab.open_study("raft-split", namespace).result.parameters["rounds"] == 5
