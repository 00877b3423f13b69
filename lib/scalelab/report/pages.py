"""Writes a study's page, notebook and result, and the index over them."""

import tempfile
from pathlib import Path
from typing import Any

import jinja2
import nbformat
from markupsafe import Markup
from nbconvert.filters import markdown2html

from scalelab.analysis.verdict import verdict
from scalelab.report.execute import execute
from scalelab.results.format import Result, load_result, save_result, write_atomically
from scalelab.results.privacy import scrub
from scalelab.results.words import machine_line
from scalelab.studies.catalog import QUESTIONS

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("scalelab.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
TEMPLATES.filters["markdown"] = lambda text: Markup(markdown2html(text))


def write_page(stored: Path, title: str, kind: str, summary: dict[str, Any]) -> Path:
    """Run the notebook that has a stored file's name over that file, and write it and its page beside the file."""
    notebook = execute(stored.stem, stored.resolve().parent)
    notebook.metadata["scalelab"] = summary
    page = TEMPLATES.get_template("page.html").render(title=title, kind=kind, cells=notebook.cells, **summary)
    write_atomically(stored.with_suffix(".ipynb"), nbformat.writes(notebook) + "\n")
    write_atomically(stored.with_suffix(".html"), page)
    return stored.with_suffix(".html")


def publish(result: Result, out: Path) -> str:
    """Render a result into `out`, and return its answer. Earlier files are replaced only once all new ones exist."""
    study = result.study
    with tempfile.TemporaryDirectory(prefix=".rendering-", dir=out) as name:
        save_result(result, stored := Path(name, f"{study}.json"))
        found = verdict(result := load_result(stored))  # so that the answer rests on the very digits that are stored
        # The index is built from these, so it always agrees with the page that it links to.
        summary = {
            "answer": found.answer,
            "cautions": found.cautions,
            "machine": machine_line(result.machine),
            "measured_at": result.measured_at,
            "profile": result.profile,
        }
        write_page(stored, QUESTIONS[study], "A scalelab study", summary)
        for suffix in (".json", ".ipynb", ".html"):
            stored.with_suffix(suffix).replace(out / f"{study}{suffix}")
    return " ".join([found.answer, *found.cautions])


def _published(study: str, out: Path) -> dict[str, Any]:
    """The summary and key figure of the study's page in `out`, from this run or an earlier one."""
    try:
        notebook = nbformat.read(out / f"{study}.ipynb", as_version=4)
    except (OSError, ValueError, AttributeError):
        return {}
    if "scalelab" not in notebook.metadata or not (out / f"{study}.html").exists():
        return {}
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    figures = [output for output in outputs if output.get("metadata", {}).get("key_figure")]
    return dict(notebook.metadata["scalelab"]) | {"figures": figures}


def write_index(out: Path, failures: dict[str, str]) -> None:
    entries = [
        {"study": study, "question": question, "failure": scrub(failures.get(study, ""))} | page
        for study, question in QUESTIONS.items()
        if (page := _published(study, out)) or study in failures
    ]
    absent = [study for study in QUESTIONS if all(entry["study"] != study for entry in entries)]
    write_atomically(out / "index.html", TEMPLATES.get_template("index.html").render(entries=entries, absent=absent))
