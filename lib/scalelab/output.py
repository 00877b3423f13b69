"""Where a command's output goes: the terminal, and a folder that it has to itself."""

import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import click

from scalelab.errors import BadInput
from scalelab.report import NoJupyter

FOLDER = click.Path(file_okay=False, path_type=Path)


def output_folder(out: Path | None) -> AbstractContextManager[Any]:
    """Makes the folder, and keeps other scalelabs out of it until the block ends."""
    from filelock import FileLock, Timeout

    if out is None:
        return nullcontext()
    try:
        out.mkdir(parents=True, exist_ok=True)
        return FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise BadInput(f"Another scalelab is writing to {out}. Wait for it, or give another --out.") from None
    except OSError as error:
        raise BadInput(f"Cannot write to {out}: {error.strerror}.") from None


def print_answer(answer: Any, out: Path | None, as_json: bool = False) -> None:
    """Print a tool's answer, and then write its page, so that a page that fails loses nothing."""
    click.echo(json.dumps(answer.as_dict(), indent=2) if as_json else answer)
    try:
        if out:
            click.echo(f"\nReport: {answer.report(out)}", err=as_json)
    except NoJupyter as reason:
        click.echo(f"\n{reason} Or render the result elsewhere, with “scalelab report --from {out}”.", err=True)
