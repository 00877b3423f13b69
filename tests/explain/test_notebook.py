"""The notebook runs as shipped."""

import shutil

import papermill
import pytest

import scalelab
from scalelab.results import paths

pytestmark = pytest.mark.slow


def run_copy(name, folder, **parameters):
    """The text and the number of figures that a copy of a shipped notebook shows, when it runs in that folder."""
    copy = shutil.copy(paths.NOTEBOOKS / f"{name}.ipynb", folder)
    notebook = papermill.execute_notebook(copy, None, parameters, cwd=str(folder), progress_bar=False)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)
    return " ".join(text.split()), sum("image/png" in output.get("data", {}) for output in outputs)


def test_it_explains_the_example_logs(tmp_path):
    text, figures = run_copy("explanation", tmp_path)
    assert text.startswith("NCCL sends data through slow TCP sockets") and "2 workers are 1.6× slower" in text
    assert figures == 1


def test_it_shows_a_stored_explanation_instead(tmp_path):
    (tmp_path / "mine.csv").write_text("gpus,samples/s\n1,100\n4,390")
    scalelab.explain_files(tmp_path / "mine.csv").save(tmp_path / "explanation.json")
    text, _ = run_copy("explanation", tmp_path, stored="explanation.json")
    assert text.startswith("4 workers are 3.9× faster") and "NCCL" not in text
