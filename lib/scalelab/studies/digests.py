"""Digests of what an experiment rests on, to tell when its samples have gone stale."""

import ast
import hashlib
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from scalelab.results.format import Experiment
from scalelab.studies.lineage import definitions, globals_of, history, sources

LIBRARY = Path(__file__).parents[1]
MOST = 100  # a longer list is data


class Inputs(BaseModel):
    """What an experiment rested on when it was measured."""

    names: dict[str, str] = {}  # digests of the notebook's variables
    modules: dict[str, str] = {}  # digests, by file
    experiments: dict[str, str] = {}  # ids, by name

    @property
    def digests(self) -> dict[str, str]:
        return self.names | self.modules


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def library() -> str:
    return digest([file.read_bytes() for file in sorted(LIBRARY.rglob("*.py"))])


def plain(value: Any) -> Any:
    """Numbers and text, in short lists too, stand for themselves. Any other value counts by the code that made it."""
    if isinstance(value, list | tuple | dict) and len(value) <= MOST:
        return [*map(plain, value.items() if isinstance(value, dict) else value)]
    return value if isinstance(value, str | int | float | Path | None) else type(value).__name__


def variables(function: Any) -> dict[str, str]:
    """The notebook's variables that a function reads, itself or through what those were made from."""
    namespace = function.__globals__
    made = history(namespace)
    return {
        name: digest([plain(namespace[name]), *(step.code for step in made.get(name, []))])
        for name in sources(globals_of(function.__code__), made) & namespace.keys()
        if not type(namespace[name]).__module__.startswith("scalelab.studies")  # experiments are followed as they run
    }


def own_modules(names: Collection[str]) -> dict[str, str]:
    """The digests of those of these modules, or modules' files, that are the user's own."""
    if not names:  # every view asks, and the search below reads folders
        return {}
    targets = [folder for folder in sys.path if folder and any(Path(folder).glob("*.dist-info"))]
    installed = (sys.prefix, sys.base_prefix, str(LIBRARY), *targets)
    digests = {}
    for name in [name.removesuffix(".py") for name in names if name[0] != "_"]:
        with suppress(ImportError, ValueError, AttributeError, OSError):
            file: Any = find_spec(name).origin  # type: ignore[union-attr]
            if file.endswith(".py") and not file.startswith(installed) and "-packages" not in file:
                digests[f"{name}.py"] = digest(Path(file).read_bytes())
    return digests


def inputs(experiment: Experiment) -> Inputs:
    return Inputs.model_validate_json(experiment.notes.get("inputs", "{}"))


@lru_cache
def _syntax(source: str) -> list[str]:
    return [ast.dump(statement) for statement in definitions(source)]


def changes(experiment: Experiment, source: str, now: dict[str, str], ignored: Iterable[str] = ()) -> list[str]:
    """What differs between the code that measured an experiment, and this cell with these digests."""
    changed = [name for name, then in inputs(experiment).digests.items() if now.get(name, then) != then]
    before = experiment.notes.get("source")
    if before and source and _syntax(before) != _syntax(source):
        changed.insert(0, "its cell")
    return [name for name in changed if name not in ignored]
