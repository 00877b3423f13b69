"""Shows figures, sentences and tables in a notebook. Everything that came from a result file is escaped."""

import sys
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd

from scalelab.results.findings import Finding
from scalelab.results.words import number

if TYPE_CHECKING:
    from scalelab.report.plot import Panel

# Inline, because JupyterLab has none of the report's style sheet.
BOX = "border-left:4px solid {};padding:.3em .9em;margin:.6em 0;max-width:46em"
QUOTES = "white-space:pre-wrap;margin:0 0 1.2em 1.2em;max-width:55em"
WRAPPED = 'style="white-space:normal;text-align:left;vertical-align:top"'
BLUE, AMBER = "#0072B2", "#E69F00"


def shell() -> Any:
    """IPython's, where there is a notebook to show things in."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def show_html(html: str, text: str, role: str = "") -> None:
    """Outside a notebook the text is printed. A page repeats an output with a `role` at its top."""
    if shell():
        # The classes keep JupyterLab from typesetting what stands between two dollar signs in a user's text.
        data = {"text/html": f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>', "text/plain": text}
        shell().display_pub.publish(data, metadata={"scalelab": role})
    elif text:
        print(text)


def show_caution(text: str) -> None:
    show_html(box(text, AMBER, "Caution:"), text, "caution")


def show_panel(panel: "Panel", key: bool = False) -> None:
    if shell():
        metadata = {"image/png": {"width": 500, "alt": panel.title}, "key_figure": key}
        shell().display_pub.publish({"image/png": panel.base64, "text/plain": f"Figure: {panel.title}"}, metadata)


def show_panels(panels: list["Panel"], otherwise: str = "") -> None:
    for panel in panels:
        show_panel(panel)
    if otherwise and not panels:
        show_html(box(otherwise), otherwise)


def show_findings(findings: list[Finding]) -> None:
    html = "".join(map(finding_html, findings)) or box("There is nothing to mend.")
    show_html(html, "\n".join(finding.message for finding in findings))


def show_table(rows: Sequence[Sequence[Any]], columns: list[str], folded_under: str = "") -> None:
    html = table_html(table := pd.DataFrame(rows, columns=columns))
    html = folded(folded_under, html) if folded_under else f'<div style="overflow-x:auto">{html}</div>'
    show_html(html, table.to_string(index=False))


def box(text: str, colour: str = BLUE, lead: str = "") -> str:
    strong = f"<strong>{escape(lead)}</strong> " if lead else ""
    return f'<p style="{BOX.format(colour)}">{strong}{escape(text)}</p>'


def bullets(items: Iterable[str], colour: str = BLUE) -> str:
    rows = "".join(f"<li>{escape(item)}</li>" for item in items)
    return f'<ul style="{BOX.format(colour)};padding-left:1.8em">{rows}</ul>'


def folded(summary: str, html: str) -> str:
    return f'<details><summary>{escape(summary)}</summary><div style="overflow-x:auto">{html}</div></details>'


def table_html(table: pd.DataFrame) -> str:
    def cell(value: Any) -> str:
        if pd.isna(value):
            return ""
        if isinstance(value, float):
            return f"{value:,.0f}" if value.is_integer() else number(value)
        return str(value)

    return table.map(cell).to_html(index=False, border=0)


def wrapped_table(rows: Sequence[Sequence[str]], columns: list[str]) -> str:
    """For cells that hold sentences."""

    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag} {WRAPPED}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    lines = line("th", columns) + "".join(line("td", row) for row in rows)
    return f'<div style="overflow-x:auto"><table>{lines}</table></div>'


def finding_html(finding: Finding) -> str:
    colour = BLUE if finding.severity == "info" else AMBER
    quotes = "\n".join(escape(str(quote)) for quote in finding.quotes)
    quoted = f'<pre style="{QUOTES}">{quotes}</pre>' if quotes else ""
    return box(f"{finding.message} {finding.remedy}", colour, f"{finding.id}:") + quoted
