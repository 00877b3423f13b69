"""The cure for a GPU that waits for Python to launch its kernels."""

import ast
from collections.abc import Iterator

from scalelab.cures.all_reduce import model_stays
from scalelab.cures.compute import compile_rule, compiled
from scalelab.cures.cure import cure
from scalelab.cures.source import edits
from scalelab.cures.source.script import Change, Script
from scalelab.cures.source.sources import named, of_kind

HINTS = {"mask": "is_causal", "src_mask": "src_is_causal", "tgt_mask": "tgt_is_causal"}
ON_THE_HOST = r"random|np|numpy|time|print|item|tolist|cpu"


def _saves_s(script: Script) -> float:
    """DDP's hooks must see each gradient as it comes, so it is for one GPU."""
    suits = script.original.launch.workers == 1 and not script.setup.ddp and not script.now.is_uneven
    return 0.8 * script.idle_share * script.now.step_s * (suits and script.idles_with_room)


def _is_cache(script: Script, write: ast.AST) -> bool:
    """As with `if self.mask is None or self.mask.size(0) != length: self.mask = ...` in the forward pass."""
    sources = script.sources
    statement = sources.parents[write]
    if not isinstance(statement, ast.Assign) or sources.function_of(write) != "forward":
        return False
    held = ast.unparse(write)
    value = ast.unparse(statement.value)
    tests = " ".join(ast.unparse(each.test) for each in sources.around(write, ast.If))
    return value == "None" or (f"{held} is None" in tests and held not in value)


def _rule(script: Script) -> Iterator[str]:
    """A graph repeats what the forward pass did once, on the tensors that it had then."""
    if script.trainer:
        yield from compile_rule(script)
        return
    sources = script.sources
    said = "Check that {} does the same in every step: a graph does not run the model's Python again."
    forward = sources.forward()
    yield sources.about([*named(ON_THE_HOST, forward), *of_kind(ast.Global | ast.Nonlocal, forward)], said)
    yield sources.about(script.model.rebinds(sources.later, script.model.outer_variables(forward)), said)
    if script.setup.model.foreign or script.setup.model.hooked:
        yield said.format(script.setup.model.foreign or "each of the model's hooks")
    yield script.mentions(r"register_\w*hook", said, later=True)
    yield script.mentions("retain_graph|create_graph", "Check that {} never runs: a graph has one backward pass.")
    yield from model_stays(script, lambda write: _is_cache(script, write))


def _without_detection(script: Script) -> Iterator[Change]:
    """torch's Transformer reads its mask back to see whether it is causal, which a graph cannot. It needs no hint."""
    for place in (each.place for each in script.diagnosed.usage.syncs if each.name == "_detect_is_causal_mask"):
        for call in script.calls_at(place) if place else []:
            for mask, hint in HINTS.items():
                if call.keyword(mask) and not call.keyword(hint):
                    yield call.set_keyword(hint, "False")


@cure("CUDA graphs", _saves_s, _rule, "measured", "launch-bound", records=True)
def cuda_graphs(script: Script) -> list[Change]:
    if script.trainer:
        return compiled(script, "reduce-overhead")
    call = script.before_loop("use_cuda_graphs({})")
    return [call, edits.define(call.file, call.node, "use_cuda_graphs"), *_without_detection(script)]
