"""What earlier releases stored is brought up to date as it is read."""

import json

import pytest

import scalelab
from scalelab.results.format import read_stored
from scalelab.results.points import select, splits_batch
from tests.helpers import LAST_RELEASE, RELEASED

OLD = LAST_RELEASE / "threads-processes.json"


def assert_split_follows_the_tag(result):
    runs = result.experiments["strategies"]
    assert {splits_batch(point) for point in select(runs, scaling="strong")} == {True}
    assert {splits_batch(point) for point in select(runs, scaling="weak") + select(runs, workers=1)} == {False}


def test_an_old_study_learns_which_settings_split_a_batch():
    assert_split_follows_the_tag(scalelab.load_result(OLD))


def test_so_do_the_results_inside_an_old_difference(tmp_path):
    scalelab.compare_results(OLD, OLD).save(file := tmp_path / "difference.json")
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"pairs": [[json.loads(OLD.read_bytes())] * 2]}))
    assert_split_follows_the_tag(scalelab.load_answer(file).result.pairs[0][1])


@pytest.mark.parametrize("file", sorted((RELEASED / "18ee313").glob("*.json")), ids=lambda file: file.stem)
def test_a_later_file_gains_only_the_width_of_i3d(file):
    stored = json.loads(file.read_bytes())
    if file.stem == "raft-split":
        stored["parameters"].setdefault("i3d_width", 64)
    assert read_stored(file) == stored


def test_damage_is_left_for_validation_to_name(tmp_path):
    (tmp_path / "old.json").write_text(OLD.read_text("utf-8").replace('"workers":1,', '"workers":"x",', 1), "utf-8")
    with pytest.raises(scalelab.BadInput, match=r"damaged at .*workers"):
        scalelab.load_result(tmp_path / "old.json")
