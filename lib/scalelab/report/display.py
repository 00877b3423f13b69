"""Shows figures, sentences and tables in a notebook. Everything that came from a result file is escaped."""

import sys
from html import escape
from typing import Any

import pandas as pd

from scalelab.results.words import number

# Inline, because JupyterLab has none of the report's style sheet.
BOX = "border-left:4px solid {};padding:.3em .9em;margin:.6em 0;max-width:46em"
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


def show_panel(panel: Any) -> None:
    if shell():
        metadata = {"image/png": {"width": 500, "alt": panel.title}}
        shell().display_pub.publish({"image/png": panel.base64, "text/plain": f"Figure: {panel.title}"}, metadata)


def box(text: str, colour: str = BLUE, lead: str = "") -> str:
    strong = f"<strong>{escape(lead)}</strong> " if lead else ""
    return f'<p style="{BOX.format(colour)}">{strong}{escape(text)}</p>'


def folded(summary: str, html: str) -> str:
    return f'<details><summary>{escape(summary)}</summary><div style="overflow-x:auto">{html}</div></details>'


def show_table(table: pd.DataFrame) -> None:
    show_html(f'<div style="overflow-x:auto">{table_html(table)}</div>', table.to_string(index=False))


def table_html(table: pd.DataFrame) -> str:
    def cell(value: Any) -> str:
        if pd.isna(value):
            return ""
        if isinstance(value, float):
            return f"{value:,.0f}" if value.is_integer() else number(value)
        return str(value)

    return table.map(cell).to_html(index=False, border=0)
