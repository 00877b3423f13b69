"""The cure for activation checkpointing that memory does not call for."""

import ast
from collections.abc import Iterator

import libcst as cst

from scalelab.cures.cure import cure
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Edit, File, NoEdit
from scalelab.cures.source.script import Change, Script
from scalelab.cures.source.sources import named

NEWER = "activation_checkpointing"
SWITCHES_ON = "(gradient|activation)_checkpointing_enable|set_grad_checkpointing|apply_activation_checkpointing"
ITS_OWN = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


def _recomputing_s(script: Script) -> float:
    usage = script.diagnosed.usage
    share = usage.recomputed_flops / (usage.recomputed_flops + sum(usage.flops.values()) or 1)
    return 1.5 * share * script.now.step_s  # its hooks cost time too


def _direct(file: File, call: cst.Call) -> Edit:
    """checkpoint(function, x) becomes function(x)."""
    function, *given = (each for each in call.args if not (each.keyword and each.keyword.value in ITS_OWN))
    given = given[edits.callee(call) == "checkpoint_sequential" :]
    arguments = ", ".join(file.code(each.with_changes(comma=cst.MaybeSentinel.DEFAULT)).strip() for each in given)
    return edits.replace(file, call, f"{file.operand(function.value)}({arguments})")


def _rule(script: Script) -> Iterator[str]:
    if script.setup.batch_norm:
        yield "Check that BatchNorm may update its statistics once in a step: checkpointing can make it do so twice."
    aliases = [each for each in named("checkpoint", script.sources.nodes, ast.Call) if script.sources.meant(each.func)]
    yield script.sources.about(aliases, "Check that the function at {} does nothing but checkpoint.")


@cure("No activation checkpointing", _recomputing_s, _rule, "measured", "checkpointing", takes_memory=True)
def no_checkpointing(script: Script) -> list[Change]:
    changes: list[Change] = []
    if script.setup.trainer_checkpoints:  # newer releases have a second name for it, which overrules the first
        is_newer = named(NEWER, script.sources.nodes, ast.keyword) or script.is_typed(NEWER)
        changes += script.trainer_argument(NEWER if is_newer else "gradient_checkpointing", False)
    changes += [edits.remove(*each) for each in script.written(SWITCHES_ON)]
    for call in script.written("prepare_model_for_kbit_training"):
        changes.append(call.set_keyword("use_gradient_checkpointing", "False"))
    changes += [_direct(*each) for each in script.written("checkpoint(_sequential)?", forward=True)]
    if not changes:
        raise NoEdit("A library or a configuration switches it on, and no line of yours.")
    return changes
