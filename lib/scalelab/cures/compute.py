"""Cures for the forward pass, the backward pass and the optimizer."""

import ast
from collections.abc import Iterator

import libcst as cst

from scalelab.cures.all_reduce import WRAPPER, model_stays
from scalelab.cures.cure import NOT_EXACT, cure
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Edit, NoEdit
from scalelab.cures.source.flow import Flow, Outputs
from scalelab.cures.source.script import Change, Script, Step
from scalelab.cures.source.sources import named
from scalelab.harness.setup import Names

RESUMES = r"load_state|(load|resume)\w*_(checkpoint|ckpt)|set_(optimizer_)?state_dict"
TO_NUMPY = r"numpy|(as)?array|\w+_score|confusion_matrix|imshow|plot|hist"
NEEDS_LAYOUT = r"save_file|save_model|parameters_to_vector|as_strided|data_ptr"


def _share(script: Script, share: float, applies: object) -> float:
    """Of the time in the model's passes. Without traced lines, that is the step."""
    passes_s = min(script.seconds("forward", "backward") or script.now.step_s, script.now.step_s)
    return share * passes_s * bool(applies)


def _in_autocast(step: Step) -> tuple[edits.Statements, bool]:
    """The statements from the forward pass to the loss, and whether the backward pass's own line computes that."""
    *forward, backward = step.statements
    calls = step.file.find(cst.Call, within=backward)
    if not forward or any(len(call.args) > 1 for call in calls if edits.callee(call) != "backward"):
        return forward, True
    ends = [at for at, each in enumerate(forward) if edits.assigned(each) & edits.names(backward)]
    return forward[: max(ends, default=0) + 1], False


def _bf16_rule(script: Script) -> Iterator[str]:
    if script.setup.data_parallel_gpus > 1:
        yield "Put the autocast inside the model's forward(): nn.DataParallel's threads would use float16, unscaled."
    if script.trainer == "transformers":  # it turns the outputs back into float32
        return
    if script.trainer:
        names = Names(classes=script.setup.model.names.classes, parameters={"outputs"})
    else:
        step = script.step()
        outputs = edits.assigned(step.statements[0])
        names = Names([(step.file.place(step.statements[0]), name) for name in outputs], attributes=outputs)
    flow = Outputs(script.sources, names)
    to_numpy = filter(flow.gets, named(TO_NUMPY, script.sources.later, ast.Call))
    yield script.sources.about(to_numpy, "Call .float() on the model's output before {}: NumPy has no bfloat16.")


def _kernels_s(script: Script, share: float, applies: object) -> float:
    """Faster kernels gain little while the GPU waits for their launches."""
    is_relieved = script.kept & {"cuda-graphs", "larger-micro-batches"}
    idle_share = 0 if is_relieved else script.idle_share
    return _share(script, share, applies) * max(0, 1 - 2 * idle_share)


@cure(
    "bfloat16 autocast", lambda s: _kernels_s(s, 0.5, s.setup.float32 and s.setup.has_bfloat16), _bf16_rule, "rounding"
)
def bf16(script: Script) -> list[Change]:
    if script.trainer == "transformers":
        return script.trainer_argument("bf16", True)
    if script.trainer == "lightning":
        return script.trainer_argument("precision", "bf16-mixed")
    step = script.step()
    held, has_loss = _in_autocast(step)
    arguments = f'"{"cuda" if script.on_gpu else "cpu"}", dtype=torch.bfloat16'
    if script.setup.data_parallel_gpus == script.setup.visible_gpus == 1:  # it takes more where it finds them
        arguments += ", enabled=torch.cuda.device_count() == 1"
    context = f"torch.autocast({arguments})"
    return [_split(step, context) if has_loss else edits.put_under(step.file, held, context, "import torch")]


def _split(step: Step, context: str) -> Edit:
    """For `loss_of(output, target).backward()`: the loss belongs under autocast, and the backward pass does not."""
    file = step.file
    line = step.statements[-1]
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

    return Edit(file, step.statements[0], change, line, "import torch", is_inner=True)


def _tf32_rule(script: Script) -> Iterator[str]:
    said = "Check that {} can do with TF32, which holds for every matrix product in the process."
    yield script.mentions("allow_tf32|fp32_precision|set_float32_matmul_precision|cdist|inverse|inv|svd|eigh?", said)


@cure(
    "TF32 matrix products", lambda s: _kernels_s(s, 0.4, s.setup.float32 and s.setup.could_tf32), _tf32_rule, "rounding"
)
def tf32(script: Script) -> list[Change]:
    if script.trainer == "transformers":
        return script.trainer_argument("tf32", True)
    return [script.after_imports('torch.set_float32_matmul_precision("high")')]


def _resumes(script: Script) -> list[ast.AST]:
    """What may load an optimizer's state. Only the model, a scheduler and a scaler are known to be something else."""
    sources = script.sources
    optimizer = Flow(sources, script.setup.optimizer_names)
    loaded = [method.value for method in named("load_state_dict", sources.nodes, ast.Attribute)]
    others = [*filter(script.model.holds, loaded), *named(r"(?i).*(model|net|sched|scaler|ema).*", loaded)]
    harmless = r"step|zero_grad|state_dict|unscale_|prepare|get_\w+|\w*(LR|Plateau|Restarts|Trainer)"
    return [
        *(each for each in loaded if optimizer.holds(each) or each not in others),
        *named(RESUMES, sources.nodes),
        *optimizer.handed_over(sources.nodes, harmless),
    ]


def _channels_last_rule(script: Script) -> Iterator[str]:
    sources = script.sources
    said = "Check that {} takes tensors that are not contiguous."
    if script.trainer == "transformers":
        yield "Check that the Trainer can save a checkpoint: safetensors refuses weights that are not contiguous."
    yield script.mentions(NEEDS_LAYOUT, said)
    has_run = set(sources.reached(sources.loop() + sources.bodies(sources.functions["forward"]), always=True))
    views = named("view|view_as", sources.later, ast.Attribute)
    unseen = [node for node in views if node not in has_run and not named("labels?|targets?|y", [node.value])]
    yield sources.about(unseen, "Write reshape() for the view() at {}, which may fail on a channels_last tensor.")
    if script.setup.fused:
        yield sources.about(_resumes(script), "Check that {} loads no earlier checkpoint into the fused optimizer.")


@cure(
    "channels_last",
    lambda s: _share(s, 0.25, s.setup.convolves and not s.setup.channels_last),
    _channels_last_rule,
    "measured",
)
def channels_last(script: Script) -> list[Change]:
    """Before DDP lays out its buckets, and before an optimizer's state takes the weights' layout."""
    code = "{}.to(memory_format=torch.channels_last)"
    for file, call in script.calls("ddp", WRAPPER):
        for model in (each.value for each in call.args[:1]):
            if isinstance(model, cst.Name | cst.Attribute):
                return [edits.insert_before(file, call, code.format(file.code(model)))]
            if isinstance(model, cst.Call):
                return [edits.replace(file, model, code.format(file.code(model)))]
    if script.trainer:
        file, model = _trained(script)
        return [edits.insert_before(file, model, code.format(file.code(model)))]
    for file, call in script.calls("optimizer", "^parameters$"):
        owner = file.code(call.func).removesuffix(".parameters")
        if (
            owner in script.setup.names
            and not script.setup.ddp
            and owner not in edits.assigned(file.statements(call)[0])
        ):
            return [edits.insert_before(file, call, code.format(owner))]
    return [script.before_loop(code)]


def _trained(script: Script) -> tuple[edits.File, cst.BaseExpression]:
    """The model, in the call that gives it to a trainer."""
    for path, _ in filter(None, [script.places.get("trainer"), *script.setup.stacks.get("backward", [])]):
        for file, call in script.file(path).calls("Trainer$" if script.trainer == "transformers" else "fit$"):
            model = call.args and (edits.argument(call, "model") or call.args[0].value)
            if isinstance(model, cst.Name | cst.Attribute):
                return file, model
    raise NoEdit("No variable holds the model where the trainer gets it.")


def _choosing_s(script: Script) -> float:
    is_steady = len(script.original.sample_shapes) == 1
    return _share(
        script, 0.08, script.on_gpu and script.setup.convolves and not script.setup.cudnn_is_set and is_steady
    )


def _cudnn_rule(script: Script) -> Iterator[str]:
    said = "Check that the shape of a batch rarely changes at {}: each new one pays for a search of its own."
    yield script.mentions("interpolate", said, later=True)
    yield script.mentions("cudnn|use_deterministic_algorithms", "Check that it agrees with {}.", later=True)


@cure("cuDNN's benchmark mode", _choosing_s, _cudnn_rule, "measured")
def cudnn_benchmark(script: Script) -> list[Change]:
    if script.trainer == "lightning":
        return script.trainer_argument("benchmark", True)
    return [script.after_imports("torch.backends.cudnn.benchmark = True")]


def _fused_rule(script: Script) -> Iterator[str]:
    """A checkpoint brings its own `fused`, while the optimizer goes on telling a GradScaler that it unscales."""
    said = 'Before {} loads an earlier checkpoint, set "fused" to True in each of its optimizer\'s param_groups.'
    if script.trainer == "lightning":
        yield said.format("Lightning")
    yield script.sources.about(_resumes(script), said)
    if script.trainer:
        starts = [each for each in named("train", script.sources.nodes, ast.Call) if each.args]
        yield script.sources.about(starts, said)
    yield script.serves_others("optimizer", "optimizer")
    yield script.mentions("add_param_group", "Check that {} adds only dense floating-point weights on the same device.")


@cure("A fused optimizer", lambda s: 0.6 * s.seconds("optimizer") * (s.setup.fused is None), _fused_rule, "measured")
def fused_optimizer(script: Script) -> list[Change]:
    for call in script.calls("optimizer", f"(?i)^{script.setup.optimizer}$|^optimizer(_cl\\w+)?$")[-1:]:
        return [call.set_keyword("fused", "True")]
    if script.trainer == "transformers" and script.setup.optimizer == "AdamW":
        return script.trainer_argument("optim", "adamw_torch_fused")
    raise NoEdit("A library makes the optimizer, and no line of yours sets it.")


def _compiling_s(script: Script) -> float:
    launch = script.original.launch
    is_recorded = script.original.compiles or "cuda-graphs" in script.kept
    return _share(script, 0.07, not is_recorded and launch.workers == len(launch.ranks))


def compile_rule(script: Script) -> Iterator[str]:
    said = "torch.compile does not notice a hook that is added or removed after the first step."
    yield script.mentions(
        r"register_\w*(forward|backward)\w*_hook", f"Check that {{}} runs before training: {said}", later=True
    )
    if script.setup.model.hooked:
        yield f"Check that the model's hooks stay for the whole run: {said}"
    yield from model_stays(script)


def compiled(script: Script, mode: str = "") -> list[Change]:
    """Under a trainer."""
    if script.trainer == "transformers":
        if script.exact and script.setup.could_tf32:  # the Trainer switches TF32 on with it
            raise NoEdit(NOT_EXACT)
        return script.trainer_argument(*(("torch_compile_mode", mode) if mode else ("torch_compile", True)))
    file, model = _trained(script)
    options = f', mode="{mode}"' * bool(mode)
    return [edits.replace(file, model, f"torch.compile({file.code(model)}{options})")]


@cure("torch.compile", _compiling_s, compile_rule, "measured", records=True)
def torch_compile(script: Script) -> list[Change]:
    """In place, so that the names in a checkpoint stay as they are."""
    return compiled(script) if script.trainer else [script.before_loop("{}.compile()")]
