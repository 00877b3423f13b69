"""Shows figures, sentences, findings and tables in a notebook. Only an argument called `html` is not escaped."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from scalelab.results.findings import Finding
from scalelab.results.format import Result
from scalelab.results.words import machine_line, number

if TYPE_CHECKING:  # slow to import, and an answer in the terminal needs no table
    import pandas as pd

BLUE = "#0072B2"
AMBER = "#E69F00"
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("scalelab.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)


def part(macro: str, *arguments: object) -> str:
    """The HTML of a macro in templates/parts.html. It is a plain string, so callers can join it to their own."""
    return str(getattr(TEMPLATES.get_template("parts.html").module, macro)(*arguments))


def box(text: str, colour: str = BLUE, lead: str = "") -> str:
    return part("box", text, colour, lead)


def bullets(items: Iterable[str]) -> str:
    return part("bullets", items, BLUE)


def code(text: str) -> str:
    return part("code", text)


def folded(summary: str, html: str) -> str:
    return part("folded", summary, html)


def wrapped_table(rows: Sequence[Sequence[str]], columns: list[str]) -> str:
    """For cells that hold sentences."""
    return part("wrapped_table", rows, columns)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else number(value)
    return str(value)


def table_html(table: "pd.DataFrame") -> str:
    return table.map(_cell, na_action="ignore").astype(object).fillna("").to_html(index=False, border=0)


def shell() -> Any:
    """IPython's, where there is a notebook to show things in."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def show_html(html: str, text: str, role: str = "") -> None:
    """Outside a notebook the text is printed. A page repeats an output with a `role` at its top."""
    if shell():
        shell().display_pub.publish({"text/html": part("output", html), "text/plain": text}, {"scalelab": role})
    elif text:
        print(text)


def show_caution(text: str) -> None:
    show_html(box(text, AMBER, "Caution:"), text, "caution")


def show_findings(findings: list[Finding]) -> None:
    show_html(part("findings", findings, BLUE, AMBER), "\n".join(finding.message for finding in findings))


def show_panels(panels: list[Any], otherwise: str = "") -> None:
    if otherwise and not panels:
        show_html(box(otherwise), otherwise)
    for panel in panels if shell() else []:
        metadata = {"image/png": {"width": 500, "alt": panel.title}}
        shell().display_pub.publish({"image/png": panel.base64, "text/plain": f"Figure: {panel.title}"}, metadata)


def show_table(rows: Sequence[Any], columns: list[str], folded_under: str = "") -> None:
    import pandas as pd

    table = pd.DataFrame(rows, columns=columns)
    html = table_html(table)
    show_html(folded(folded_under, html) if folded_under else part("scrolling", html), table.to_string(index=False))


def show_numbers(result: Result) -> None:
    """Where it was measured, and every setting."""
    from scalelab.results.table import table as tidy_table

    html = box(machine_line(result.machine), lead=f"Measured {result.measured_at} on:")
    for name, experiment in result.experiments.items():
        html += folded(f"The numbers: {name}", table_html(tidy_table(experiment)))
    show_html(html, "")
