"""Digests of what an experiment rests on, to tell when its samples have gone stale."""

import hashlib
import inspect
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import scalelab

LIBRARY = Path(scalelab.__file__).parent
MOST_ITEMS, DEEPEST = 50, 6


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def library_digest() -> str:
    return digest([file.read_bytes() for file in sorted(LIBRARY.rglob("*.py"))])


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names(inner)


def describe(value: Any, used: list[FunctionType] | None = None, depth: int = DEEPEST) -> Any:
    """What stays equal from one kernel to the next: code by its source, a module by its layers, a tensor by its shape.

    The notebook's own functions that are met on the way are added to `used`.
    """

    def inner(items: Any) -> list[Any]:
        return [describe(item, used, depth - 1) for item in items] if depth else []

    if isinstance(value, str | bytes | int | float | range | Path | None):
        return repr(value)
    if isinstance(value, ModuleType) or (isinstance(value, FunctionType | type) and value.__module__ != "__main__"):
        return value.__name__
    if isinstance(value, FunctionType):
        (used if used is not None else []).append(value)
        with suppress(OSError, ValueError):
            return inspect.getsource(value), inner(
                [
                    value.__defaults__,
                    *(c.cell_contents for c in value.__closure__ or [] if not isinstance(c.cell_contents, type)),
                ]
            )
        return value.__code__.co_code, list(_names(value.__code__))
    if isinstance(value, type):
        return inner(
            [*value.__bases__, *(each for name, each in vars(value).items() if callable(each) or name[0] != "_")]
        )
    if isinstance(value, list | tuple | Mapping):
        return len(value), inner(value.items() if isinstance(value, Mapping) else value) if len(
            value
        ) <= MOST_ITEMS else 0
    if hasattr(value, "named_modules"):
        return repr(value), inner({type(part): 0 for part in value.modules()})
    if hasattr(value, "shape"):
        return repr(value) if value.shape == () else str(value.shape)
    if type(value).__module__.startswith(("scalelab.studies", "scalelab.report")):
        return None  # experiments that build on each other are followed as they run
    return inner(
        [
            type(value),
            getattr(value, "__dict__", None),
            *(getattr(value, part, None) for part in ("func", "args", "keywords")),
        ]
    )


def variables(function: Any) -> dict[str, str]:
    """The notebook's variables that a function reads, itself or through other functions and classes."""
    found, pending, seen = dict[str, str](), [function], set()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            for name in _names(each.__code__):
                if name in each.__globals__ and name not in found:
                    found[name] = digest(describe(each.__globals__[name], pending))
    return found


def own_modules(names: list[str] | None = None) -> dict[str, str]:
    """The files of the user's own modules: of those that are imported, or of these."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages(), str(LIBRARY))
    found = {}
    for name in [name for name in sys.modules if name[0] != "_"] if names is None else names:
        with suppress(ImportError, ValueError, AttributeError, OSError):
            file: Any = find_spec(name).origin  # type: ignore[union-attr]
            if file.endswith(".py") and not file.startswith(installed) and "-packages" not in file:
                found[name] = digest(Path(file).read_bytes())
    return found
