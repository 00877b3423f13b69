"""Shows the parts of an answer in a notebook. Everything that came from a user's file is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import pandas as pd

from scalelab.report.display import AMBER, BLUE, BOX, box, folded, show_html, show_panel, table_html
from scalelab.results.findings import Finding

QUOTES = "white-space:pre-wrap;overflow-wrap:normal;margin:0 0 1.2em 1.2em;max-width:55em"
WRAPPED = 'style="white-space:normal;text-align:left;vertical-align:top"'


def show_panels(panels: list[Any], otherwise: str = "") -> None:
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


def code(text: str) -> str:
    return f'<pre style="white-space:pre-wrap;overflow-wrap:anywhere;max-width:55em">{escape(text)}</pre>'


def bullets(items: Iterable[str], colour: str = BLUE) -> str:
    rows = "".join(f"<li>{escape(item)}</li>" for item in items)
    return f'<ul style="{BOX.format(colour)};padding-left:1.8em">{rows}</ul>'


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
    return box(f"{finding.message} {finding.remedy}", colour, f"{finding.id}{finding.at}:") + quoted
