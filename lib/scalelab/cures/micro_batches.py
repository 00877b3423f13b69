"""The cure for a step that is cut into more micro-batches than memory calls for."""

import ast
import re
from collections.abc import Iterator

import libcst as cst

from scalelab.cures.cure import cure
from scalelab.cures.source import edits
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.script import Change, Script
from scalelab.cures.source.sources import Sources, name_of, named, of_kind, walked
from scalelab.harness.inside.knobs import NAMES

MOST_TRIES = 3
BY_BATCHES = r"batch_idx|val_check_interval|limit_train_batches|overfit_batches|on_train_batch_\w+|on_substep_end"
MIXES = r"(?i)ignore_index|class_weights?|\w*(mixup|cutmix|contrastive|info_?nce)\w*"


def _next_passes(script: Script) -> int:
    """The fewest that memory may allow, and then more: if those did not fit, or since a larger batch pads more."""
    own = script.original.passes_per_step
    tried = script.regrouped
    pads_more = script.now.is_uneven and len(tried) == 1 and "larger-micro-batches" in script.kept
    goes_on = not tried or pads_more or (script.lacked_memory and len(tried) < MOST_TRIES)
    memory = script.now.memory
    moving_bytes = (memory.peak_bytes - memory.now_bytes) * script.now.passes_per_step
    fitting = [n for n in range(1, own) if not own % n and memory.now_bytes + moving_bytes / n < script.capacity_bytes]
    return next((n for n in fitting if n > max(tried, default=0)), 0) if goes_on else 0


def _saves_s(script: Script) -> float:
    if script.original.updates_in_turn or not script.original.loader or not _next_passes(script):
        return 0
    return script.now.step_s * (
        0.05 if script.regrouped and not script.lacked_memory else 0.25 + 0.6 * script.idle_share
    )


def _apart_from_accumulation(sources: Sources, nodes: list[ast.AST]) -> list[ast.AST]:
    """Those whose statement does not take the count of micro-batches into account."""
    return [each for each in nodes if not named(f"(?i){NAMES['accumulation']}", ast.walk(sources.at_node(each)))]


def _loop_counts(script: Script) -> Iterator[str]:
    """A plain loop must do nothing by its count of micro-batches but decide when to update."""
    sources = script.sources
    said = "Check that {} does not count or use micro-batches: there will be fewer."
    update = sources.at(script.setup.stacks["update"][-1])
    guards = sources.around(update, ast.If)
    guarded = walked(guards)
    nodes = [node for node in sources.loop() if node not in guarded]
    yield sources.about([*of_kind(ast.If, nodes), *named(r"step|log\w*|add_scalar\w*|print", nodes, ast.Call)], said)
    counters = set(map(name_of, walked(guard.test for guard in guards)))
    uses = [each for each in of_kind(ast.Name, guarded) if each.id in counters and each.lineno > update.lineno]
    lengths = [each for each in named("len", sources.nodes, ast.Call) if named(r"(?i)\w*(loader|dl)", each.args)]
    yield sources.about(_apart_from_accumulation(sources, uses + lengths), said)


def _rule(script: Script) -> Iterator[str]:
    setup = script.setup
    sources = script.sources
    loader = script.original.loader
    if setup.batch_norm or setup.experts:
        mixer = "BatchNorm" if setup.batch_norm else "A mixture of experts"
        yield f"{mixer} makes a larger micro-batch another training."
    if setup.uneven_loss:
        yield "Check that the loss is divided by the whole step's tokens. A mean for each micro-batch weighs them anew."
    yield script.mentions(MIXES, "Check that {} gives the same loss whichever samples share a micro-batch.")
    rows = loader.batch_size * script.original.passes_per_step if loader and loader.batch_size else 1
    has_short_step = not loader or not loader.drawn or loader.drawn % rows
    if has_short_step and (script.trainer != "transformers" or setup.drops_last):
        yield "Check what becomes of an epoch's last samples, which do not fill a step."
    if script.trainer:
        counts = named(BY_BATCHES, sources.nodes, ast.Name | ast.Attribute | ast.keyword)  # a parameter may be unused
        counts += [
            each
            for name, functions in sources.functions.items()
            if re.fullmatch(BY_BATCHES, name)
            for each in functions
        ]
        yield sources.about(counts, "Check that {} does not count micro-batches: there will be fewer.")
    else:
        yield from _loop_counts(script)
    if script.trainer != "transformers":
        yield script.serves_others("loader", "loader")
        uses = named(f"(?i){NAMES['batch']}", sources.nodes, ast.Name | ast.Attribute)
        uses = [each for each in uses if ast.unparse(each) != "batch"]  # that holds the samples
        loader_line = sources.at(script.places["loader"]) if "loader" in script.places else None
        others = [each for each in uses if isinstance(each.ctx, ast.Load) and sources.at_node(each) is not loader_line]
        yield sources.about(_apart_from_accumulation(sources, others), "Check that {} suits the larger batch.")


def _number(script: Script, topic: str, old: int, new: int) -> Change:
    """The user's flag, or else the one number in the source that has such a name and this value."""
    knob = script.diagnosed.knobs.get(topic)
    if knob and knob.is_flag:
        return f"{knob.name}={new}"
    numbers = []
    for file in map(script.file, script.setup.files):
        for node in file.find(cst.Assign | cst.AnnAssign | cst.Arg):
            names = {node.keyword.value} if getattr(node, "keyword", None) else edits.assigned(node)
            is_it = isinstance(node.value, cst.Integer) and node.value.evaluated_value == old
            if is_it and any(re.fullmatch(NAMES[topic], name, re.IGNORECASE) for name in names):
                numbers.append((file, node.value))
    for file, call in script.calls("loader", "Loader$") if topic == "batch" else []:
        given = [edits.argument(call, "batch_size"), *(each.value for each in call.args[1:2] if not each.keyword)]
        numbers = [(file, each) for each in given if isinstance(each, cst.Integer)] or numbers
    if len(numbers) != 1:
        raise NoEdit(
            f"No flag, and no one number in the source, sets the {topic}{f': it is {knob.name}' if knob else ''}."
        )
    return edits.replace(*numbers[0], str(new))


@cure("Fewer, larger micro-batches", _saves_s, _rule, "measured", takes_memory=True)
def larger_micro_batches(script: Script) -> list[Change]:
    own = script.original.passes_per_step
    passes = _next_passes(script)
    rows = script.setup.batch_size
    if not rows or not passes:
        raise NoEdit("No DataLoader with a batch size was seen to feed the training.")
    if script.trainer == "transformers":
        larger = script.trainer_argument("per_device_train_batch_size", rows * own // passes)
        return [*larger, *script.trainer_argument("gradient_accumulation_steps", passes), passes]
    larger = [_number(script, "batch", rows, rows * own // passes)]
    if script.trainer:
        return [*larger, *script.trainer_argument("accumulate_grad_batches", passes), passes]
    return [*larger, _number(script, "accumulation", own, passes), passes]
