"""Cures for attention: products and a softmax where torch has one kernel, and a kernel that suits one length."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import libcst as cst

from scalelab.cures.cure import cure
from scalelab.cures.source import edits
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.script import Change, Script
from scalelab.cures.source.sources import Sources, name_of, named, of_kind, stored, walked

FUSED = "torch.nn.functional.scaled_dot_product_attention"
LAST_TWO = re.compile(r"(.+)\.(?:transpose\((?:-2, -1|-1, -2|2, 3|3, 2)\)|mT)")
FADES = (
    "cuDNN prepares each length only once, so this gain fades when all lengths have come up. "
    "In a run of many hours, compare later steps too."
)


class Written(NamedTuple):
    """Attention, as the source spells it out."""

    product: ast.expr  # of the weights and the values
    statements: list[Any]  # that lead to it
    fused: str
    fill: ast.expr | None  # what the mask writes


def _factors(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return [node.left, node.right]
    return _operands(node) if isinstance(node, ast.Call) and name_of(node) in ("matmul", "bmm") else []


def _operands(call: ast.Call) -> list[ast.expr]:
    """x.softmax(-1) and F.softmax(x, dim=-1) have the same."""
    owner = getattr(call.func, "value", None)
    is_method = owner and not re.fullmatch(r"torch|F|(torch\.)?nn\.functional|self", ast.unparse(owner))
    return [*[owner] * bool(is_method), *call.args, *(each.value for each in call.keywords)]  # type: ignore[list-item]


class _Reader:
    """Reads backwards from a statement, through those that compute the variable in hand."""

    def __init__(self, earlier: list[Any]) -> None:
        self.earlier = earlier
        self.statements: list[Any] = []
        self.variables: set[str] = set()
        self.condition = ""  # of the last statement that was read

    def value(self, node: Any) -> Any:
        self.condition = ""
        while isinstance(node, ast.Name) and self.earlier:
            statement = inner = self.earlier.pop()
            if named(node.id, ast.walk(statement), ast.Name):
                if isinstance(statement, ast.If) and len(statement.body) == 1 and not statement.orelse:
                    inner = statement.body[0]
                    self.condition = ast.unparse(statement.test)
                self.statements.append(inner)
                self.variables.add(node.id)
                if isinstance(inner, ast.AugAssign):
                    return ast.BinOp(inner.target, inner.op, inner.value)
                is_its = isinstance(inner, ast.Expr) or list(map(name_of, getattr(inner, "targets", []))) == [node.id]
                return inner.value if is_its else None
        return node


def _read(product: ast.expr, earlier: list[Any]) -> tuple[Written, set[str]] | None:
    weights, values = _factors(product)
    reader = _Reader(earlier)
    options = []
    node = reader.value(weights)
    if isinstance(node, ast.Call) and "drop" in name_of(node) and not reader.condition:
        scores, *given = _operands(node)
        rate = ast.unparse(given[0]) if given else f"{ast.unparse(node.func)}.p"
        training = ast.unparse(given[1]) if given[1:] else "True" if given else "self.training"
        options.append(f"dropout_p={rate} if {training} else 0.0")
        node = reader.value(scores)
    is_softmax = isinstance(node, ast.Call) and name_of(node) == "softmax" and not reader.condition
    if not is_softmax or [ast.unparse(each) for each in _operands(node)[1:]] != ["-1"]:
        return None
    node = reader.value(_operands(node)[0])
    fill = mask = None
    if isinstance(node, ast.Call) and name_of(node).startswith("masked_fill") and len(_operands(node)) == 3:
        node, hidden, fill = _operands(node)
        text = ast.unparse(hidden)
        mask = f"{text.removesuffix(' == 0')} != 0" if text.endswith(" == 0") else f"~({text})"
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        mask = ast.unparse(node.right)
        node = node.left
    if mask:
        options.append(f"attn_mask={mask}{f' if {reader.condition} else None' * bool(reader.condition)}")
        node = reader.value(node)
    scale: ast.expr = ast.Constant(1.0)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div) and not reader.condition:
        scale = node.right if isinstance(node.op, ast.Mult) else ast.BinOp(scale, node.op, node.right)
        node = reader.value(node.left)
    factors = _factors(node) if node and not reader.condition else []
    keys = LAST_TWO.fullmatch(ast.unparse(factors[1])) if len(factors) == 2 else None
    if not keys:
        return None
    given_all = [ast.unparse(factors[0]), keys[1], ast.unparse(values), *options[::-1], f"scale={ast.unparse(scale)}"]
    return Written(product, reader.statements, f"{FUSED}({', '.join(given_all)})", fill), reader.variables


def _spelt_out(sources: Sources) -> Iterator[Written]:
    """Only where nothing else reads the scores or the weights, and nothing on the way changes what they come from."""
    for product in (each for each in sources.nodes if len(_factors(each)) == 2):
        last = sources.at_node(product)
        block = getattr(sources.parents[last], "body", [])
        read = _read(product, block[: block.index(last)]) if last in block else None
        if read:
            written, variables = read
            own = set(walked([product, *written.statements]))
            others = [each for each in of_kind(ast.Name, sources.inside[sources.scope(last)]) if each not in own]
            first = min(each.lineno for each in [last, *written.statements])
            changed = {each.id for each in stored(others) if first <= each.lineno < last.lineno}
            inputs = set(map(name_of, walked(written.statements)))
            is_read = any(each.id in variables and isinstance(each.ctx, ast.Load) for each in others)
            if not is_read and not changed & inputs:
                yield written


def _rule(script: Script) -> Iterator[str]:
    finite = [each.fill for each in _spelt_out(script.sources) if each.fill and "inf" not in ast.unparse(each.fill)]
    yield script.sources.about(
        finite, "Check that the mask at {} never hides a whole row, which would then give zeros."
    )
    if script.setup.eager_config:
        yield script.mentions(r"output_attentions|attentions|head_mask", "Check that {} can do without its weights.")
    if script.setup.caps_attention:
        yield "Check that the model can do without the cap on its attention scores, which the fused kernel lacks."


def _kind_s(script: Script, kind: str) -> float:
    return script.now.step_s * (script.diagnosed.usage.attention == kind)


@cure("Fused attention", lambda s: 0.12 * _kind_s(s, "eager"), _rule, "measured")
def fused_attention(script: Script) -> list[Change]:
    changes: list[Change] = []
    for written in _spelt_out(script.sources):
        file = script.file(script.sources.path_of(written.product))
        for node in file.find(cst.BinaryOperation | cst.Call, written.product.lineno):
            if ast.unparse(ast.parse(f"({file.code(node)})")) == ast.unparse(written.product):
                changes.append(edits.replace(file, node, written.fused))
        small = cst.Assign | cst.AugAssign | cst.Expr
        changes += [edits.remove(file, file.find(small, each.lineno)[0]) for each in written.statements]
    for file in map(script.file, script.setup.files if script.setup.eager_config else []):
        for node in file.find(cst.Arg | cst.Assign | cst.DictElement):
            if re.match(r"""[\w."']*attn_implementation\W+eager\b""", file.code(node)):
                changes.append(edits.replace(file, node.value, '"sdpa"'))
    if script.setup.eager_config and script.is_typed("attn_implementation"):
        changes.append("--attn_implementation=sdpa")
    if not changes:
        raise NoEdit("Its attention is a library's, or is written in a way that scalelab cannot rewrite.")
    return changes


def _backend_rule(script: Script) -> Iterator[str]:
    yield script.mentions("sdpa?_kernel|enable_cudnn_sdp", "Check that it agrees with {}.")


@cure(
    "Attention without cuDNN",
    lambda s: 0.4 * s.idle_share * _kind_s(s, "cudnn") * s.now.is_uneven,
    _backend_rule,
    "measured",
    "new-shapes",
)
def no_cudnn_attention(script: Script) -> list[Change]:
    """cuDNN builds a plan for each new shape, while the GPU waits. torch's other fused kernels take any length."""
    return [replace(script.after_imports("torch.backends.cuda.enable_cudnn_sdp(False)"), caution=FADES)]
