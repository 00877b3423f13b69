"""The cures for checkpointing, micro-batches, attention, padding, launches and FSDP: their edits, and their rules."""

import math
import textwrap
from types import SimpleNamespace

import pytest
import torch

from scalelab.cures import micro_batches
from scalelab.cures.source.edits import NoEdit
from scalelab.harness.messages import Memory
from scalelab.harness.setup import Knob
from scalelab.results.format import Share, Usage
from tests.cures.test_cures import BY_ID, counts, cured, script_of  # noqa: F401
from tests.cures.test_rules import assert_advice, to_check, trained  # noqa: F401
from tests.harness.test_samples import LOADER

GIB = 2**30


def script_with(folder, text, typed=(), **setup):
    script = script_of(folder, text, **setup)
    script.original.launch.cluster = SimpleNamespace(program=SimpleNamespace(typed=typed))
    script.breakdown = SimpleNamespace(usage=Usage(capacity_bytes=80 * GIB))
    vars(script.original).update(passes_per_step=8, is_uneven=False, memory=Memory(3 * GIB, 0, 2 * GIB), usage=Usage())
    return script


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "def forward(x):\n    return checkpoint(self.block, x, m=1, use_reentrant=False)",
            "return self.block(x, m=1)",
        ),
        ("def forward(x):\n    return checkpoint_sequential(self.layers, 4, x)", "return self.layers(x)"),
        ("def forward(x):\n    return cp.checkpoint(lambda y: y + 1, *x)", "return (lambda y: y + 1)(*x)"),
        (
            "a = 1\nif args.small:\n    model.gradient_checkpointing_enable()\ncheckpoint(model, 3)",
            "a = 1\ncheckpoint(",
        ),
        ("m = prepare_model_for_kbit_training(m)", "(m, use_gradient_checkpointing=False)"),
    ],
)
def test_checkpointing_goes_and_a_function_that_saves_stays(tmp_path, before, after):
    assert after in cured(script_with(tmp_path, before), "no-checkpointing")[0]


@pytest.mark.parametrize("name", ["gradient_checkpointing", "activation_checkpointing"])
def test_the_trainer_gets_the_argument_under_the_name_that_it_was_given(tmp_path, name):
    setup = {"trainer": "transformers", "trainer_checkpoints": True}
    script = script_with(tmp_path, f"TrainingArguments({name}=True)  # @trainer", **setup)
    assert cured(script, "no-checkpointing") == (f"TrainingArguments({name}=False)", [])
    script = script_with(tmp_path, "parser.parse_args_into_dataclasses()  # @trainer", [f"--{name}"], **setup)
    assert cured(script, "no-checkpointing") == ("", [f"--{name}=false"])


def test_micro_batches_grow_by_flag_by_number_or_by_the_trainers_arguments(tmp_path):
    script = script_with(tmp_path, "ACCUM = 8\nDataLoader(data, 4)  # @loader", batch_size=4)
    assert cured(script, "larger-micro-batches") == ("ACCUM = 1\nDataLoader(data, 32)", [])
    script.diagnosed.knobs = {"batch": Knob("--bs", 4), "accumulation": Knob("--accum", 8)}
    assert cured(script, "larger-micro-batches") == ("", ["--bs=32", "--accum=1"])
    script = script_with(
        tmp_path, "DataLoader(d, 4)  # @loader\nL.Trainer()  # @trainer", batch_size=4, trainer="lightning"
    )
    assert cured(script, "larger-micro-batches")[0] == "DataLoader(d, 32)\nL.Trainer(accumulate_grad_batches=1)"
    script = script_with(tmp_path, "DataLoader(data, cfg.data.batch_size)  # @loader", batch_size=4)
    script.diagnosed.knobs = {"batch": Knob("data.batch_size", 4)}
    with pytest.raises(NoEdit, match=r"it is data\.batch_size"):
        cured(script, "larger-micro-batches")


def test_as_few_micro_batches_as_may_fit_are_tried_and_then_more(tmp_path):
    script = script_with(tmp_path, "")
    script.now.memory = Memory(25 * GIB, 0, 10 * GIB)
    assert micro_batches._next_passes(script) == 2
    script.regrouped = [2]
    assert micro_batches._next_passes(script) == 0
    script.lacked_memory = True
    assert micro_batches._next_passes(script) == 4


ACCUMULATING = "loss = model(x).sum()\nloss.backward()\n{}\nif n % accum == 1:\n    opt.step()"


def accumulating(trained, more="pass", setup="", **gaps):  # noqa: F811
    script = trained(**{"setup": f"accum = 2\n{setup}", "step": ACCUMULATING.format(more)} | gaps)
    vars(script.original).update(passes_per_step=2, loader=LOADER._replace(batch_size=4, drawn=8))
    return script


def test_larger_micro_batches_are_safe_in_a_loop_that_only_accumulates(trained):  # noqa: F811
    assert to_check("larger-micro-batches", accumulating(trained)) == ""


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"setup": "model.body = nn.Sequential(model.body, nn.BatchNorm1d(4))"}, "BatchNorm"),
        ({"more": "if n % 100 == 99:  # !\n    pass"}, "count or use micro-batches"),
        ({"more": "sched.step()  # !", "setup": "sched = torch.optim.lr_scheduler.StepLR(opt, 9)"}, "count or use"),
        ({"late": "total = len(loader) * 3  # !"}, "count or use micro-batches"),
        ({"setup": "batch_size = 4\nrate = batch_size / 256  # !"}, "suits the larger batch"),
        ({"item": "return torch.ones(1 + i // 4, 4)"}, "whole step's tokens"),
    ],
)
def test_larger_micro_batches_are_advice_where_they_are_another_training(trained, given, words):  # noqa: F811
    assert_advice("larger-micro-batches", accumulating(trained, **given), words)


@pytest.mark.parametrize(
    ("hook", "is_safe"),
    [
        ("def training_step(batch, batch_idx):\n    return batch", True),
        ("def training_step(batch, batch_idx):\n    return batch_idx % 9", False),
        ("def on_train_batch_end(outputs):\n    pass", False),
    ],
)
def test_under_lightning_only_a_use_of_the_batchs_number_makes_them_advice(trained, hook, is_safe):  # noqa: F811
    script = accumulating(trained, setup=hook)
    script.setup.trainer = "lightning"
    assert (to_check("larger-micro-batches", script) == "") == is_safe


def test_a_short_last_step_makes_them_advice(trained):  # noqa: F811
    script = accumulating(trained)
    script.original.loader = script.original.loader._replace(drawn=12)
    assert_advice("larger-micro-batches", script, "last samples")


SPELT_OUT = [
    """
    att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    att = att.masked_fill(mask == 0, float("-inf"))
    att = F.softmax(att, dim=-1)
    y = att @ v
    return y
    """,
    """
    scores = torch.matmul(q, k.mT)
    scores /= 3
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    p = F.dropout(scores.softmax(-1), p=0.5, training=False)
    v = v * 2
    return torch.matmul(p, v)
    """,
    "    return torch.softmax(q @ k.transpose(2, 3) + mask.float().log(), -1) @ v\n",
]


def attention_of(text):
    namespace = {"torch": torch, "F": torch.nn.functional, "math": math}
    exec(text, namespace)
    torch.manual_seed(0)
    return namespace["forward"](*torch.randn(3, 2, 2, 5, 4), torch.ones(5, 5).tril().bool())


def function(body):
    return "def forward(q, k, v, mask):\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"


@pytest.mark.parametrize("body", SPELT_OUT)
def test_spelt_out_attention_becomes_one_call_with_the_same_result(tmp_path, body):
    after, _ = cured(script_with(tmp_path, function(body)), "fused-attention")
    assert "scaled_dot_product_attention" in after and "softmax" not in after
    torch.testing.assert_close(attention_of(after), attention_of(function(body)))


@pytest.mark.parametrize(
    "body",
    [
        "w = (q @ k.mT).softmax(-1)\nreturn w @ v, w",
        "w = (q @ k.mT).softmax(-2)\nreturn w @ v",
        "w = q @ k.mT\nq = q * 2\nw = w.softmax(-1)\nreturn w @ v",
        "w = q @ k.mT\nw = w.tanh()\nw = w.softmax(-1)\nreturn w @ v",
        "w = q @ k.mT\nif mask:\n    w = w * 2\nw = w.softmax(-1)\nreturn w @ v",
        "w = q @ k.mT\nif mask:\n    w = w.softmax(-1)\nreturn w @ v",
    ],
    ids=["weights returned", "other axis", "query changes", "capped", "scaled under if", "softmax under if"],
)
def test_attention_that_does_anything_else_is_left_alone(tmp_path, body):
    with pytest.raises(NoEdit):
        cured(script_with(tmp_path, function(body)), "fused-attention")


def test_a_hugging_face_model_is_asked_for_sdpa(tmp_path):
    script = script_with(tmp_path, 'load("m", attn_implementation="eager", name="eager")', eager_config=True)
    assert cured(script, "fused-attention")[0] == 'load("m", attn_implementation="sdpa", name="eager")'


def test_cudnns_attention_is_switched_off_only_for_uneven_batches(tmp_path):
    script = script_with(tmp_path, "import torch\nmodel(x).backward()  # @backward")
    assert "enable_cudnn_sdp(False)" in cured(script, "no-cudnn-attention")[0]
    cure = BY_ID["no-cudnn-attention"]
    assert "fades" in cure.edits(script)[0].caution
    for kind, is_uneven, applies in [("cudnn", True, True), ("cudnn", False, False), ("eager", True, False)]:
        now = SimpleNamespace(step_s=1, is_uneven=is_uneven, usage=SimpleNamespace(attention=kind))
        assert bool(cure.saves_s(SimpleNamespace(now=now, diagnosed=now, idle_share=0.9))) == applies


def test_padding_is_cut_in_the_loaders_collation_or_at_the_tokenizer(tmp_path):
    script = script_with(tmp_path, "import torch\ndef main():\n    DataLoader(data, collate_fn=mine)  # @loader")
    script.original.loader = LOADER._replace(mask_key="attention_mask")
    after, _ = cured(script, "pad-to-longest")
    assert 'collate_fn=partial(pad_to_longest, mine, "attention_mask")' in after
    assert after.index("import partial") < after.index("def pad_to_longest") < after.index("def main")
    loop = 'for text in loader:\n    x = tokenize(text, padding="max_length")\n    model(**x)  # @forward'
    assert 'padding="longest"' in cured(script_with(tmp_path, loop), "pad-to-longest")[0]


def test_graphs_get_their_function_and_a_transformer_stops_reading_its_mask_back(tmp_path):
    text = "import torch\ndef forward(x):\n    return encoder(x, mask=m)\nfor x in data:\n    model(x)  # @forward"
    script = script_with(tmp_path, text)
    script.diagnosed.usage.syncs = [
        Share(amount=1, place=(str(tmp_path / "train.py"), 3), name="_detect_is_causal_mask")
    ]
    after, _ = cured(script, "cuda-graphs")
    assert "mask=m, is_causal=False" in after and after.endswith("use_cuda_graphs(model)\nfor x in data:\n    model(x)")
    assert after.index("def use_cuda_graphs") < after.index("use_cuda_graphs(model)\n")
    script = script_with(tmp_path, "TrainingArguments()  # @trainer", trainer="transformers")
    assert cured(script, "cuda-graphs")[0] == 'TrainingArguments(torch_compile_mode="reduce-overhead")'


@pytest.mark.parametrize(
    ("gaps", "is_safe"),
    [
        ({}, True),
        ({"forward": "if self.mask is None:\n    self.mask = torch.ones(1)", "setup": "model.mask = None"}, True),
        ({"late": "net, options = model, STATE\nlibrary.use(options)"}, True),
        ({"forward": "self.calls += 1  # !", "setup": "model.calls = 0"}, False),
        (
            {"forward": "if self.scale < 2:\n    self.scale = self.scale * 1.001  # !", "setup": "model.scale = 1"},
            False,
        ),
        ({"late": "out.sum().backward(retain_graph=True)  # !"}, False),
        ({"forward": "x = x * random.random()  # !"}, False),
        ({"forward": "x = x * LEVEL", "late": "LEVEL = 2  # !"}, False),
        ({"late": "model.temperature = 2  # !"}, False),
    ],
)
def test_graphs_are_patched_only_where_the_forward_pass_stays_the_same(trained, gaps, is_safe):  # noqa: F811
    script = trained(**gaps)
    assert to_check("cuda-graphs", script) == "" if is_safe else assert_advice("cuda-graphs", script) is None


LOOP = "for n in range(4):\n    loss = model(x)  # @forward\n    loss.backward()  # @backward\nopt.step()  # @update"


@pytest.mark.parametrize(
    ("wraps", "gathered", "unsynced"),
    [
        ("fully_shard(model)", "(model, reshard_after_forward=False)", "model.set_requires_gradient_sync(n == 4 - 1)"),
        (
            "model = FSDP(model)",
            "ShardingStrategy.SHARD_GRAD_OP)",
            "with nullcontext() if n == 4 - 1 else model.no_sync():",
        ),
    ],
)
def test_fsdp_keeps_its_weights_and_exchanges_only_before_an_update(tmp_path, wraps, gathered, unsynced):
    after, _ = cured(script_with(tmp_path, f"import torch\n{wraps}\n{LOOP}"), "no-resharding", "fsdp-no-sync")
    assert gathered in after and unsynced in after


@pytest.mark.parametrize(
    ("given", "after"),
    [
        ('"full_shard auto_wrap"', 'fsdp="shard_grad_op auto_wrap"'),
        ("True", 'fsdp_config={"reshard_after_forward": False}'),
    ],
)
def test_the_trainers_fsdp_keeps_its_weights(tmp_path, given, after):
    script = script_with(tmp_path, f"TrainingArguments(fsdp={given})  # @trainer", trainer="transformers")
    assert after in cured(script, "no-resharding")[0]
