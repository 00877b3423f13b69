"""Memory, FLOPs, tokens and the GPU's idle time: what is counted in the script, and what is said of it."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import scalelab
from scalelab.causes.peaks import peak_flops
from scalelab.harness.inside import padding
from scalelab.harness.inside.ledger import Ledger
from scalelab.harness.inside.modules import Modules
from tests.helpers import assert_shareable, without_pictures

HUNGRY = Path(__file__).parent / "scripts" / "hungry.py"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDTH, LAYERS, WORDS, LENGTH, ROWS = 128, 2, 300, 32, 4


class Gpt(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return self.head(x)


def counted(model, given):
    with ExitStack() as undo:
        modules = Modules([model], None, undo)
        ledger = undo.enter_context(Ledger(modules, given.device, list(model.parameters())))
        model(given)[0].sum().backward()
    return ledger, modules


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recomputes", [False, True])
def test_a_gpts_flops_are_the_formulas_without_what_is_recomputed(device, recomputes):
    ledger, modules = counted(Gpt(recomputes).to(device), torch.randint(WORDS, (ROWS, LENGTH), device=device))
    formula = (6 * (12 * LAYERS * WIDTH**2 + WORDS * WIDTH) + 12 * LAYERS * WIDTH * LENGTH) * LENGTH * ROWS
    assert ledger.flops.total() == pytest.approx(formula, rel=0.01) and ledger.attention != "eager"
    assert (ledger.recomputed_flops > formula / 5) == recomputes
    assert {"layers.*.self_attn (MultiheadAttention)", "head (Linear)", "Gpt"} <= modules.seconds().keys()


def test_flops_that_torch_cannot_count_are_not_given():
    assert counted(nn.LSTM(4, 4), torch.ones(3, 2, 4))[0].misses_flops


def test_activations_are_charged_to_their_module_and_gradients_are_left_out():
    ledger, _ = counted(nn.Sequential(nn.Linear(1000, 1000), nn.Tanh()), torch.ones(10, 1000))
    assert 80_000 <= ledger.most_bytes < 200_000
    assert ledger.now_bytes == 0 and "Tanh" in {module for _, module in +ledger.holders}


IDS = torch.tensor([[5, 6, 7, 0, 0, 0], [5, 6, 0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("args", "kwargs", "tokens"),
    [
        ((), {"labels": IDS - 100, "input_ids": IDS, "attention_mask": IDS > 0}, (5, 12, 6)),
        ((), {"input_ids": IDS.flip(1), "attention_mask": IDS.flip(1) > 0}, (5, 12, 12)),
        ((IDS + 1, (IDS > 0).long()), {}, (5, 12, 6)),
        (({"input_ids": IDS},), {}, (5, 12, 6)),
        ((torch.arange(12).view(2, 6), torch.zeros(2, 6).long()), {}, (12, 12, 12)),
        ((torch.tensor([[1, 2, 9], [3, 4, 9]]),), {}, (6, 6, 6)),
        ((torch.rand(2, 6),), {}, None),
        ((torch.rand(2, 3, 6), IDS), {}, None),
    ],
    ids=["named", "left", "by position", "no mask", "token types", "an end token", "floats", "integer targets"],
)
def test_tokens_are_told_from_padding(args, kwargs, tokens):
    assert padding.count(args, kwargs) == tokens


@pytest.mark.parametrize(
    ("gpu", "precision", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989),
        ("NVIDIA H100 PCIe", "float16", 756),
        ("NVIDIA H200", "float8_e4m3fn", 1978),
        ("NVIDIA A100-SXM4-80GB", "tf32", 156),
        ("NVIDIA A10G", "float32", 35),
        ("NVIDIA L40S", "bfloat16", 362),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "tf32", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "float32", None),
        ("NVIDIA RTX A4000", "float32", None),
        ("NVIDIA H200", "float64", None),
    ],
)
def test_a_peak_is_given_only_for_a_known_gpu_and_precision(gpu, precision, tflops):
    assert peak_flops(gpu, precision) == (tflops and 1e12 * tflops)


def line_of(mark):
    return next(n for n, line in enumerate(HUNGRY.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))


def diagnosed(*args):
    diagnosis = scalelab.diagnose_script(sys.executable, [HUNGRY, *args], budget_s=40)
    answer = diagnosis.as_dict()
    return diagnosis, answer, {each["id"]: each for each in answer["findings"]}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_parts_of_memory_and_the_line_that_keeps_more(device):
    diagnosis, answer, findings = diagnosed("--keeps", "--device", device)
    memory = answer["memory"]
    weights = 4 * (5 * 256 + 257 * 4)
    assert (memory["weights_bytes"], memory["gradients_bytes"]) == (weights, weights)
    assert memory["optimizer_bytes"] == pytest.approx(2 * weights, abs=16)
    assert 2 * 8 * 2048 * 256 * 4 <= memory["activations_bytes"] < memory["peak_bytes"] < memory["capacity_bytes"]
    assert memory["growth_bytes_per_step"] == 8 * 2048 * 4 * 4
    assert findings["memory-grows"]["where"]["line"] == line_of("KEEPS")
    assert answer["flops_per_step"] == 8 * 2048 * 4 * 256 * (4 + 6) and answer["tokens_per_s"] is None
    assert diagnosis.breakdown.usage.knobs == {"workers": "--workers", "batch": "--batch-size"}
    assert device == "cuda" or (answer["mfu"], answer["gpu_busy"]) == (None, None)


@pytest.mark.slow
def test_a_script_that_keeps_nothing_does_not_grow():
    _, answer, findings = diagnosed()
    assert answer["memory"]["growth_bytes_per_step"] == 0 and "memory-grows" not in findings


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_script_that_runs_out_learns_the_batch_that_fits(device, tmp_path):
    diagnosis, answer, findings = diagnosed("--limit", "--batch-size", "1024", "--device", device)
    shortage = findings["out-of-memory"]
    assert (answer["verdict"], answer["step_s"]) == ("out-of-memory", None)
    rows = diagnosis.breakdown.usage.out_of_memory.fitting_rows
    assert rows in (64, 128)  # a step holds three or four tensors of 2 MiB for each row
    assert f"--batch-size={rows}" in shortage["remedy"] and shortage["where"]["line"] == line_of("FORWARD")
    assert "Traceback" not in str(diagnosis)
    if device == "cpu":
        assert f"A batch of {rows} ran" in without_pictures(diagnosis.report(tmp_path))
        assert scalelab.load_answer(tmp_path / "diagnosis.json").as_dict()["memory"] == answer["memory"]
        assert_shareable(tmp_path)
