"""The user's own source: which code is theirs, and what a line of it says."""

import ast
import ctypes
import inspect
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

from scalelab.harness.setup import Place

INSTALLED = re.compile(r"[/\\](?:site-packages|dist-packages|\.cache)[/\\]")
NEAR = 40  # lines
OUR_REFERENCES = 3  # to a frame's variables. With more, the script holds them as its locals()


@cache
def _libraries() -> tuple[str, ...]:
    targets = [
        each for each in sys.path[1:] if each and Path(each) != Path.cwd() and any(Path(each).glob("*.dist-info"))
    ]
    return tuple(os.path.join(each, "") for each in [sysconfig.get_path("stdlib"), *targets])  # noqa: PTH118


@cache
def _own_file(file: str, module: str) -> str:
    if module.partition(".")[0] in ("torch", "scalelab") or not os.path.isfile(file):  # noqa: PTH113  It never raises
        return ""
    file = str(Path(file).absolute())
    return (
        file
        if module in ("__main__", "__mp_main__") or not (INSTALLED.search(file) or file.startswith(_libraries()))
        else ""
    )


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def own_file(frame: FrameType) -> str:
    """The frame's file, if it is the user's: the script, or anything that is not installed."""
    return _own_file(frame.f_code.co_filename, module_of(frame))


def module_file(name: str) -> str:
    """An imported module's file, if it is the user's. A lazy module is not woken."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return _own_file(file, name) if isinstance(file, str) else ""


def is_users(defined: type | FunctionType | ModuleType) -> bool:
    return bool(module_file(defined.__name__ if isinstance(defined, ModuleType) else defined.__module__))


def above(inner: FrameType) -> list[FrameType]:
    """Its callers, the innermost first. A frame that held itself would keep their tensors until a collection."""
    return [frame for frame, _ in traceback.walk_stack(inner)][1:]


def running() -> list[FrameType]:
    return above(sys._getframe(1))


def in_backward() -> bool:
    return "torch._C" in sys.modules and sys.modules["torch._C"]._current_graph_task_id() != -1


def own_frames() -> list[FrameType]:
    """On a GPU the backward pass has a thread of its own, while the script's waits."""
    frames = running()
    if in_backward():
        frames += above(sys._current_frames()[threading.main_thread().ident or 0])
    return list(filter(own_file, dict.fromkeys(frames)))


def variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps its `f_locals`, and with them tensors that the script has long let go."""
    kept = frame.f_locals
    values = dict(kept)
    is_copy = isinstance(kept, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(kept) <= OUR_REFERENCES:
        kept.clear()
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)  # or a trace function would fill it again
    return values


def place_of(frame: FrameType) -> Place:
    return own_file(frame), frame.f_lineno


def own_places() -> list[Place]:
    """The user's lines that are running now, the innermost first."""
    return list(map(place_of, own_frames()))


def innermost_place() -> Place | None:
    return next(iter(own_places()), None)


@cache
def tree(file: str) -> ast.AST:
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse("".join(linecache.getlines(file)))
    return ast.Module([], [])


def _lines(node: ast.AST) -> range:
    return range(getattr(node, "lineno", 0), getattr(node, "end_lineno", -1) + 1)


def calls(file: str, line: int | None = None) -> list[ast.Call]:
    """Those that a line is part of, the outermost first, or all of a file's."""
    return [node for node in ast.walk(tree(file)) if isinstance(node, ast.Call) and line in (None, *_lines(node))]


def callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def argument_names(place: Place) -> set[str]:
    return {name for call in calls(*place) for each in [*call.args, *call.keywords] for name in _names(each)}


def _bindings(place: Place) -> Iterator[tuple[ast.expr, ast.expr]]:
    """The target and the value of each assignment and `for` in the function that a line is in."""
    functions = [n for n in ast.walk(tree(place[0])) if isinstance(n, ast.FunctionDef) and place[1] in _lines(n)]
    waiting = list(ast.iter_child_nodes(functions[-1] if functions else tree(place[0])))
    for node in waiting:
        if isinstance(node, ast.Assign):
            yield from ((target, node.value) for target in node.targets)
        elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
            yield node.target, node.value
        elif isinstance(node, ast.For):
            yield node.target, node.iter
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            waiting += ast.iter_child_nodes(node)


def lines_behind(place: Place, names: set[str]) -> set[Place]:
    """The lines of a function that compute these variables, or anything that they are computed from."""
    lines: set[Place] = set()
    known: set[str] = set()
    bindings = list(_bindings(place))
    while names - known:
        known |= names
        for value in (value for target, value in bindings if _names(target) & known):
            lines |= {(place[0], line) for line in _lines(value)}
            names = names | _names(value)
    return lines


def keeper(stack: Sequence[Place]) -> Place | None:
    """The line that adds what these lines make, the innermost first, to a container or a sum. Or else the first."""
    for place in stack:
        made = [(target, value) for target, value in _bindings(place) if place[1] in _lines(value)]
        names = {name for target, _ in made for name in _names(target)}
        names = names or {name for call in calls(*place) for name in _names(call)}  # as with loss.backward()
        for node in ast.walk(tree(place[0])):
            adds = isinstance(node, ast.Call) and callee(node) in ("append", "extend", "insert", "add", "put")
            stores = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
            if (adds or stores or isinstance(node, ast.AugAssign)) and 0 <= _lines(node).stop - 1 - place[1] < NEAR:
                uses = place[1] in _lines(node) or _names(node) & names
                if uses and not re.search(r"\.item\(|float\(", ast.unparse(node)):
                    return place[0], _lines(node).start
    return next(iter(stack), None)


def keyword_place(place: Place, *keywords: str) -> Place | None:
    """Where the call on a line is given the first of these arguments."""
    given = {keyword.arg: keyword.lineno for call in calls(*place) for keyword in call.keywords}
    return next(((place[0], given[each]) for each in keywords if each in given), None)


def value_place(place: Place, call: ast.Call, *keywords: str, first: bool = False) -> Place | None:
    """Where an argument of a call is made: in the call itself, or where its variable was last set."""
    for value in [*(each.value for each in call.keywords if each.arg in keywords), *call.args[: int(first)]]:
        lines = [t.lineno for t, _ in _bindings(place) if ast.unparse(t) == ast.unparse(value) and t.lineno < place[1]]
        return place[0], max(lines, default=value.lineno)
    return None
