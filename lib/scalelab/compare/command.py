"""The command. cli.py adds --out and --json, and prints what it returns."""

from typing import Any

import click


@click.command()
@click.argument("a")
@click.argument("b")
def compare(a: str, b: str) -> Any:
    """Set two stored results side by side.

    Compare before and after a fix, or two machines. Each is a result file, a folder of them, or “reference”
    for the stored GPU runs.
    """
    from scalelab.compare.results import compare_results

    return compare_results(a, b)
