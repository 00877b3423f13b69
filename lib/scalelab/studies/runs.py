"""Takes several studies through measuring and rendering, so that one that fails does not stop the others."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from scalelab.errors import BadInput, RunFailed
from scalelab.studies.catalog import QUESTIONS, check_name


def _chosen(studies: tuple[str, ...]) -> list[str]:
    return [check_name(study) for study in dict.fromkeys(studies or QUESTIONS)]


def sessions(studies: tuple[str, ...], profile: str | None, given: dict[str, str]) -> list[Any]:
    chosen = _chosen(studies)
    from scalelab.studies.resume import open_sessions

    return open_sessions(chosen, profile or "quick", given, named=bool(studies))


def stored(studies: tuple[str, ...], source: Path) -> list[Any]:
    from scalelab.studies.study import load_study

    files = {study: source / f"{study}.json" for study in _chosen(studies)}
    results = [load_study(file, study) for study, file in files.items() if studies or file.exists()]
    if not results:
        raise BadInput(f"{source} holds none of {', '.join(file.name for file in files.values())}.")
    return results


def measure_all(
    opened: list[Any], out: Path, fresh: bool, use: Callable[[Any], None], failures: dict[str, str]
) -> None:
    from scalelab.studies.resume import forget_unfinished, measure_study
    from scalelab.timing.pool import worker_pool

    forget = partial(forget_unfinished, [session.result.study for session in opened], out)
    if fresh:
        forget()
    with worker_pool():
        for session in opened:
            with failure_of(session.result.study, failures):
                use(measure_study(session, out))
    if not failures:
        forget()


@contextmanager
def failure_of(study: str, failures: dict[str, str]) -> Iterator[None]:
    """One failed study does not stop the others. Bad input does: they would all meet it."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        failures[study] = str(error) if isinstance(error, RunFailed) else traceback.format_exc()
        print(f"{study} failed. {failures[study]}", file=sys.stderr)


def finish(failures: dict[str, str]) -> None:
    if failures:
        raise RunFailed(f"{', '.join(failures)} failed. The same command resumes from the last finished experiment.")
