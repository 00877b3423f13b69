"""Cures for ranks that wait for the all-reduce."""

import re

import libcst as cst
from libcst import matchers

from scalelab.diagnose import plan
from scalelab.tune import edits
from scalelab.tune.cures.cure import cure
from scalelab.tune.edits import Edit, File, NoEdit
from scalelab.tune.script import Change, Script, Step

WRAPPER, HOOKS = (
    "(?i)DistributedDataParallel|DDP$",
    "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks",
)
USUAL_BUCKET_MB = 25
CONTINUES = matchers.IndentedBlock([matchers.SimpleStatementLine([matchers.Continue()])])


def _exchange_s(script: Script, share: float) -> float:
    return share * script.cause_s("communication") if "ddp" in script.setup else 0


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
    updates = [file.code(call.func) for call in file.find(cst.Call, line)][:1]
    scope = next(each for each in file.outward(first) if isinstance(each, cst.FunctionDef | cst.Module))
    if sum(file.code(call.func) in updates for call in file.find(cst.Call, within=scope)) > 1:
        raise NoEdit("The loop updates the weights in more than one place.")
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


@cure(
    "no_sync() between updates",
    lambda s: s.remedy_s("no_sync", "sync-every-microbatch"),
    "may",
    "sync-every-microbatch communication",
)
def no_sync(script: Script) -> list[Change]:
    if script.trainer or not (step := script.step()).model or not script.setup["ddp"]["calls_it"]:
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


@cure(
    "No search for unused parameters",
    lambda script: 0.08 * script.now.stats.step_s * script.setup.get("ddp", {}).get("needless_search", False),
    caution="Every parameter got a gradient in the first steps. If a later step leaves one out, DDP raises an error.",
)
def find_unused_parameters(script: Script) -> list[Change]:
    return _argument(script, "find_unused_parameters", False)


@cure(
    "Gradients as views of DDP's buckets",
    lambda s: _exchange_s(s, 0.2) and _exchange_s(s, 0.2) * (not s.setup["ddp"]["bucket_views"]),
)
def bucket_views(script: Script) -> list[Change]:
    return _argument(script, "gradient_as_bucket_view", True)


@cure("Another bucket size", lambda script: _exchange_s(script, 0.15), "may")
def bucket_size(script: Script) -> list[Change]:
    """One bucket cannot overlap with the backward pass, and many pay the latency many times."""
    if script.setup["ddp"]["bucket_mb"] != USUAL_BUCKET_MB:
        raise NoEdit("The script sets bucket_cap_mb itself.")
    grad_mb = script.original.stats.reports[0]["grad_bytes"] / 2**20
    return _argument(script, "bucket_cap_mb", max(1, round(grad_mb / 5)))


def _nccl_s(script: Script) -> float:
    return script.remedy_s("nccl", "gloo-on-gpus") * (plan.replicas_per_card(script.original.launch) == 1)


@cure("NCCL in place of Gloo", _nccl_s, "may", "gloo-on-gpus")
def nccl(script: Script) -> list[Change]:
    if script.trainer == "transformers":
        return script.trainer_argument("ddp_backend", "nccl")
    file, call = script.call("process-group", "init_process_group")
    both = '"cpu:gloo,cuda:nccl"'  # NCCL alone would refuse the script's collectives on the CPU
    if call.args and not call.args[0].keyword and not call.args[0].star:
        return [edits.replace(file, call.args[0].value, both)]
    return [edits.set_keyword(file, call, "backend", both)]


def _halving_s(script: Script) -> float:
    return _exchange_s(script, 0.4) and _exchange_s(script, 0.4) * (not script.setup["ddp"]["hooked"])


@cure("Gradients exchanged in half precision", _halving_s, "yes")
def half_exchange(script: Script) -> list[Change]:
    file, call = script.call("ddp", WRAPPER)
    line = file.statements(call)[0]
    made = line.body[-1] if isinstance(line, cst.SimpleStatementLine) else None
    if not isinstance(made, cst.Assign) or made.value is not call:
        raise NoEdit("No variable takes the DDP wrapper where it is made.")
    kind = "bf16" if script.original.launch.hellos[0]["backend"] == "nccl" and script.setup["has_bfloat16"] else "fp16"
    code = f"{file.code(made.targets[0].target)}.register_comm_hook(None, default_hooks.{kind}_compress_hook)"
    return [edits.insert_after(file, line, code, HOOKS)]
