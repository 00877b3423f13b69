"""Which statements of a notebook made its variables, from the cells that have run."""

import ast
import dis
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from scalelab.report.notebooks import HEADING, plain_python, statements

Definition = ast.FunctionDef | ast.ClassDef


class Step(NamedTuple):
    """A statement that set or changed a variable."""

    cell: int  # counts the cells in the order in which they ran
    code: str
    reads: set[str]
    is_definition: bool


History = dict[str, list[Step]]


def definitions(source: str) -> list[ast.stmt]:
    """A cell's code up to its last function or class. The views below that measure nothing."""
    code = statements(source)
    while code and not isinstance(code[-1], Definition):
        code.pop()
    return code


def _sets(node: ast.AST) -> Iterator[str]:
    if isinstance(node, Definition):
        yield node.name
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield re.split(r"\W", ast.unparse(node))[0]  # of net.head[0] = ..., that is net
    elif not isinstance(node, ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _sets(child)


def globals_of(code: CodeType) -> set[str]:
    """The variables that code reads from its notebook, less those that Python keeps there for itself."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    own -= {"__name__", "__annotations__"}
    return own.union(*map(globals_of, filter(inspect.iscode, code.co_consts)))


def _reads(statement: ast.stmt) -> set[str]:
    with suppress(SyntaxError):  # running its cell has said so
        return globals_of(compile(ast.Module([statement], []), "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))
    return set()


def _text(source: str, statement: ast.stmt) -> str:
    """As it was typed. Its syntax tree differs between the Python that measures and the one that renders."""
    parts = [*getattr(statement, "decorator_list", []), statement]
    return "\n".join(ast.get_source_segment(plain_python(source), part) or "" for part in parts)


@lru_cache(maxsize=1024)
def _steps(cell: int, source: str) -> list[tuple[str, Step]]:
    """Parameters count by their values. Experiments and their views make nothing that a model is built from."""
    if HEADING.match(source) or ".claim(" in source:
        return []
    return [
        (name, Step(cell, _text(source, statement), _reads(statement), isinstance(statement, Definition)))
        for statement in (definitions if ".experiment" in source else statements)(source)
        if not any(each in ast.unparse(statement) for each in (".experiment", "Study("))
        for name in _sets(statement)
    ]


def history(namespace: Mapping[str, Any]) -> History:
    made: History = {}
    for cell, source in enumerate(namespace.get("In", [])):
        for name, step in _steps(cell, source):
            before = made.get(name, [])
            if name in step.reads and not step.is_definition:  # it changes what was there
                made[name] = [*before, step]
            elif not (step.is_definition and [step.code] == [each.code for each in before]):
                made[name] = [step]
    return made


def sources(names: Iterable[str], made: History) -> set[str]:
    """These names, and all that they were made from."""
    reached = list(names)
    for name in reached:
        reached += {each for step in made.get(name, []) for each in step.reads}.difference(reached)
    return set(reached)


def made_anew(name: str, made: History, since: int) -> list[str]:
    """What a variable was made from, and a cell after `since` has set again."""
    return sorted(each for each in sources([name], made) - {name} if each in made and made[each][-1].cell > since)


def outdated(names: Iterable[str], workloads: list[str], made: History) -> str:
    """Advice, if one of these variables still holds a class or data that the notebook has since replaced.

    Only a workload counts as outdated by a variable. Elsewhere, names such as x are often used again for other things.
    """
    for name in sorted(made.keys() & names, key=lambda name: made[name][0].cell):
        first = made[name][0]
        for source in [] if first.is_definition else made_anew(name, made, first.cell):
            if name in workloads or made[source][-1].is_definition:
                return f"{name} still holds the earlier {source}. Run the cell that sets {name} again"
    return ""
