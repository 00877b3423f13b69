"""The cure for an all-reduce in every micro-batch."""

import ast
import re
from collections.abc import Iterator

import libcst as cst
from libcst import matchers

from scalelab.causes.breakdown import Breakdown
from scalelab.cures.all_reduce import WRAPPER, ddp_of
from scalelab.cures.cure import cure
from scalelab.cures.remedy import Remedy
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Edit, File, NoEdit
from scalelab.cures.source.flow import Flow
from scalelab.cures.source.script import Change, Script, Step
from scalelab.cures.source.sources import Branch, name_of, named, of_kind
from scalelab.harness.messages import Switches
from scalelab.harness.training import Training
from scalelab.results.findings import Finding

UNCLEAR = "It is not clear from the source which micro-batch is the last before an update."
A_CALL = re.compile(r"\w(?<!len)\(")
CONTINUES = matchers.IndentedBlock([matchers.SimpleStatementLine([matchers.Continue()])])


def _switches(training: Training) -> Switches | None:
    return Switches(sync_every=training.passes_per_step) if training.syncs_per_step > 1 else None


def _findings(breakdown: Breakdown) -> Iterator[Finding]:
    syncs = breakdown.facts.syncs_per_step
    if syncs > 1:
        message = f"DDP all-reduces the gradients {syncs} times in each step, where once is enough."
        advice = (
            "Run the forward and backward pass of every micro-batch but the last under model.no_sync(). "
            "The last one of an epoch's short last group must be outside it too."
        )
        yield REMEDY.tried(breakdown, "sync-every-microbatch", message, advice, "no_sync()")


REMEDY = Remedy("no_sync", "with no_sync()", _switches, _findings, ("backward",))


def is_last(script: Script, step: Step) -> str:
    """An expression that says, before the forward pass, whether an update follows this backward pass."""
    file = step.file
    line = next((line for each, line in reversed(script.stack("update")) if each is file and _reaches(step, line)), 0)
    holders = file.statements_at(line) if line else []
    for holder in file.statements(step.statements[0]):
        if isinstance(holder, cst.For | cst.While):
            if holder not in holders:
                return _is_last_turn(file, holder)
            break
        later = file.siblings(holder)[file.siblings(holder).index(holder) :]
        for at, guard in enumerate(later):
            if isinstance(guard, cst.If) and file.line(guard) > file.line(step.statements[-1]):
                if guard in holders and guard.body in file.outward(holders[0]):
                    return _beforehand(file, guard.test, later[:at])
                if matchers.matches(guard.body, CONTINUES) and file.line(guard) < line:
                    return f"not ({_beforehand(file, guard.test, later[:at])})"
    raise NoEdit(UNCLEAR)


def unsynced(script: Script, step: Step, method: str) -> Edit:
    """Puts each micro-batch but the last under a no_sync method."""
    context = f"nullcontext() if {is_last(script, step)} else {method}()"
    return edits.put_under(step.file, step.statements, context, "from contextlib import nullcontext")


def _is_last_turn(file: File, loop: cst.For | cst.While) -> str:
    match loop:
        case cst.For(cst.Tuple([index, *_]), cst.Call(cst.Name("enumerate"), [items])):
            return f"{file.code(index.value)} == len({file.code(items.value)}) - 1"
        case cst.For(index, cst.Call(cst.Name("range"), [count])):
            return f"{file.code(index)} == {file.operand(count.value)} - 1"
    raise NoEdit(UNCLEAR)


def _reaches(step: Step, line: int) -> bool:
    return step.file.statements_at(line)[-1] in step.file.siblings(step.file.statements(step.statements[0])[-1])


def _beforehand(file: File, test: cst.BaseExpression, between: edits.Statements) -> str:
    """A test as it reads before these statements have run."""
    for statement in reversed(between):
        if edits.assigned(statement) & edits.names(test):
            match statement:
                case cst.SimpleStatementLine([cst.AugAssign(target, cst.AddAssign(), added), *_]):
                    value = f"({file.code(target)} + {file.code(added)})"
                case cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(target), *_], new), *_]) if (
                    not A_CALL.search(file.code(new))
                ):
                    value = f"({file.code(new)})"
                case _:
                    raise NoEdit("Whether an update follows is known only after the backward pass.")
            same = matchers.MatchIfTrue(target.deep_equals)
            test = matchers.replace(test, same, cst.parse_expression(value))  # type: ignore[assignment]
    return file.code(test)


def no_sync_rule(script: Script) -> Iterator[str]:
    """Gradients differ between the ranks until a backward pass outside no_sync(), so nothing may use them before."""
    sources = script.sources
    step = script.step()
    said = "Check that the last backward pass before each update stays outside no_sync(): see {}."
    backward = sources.at(step.file.place(step.statements[-1]))
    updates = [sources.at(place) for place in script.setup.stacks["update"]]
    update = next(each for each in reversed(updates) if sources.scope(each) is sources.scope(backward))
    loop = sources.around(backward, ast.For | ast.While)[0]
    jumps = of_kind(ast.Break | ast.Continue | ast.Return, ast.walk(loop))
    if loop in sources.outward(update):  # the edit repeats the test of the `if` that guards the update
        guards = [each for each in sources.around(update, ast.If) if each.lineno > backward.lineno]
        jumps = [each for each in jumps if backward.lineno < each.lineno < update.lineno]
        guard = guards[-1] if guards else sources.parents[jumps.pop(0)]
        synced = range(guard.lineno + 1, (guard.body[-1] if guards else loop).end_lineno + 1)
        jumps += [each for each in of_kind(ast.Call, ast.walk(guard.test)) if name_of(each) != "len"]
    else:  # the edit counts the turns of an inner loop
        synced = range(loop.end_lineno + 1, update.end_lineno + 1)
        jumps += [each for each in sources.around(backward, Branch | ast.Try) if loop in sources.outward(each)]
        if name_of(loop.iter) == "enumerate" and name_of(loop.iter.args[0]) not in script.setup.lists:
            jumps.append(loop)  # its len() may be a guess
    yield sources.about(jumps, said)
    helpers = [sources.scope(each) for each in updates[updates.index(update) + 1 :]]
    yield sources.about([use for each in helpers for use in sources.uses[each][1:]], said)
    uses = named(r"grad|clip_grad\w+|unscale_|require_backward_grad_sync", sources.later)
    optimizer = Flow(sources, script.setup.optimizer_names)
    uses += filter(optimizer.gets, named("step", sources.later, ast.Call))
    after_sync = {node for node in sources.inside[sources.scope(backward)] if node.lineno in synced}
    said = "Check that {} does not use gradients that no_sync() has kept from being averaged."
    yield sources.about([each for each in uses if each not in after_sync and sources.scope(each) not in helpers], said)


@cure(
    "no_sync() between updates",
    lambda script: script.saved_s(REMEDY),
    no_sync_rule,
    "measured",
    "sync-every-microbatch communication",
)
def no_sync(script: Script) -> list[Change]:
    if script.trainer or not script.step().model or not ddp_of(script).calls_it:
        raise NoEdit("No variable holds the DDP wrapper where the backward pass runs.")
    step = script.step()
    wrappers = script.calls("ddp", WRAPPER)  # without its launcher, the script may train a bare model
    is_optional = any(
        isinstance(each, cst.If | cst.IfExp) and "__main__" not in file.code(each.test)
        for file, call in wrappers
        for each in file.outward(call)
    )
    method = f'getattr({step.model}, "no_sync", nullcontext)' if is_optional else f"{step.model}.no_sync"
    return [unsynced(script, step, method)]
