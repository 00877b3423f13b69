"""Cures for ranks that wait for the all-reduce."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import libcst as cst
from libcst import matchers

from scalelab.diagnose import plan
from scalelab.tune import edits
from scalelab.tune.cures.cure import cure
from scalelab.tune.edits import Edit, File, NoEdit
from scalelab.tune.flow import Flow
from scalelab.tune.inside.facts import Ddp
from scalelab.tune.script import Change, Script, Step
from scalelab.tune.sources import Branch, name_of, named

WRAPPER, HOOKS = (
    "(?i)DistributedDataParallel|DDP$",
    "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks",
)
USUAL_BUCKET_MB = 25
USES_MODEL = (
    r"train|eval|forward|generate|to|cuda|cpu|zero_grad|(named_)?(parameters|buffers)|(load_)?state_dict|no_sync"
    r"|save_\w+|log\w*|accumulate|update_parameters|all_gather|optimizers|lr_schedulers|manual_backward"
    r"|test|validate|predict"
)
CONTINUES = matchers.IndentedBlock([matchers.SimpleStatementLine([matchers.Continue()])])


def _exchange_s(script: Script, share: float) -> float:
    return share * script.cause_s("communication") if script.setup.ddp else 0


def _ddp(script: Script) -> Ddp:
    assert script.setup.ddp
    return script.setup.ddp


def model_stays(script: Script) -> Iterator[str]:
    """Whether the model keeps its modules and their settings for the whole run."""
    sources, said = script.sources, "Check that {} changes none of the model's modules or hooks after the first step."
    writes = [each for each in script.model.writes(sources.later) if name_of(each) != "require_backward_grad_sync"]
    yield sources.about([*writes, *script.model.handed_over(sources.later, USES_MODEL)], said)
    if script.setup.callback or script.setup.model.changed:
        yield said.format(script.setup.callback or "the script")


def _one_wrapper(script: Script) -> Iterator[str]:
    yield script.serves_others("trainer" if script.trainer else "ddp", "DDP wrapper")


def _argument(script: Script, name: str, value: int) -> list[Change]:
    """One of DistributedDataParallel's."""
    if script.trainer == "transformers" and name != "gradient_as_bucket_view":
        return script.trainer_argument(f"ddp_{name}", value)
    if script.trainer == "lightning":
        if found := script.calls("trainer", "DDPStrategy") or script.calls("ddp", "DDPStrategy"):
            return [edits.set_keyword(*found[0], name, repr(value))]
        if name == "find_unused_parameters":
            for file, call in script.calls("trainer", "Trainer$"):
                if (given := edits.keyword(call, "strategy")) and "_find_unused" in (code := file.code(given.value)):
                    return [edits.replace(file, given.value, code.replace("_find_unused_parameters_true", ""))]
    return [edits.set_keyword(*script.call("ddp", WRAPPER), name, repr(value))]


def _is_last(script: Script, step: Step) -> str:
    """An expression that says, before the forward pass, whether an update follows this backward pass."""
    file, first = step.file, step.statements[0]
    line = next((line for each, line in reversed(script.stack("update")) if each is file and _reaches(step, line)), 0)
    holders = file.statements_at(line) if line else []
    for holder in file.statements(first):
        if isinstance(holder, cst.For | cst.While):
            if holder not in holders and (test := _ends(file, holder)):
                return test
            break
        later = file.siblings(holder)[file.siblings(holder).index(holder) :]
        for at, guard in enumerate(later):
            if isinstance(guard, cst.If) and file.line(guard) > file.line(step.statements[-1]):
                if guard in holders and guard.body in file.outward(holders[0]):
                    return _beforehand(file, guard.test, later[:at])
                if matchers.matches(guard.body, CONTINUES) and file.line(guard) < line:
                    return f"not ({_beforehand(file, guard.test, later[:at])})"
    raise NoEdit("It is not clear from the source which micro-batch is the last before an update.")


def _ends(file: File, loop: cst.For | cst.While) -> str:
    """A test for a loop's last turn, if it counts them."""
    if not (isinstance(loop, cst.For) and isinstance(call := loop.iter, cst.Call) and len(call.args) == 1):
        return ""
    given = file.code(call.args[0].value)
    if edits.callee(call) == "enumerate" and isinstance(loop.target, cst.Tuple):
        return f"{file.code(loop.target.elements[0].value)} == len({given}) - 1"
    return f"{file.code(loop.target)} == {given} - 1" * (edits.callee(call) == "range")


def _reaches(step: Step, line: int) -> bool:
    return step.file.statements_at(line)[-1] in step.file.siblings(step.file.statements(step.statements[0])[-1])


def _beforehand(file: File, test: cst.BaseExpression, between: edits.Statements) -> str:
    """A test as it reads before these statements have run."""
    for statement in reversed(between):
        if edits.assigned(statement) & edits.names(test):
            only = statement.body[0] if isinstance(statement, cst.SimpleStatementLine) else None
            if isinstance(only, cst.AugAssign) and isinstance(only.operator, cst.AddAssign):
                target, value = only.target, f"({file.code(only.target)} + {file.code(only.value)})"
            elif isinstance(only, cst.Assign) and not re.search(r"\w(?<!len)\(", file.code(only.value)):
                target, value = only.targets[0].target, f"({file.code(only.value)})"
            else:
                raise NoEdit("Whether an update follows is known only after the backward pass.")
            same = matchers.MatchIfTrue(target.deep_equals)
            test = matchers.replace(test, same, cst.parse_expression(value))  # type: ignore[assignment]
    return file.code(test)


def _no_sync_rule(script: Script) -> Iterator[str]:
    """Gradients differ between the ranks until a backward pass outside no_sync(), so nothing may use them before."""
    sources, step = script.sources, script.step()
    said = "Check that the last backward pass before each update stays outside no_sync(): see {}."
    backward = sources.at((str(step.file.path), step.file.line(step.statements[-1])))
    updates = [sources.at(place) for place in script.setup.stacks["update"]]
    update = next(each for each in reversed(updates) if sources.scope(each) is sources.scope(backward))
    loop = sources.around(backward, ast.For | ast.While)[0]
    jumps: list[Any] = [each for each in ast.walk(loop) if isinstance(each, ast.Break | ast.Continue | ast.Return)]
    if loop in sources.outward(update):  # the edit repeats the test of the `if` that guards the update
        guards = [each for each in sources.around(update, ast.If) if each.lineno > backward.lineno]
        jumps = [each for each in jumps if backward.lineno < each.lineno < update.lineno]
        guard = guards[-1] if guards else sources.parents[jumps.pop(0)]
        synced = range(guard.lineno + 1, (guard.body[-1] if guards else loop).end_lineno + 1)
        jumps += [each for each in ast.walk(guard.test) if isinstance(each, ast.Call) and name_of(each) != "len"]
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
    uses += [each for each in named("step", sources.later) if isinstance(each, ast.Call) and optimizer.gets(each)]
    after_sync = {node for node in sources.inside[sources.scope(backward)] if node.lineno in synced}
    said = "Check that {} does not use gradients that no_sync() has kept from being averaged."
    yield sources.about([each for each in uses if each not in after_sync and sources.scope(each) not in helpers], said)


@cure(
    "no_sync() between updates",
    lambda s: s.remedy_s("no_sync", "sync-every-microbatch"),
    _no_sync_rule,
    "may",
    "sync-every-microbatch communication",
)
def no_sync(script: Script) -> list[Change]:
    if script.trainer or not (step := script.step()).model or not _ddp(script).calls_it:
        raise NoEdit("No variable holds the DDP wrapper where the backward pass runs.")
    wrappers = script.calls("ddp", WRAPPER)  # without its launcher, the script may train a bare model
    is_optional = any(
        isinstance(each, cst.If | cst.IfExp) and "__main__" not in file.code(each.test)
        for file, call in wrappers
        for each in file.outward(call)
    )
    method = f'getattr({step.model}, "no_sync", nullcontext)' if is_optional else f"{step.model}.no_sync"
    context = f"nullcontext() if {_is_last(script, step)} else {method}()"
    first, last = step.statements[0], step.statements[-1]
    return [
        Edit(step.file, first, lambda held: edits.under(context, held), last, ("from contextlib import nullcontext",))
    ]


def _all_used_rule(script: Script) -> Iterator[str]:
    """Every weight had a gradient in the first steps, and nothing can choose another way through the model."""
    sources, model = script.sources, script.setup.model
    said = "Check that every weight gets a gradient in every step, whatever {} does. If not, DDP raises an error."
    if model.foreign:
        yield said.format(model.foreign)
    step = [each for name in ("forward", "training_step") for each in sources.functions[name]]
    nodes = [node for function in step for node in sources.inside[function]]
    if not script.trainer:
        file, statements, _ = script.step()
        nodes += [node for each in statements for node in ast.walk(sources.at((str(file.path), file.line(each))))]
    nodes = sources.reached(nodes)
    choices: list[ast.AST] = [each for each in nodes if isinstance(each, Branch | ast.While | ast.BoolOp)]
    choices += [each for each in nodes if isinstance(each, ast.Subscript) and script.model.holds(each)]
    yield sources.about(choices, said)
    yield script.mentions("requires_grad_?|(un)?freeze", said, later=True)
    yield from model_stays(script)
    yield from _one_wrapper(script)


@cure(
    "No search for unused parameters",
    lambda script: 0.08 * script.now.stats.step_s * bool(script.setup.ddp and script.setup.ddp.needless_search),
    _all_used_rule,
)
def find_unused_parameters(script: Script) -> list[Change]:
    return _argument(script, "find_unused_parameters", False)


def _views_rule(script: Script) -> Iterator[str]:
    said = "Check that {} neither keeps a gradient nor detaches it in place: each is then a view that DDP overwrites."
    yield script.mentions("grad|detach_", said, later=True)
    yield from _one_wrapper(script)


@cure(
    "Gradients as views of DDP's buckets",
    lambda s: _exchange_s(s, 0.2) and _exchange_s(s, 0.2) * (not _ddp(s).bucket_views),
    _views_rule,
)
def bucket_views(script: Script) -> list[Change]:
    return _argument(script, "gradient_as_bucket_view", True)


@cure("Another bucket size", lambda script: _exchange_s(script, 0.15), _one_wrapper, "may")
def bucket_size(script: Script) -> list[Change]:
    """One bucket cannot overlap with the backward pass, and many pay the latency many times."""
    if _ddp(script).bucket_mb != USUAL_BUCKET_MB:
        raise NoEdit("The script sets bucket_cap_mb itself.")
    grad_mb = script.original.stats.reports[0]["grad_bytes"] / 2**20
    return _argument(script, "bucket_cap_mb", max(1, round(grad_mb / 5)))


def _nccl_s(script: Script) -> float:
    return script.remedy_s("nccl", "gloo-on-gpus") * (plan.replicas_per_card(script.original.launch) == 1)


def _nccl_rule(script: Script) -> Iterator[str]:
    yield script.on_own_gpu()
    differs = "monitored_barrier|get_backend|i?send|i?recv|new_group"
    if script.trainer == "transformers":  # it leaves no Gloo for tensors on the CPU
        differs += "|all_reduce|all_gather|broadcast|gather|reduce"
    yield script.mentions(differs, "Check that {} works under NCCL.")


@cure("NCCL in place of Gloo", _nccl_s, _nccl_rule, "may", "gloo-on-gpus")
def nccl(script: Script) -> list[Change]:
    if script.trainer == "transformers":
        return script.trainer_argument("ddp_backend", "nccl")
    file, call = script.call("process-group", "init_process_group")
    both = '"cpu:gloo,cuda:nccl"'  # NCCL alone would refuse the script's collectives on the CPU
    if call.args and not call.args[0].keyword and not call.args[0].star:
        return [edits.replace(file, call.args[0].value, both)]
    return [edits.set_keyword(file, call, "backend", both)]


def _halving_s(script: Script) -> float:
    return _exchange_s(script, 0.4) and _exchange_s(script, 0.4) * (not _ddp(script).hooked)


def _half(script: Script) -> str:
    """torch has its bfloat16 hook only where it has NCCL."""
    return "bf16" if script.on_gpu and script.setup.has_bfloat16 else "fp16"


def _half_rule(script: Script) -> Iterator[str]:
    if _half(script) == "fp16":
        yield "Check that gradients stay between 6e-5 and 65,504 in size: only float16 is on offer here, unscaled."
    yield script.mentions(r"register_\w*comm_hook", "Check that {} never runs with it: DDP takes only one hook.")
    yield from _one_wrapper(script)


@cure("Gradients exchanged in half precision", _halving_s, _half_rule, "yes")
def half_exchange(script: Script) -> list[Change]:
    file, call = script.call("ddp", WRAPPER)
    line = file.statements(call)[0]
    made = line.body[-1] if isinstance(line, cst.SimpleStatementLine) else None
    if not isinstance(made, cst.Assign) or made.value is not call:
        raise NoEdit("No variable takes the DDP wrapper where it is made.")
    model = file.code(made.targets[0].target)
    code = f"{model}.register_comm_hook({model}.process_group, default_hooks.{_half(script)}_compress_hook)"
    return [edits.insert_after(file, line, code, HOOKS)]
