"""What a release offered keeps working. The files in released/ were written by releases, and never change."""

import json
from pathlib import Path

import pytest

import scalelab
from tests.interface import interface

RELEASED = Path(__file__).parent / "released"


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
    ("name", "said"),
    [
        ("batch-lr", "0.33× (0.32 to 0.34)"),
        ("threads-processes", "6.9× (5.9 to 7.9)"),
        ("raft-split", "1.63× (1.60 to 1.65)"),
        ("interconnect", "0.48× (0.46 to 0.50)"),
        ("gpu-sharing", "0.95× (0.86 to 1.05)"),
    ],
)
def test_a_format_1_study_opens_whole(name, said):
    study = scalelab.open_study(name, {"stored": (file := RELEASED / f"{name}.json")})
    assert study.result.model_dump(mode="json", exclude_unset=True) == json.loads(file.read_bytes())
    assert said in scalelab.compare_results(file, file).as_dict()["results"][0]["overview"]["answer"]["a"]
    for experiment in study.result.experiments:
        study.run(experiment)
