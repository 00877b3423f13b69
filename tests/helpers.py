"""Stored samples, small notebooks and the command line, for the tests."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat

from scalelab import cli
from scalelab.results import paths
from scalelab.results.format import load_result
from scalelab.timing.machine import describe_machine

RELEASED = Path(__file__).parent / "released"
LAST_RELEASE = RELEASED / "8b926ee"
CPU = describe_machine("cpu").model_copy(update={"cores": 4})


def reference(study):
    """GPU samples that never change."""
    return load_result(LAST_RELEASE / f"{study}.json")


def slow_down(points, factor):
    for each in points:
        for sample in each.samples:
            sample.elapsed_s *= factor


def command(*args, status=0, **options):
    ended = subprocess.run(
        [sys.executable, "-m", "scalelab", *map(str, args)], capture_output=True, text=True, **options
    )
    assert ended.returncode == status, ended.stderr
    return ended.stdout + ended.stderr


def in_process(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", ["scalelab", *map(str, args)])
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    try:
        cli.main()
    except SystemExit as ended:
        return ended.code
    return 0


def write_notebook(path, *sources):
    """A source that begins with "# " and a capital is Markdown, unless it holds the parameters."""
    cells = [
        nbformat.v4.new_markdown_cell(each)
        if re.match("# (?!Parameters)[A-Z]", each)
        else nbformat.v4.new_code_cell(each)
        for each in sources
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


def edited(notebook, path, old, new):
    text, old, new = notebook.read_text("utf-8"), *(json.dumps(each, ensure_ascii=False)[1:-1] for each in (old, new))
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")
    return path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file() and file.name[0] != "."}


def without_pictures(file):
    """A file's text. A picture in base64 can spell any short word by chance."""
    return re.sub(r"iVBOR[\w+/=]+", "", file.read_text("utf-8"))


def assert_shareable(folder):
    for name in contents(folder):
        text = without_pictures(folder / name)
        assert not [path for path in (Path.home(), paths.ROOT, folder.parent, sys.prefix) if f"{path}/" in text], name
        assert "hunter2hunter2" not in text
        if name.endswith(".html"):
            assert not re.search(r"<script|<link|@import|(src|href)=\"(https?:)?//", text), name


def run_copy(name, folder, **parameters):
    """The text and the number of figures that a copy of a shipped notebook shows, when it runs in that folder."""
    import papermill

    copy = shutil.copy(paths.NOTEBOOKS / f"{name}.ipynb", folder)
    notebook = papermill.execute_notebook(copy, None, parameters, cwd=str(folder), progress_bar=False)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "\n".join(output.get("text") or output.data["text/plain"] for output in outputs)
    return " ".join(text.split()), sum("image/png" in output.get("data", {}) for output in outputs)
