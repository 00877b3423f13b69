"""The notebook runs as shipped."""

import pytest

import scalelab
from tests.helpers import run_copy

pytestmark = pytest.mark.slow


def test_it_explains_the_example_logs(tmp_path):
    text, figures = run_copy("explanation", tmp_path)
    assert text.startswith("NCCL sends data through slow TCP sockets") and "2 workers are 1.6× slower" in text
    assert figures == 1


def test_it_shows_a_stored_explanation_instead(tmp_path):
    (tmp_path / "mine.csv").write_text("gpus,samples/s\n1,100\n4,390")
    scalelab.explain_files(tmp_path / "mine.csv").save(tmp_path / "explanation.json")
    text, _ = run_copy("explanation", tmp_path, stored="explanation.json")
    assert text.startswith("4 workers are 3.9× faster") and "NCCL" not in text
