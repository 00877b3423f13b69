"""Users' text stays text in every part of a notebook's output."""

from unittest.mock import Mock

import pytest

from scalelab.report import display
from scalelab.results.findings import Finding, Quote, Where

TEXT = "<b>{{ 7 * 7 }}"
FINDING = Finding(TEXT, "problem", TEXT, TEXT, quotes=(Quote(TEXT, 1, TEXT),), where=Where(TEXT, 2))


@pytest.mark.parametrize(
    ("show", "count"),
    [
        (lambda: display.show_html(display.box(TEXT, lead=TEXT), ""), 2),
        (lambda: display.show_html(display.bullets([TEXT, TEXT]), ""), 2),
        (lambda: display.show_html(display.folded(TEXT, display.code(TEXT)), ""), 2),
        (lambda: display.show_html(display.wrapped_table([[TEXT]], [TEXT]), ""), 2),
        (lambda: display.show_table([[TEXT, None]], [TEXT, "empty"], folded_under=TEXT), 3),
        (lambda: display.show_findings([FINDING]), 6),
        (lambda: display.show_caution(TEXT), 1),
    ],
)
def test_text_is_escaped_once(monkeypatch, show, count):
    monkeypatch.setattr(display, "shell", shell := Mock())
    show()
    html = shell().display_pub.publish.call_args.args[0]["text/html"]
    assert "<b>" not in html and "&amp;" not in html and html.count("&lt;b&gt;{{ 7 * 7 }}") == count


def test_a_part_joins_a_callers_own_html_as_it_is():
    assert (display.box("a") + "<hr>").endswith("</p><hr>")
