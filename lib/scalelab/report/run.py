"""What scalelab tells a notebook that it runs. It travels in the environment, so that a kernel gets it too."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from scalelab.results.progress import RUN


class Run(NamedTuple):
    results: str = ""  # the folder in which a study leaves its result
    checkpoints: str = ""  # the folder in which it keeps finished experiments, to resume from
    stored: str = ""  # or the result that it shows instead of measuring
    fresh: bool = False


def current_run() -> Run | None:
    return Run(*json.loads(os.environ[RUN])) if RUN in os.environ else None


@contextmanager
def running(run: Run) -> Iterator[None]:
    os.environ[RUN] = json.dumps(run)
    try:
        yield
    finally:
        del os.environ[RUN]


def inside_a_run(page: Path) -> bool:
    """A cell that asks for a page is run again to make it, and must not then ask for another."""
    if current_run():
        print(f"{page.name} is not written here, because scalelab is already running this notebook.", file=sys.stderr)
    return current_run() is not None
