"""Results that earlier commits stored open whole and render. The files in released/ never change."""

import json

import pytest

import scalelab
from scalelab.results.format import ANSWERS
from tests.helpers import RELEASED, command, without_pictures


def assert_whole(loaded, stored):
    """Every stored value is there. A migration may have added others."""
    if isinstance(stored, dict):
        for key in stored:
            assert_whole(loaded[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(loaded, stored, strict=True):
            assert_whole(*pair)
    else:
        assert loaded == stored


@pytest.mark.parametrize(
    ("kind", "key", "said"),
    [
        ("diagnosis", "verdict", "input"),
        ("8b926ee/example/diagnosis", "verdict", "dataparallel"),
        ("18ee313/diagnosis", "verdict", "dataparallel"),
        ("18ee313/tuning", "answer", "2.95× faster"),
        ("explanation", "findings", "socket-on-one-host"),
        ("forecast", "answer", "workers"),
    ],
)
def test_a_format_1_answer_opens_whole(kind, key, said):
    file = RELEASED / f"{kind}.json"
    answer = scalelab.load_answer(file)
    assert_whole(answer.result.model_dump(mode="json"), json.loads(file.read_bytes()))
    assert said in str(answer.as_dict()[key]) and str(answer)


@pytest.mark.parametrize(
    ("file", "said"),
    [
        ("batch-lr", "3.00× slower than one (2.91 to 3.09)"),
        ("threads-processes", "15.0× faster than one loop that splits a batch (14.4 to 15.7)"),
        ("raft-split", "1.96× (1.95 to 1.96) as long for 512"),
        ("interconnect", "under 5,400 Mbit/s (4,300 to 7,200)"),
        ("gpu-sharing", "about the time of one (0.86 to 1.05×)"),
        ("8b926ee/batch-lr", "3.41× slower than one (3.21 to 3.61)"),
        ("8b926ee/threads-processes", "8.00× faster than one loop that splits a batch (7.89 to 8.11)"),
        ("8b926ee/raft-split", "1.99× (1.98 to 1.99) as long for 512"),
        ("8b926ee/interconnect", "under 6,300 Mbit/s (5,200 to 8,000)"),
        ("8b926ee/gpu-sharing", "1.12× (1.03 to 1.23)"),
        ("18ee313/batch-lr", "a batch of 256 and a learning rate of 0.01"),
        ("18ee313/threads-processes", "14.5× faster than one loop that splits a batch (14.1 to 14.9)"),
        ("18ee313/raft-split", "took 1.97"),
        ("18ee313/interconnect", "under 5,700 Mbit/s"),
        ("18ee313/gpu-sharing", "One small model leaves the GPU idle"),
    ],
)
def test_a_format_1_study_opens_whole(file, said, capsys):
    file = RELEASED / f"{file}.json"
    study = scalelab.open_study(file.stem, {"stored": file})
    assert_whole(study.result.model_dump(mode="json"), json.loads(file.read_bytes()))
    assert said in scalelab.compare_results(file, file).as_dict()["results"][0]["overview"]["answer"]["a"]
    for name, experiment in study.result.experiments.items():
        study.run(name)
        assert len(study.table(name)) == len(experiment.points)
    capsys.readouterr()
    study.verdict()
    shown = capsys.readouterr().out
    assert said in shown and "What the forum said" in shown


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["8b926ee", "8b926ee/example", "18ee313"])
def test_what_a_commit_stored_renders(commit, tmp_path):
    command("report", "--from", RELEASED / commit, "--out", tmp_path)
    for file in (RELEASED / commit).glob("*.json"):
        page = without_pictures(tmp_path / f"{file.stem}.html")
        assert 'class="answer"' in page and page.count("<img") >= (1 if file.stem in ANSWERS else 5)
