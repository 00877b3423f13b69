"""Digests of what an experiment rests on, to tell when its samples have gone stale."""

import ast
import dis
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from scalelab.report.notebooks import statements
from scalelab.results.format import Experiment

LIBRARY = Path(__file__).parents[1]
MOST = 100  # a longer list is data, and counts by its length
DEEPEST = 30


class Inputs(BaseModel):
    """What an experiment rested on when it was measured."""

    variables: dict[str, str] = {}  # digests, by name
    modules: dict[str, str] = {}  # digests, by file
    experiments: dict[str, str] = {}  # ids, by name

    @property
    def digests(self) -> dict[str, str]:
        return self.variables | self.modules


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def library() -> str:
    return digest([file.read_bytes() for file in sorted(LIBRARY.rglob("*.py"))])


def _names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _parts(value: Any) -> tuple[Any, list[Any]]:
    """What stays equal in a value from one kernel to the next, and the values inside it."""
    kind = type(value)
    if isinstance(value, ModuleType) or (isinstance(value, type) and value.__module__ != "__main__"):
        return value.__name__, []
    if kind.__module__.startswith("scalelab.studies"):  # experiments that build on each other are followed as they run
        return None, []
    if isinstance(value, FunctionType):
        text = value.__qualname__
        parts = [value.__defaults__]
        with suppress(OSError, ValueError):  # no source, or an empty cell
            parts += [each.cell_contents for each in value.__closure__ or []]
            if value.__module__ == "__main__":
                text = inspect.getsource(value)
        return text, parts
    if isinstance(value, type):
        return None, [*value.__bases__, *(v for k, v in vars(value).items() if callable(v) or k[0] != "_")]
    if isinstance(value, list | tuple | Mapping):
        return len(value), list(value.items() if isinstance(value, Mapping) else value) if len(value) <= MOST else []
    if hasattr(value, "named_modules"):
        held = {k: v for k, v in vars(value).items() if k[0] != "_" or k in ("_parameters", "_buffers", "_modules")}
        return None, [kind, *sorted(held.items())]
    if hasattr(value, "shape") and not (kind.__module__ == "numpy" and value.size <= MOST):  # weights are drawn anew
        return [str(getattr(value, each, "")) for each in ("shape", "dtype", "requires_grad")], []
    if hasattr(value, "__dict__"):
        return None, [kind, vars(value), *(getattr(value, each, None) for each in ("func", "args", "keywords"))]
    return re.sub(r" at 0x\w+", "", repr(sorted(map(repr, value)) if isinstance(value, Set) else value)), []


def describe(value: Any, seen: dict[int, Any] | None = None, depth: int = DEEPEST) -> str:
    """A digest of a value. `seen` takes every value that is met on the way, with its digest."""
    seen = {} if seen is None else seen
    if id(value) not in seen:
        seen[id(value)] = value, ""  # for a value that holds itself
        own, parts = _parts(value) if depth else (None, [])
        seen[id(value)] = value, digest([own, *(describe(part, seen, depth - 1) for part in parts)])
    return seen[id(value)][1]


def variables(function: Any) -> dict[str, str]:
    """The notebook's variables that a function reads, itself or through other functions and classes."""
    namespace = function.__globals__
    digests: dict[str, str] = {}
    functions = [function]
    for reader in functions:
        for name in set(_names(reader.__code__)) & namespace.keys() - digests.keys():
            seen: dict[int, Any] = {}
            digests[name] = describe(namespace[name], seen)
            functions += [f for f, _ in seen.values() if isinstance(f, FunctionType) and f.__globals__ is namespace]
    return digests


def own_modules(names: Iterable[str]) -> dict[str, str]:
    """The digests of those of these modules, or modules' files, that are the user's own."""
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


def definitions(source: str) -> list[ast.stmt]:
    """A cell's code up to its last function or class. The views below that measure nothing."""
    code = statements(source)
    while code and not isinstance(code[-1], ast.FunctionDef | ast.ClassDef):
        code.pop()
    return code


def changes(experiment: Experiment, source: str, now: dict[str, str], ignored: Iterable[str] = ()) -> list[str]:
    """What differs between the code that measured an experiment, and this cell with these digests."""
    changed = [name for name, then in inputs(experiment).digests.items() if now.get(name, then) != then]
    before = experiment.notes.get("source")
    if before and source and [*map(ast.dump, definitions(before))] != [*map(ast.dump, definitions(source))]:
        changed.insert(0, "its cell")
    return [name for name in changed if name not in ignored]
