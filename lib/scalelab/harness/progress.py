"""Tells the user what is going on, on one line where that can be rewritten."""

import sys

from scalelab.answers.answer import paragraph


def say(text: str) -> None:
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    if in_notebook or sys.stderr.isatty():
        print(f"\r{text:<70}", end="" if text else "\r", file=sys.stdout if in_notebook else sys.stderr, flush=True)
    elif text and not text.startswith("Measuring"):
        print(text, file=sys.stderr)


def warn(text: str) -> None:
    say("")
    print(paragraph(f"Warning: {text}"), file=sys.stderr)
