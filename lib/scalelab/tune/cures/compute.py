"""Cures for the forward pass, the backward pass and the optimizer."""

import re

import libcst as cst

from scalelab.tune import edits
from scalelab.tune.cures.cure import NOT_EXACT, cure
from scalelab.tune.cures.exchange import WRAPPER
from scalelab.tune.edits import Edit, NoEdit
from scalelab.tune.script import Change, Script, Step


def _share(script: Script, share: float, applies: object) -> float:
    """Of the time in the model's passes. Without traced lines, that is the step."""
    return share * (script.seconds("forward", "backward") or script.original.stats.step_s) * bool(applies)


@cure(
    "bfloat16 autocast",
    lambda script: _share(script, 0.5, script.setup["float32"] and script.setup["has_bfloat16"]),
    "yes",
    caution="The model's outputs in training are now bfloat16, and need .float() before any .numpy().",
)
def bf16(script: Script) -> list[Change]:
    if script.trainer == "transformers":
        return script.trainer_argument("bf16", True)
    if script.trainer == "lightning":
        return script.trainer_argument("precision", "bf16-mixed")
    file, (*forward, backward), _ = step = script.step()
    context = f'torch.autocast("{"cuda" if script.on_gpu else "cpu"}", dtype=torch.bfloat16)'
    has_loss = not forward or any(
        len(call.args) > 1 for call in file.find(cst.Call, within=backward) if edits.callee(call) != "backward"
    )
    ends = [at for at, each in enumerate(forward) if edits.assigned(each) & edits.names(backward)]
    held = forward if has_loss else forward[: max(ends, default=0) + 1]
    outputs = {name for each in held for name in edits.assigned(each)} - (set() if has_loss else edits.names(backward))
    for call in file.find(cst.Call, within=file.statements(backward)[-1]):
        if (
            edits.callee(call) == "numpy"
            and edits.names(call) & outputs
            and not re.search(r"max\(|float\(", file.code(call))
        ):
            raise NoEdit(f"NumPy has no bfloat16, so {file.path.name}:{file.line(call)} would fail.")
    if has_loss:
        return [_split(step, context)]
    return [Edit(file, held[0], lambda found: edits.under(context, found), held[-1], ("import torch",))]


def _split(step: Step, context: str) -> Edit:
    """For `loss_of(output, target).backward()`: the loss belongs under autocast, and the backward pass does not."""
    file, line = step.file, step.statements[-1]
    call = getattr(line.body[0], "value", None) if isinstance(line, cst.SimpleStatementLine) else None
    if not (isinstance(call, cst.Call) and isinstance(call.func, cst.Attribute) and edits.callee(call) == "backward"):
        raise NoEdit("The forward and the backward pass cannot be told apart in the source.")
    name = "step_loss" if "loss" in edits.names(file.statements(line)[-1]) else "loss"

    def change(statements: edits.Statements) -> edits.Statements:
        *before, now = statements
        old = now.body[0].value.func
        value = old.value.with_changes(lpar=[], rpar=[]) if "\n" not in file.code(old.value) else old.value
        loss = cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(cst.Name(name))], value)], now.leading_lines)
        backward = now.with_deep_changes(old, value=cst.Name(name)).with_changes(leading_lines=[])
        return [*edits.under(context, [*before, loss]), backward]

    return Edit(file, step.statements[0], change, line, ("import torch",), is_inner=True)


@cure("TF32 matrix products", lambda s: _share(s, 0.4, s.setup["float32"] and s.setup["could_tf32"]), "yes")
def tf32(script: Script) -> list[Change]:
    if script.trainer == "transformers":
        return script.trainer_argument("tf32", True)
    return [script.after_imports('torch.set_float32_matmul_precision("high")')]


@cure(
    "channels_last",
    lambda s: _share(s, 0.25, s.setup["convolves"] and not s.setup["channels_last"]),
    "may",
    caution="The weights are no longer contiguous, which safetensors' save_file() refuses.",
)
def channels_last(script: Script) -> list[Change]:
    """Before DDP lays out its buckets, and before an optimizer's state takes the weights' layout."""
    if any(b"save_file(" in script.file(path).text for path, _ in script.setup["stacks"].get("backward", [])):
        raise NoEdit("The script calls save_file(), which refuses weights that are not contiguous.")
    code = "{model}.to(memory_format=torch.channels_last)"
    for file, call in script.calls("ddp", WRAPPER):
        if call.args and isinstance(model := call.args[0].value, cst.Name | cst.Attribute):
            return [
                edits.insert_before(file, file.statements(call)[0], code.format(model=file.code(model)), "import torch")
            ]
        if call.args and isinstance(model, cst.Call):
            new = code.format(model=file.code(model))
            return [Edit(file, model, lambda _: cst.parse_expression(new), needs=("import torch",))]  # noqa: B023
    if script.trainer:
        file, call, model = _trained(script)
        return [
            edits.insert_before(file, file.statements(call)[0], code.format(model=file.code(model)), "import torch")
        ]
    for file, call in script.calls("optimizer", "^parameters$"):
        owner, statement = file.code(call.func).removesuffix(".parameters"), file.statements(call)[0]
        if owner in script.setup["names"] and "ddp" not in script.setup and owner not in edits.assigned(statement):
            return [edits.insert_before(file, statement, code.format(model=owner), "import torch")]
    return [script.before_loop(code)]


def _trained(script: Script) -> tuple[edits.File, cst.Call, cst.BaseExpression]:
    """The call that gives a trainer its model, and the model in it."""
    for path, _ in filter(None, [script.survey.places.get("trainer"), *script.setup["stacks"].get("backward", [])]):
        file = script.file(path)
        for call in file.find(cst.Call):
            if edits.callee(call).endswith("Trainer" if script.trainer == "transformers" else "fit") and call.args:
                model = (edits.keyword(call, "model") or call.args[0]).value
                if isinstance(model, cst.Name | cst.Attribute):
                    return file, call, model
    raise NoEdit("No variable holds the model where the trainer gets it.")


def _choosing_s(script: Script) -> float:
    shapes = {tuple(shape[1:]) for _, shape, _ in script.original.stats.reports[0]["inputs"]}
    is_free = not script.setup["cudnn_is_set"] and not script.setup["deterministic"]
    return _share(script, 0.08, script.on_gpu and script.setup["convolves"] and is_free and len(shapes) == 1)


@cure("cuDNN's benchmark mode", _choosing_s, "may", caution="Each new shape of input pays for a search of its own.")
def cudnn_benchmark(script: Script) -> list[Change]:
    if script.trainer == "lightning":
        return script.trainer_argument("benchmark", True)
    return [script.after_imports("torch.backends.cudnn.benchmark = True")]


@cure("A fused optimizer", lambda script: 0.6 * script.seconds("optimizer") * script.setup["can_fuse"], "may")
def fused_optimizer(script: Script) -> list[Change]:
    if script.calls("optimizer", pattern := f"(?i)^{script.setup['optimizer']}$|^optimizer(_cl\\w+)?$"):
        return [edits.set_keyword(*script.call("optimizer", pattern), "fused", "True")]
    if script.trainer == "transformers" and script.setup["optimizer"] == "AdamW":
        return script.trainer_argument("optim", "adamw_torch_fused")
    raise NoEdit("A library makes the optimizer, and no line of yours sets it.")


def _compiling_s(script: Script) -> float:
    launch = script.original.launch
    return _share(script, 0.07, "compiles" not in launch.notes and launch.workers == len(launch.hellos))


def _on_compiling(script: Script) -> str:
    said = "An evaluation, or a batch of a new shape, compiles once more."
    if script.option("compile", True) and script.trainer != "transformers":
        return f"{said} The project's own switch may rename the weights in a checkpoint, so check that yours load."
    if re.search(r"(?i)no[-_]?compile|compile[= ](false|0)\b", " ".join(script.original.launch.cluster.program.words)):
        return f"{said} Your command switches compiling off, and the patch compiles all the same."
    return said


@cure("torch.compile", _compiling_s, "may", caution=_on_compiling)
def torch_compile(script: Script) -> list[Change]:
    """In place, so that the names in a checkpoint stay as they are."""
    if script.trainer == "transformers":
        if script.exact and script.setup["could_tf32"]:  # the Trainer switches TF32 on with it
            raise NoEdit(NOT_EXACT)
        return script.trainer_argument("torch_compile", True)
    if override := script.option("compile", True):
        return [override]
    if script.trainer:
        file, _, model = _trained(script)
        new = f"torch.compile({file.code(model)})"
        return [Edit(file, model, lambda _: cst.parse_expression(new), needs=("import torch",))]
    return [script.before_loop("{model}.compile()")]
