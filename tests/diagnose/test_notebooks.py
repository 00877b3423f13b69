"""The notebooks of a diagnosis, and of the difference between two, run as shipped."""

import pytest

import scalelab
from tests.helpers import run_copy


@pytest.mark.slow
def test_the_example_script_is_diagnosed(tmp_path):
    text, figures = run_copy("diagnosis", tmp_path, budget_s=20)
    assert "Verdict: " in text and "Data loading costs" in text and figures >= 1
    assert [file.name for file in tmp_path.iterdir()] == ["diagnosis.ipynb"]


@pytest.mark.slow
def test_the_example_diagnoses_are_compared(tmp_path):
    text, figures = run_copy("difference", tmp_path)
    assert (
        text.startswith("A: before B: after B on 2 CPU cores ran 2.2× faster")
        and "loaders 0 → 2" in text
        and figures == 1
    )


def test_the_stored_examples_show_a_fault_and_its_cure_on_an_idle_machine():
    before, after = (
        {finding.id for finding in scalelab.load_answer(f"examples/{name}/diagnosis.json").findings}
        for name in ("before", "after")
    )
    assert "input-bound" in before - after and "busy-machine" not in before | after
