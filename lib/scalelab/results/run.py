"""What scalelab tells a notebook that it runs, through the environment, and the progress that it gets back."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from tqdm import tqdm

RUN = "SCALELAB_RUN"


class NotebookRun(NamedTuple):
    results: str = ""  # the folder in which a study leaves its result
    checkpoints: str = ""  # the folder in which it keeps finished experiments, to resume from
    stored: str = ""  # or the result that it shows instead of measuring
    fresh: bool = False


def current_run() -> NotebookRun:
    """Its fields are empty where scalelab does not run the notebook."""
    return NotebookRun(*json.loads(os.environ.get(RUN, "[]")))


def running(run: NotebookRun) -> Any:
    """A context for running the notebook."""
    return patch.dict(os.environ, {RUN: json.dumps(run)})


def inside_a_run(page: Path) -> bool:
    """A cell that asks for a page is run again to make it, and must not then ask for another."""
    if RUN in os.environ:
        print(f"{page.name} is not written here, because scalelab is already running this notebook.", file=sys.stderr)
    return RUN in os.environ


def progress(title: str, total: int, delay_s: float = 0) -> "tqdm[Any]":
    layout = "{desc:<36} {percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}"
    in_lab = "ipykernel" in sys.modules and RUN not in os.environ  # JupyterLab paints stderr as an error
    stream = sys.stdout if in_lab else sys.stderr
    return tqdm(desc=title, total=total, file=stream, bar_format=layout, mininterval=1, delay=delay_s, smoothing=0)
