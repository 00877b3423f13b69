"""Shows figures, sentences and tables in a notebook. Everything that came from a result file is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import pandas as pd

from scalelab.analysis.verdict import Verdict
from scalelab.report.plot import Panel
from scalelab.results.findings import Finding
from scalelab.results.words import number

# Inline, because JupyterLab has none of the report's style sheet.
BOX = "border-left:4px solid {};padding:.3em .9em;margin:.6em 0;max-width:46em"
QUOTES = "white-space:pre-wrap;overflow-wrap:anywhere;margin:0 0 1.2em 1.2em;max-width:55em"
WRAPPED = 'style="white-space:normal;overflow-wrap:anywhere;text-align:left;vertical-align:top;min-width:min(8em,20vw)"'
BLUE, AMBER = "#0072B2", "#E69F00"


def show_html(html: str, text: str) -> None:
    from IPython.display import display

    # The classes keep JupyterLab from typesetting what stands between two dollar signs in a user's text.
    display({"text/html": f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>', "text/plain": text}, raw=True)


def show_panel(panel: Panel, key: bool = False) -> None:
    from IPython.display import display

    picture = {"image/png": panel.base64, "text/plain": f"Figure: {panel.title}"}
    display(picture, metadata={"image/png": {"width": 500, "alt": panel.title}, "key_figure": key}, raw=True)


def show_panels(panels: list[Panel], otherwise: str = "") -> None:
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

    return f"<table>{line('th', columns)}{''.join(line('td', row) for row in rows)}</table>"


def finding_html(finding: Finding) -> str:
    colour = BLUE if finding.severity == "info" else AMBER
    quotes = "\n".join(escape(str(quote)) for quote in finding.quotes)
    quoted = f'<pre style="{QUOTES}">{quotes}</pre>' * bool(quotes)
    return box(f"{finding.message} {finding.remedy}", colour, f"{finding.id}:") + quoted


def verdict_html(verdict: Verdict) -> str:
    parts = [box(verdict.answer, lead="Answer:"), *(box(text, AMBER, "Caution:") for text in verdict.cautions)]
    parts.append("<h3>What the forum said</h3><dl>")
    for claim in verdict.claims:
        parts.append(
            f'<dt style="float:none;width:auto;font-weight:normal"><em>{escape(claim.said)}</em></dt>'
            '<dd style="float:none;width:auto;margin:.1em 0 .9em 1.2em">'
            f"<strong>{claim.outcome.capitalize()}.</strong> {escape(claim.evidence)}</dd>"
        )
    parts.append("</dl>")
    if findings := [finding for finding in verdict.findings if finding.id != "busy-machine"]:  # that is a caution
        parts += ["<h3>Findings</h3>", *map(finding_html, findings)]
    return "".join(parts)
