"""Follows an object through the source, by assignments, arguments and returns, and finds what may change it."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from scalelab.cures.source.sources import Function, Sources, name_of, named, of_kind, stored
from scalelab.harness.setup import Names

GIVES_PARTS = (
    r"getattr|vars|type|enumerate|zip|reversed|list|tuple|iter|get|values|items|view|reshape|detach|numpy|from_numpy"
    r"|as_?(tensor|array)|(named_)?(children|modules)|get_submodule|unwrap_model|Subset|partial"
)
CHANGES = re.compile(
    r"append|extend|insert|remove|pop\w*|clear|update|add\w*|discard|sort|reverse|fill|put|copyto|shuffle|next"
    r"|setdefault|(set|del)attr|(re)?set_\w+|\w*[a-z]_"
)
LOOKS = r"len|print|str|repr|format|isinstance|hasattr|range|min|max|sum|sorted|set|dict|keys|(deep)?copy|save"
LEAVES_PRECISION = r"float|double|long|int|item|tolist|arg\w+|size|len|eq|.*(loss|criterion|entropy).*"
CONTAINERS = ast.Tuple | ast.List | ast.Dict | ast.Starred | ast.IfExp | ast.BoolOp | ast.ListComp | ast.DictComp


def _paired(target: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """`a, b = x, y` is two assignments."""
    are_tuples = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
    is_plain = are_tuples and not of_kind(ast.Starred, [*target.elts, *value.elts])
    yield from zip(target.elts, value.elts, strict=False) if is_plain else [(target, value)]


class Flow:
    """It errs on the side of seeing the object where it is not."""

    passes_on = GIVES_PARTS  # the calls that may return what they get
    containers: Any = CONTAINERS

    def __init__(self, sources: Sources, names: Names) -> None:
        self.sources = sources
        self.names = names
        self._attributes = set(names.attributes)
        self._returning: set[str] = set()
        self._locals = {scope: self._bound_in(nodes) for scope, nodes in sources.inside.items()}
        self._variables = {self._key(sources.at(place) if place[1] else None, name) for place, name in names.variables}
        bindings = list(self._bindings())
        while spreading := [(target, value) for target, value in bindings if self.holds(value)]:
            bindings = [each for each in bindings if each not in spreading]
            for target, _ in spreading:
                self._bind(target)

    @staticmethod
    def _bound_in(nodes: list[Any]) -> set[str]:
        outer = {name for each in of_kind(ast.Global | ast.Nonlocal, nodes) for name in each.names}
        return set(map(name_of, stored(nodes) + of_kind(ast.arg, nodes))) - outer

    def _key(self, node: Any, name: str) -> tuple[ast.AST | None, str]:
        """A variable, by its function. The globals of all files count as one, since imports share them."""
        functions = of_kind(Function, self.sources.outward(node))
        return next((each for each in functions if name in self._locals[each]), None), name

    def _bindings(self) -> Iterator[tuple[Any, Any]]:
        for node in self.sources.nodes:
            if isinstance(node, ast.Assign):
                yield from (pair for target in node.targets for pair in _paired(target, node.value))
            elif isinstance(node, ast.AnnAssign | ast.NamedExpr):
                yield node.target, node.value
            elif isinstance(node, ast.For | ast.comprehension):
                yield node.target, node.iter
            elif isinstance(node, ast.Return | ast.Yield):
                yield self.sources.scope(node), node.value
            elif isinstance(node, ast.Call):
                yield from self._arguments(node)

    def _arguments(self, call: ast.Call) -> Iterator[tuple[Any, Any]]:
        if isinstance(call.func, ast.Attribute) and name_of(call) in ("append", "extend"):
            yield from ((call.func.value, each) for each in call.args)
        for function in self.sources.meant(call.func):
            parameters = [each for each in function.args.args if each.arg not in ("self", "cls")]
            yield from zip(parameters, call.args, strict=False)
            for parameter in parameters + function.args.kwonlyargs:
                yield from ((parameter, each.value) for each in call.keywords if each.arg in (parameter.arg, None))

    def _bind(self, target: Any) -> None:
        if isinstance(target, Function):
            self._returning.add(target.name)
        elif isinstance(target, ast.Name | ast.arg):
            self._variables.add(self._key(target, name_of(target)))
        elif isinstance(target, ast.Attribute):
            if not self.holds(target.value):
                self._attributes.add(target.attr)
        else:
            for part in getattr(target, "elts", None) or [target.value] * hasattr(target, "value"):
                self._bind(part)

    def holds(self, node: Any) -> bool:
        """Whether an expression may be the object, a part of it, or a container with one."""
        if isinstance(node, ast.Name):
            is_self = node.id in ("self", "cls") and self.sources.class_of(node) in self.names.classes
            return is_self or node.id in self.names.parameters or self._key(node, node.id) in self._variables
        if isinstance(node, ast.Attribute):
            is_value = node.attr in self.names.values and node.attr not in self.names.parts
            is_setting = name_of(node.value) in ("args", "cfg", "config", "hparams")  # args.dataset is only a name
            return (node.attr in self._attributes and not is_setting) or (not is_value and self.holds(node.value))
        if isinstance(node, ast.Subscript):
            return self.holds(node.value)
        if isinstance(node, ast.Call):
            return name_of(node) in self._returning or bool(named(self.passes_on, [node]) and self.gets(node))
        return isinstance(node, self.containers) and any(map(self.holds, ast.iter_child_nodes(node)))

    def gets(self, call: ast.Call) -> bool:
        """As an argument, as the owner of the method, or as what is called."""
        given = [getattr(call.func, "value", call.func), *call.args, *(each.value for each in call.keywords)]
        return any(map(self.holds, given))

    def writes(self, nodes: list[Any]) -> Iterator[Any]:
        """Assignments to its attributes and items, and calls that change a container or a tensor of it."""
        for node in nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                is_new = self.sources.function_of(node) == "__init__" and name_of(node.value) == "self"
                changed = None if is_new else node.value
            elif isinstance(node, ast.AugAssign):
                changed = node.target
            elif isinstance(node, ast.Call) and CHANGES.fullmatch(name_of(node)):
                is_function = name_of(node) in ("shuffle", "next", "setattr", "delattr", "copyto") and node.args
                changed = node.args[0] if is_function else getattr(node.func, "value", None)
            else:
                continue
            if self.holds(changed):
                yield node

    def rebinds(self, nodes: list[Any], variables: set[str]) -> list[ast.Name]:
        """Assignments to global or enclosed variables that its code reads."""
        users = [each for name in self.names.functions for each in self.sources.functions.get(name, [])]
        users += of_kind(ast.Lambda, self.sources.nodes)
        enclosing = {None, *(outer for each in users for outer in self.sources.outward(each))}
        return [node for node in stored(nodes) if node.id in variables and self._key(node, node.id)[0] in enclosing]

    def outer_variables(self, nodes: list[Any]) -> set[str]:
        """The global and enclosed ones among these."""
        names = of_kind(ast.Name, nodes)
        return {node.id for node in names if self._key(node, node.id)[0] is not self.sources.scope(node)}

    def handed_over(self, nodes: list[Any], harmless: str) -> Iterator[ast.Call]:
        """Calls that give it to code that cannot be read here, other than the `harmless` ones and its own."""
        for call in of_kind(ast.Call, nodes):
            is_known = named(f"{LOOKS}|{GIVES_PARTS}|append|{harmless}", [call]) or self.sources.meant(call.func)
            is_part = name_of(call) in self.names.parts | self.names.values
            is_itself = isinstance(call.func, ast.Name | ast.Subscript) and self.holds(call.func)
            is_own = self.sources.function_of(call) in self.names.functions
            if not (is_known or is_part or is_itself or is_own) and self.gets(call):
                yield call


class Outputs(Flow):
    """Follows tensors into all that is computed from them in the same precision. A loss function gives float32."""

    passes_on = f"(?!({LEAVES_PRECISION})$).*"  # any other
    containers = CONTAINERS | ast.BinOp | ast.UnaryOp
