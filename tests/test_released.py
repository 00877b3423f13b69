"""What a release offered keeps working. The files in released/ were written by releases, and never change."""

import json
from pathlib import Path

import pytest

import scalelab
from interface import interface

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


def test_a_format_1_study_opens_whole():
    study = scalelab.open_study("raft-split", {"stored": (file := RELEASED / "raft-split.json")})
    assert study.result.model_dump(mode="json", exclude_unset=True) == json.loads(file.read_bytes())
    assert (
        "1.63× (1.60 to 1.65)"
        in scalelab.compare_results(file, file).as_dict()["results"][0]["overview"]["answer"]["a"]
    )
