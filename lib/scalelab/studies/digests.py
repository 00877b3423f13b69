"""Digests of what an experiment rests on, to tell when its samples have gone stale."""

import dis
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
MOST_ITEMS, DEEPEST = 100, 6  # a longer list is data, and counts by its length


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def library() -> str:
    return digest([file.read_bytes() for file in sorted(LIBRARY.rglob("*.py"))])


def _names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names(inner)


def describe(value: Any, used: list[Any] | None = None, depth: int = DEEPEST) -> Any:
    """What stays equal from one kernel to the next: code by its source, a module by its layers, a tensor by its shape.

    The notebook's own functions that are met on the way are added to `used`.
    """
    if isinstance(value, str | bytes | int | float | range | Path | None) or getattr(value, "shape", None) == ():
        return repr(value)
    if isinstance(value, ModuleType) or (isinstance(value, FunctionType | type) and value.__module__ != "__main__"):
        return value.__name__
    if type(value).__module__.startswith("scalelab.studies") or not depth:
        return None  # experiments that build on each other are followed as they run
    own: Any = None
    parts: list[Any]
    if isinstance(value, FunctionType):
        (used if used is not None else []).append(value)
        own, parts = list(_names(value.__code__)), [value.__defaults__]
        with suppress(OSError, ValueError):
            own = inspect.getsource(value)
            parts += [each.cell_contents for each in value.__closure__ or [] if not inspect.isclass(each.cell_contents)]
    elif isinstance(value, type):
        parts = [*value.__bases__, *(each for name, each in vars(value).items() if callable(each) or name[0] != "_")]
    elif isinstance(value, list | tuple | Mapping):
        own, parts = len(value), list(value.items() if isinstance(value, Mapping) else value)
    elif hasattr(value, "named_modules"):
        own, parts = repr(value), list({type(part): 0 for part in value.modules()})
    elif hasattr(value, "shape"):
        return str(value.shape)
    else:
        parts = [type(value), *(getattr(value, part, None) for part in ("__dict__", "func", "args", "keywords"))]
    return own, [describe(part, used, depth - 1) for part in parts] if len(parts) <= MOST_ITEMS else None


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
