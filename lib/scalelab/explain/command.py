"""The command. cli.py adds --out and --json, and prints what it returns."""

import sys
from typing import Any

import click

from scalelab.errors import BadInput


@click.command()
@click.argument("files", nargs=-1, metavar="FILE_OR_DIR...")
def explain(files: tuple[str, ...]) -> Any:
    """Explain logs, traces and timing tables.

    It reads NCCL logs, topologies, nccl-tests output, GPU logs, profiler traces and tables. Files are recognised by
    their content, and read together. A dash, or no file after a pipe, is standard input.
    """
    from scalelab.explain.explanation import explain_files

    if not files and sys.stdin.isatty():
        raise BadInput("Give a file or a folder, or pipe one in.")
    return explain_files(files or "-")
