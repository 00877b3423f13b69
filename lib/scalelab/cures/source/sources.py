"""All of the user's source, whether it has run or not: who calls what, and what can run once training has begun."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from scalelab.harness.setup import Place

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While | ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp
Branch = ast.If | ast.IfExp | ast.ExceptHandler | ast.Match
SETS_UP = re.compile(r"__(post_)?init__|setup|prepare_data|configure_\w+|\w+_dataloader")  # a library calls them early
ALWAYS_CALLED = re.compile(r"__(?!init|post_init)\w+__|forward|set_epoch|on_\w+|\w+_step")


def name_of(node: ast.AST) -> str:
    """Of a variable, an attribute, a keyword or what is called."""
    if isinstance(node, ast.Call):
        return "" if isinstance(node.func, ast.Call) else name_of(node.func)
    if isinstance(node, ast.alias):
        return node.name if node.asname else ""  # under another name, its uses would go unseen
    return getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "arg", None) or ""


def named(pattern: str, nodes: Iterable[ast.AST], kind: Any = ast.AST) -> list[Any]:
    return [node for node in of_kind(kind, nodes) if re.fullmatch(pattern, name_of(node))]


def of_kind(kind: Any, nodes: Iterable[ast.AST]) -> list[Any]:
    return [node for node in nodes if isinstance(node, kind)]


def stored(nodes: Iterable[ast.AST]) -> list[Any]:
    """The variables that are assigned or deleted."""
    return [node for node in of_kind(ast.Name, nodes) if not isinstance(node.ctx, ast.Load)]


def walked(nodes: Iterable[ast.AST]) -> list[Any]:
    """These nodes, and all within them."""
    return [node for each in nodes for node in ast.walk(each)]


def _imported(tree: ast.Module, folders: list[Path]) -> Iterator[Path]:
    for node in of_kind(ast.Import | ast.ImportFrom, ast.walk(tree)):
        for alias in node.names:
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            upward = [".."] * (getattr(node, "level", 0) - 1)
            for stem in (Path(*upward, *parts[:end]) for end in range(1, len(parts) + 1)):
                yield from (folder / name for folder in folders for name in (f"{stem}.py", stem / "__init__.py"))


class Sources:
    def __init__(self, files: list[str], stack: list[Place]) -> None:
        """`stack` has the user's lines at the first backward pass, the outermost first."""
        self.trees: dict[Path, ast.Module] = {}
        waiting = [Path(file) for file in [*(file for file, _ in stack), *files]]
        for path in waiting:
            if path.suffix not in (".so", ".pyd", ".pyc") and path.is_file() and path.resolve() not in self.trees:
                tree = ast.parse(path.read_bytes())
                self.trees[path.resolve()] = tree
                waiting += _imported(tree, [path.parent, waiting[0].parent, Path.cwd()])
        self.nodes = [node for node in walked(self.trees.values()) if not isinstance(node, ast.expr_context)]
        self.parents: dict[ast.AST, Any] = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self.inside: dict[ast.AST, list[Any]] = defaultdict(list)  # each function's nodes, and each file's other ones
        self.uses: dict[ast.AST, list[Any]] = defaultdict(list)
        self._modules = {each.asname or each.name.split(".")[-1] for each in of_kind(ast.alias, self.nodes)}
        for node in of_kind(Function, self.nodes):
            self.functions[self.class_of(node) if node.name == "__init__" else node.name].append(node)
        for node in of_kind(ast.expr | ast.stmt | ast.keyword | ast.arg, self.nodes):
            self.inside[self.scope(node)].append(node)
        for node in self.nodes:
            for function in self.meant(node):
                self.uses[function].append(node)
        self.stack = [self.at(place) for place in stack]
        self.later = self._later()

    def outward(self, node: ast.AST) -> Iterator[Any]:
        """All that hold a node, the innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope(self, node: ast.AST) -> Any:
        return next(each for each in self.outward(node) if isinstance(each, Function | ast.Module))

    def function_of(self, node: ast.AST) -> str:
        return getattr(self.scope(node), "name", "")

    def around(self, node: ast.AST, kind: Any) -> list[Any]:
        """Those of a kind that hold a node within its function, the innermost first."""
        return [each for each in of_kind(kind, self.outward(node)) if self.scope(each) is self.scope(node)]

    def class_of(self, node: ast.AST) -> str:
        return next((each.name for each in of_kind(ast.ClassDef, self.outward(node))), "")

    def at(self, place: Place) -> Any:
        """The innermost statement that a line is part of."""
        statements = of_kind(ast.stmt, ast.walk(self.trees[Path(place[0]).resolve()]))
        return [each for each in statements if each.lineno <= place[1] <= each.end_lineno][-1]

    def at_node(self, node: ast.AST) -> Any:
        """The innermost statement that holds it."""
        return of_kind(ast.stmt, self.outward(node))[0]

    def path_of(self, node: ast.AST) -> str:
        *_, tree = self.outward(node)
        return next(str(path) for path, each in self.trees.items() if each is tree)

    def where(self, node: Any) -> str:
        return f"{Path(self.path_of(node)).name}:{node.lineno}"

    def about(self, nodes: Iterable[ast.AST], sentence: str) -> str:
        """The sentence, with the first node's place for {}. Nothing if there is none."""
        return next((sentence.format(self.where(node)) for node in nodes), "")

    def meant(self, node: ast.AST) -> list[Function]:
        """The user's functions that a name may stand for. `model.train()` is no use of a plain function `train`."""
        if not isinstance(node, ast.alias) and not isinstance(getattr(node, "ctx", None), ast.Load):
            return []
        functions = self.functions.get(name_of(node), [])
        if isinstance(node, ast.Attribute) and name_of(node.value) in self._modules:
            return functions
        return [each for each in functions if isinstance(node, ast.Attribute) == self._is_method(each)]

    def _is_method(self, function: Function) -> bool:
        return isinstance(self.parents[function], ast.ClassDef) and function.name != "__init__"

    def is_called(self, use: ast.AST) -> bool:
        return getattr(self.parents[use], "func", None) is use

    def other_ways(self, node: ast.AST, loops: bool = True) -> list[Any]:
        """What lets a statement run for more than the one purpose that was seen: loops, and its function's callers."""
        scope = self.scope(node)
        repeats = self.around(node, Loop | ast.Lambda if loops else ast.Lambda)
        if repeats or isinstance(scope, ast.Module):
            return repeats
        uses = [use for use in self.uses[scope] if name_of(self.parents[use]) != "spawn"]
        is_running = scope in map(self.scope, self.stack)
        is_hook = scope.name == "train_dataloader"  # Lightning is a caller too
        if len(uses) + is_hook > 1 or (uses and not is_running and not self.is_called(uses[0])):
            return sorted(uses, key=lambda use: -use.lineno)
        return [way for use in uses for way in self.other_ways(use, loops)]

    def reached(self, nodes: list[Any], always: bool = False) -> list[Any]:
        """These nodes, and those of every function that they may call. With `always`, only what is under no `if`."""
        reached = {}
        waiting = list(nodes)
        for node in waiting:
            if node not in reached and not (always and self.around(node, Branch)):
                reached[node] = True
                waiting += self.bodies(self.meant(node))
        return list(reached)

    def forward(self) -> list[Any]:
        """All that a forward pass can reach."""
        return self.reached(self.bodies(self.functions["forward"]))

    def loop(self) -> list[Any]:
        """The innermost loop around the backward pass, and all within it."""
        return walked(self.around(self.stack[-1], ast.For | ast.While)[:1])

    def bodies(self, functions: Iterable[Function]) -> list[Any]:
        return [node for function in functions for node in self.inside[function]]

    def _may_be_called_unseen(self, function: Function) -> bool:
        """By a library, through a variable, or as a generator that goes on."""
        if SETS_UP.fullmatch(function.name):
            return False
        uses = self.uses[function]
        bases = getattr(self.parents[function], "bases", [])
        may_be_hook = function.decorator_list or named(".*(Dataset|Folder)", bases) != bases
        yields = of_kind(ast.Yield | ast.YieldFrom, self.inside[function])
        if may_be_hook and not uses:
            return True
        return any(yields or not self.is_called(use) for use in uses)

    def _later(self) -> list[Any]:
        """The training loop, what follows it, and what may be called from then on."""
        later = walked(node.body for node in of_kind(ast.Lambda, self.nodes))
        for statement in self.stack:
            loops = self.around(statement, Loop)
            start = loops[-1].lineno if loops else statement.end_lineno + 1
            later += [node for node in self.inside[self.scope(statement)] if node.lineno >= start]
        entered = [self.scope(each) for each in self.stack if each is not self.stack[-1] or self.around(each, Loop)]
        for function in chain(*self.functions.values()):
            if ALWAYS_CALLED.fullmatch(function.name) or (
                function not in entered and self._may_be_called_unseen(function)
            ):
                later += self.inside[function]
        return self.reached([node for node in later if hasattr(node, "lineno")])
