"""Cures for ranks that wait for the all-reduce."""

import ast
from collections.abc import Callable, Iterator
from itertools import filterfalse

import libcst as cst

from scalelab.cures.cure import cure
from scalelab.cures.source import edits
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.script import Change, Script
from scalelab.cures.source.sources import Branch, name_of, of_kind, walked
from scalelab.harness.setup import Ddp

WRAPPER = "(?i)DistributedDataParallel|DDP$"
HOOKS = "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks"
USUAL_BUCKET_MB = 25
USES_MODEL = (
    r"train|eval|forward|generate|to|cuda|cpu|zero_grad|(named_)?(parameters|buffers)|(load_)?state_dict|no_sync"
    r"|save_\w+|log\w*|accumulate|update_parameters|all_gather|optimizers|lr_schedulers|manual_backward"
    r"|test|validate|predict|flatten_parameters|export"
)


def _all_reduce_s(script: Script) -> float:
    """What DDP's costs, unless that comes from ranks that share a GPU."""
    applies = script.setup.ddp and script.original.launch.replicas_per_gpu <= 1
    return script.breakdown.cause_s("communication") if applies else 0


def ddp_of(script: Script) -> Ddp:
    if not script.setup.ddp:
        raise NoEdit("No DDP wrapper was seen.")
    return script.setup.ddp


def model_stays(script: Script, is_harmless: Callable[[ast.AST], bool] = lambda _: False) -> Iterator[str]:
    """Whether the model keeps its modules and their settings for the whole run."""
    sources = script.sources
    said = "Check that {} changes none of the model's modules or hooks after the first step."
    own = script.setup.model.names.classes  # their constructors make other modules, and leave these alone
    later = [
        each for each in sources.later if sources.function_of(each) != "__init__" or sources.class_of(each) not in own
    ]
    writes = [each for each in script.model.writes(later) if name_of(each) != "require_backward_grad_sync"]
    yield sources.about([*filterfalse(is_harmless, writes), *script.model.handed_over(later, USES_MODEL)], said)
    if script.setup.callback or script.setup.model.changed:
        yield said.format(script.setup.callback or "the script")


def _one_wrapper(script: Script) -> Iterator[str]:
    yield script.serves_others("trainer" if script.trainer else "ddp", "DDP wrapper")


def _argument(script: Script, name: str, value: int) -> list[Change]:
    """One of DistributedDataParallel's."""
    if script.trainer == "transformers" and name != "gradient_as_bucket_view":
        return script.trainer_argument(f"ddp_{name}", value)
    if script.trainer == "lightning":
        for call in script.calls("trainer", "DDPStrategy") + script.calls("ddp", "DDPStrategy"):
            return [call.set_keyword(name, repr(value))]
        for call in script.calls("trainer", "Trainer$") if name == "find_unused_parameters" else []:
            given = call.keyword("strategy")
            if "_find_unused" in given:
                return [call.set_keyword("strategy", given.replace("_find_unused_parameters_true", ""))]
    return [script.call("ddp", WRAPPER).set_keyword(name, repr(value))]


def _all_used_rule(script: Script) -> Iterator[str]:
    """Every weight had a gradient in the first steps, and nothing can choose another way through the model."""
    sources = script.sources
    said = "Check that every weight gets a gradient in every step, whatever {} does. If not, DDP raises an error."
    if script.setup.model.foreign:
        yield said.format(script.setup.model.foreign)
    nodes = sources.bodies(sources.functions["forward"] + sources.functions["training_step"])
    if not script.trainer:
        file, statements, _ = script.step()
        nodes += walked(sources.at(file.place(each)) for each in statements)
    nodes = sources.reached(nodes)
    picks = filter(script.model.holds, of_kind(ast.Subscript, nodes))
    yield sources.about([*of_kind(Branch | ast.While | ast.BoolOp, nodes), *picks], said)
    yield script.mentions("requires_grad_?|(un)?freeze", said, later=True)
    yield from model_stays(script)
    yield from _one_wrapper(script)


@cure(
    "No search for unused parameters",
    lambda script: 0.08 * script.now.step_s * ddp_of(script).needless_search,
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
    lambda script: 0.2 * _all_reduce_s(script) * (not ddp_of(script).bucket_views),
    _views_rule,
)
def bucket_views(script: Script) -> list[Change]:
    return _argument(script, "gradient_as_bucket_view", True)


@cure("Another bucket size", lambda script: 0.15 * _all_reduce_s(script), _one_wrapper, "measured")
def bucket_size(script: Script) -> list[Change]:
    """One bucket cannot overlap with the backward pass, and many pay the latency many times."""
    if ddp_of(script).bucket_mb != USUAL_BUCKET_MB:
        raise NoEdit("The script sets bucket_cap_mb itself.")
    grad_mb = script.original.ranks[0].grad_bytes / 2**20
    return _argument(script, "bucket_cap_mb", max(1, round(grad_mb / 5)))


def _halving_s(script: Script) -> float:
    return 0.4 * _all_reduce_s(script) * (not ddp_of(script).hooked)


def _half(script: Script) -> str:
    """torch has its bfloat16 hook only where it has NCCL."""
    return "bf16" if script.on_gpu and script.setup.has_bfloat16 else "fp16"


def _half_rule(script: Script) -> Iterator[str]:
    if _half(script) == "fp16":
        yield "Check that gradients stay between 6e-5 and 65,504 in size: only float16 is on offer here, unscaled."
    yield script.mentions(r"register_\w*comm_hook", "Check that {} never runs with it: DDP takes only one hook.")
    yield from _one_wrapper(script)


@cure("Gradients exchanged in half precision", _halving_s, _half_rule, "rounding")
def half_exchange(script: Script) -> list[Change]:
    file, call = script.call("ddp", WRAPPER)
    line = file.statements(call)[0]
    made = line.body[-1] if isinstance(line, cst.SimpleStatementLine) else None
    if not isinstance(made, cst.Assign) or made.value is not call:
        raise NoEdit("No variable takes the DDP wrapper where it is made.")
    model = file.code(made.targets[0].target)
    code = f"{model}.register_comm_hook({model}.process_group, default_hooks.{_half(script)}_compress_hook)"
    return [edits.insert_after(file, line, code, HOOKS)]
