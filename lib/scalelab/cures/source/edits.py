"""Small edits to the user's source, which keep its comments and layout.

An edit names a node of the file as the user wrote it, so any set of edits can be applied together.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import libcst as cst
from libcst import matchers
from libcst.codemod import CodemodContext
from libcst.codemod.visitors import RemoveImportsVisitor
from libcst.metadata import ParentNodeProvider, PositionProvider

from scalelab.harness import snippets

Block = cst.IndentedBlock | cst.Module
Statements = list[Any]


class NoEdit(Exception):
    """There is no place for an edit. The message is a sentence that says why."""


class File:
    def __init__(self, path: str) -> None:
        self.path = Path(path).resolve()
        try:
            self.text = self.path.read_bytes()
            wrapper = cst.MetadataWrapper(cst.parse_module(self.text))
        except (OSError, ValueError, SyntaxError, RecursionError, cst.ParserSyntaxError):
            raise NoEdit(f"{self.path.name} cannot be read as Python.") from None
        self.module = wrapper.module
        self._spans = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)

    def line(self, node: cst.CSTNode) -> int:
        return self._spans[node].start.line

    def place(self, node: cst.CSTNode) -> tuple[str, int]:
        return str(self.path), self.line(node)

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def operand(self, node: cst.BaseExpression) -> str:
        """Its code, as it can stand beside any operator."""
        is_simple = isinstance(node, cst.Name | cst.Attribute | cst.Subscript | cst.Call | cst.Integer)
        return self.code(node) if is_simple else f"({self.code(node)})"

    def find(self, kind: Any, line: int | None = None, within: cst.CSTNode | None = None) -> list[Any]:
        """The nodes of a kind that a line is part of, the outermost first."""
        nodes = [
            node
            for node, span in self._spans.items()
            if isinstance(node, kind)
            and (line is None or span.start.line <= line <= span.end.line)
            and (not within or within in self.outward(node))
        ]
        return sorted(nodes, key=lambda node: (self.line(node), len(list(self.outward(node)))))

    def calls(self, pattern: str = "", line: int | None = None, within: cst.CSTNode | None = None) -> list["Call"]:
        """As `find`, those whose name fits a pattern."""
        return [Call(self, node) for node in self.find(cst.Call, line, within) if re.search(pattern, callee(node))]

    def outward(self, node: Any) -> Iterator[Any]:
        """A node, and then all that hold it."""
        while node is not None:
            yield node
            node = self._parents.get(node)

    def statements(self, node: cst.CSTNode) -> Statements:
        """Those that hold a node within its function, the innermost first."""
        holders: Statements = []
        for each in self.outward(node):
            if isinstance(each, cst.FunctionDef | cst.ClassDef) and holders:
                break
            if isinstance(each, cst.BaseStatement) and isinstance(self._parents[each], Block):
                holders.append(each)
        return holders

    def statements_at(self, line: int) -> Statements:
        for innermost in self.find(cst.BaseStatement, line)[-1:]:
            return self.statements(innermost)
        raise NoEdit(f"{self.path.name} has changed since the script started.")

    def siblings(self, statement: cst.CSTNode) -> Statements:
        return list(self._parents[statement].body)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Edit:
    """`change` gets a node as other edits have left it. For statements, it gets and returns a list of them."""

    file: File
    node: cst.CSTNode
    change: Callable[[Any], Any]
    last: cst.CSTNode | None = None  # of the statements from `node` on, if the edit is of statements
    needs: str = ""  # import statements
    is_inner: bool = False  # it goes before other edits of the same statements
    caution: str = ""


def callee(call: cst.Call) -> str:
    name = call.func.attr if isinstance(call.func, cst.Attribute) else call.func
    return name.value if isinstance(name, cst.Name) else ""


def argument(call: cst.Call, name: str) -> cst.BaseExpression | None:
    """The value of a keyword."""
    return next((arg.value for arg in call.args if arg.keyword and arg.keyword.value == name), None)


def names(node: cst.CSTNode) -> set[str]:
    return {each.value for each in matchers.findall(node, matchers.Name())}  # type: ignore[attr-defined]


def assigned(statement: cst.CSTNode) -> set[str]:
    """The variables and attributes that get a new value in it, or new items."""

    def bound(target: Any) -> set[str]:
        if isinstance(target, cst.Tuple | cst.List):
            return {name for each in target.elements for name in bound(each.value)}
        return bound(target.value) if isinstance(target, cst.Subscript) else names(getattr(target, "attr", target))

    kinds = matchers.AssignTarget() | matchers.AugAssign() | matchers.AnnAssign() | matchers.For()
    return {name for each in list[Any](matchers.findall(statement, kinds)) for name in bound(each.target)}


def replace(file: File, node: cst.CSTNode, code: str) -> Edit:
    old = file.code(node)
    new = cst.parse_expression(code)
    is_lost = isinstance(node, cst.Name | cst.Attribute) and old not in ("True", "False", "None") and old not in code
    caution = f"{old} no longer has any effect at {file.path.name}:{file.line(node)}." * is_lost
    return Edit(file, node, lambda _: new, needs=_torch_for(code), caution=caution)


def _torch_for(code: str) -> str:
    return "import torch" if re.search(r"(?<![\w.])torch\.", code) else ""


class Call(NamedTuple):
    file: File
    node: cst.Call

    @property
    def function(self) -> str:
        """The code of what is called."""
        return self.file.code(self.node.func)

    def keyword(self, name: str) -> str:
        """The code of its value, or nothing."""
        given = argument(self.node, name)
        return self.file.code(given) if given else ""

    def set_keyword(self, name: str, code: str) -> Edit:
        def merged(value: Any) -> cst.Call:
            is_dict = isinstance(value, cst.Call) and callee(value) == "dict"
            return _plus_keyword(value if is_dict else cst.Call(cst.Name("dict"), [cst.Arg(value)]), name, code)

        given = argument(self.node, name)
        if given:
            return replace(self.file, given, code)
        for spread in (arg for arg in reversed(self.node.args) if arg.star == "**"):  # it may hold this keyword already
            return Edit(self.file, spread.value, merged)
        return Edit(self.file, self.node, lambda updated: _plus_keyword(updated, name, code))


def _plus_keyword(call: cst.Call, name: str, code: str) -> cst.Call:
    """On a line of its own, if the last argument has one."""
    tight = cst.SimpleWhitespace("")
    value = cst.parse_expression(code)
    given = argument(call, name)
    if given:
        return cst.ensure_type(call.deep_replace(given, value), cst.Call)
    new = cst.Arg(value, cst.Name(name), cst.AssignEqual(tight, tight))
    if not call.args:
        return call.with_changes(args=[new])
    *others, last = call.args
    gap: Any = others[-1].comma.whitespace_after if others else call.whitespace_before_args  # type: ignore[union-attr]
    end: Any = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
    if isinstance(gap, cst.ParenthesizedWhitespace):  # a comment stays behind its argument
        gap = gap.with_changes(first_line=getattr(end, "first_line", cst.TrailingWhitespace()), empty_lines=[])
        end = end.with_changes(first_line=cst.TrailingWhitespace()) if hasattr(end, "first_line") else end
    else:
        gap = cst.SimpleWhitespace(" ")
    new = new.with_changes(
        **{"comma": cst.Comma(tight, end)} if isinstance(last.comma, cst.Comma) else {"whitespace_after_arg": end}
    )
    return call.with_changes(
        args=[*others, last.with_changes(comma=cst.Comma(tight, gap), whitespace_after_arg=tight), new]
    )


def insert_before(file: File, node: cst.CSTNode, code: str) -> Edit:
    """Below the empty lines above its statement, and above that one's comment."""
    statement = file.statements(node)[0]

    def change(statements: Statements) -> Statements:
        lines = list(statements[0].leading_lines)
        cut = max((at + 1 for at, line in enumerate(lines) if not line.comment), default=0)
        new = cst.parse_statement(code).with_changes(leading_lines=lines[:cut])
        return [new, statements[0].with_changes(leading_lines=lines[cut:]), *statements[1:]]

    return Edit(file, statement, change, statement, _torch_for(code))


def insert_after(file: File, statement: cst.CSTNode, code: str, needs: str, apart: bool = False) -> Edit:
    def change(statements: Statements) -> Statements:
        gap = [cst.EmptyLine(indent=False)] if apart and len(statements) == 1 else []
        return [*statements, cst.parse_statement(code).with_changes(leading_lines=gap)]

    return Edit(file, statement, change, statement, needs)


def define(file: File, user: cst.CSTNode, snippet: str, needs: str = "") -> Edit:
    """Copies a function of harness/snippets above the outermost statement that holds its user."""
    *imports, function = cst.parse_module(files(snippets).joinpath(f"{snippet}.py").read_text()).body
    *_, outermost, _ = file.outward(user)
    gap = [cst.EmptyLine(indent=False)] * 2

    def change(statements: Statements) -> Statements:
        first, *others = statements
        comments = list(dropwhile(lambda line: not line.comment, first.leading_lines))
        return [function.with_changes(leading_lines=gap), first.with_changes(leading_lines=gap + comments), *others]

    needs = "\n".join([*(file.code(each).strip() for each in imports), needs])
    return Edit(file, outermost, change, outermost, needs)


def under(context: str, statements: Statements) -> Statements:
    body = cst.IndentedBlock([statements[0].with_changes(leading_lines=[]), *statements[1:]])
    header = cst.parse_statement(f"with {context}: pass")
    return [header.with_changes(body=body, leading_lines=statements[0].leading_lines)]


def put_under(file: File, statements: Statements, context: str, needs: str) -> Edit:
    return Edit(file, statements[0], lambda held: under(context, held), statements[-1], needs)


class _Gone(cst.Pass):
    """Stands where a statement was taken out."""


def remove(file: File, node: cst.CSTNode) -> Edit:
    """The assignment or the lone call that holds a node. An `if` that held nothing else goes with it."""
    statement = next((each for each in file.outward(node) if isinstance(each, cst.BaseSmallStatement)), None)
    if not statement or not (statement is node or (isinstance(statement, cst.Expr) and statement.value is node)):
        raise NoEdit(f"The script uses what the call at {file.path.name}:{file.line(node)} returns.")
    return Edit(file, statement, lambda _: _Gone())


def _is_gone(node: Any) -> bool:
    if isinstance(node, cst.If):
        acts = matchers.findall(node.test, matchers.Call() | matchers.NamedExpr())
        asks = all(isinstance(each, cst.Call) and callee(each).startswith(("is_", "get_")) for each in acts)
        return asks and not node.orelse and _is_gone(node.body)
    if isinstance(node, cst.IndentedBlock | cst.SimpleStatementLine | cst.SimpleStatementSuite):
        return all(map(_is_gone, node.body))
    return isinstance(node, _Gone)


def _without_gone(statements: Statements) -> Statements:
    kept = []
    above = []
    for statement in statements:
        if _is_gone(statement):
            above += statement.leading_lines
            continue
        own = list(statement.leading_lines)
        if own and not own[0].comment and not any(each.comment for each in above):
            above = []
        kept.append(statement.with_changes(leading_lines=[*above, *own]))
        above = []
    return kept or [cst.SimpleStatementLine([_Gone()])]


class _Editor(cst.CSTTransformer):
    def __init__(self, edits: Sequence[Edit]) -> None:
        self.edits = edits

    def on_leave(self, original: Any, updated: Any) -> Any:
        for edit in self.edits:
            if edit.node is original and not edit.last:
                updated = edit.change(updated)
        if isinstance(original, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            kept = [each for each in updated.body if not _is_gone(each)]
            if 0 < len(kept) < len(updated.body):
                kept[-1] = kept[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
                return updated.with_changes(body=kept)
        if not isinstance(original, Block) or not original.body:
            return updated
        own = list[Any](original.body)
        groups = [[statement] for statement in updated.body]
        spans = [(own.index(e.node), own.index(e.last), e) for e in self.edits if e.last in own]
        for first, last, edit in sorted(spans, key=lambda span: (span[1] - span[0], not span[2].is_inner)):
            held = list(chain(*groups[first : last + 1]))
            if held:
                groups[first : last + 1] = [edit.change(held), *([] for _ in range(last - first))]
        return updated.with_changes(body=_without_gone(list(chain(*groups))))


def is_import(statement: Any) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Import | cst.ImportFrom)


def _importing(module: cst.Module, code: str) -> cst.Module:
    """Below the first import of torch, which must not come earlier: a script may set its variables above that."""
    body = list[Any](module.body)
    imports = {at: module.code_for_node(each.body[0]) for at, each in enumerate(body) if is_import(each)}
    if code in imports.values():
        return module
    last = max(imports, default=0 if module.get_docstring() else -1)
    above = next((at for at, text in imports.items() if re.match(r"\w+ torch\b", text)), last)
    body.insert(above + 1, cst.parse_statement(code))
    return module.with_changes(body=body)


def applied(edits: Sequence[Edit]) -> dict[File, bytes]:
    """The new text of each file that changes."""
    texts = {}
    for file in dict.fromkeys(edit.file for edit in edits):
        own = [edit for edit in edits if edit.file is file]
        module = file.module.visit(_Editor(own))
        for code in dict.fromkeys(line for edit in own for line in edit.needs.splitlines()):
            module = _importing(module, code)
        if module.code.count("gc.") < file.module.code.count("gc."):
            remover = RemoveImportsVisitor(CodemodContext(), [("gc", None, None)])
            module = remover.transform_module(cst.parse_module(module.bytes))
        if module.bytes != file.text:
            texts[file] = module.bytes
    return texts
