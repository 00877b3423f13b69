"""What each cure writes. A comment such as `# @loader` says where the running script would have made that setting."""

import re
import subprocess
import textwrap
from types import SimpleNamespace

import pytest

from scalelab.cures import CURES, loading, threads
from scalelab.cures.source import edits
from scalelab.cures.source.edits import NoEdit
from scalelab.cures.source.script import Script
from scalelab.harness.setup import Ddp, Setup
from scalelab.tune import patch
from tests.harness.test_samples import LOADER

BY_ID = {cure.id: cure for cure in CURES}
LATER = {"no-checkpointing", "larger-micro-batches", "fused-attention", "pad-to-longest", "cuda-graphs"}
LATER |= {"no-resharding", "fsdp-no-sync", "no-cudnn-attention"}  # test_fine_tuning.py has these
AUTOCAST = 'with torch.autocast("cuda", dtype=torch.bfloat16):'
DDP = Ddp(calls_it=True, needless_search=True, bucket_views=False, bucket_mb=25, hooked=False)


@pytest.fixture(autouse=True)
def counts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "_more_workers", lambda _: 8)
    monkeypatch.setattr(threads, "_count", lambda _: 2)


def script_of(folder, text, **setup):
    (file := folder / "train.py").write_text(text := textwrap.dedent(text).lstrip("\n"))
    marks = [(topic, n) for n, line in enumerate(text.splitlines(), 1) for topic in re.findall(r"@([\w-]+)", line)]
    stacks = {topic: [(str(file), n) for each, n in reversed(marks) if each == topic] for topic, _ in marks}
    usual = {"stacks": stacks, "names": ["model"] * len(stacks.get("forward", [])), "files": [str(file)]}
    usual |= {"optimizer": "AdamW", "has_bfloat16": True, "loading": SimpleNamespace(pins=False, changed=False)}
    usual |= {"model": None, "optimizer_names": None}
    launch = SimpleNamespace(on_gpu=True, first=SimpleNamespace())
    training = SimpleNamespace(epoch_steps=1000, ranks=[SimpleNamespace(grad_bytes=100 * 2**20)], launch=launch)
    vars(training).update(
        loader=LOADER, loader_workers=0, lines=[], knobs={}, debug_variables=["CUDA_LAUNCH_BLOCKING=1"]
    )
    training.places = {topic: (str(file), n) for topic, n in marks}
    return Script(None, training, training, [Setup(**usual | setup)], training)


def cured(script, *names):
    """The new source without the marks, and the new arguments."""
    changes = [change for name in names for change in BY_ID[name].edits(script)]
    texts = edits.applied([each for each in changes if isinstance(each, edits.Edit)])
    text = b"".join(texts.values()).decode()
    compile(text, "train.py", "exec")
    return re.sub(r" *# @.*", "", text), [each for each in changes if isinstance(each, str)]


def test_all_of_them_together_read_as_if_written_by_hand(tmp_path):
    before = """
    import gc
    import os

    import torch
    from torch.nn.parallel import DistributedDataParallel as DDP

    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # @CUDA_LAUNCH_BLOCKING
    torch.autograd.set_detect_anomaly(True)  # @anomaly


    def main(args, model, data):
        torch.distributed.init_process_group("gloo")  # @process-group
        model = DDP(model, find_unused_parameters=True)  # @ddp
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)  # @optimizer
        loader = DataLoader(  # @loader
            data,
            num_workers=args.workers,
            batch_size=64,  # fits a 3090
        )

        # Train.
        for step, (x, y) in enumerate(loader):
            x, y = x.to(args.device), y.cuda()
            # The model gives logits.
            logits = model(x)  # @forward
            loss = criterion(logits, y)
            seen.append(logits.to("cpu"))
            loss.backward()  # @backward
            if (step + 1) % 4 == 0:
                optimizer.step()  # @update
            if step % 10 == 0:
                gc.collect()  # @gc
                torch.cuda.empty_cache()  # @empty_cache
    """
    after = """
    import os

    import torch
    from contextlib import nullcontext
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
    from torch.nn.parallel import DistributedDataParallel as DDP

    torch.set_num_threads(2)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True


    def main(args, model, data):
        torch.distributed.init_process_group("cpu:gloo,cuda:nccl")
        model.to(memory_format=torch.channels_last)
        model = DDP(model, find_unused_parameters=False, gradient_as_bucket_view=True, bucket_cap_mb=20)
        model.register_comm_hook(model.process_group, default_hooks.bf16_compress_hook)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        loader = DataLoader(
            data,
            num_workers=max(args.workers, 8),
            batch_size=64,  # fits a 3090
            persistent_workers=True,
            prefetch_factor=4 if args.workers else None,
            pin_memory=True,
        )

        model.compile()
        # Train.
        for step, (x, y) in enumerate(loader):
            x, y = x.to(args.device, non_blocking=True), y.cuda(non_blocking=True)
            # The model gives logits.
            with nullcontext() if (step + 1) % 4 == 0 else model.no_sync():
                with torch.autocast("cuda", dtype=torch.bfloat16):
                    logits = model(x)
                    loss = criterion(logits, y)
                seen.append(logits.to("cpu"))
                loss.backward()
            if (step + 1) % 4 == 0:
                optimizer.step()
    """
    order = sorted(
        [name for name in BY_ID if name not in LATER],
        key=lambda name: (name != "threads", name in ("pinned-memory", "cudnn-benchmark")),
    )
    assert cured(script_of(tmp_path, before, ddp=DDP), *order) == (textwrap.dedent(after).lstrip("\n"), [])


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("loader-workers", "DataLoader(data, 8, num_workers=2)  # @loader", "DataLoader(data, 8, num_workers=8)"),
        ("loader-workers", "DataLoader(data, **kw)  # @loader", "DataLoader(data, **dict(kw, num_workers=8))"),
        ("loader-workers", "DataLoader(a,  # @loader\n  b=1)", "DataLoader(a,\n  b=1,\n  num_workers=8)"),
        ("loader-workers", "DataLoader(  # @loader\n  a, b\n)", "DataLoader(\n  a, b, num_workers=8\n)"),
        ("gc-in-loop", "import gc\nfor x in y: f(); gc.collect()  # @gc", "for x in y: f()"),
        ("gc-in-loop", "import gc\nif f(): gc.collect()  # @gc\ngc.enable()", "import gc\nif f(): pass\ngc.enable()"),
        ("gc-in-loop", "def tidy():\n\tgc.collect()  # @gc\n", "def tidy():\n\tpass\n"),
        ("gc-in-loop", "f()\n\n# Tidy up.\ngc.collect()  # @gc\ng()\n", "f()\n\n# Tidy up.\ng()\n"),
        (
            "anomaly-detection",
            "import torch\nwith detect_anomaly(), a:  # @anomaly\n    f()\n",
            "import torch\nwith torch.autograd.set_detect_anomaly(False), a:\n    f()\n",
        ),
        (
            "prefetch",
            "DataLoader(num_workers=4 if a else 0)  # @loader",
            "DataLoader(num_workers=4 if a else 0, prefetch_factor=4 if (4 ",
        ),
        (
            "bf16",
            "import torch\nout = model(x)  # @forward\nf(out, y).backward()  # @backward",
            f"import torch\n{AUTOCAST}\n    out = model(x)\n    loss = f(out, y)\nloss.backward()",
        ),
        (
            "bf16",
            "import torch\nloss = model(x)  # @forward\nloss.backward()  # @backward\nloss.numpy()",
            f"import torch\n{AUTOCAST}",
        ),
        ("torch-compile", "for x in y:\n    model.flag = 1\n    model(x)  # @forward", "model.compile()\nfor x"),
        ("threads", "torch.set_num_threads(os.cpu_count())  # @threads", "torch.set_num_threads(2)"),
        (
            "tf32",
            "import os\nos.environ[a] = b\nfrom torch import nn\nf()  # @backward",
            "import os\nos.environ[a] = b\nfrom torch import nn\nimport torch\n\ntorch.set_float32",
        ),
        (
            "bf16",
            "import torch\n(model(x) / 2).backward()  # @forward @backward",
            'import torch\nwith torch.autocast("cuda", dtype=torch.bfloat16):\n'
            "    loss = model(x) / 2\nloss.backward()",
        ),
    ],
)
def test_an_edit_follows_the_way_in_which_the_user_wrote_it(tmp_path, name, before, after):
    assert cured(script_of(tmp_path, before), name)[0].startswith(after)


PASSES = "    loss = model(x)  # @forward\n    loss.backward()  # @backward\n"


@pytest.mark.parametrize(
    ("loop", "test"),
    [
        (f"for x in xs:\n{PASSES}    n += 1\n    if n % 4 == 0:\n        step()  # @update", "(n + 1) % 4 == 0"),
        (f"for x in xs:\n{PASSES}    last = n == len(xs)\n    if last:\n        step()  # @update", "(n == len(xs))"),
        (f"for x in xs:\n{PASSES}    if n % 4:\n        continue\n    step()  # @update", "not (n % 4)"),
        (f"for x in xs:\n  with a:\n{PASSES}  if last:\n    step()  # @update", "last"),
        (f"for i in range(k):\n{PASSES}step()  # @update", "i == k - 1"),
        (f"for i in range(k or 1):\n{PASSES}step()  # @update", "i == (k or 1) - 1"),
        (f"for i, x in enumerate(xs):\n{PASSES}step()  # @update", "i == len(xs) - 1"),
    ],
)
def test_no_sync_spares_the_last_micro_batch(tmp_path, loop, test):
    assert (
        f"with nullcontext() if {test} else model.no_sync():" in cured(script_of(tmp_path, loop, ddp=DDP), "no-sync")[0]
    )


@pytest.mark.parametrize(
    ("name", "text", "setup", "why"),
    [
        ("no-sync", f"for x in xs:\n{PASSES}step()  # @update", {"ddp": DDP}, "which micro-batch is the last"),
        ("no-sync", f"for x in xs:\n{PASSES}    if loss > 1:\n        step()  # @update", {"ddp": DDP}, "only after"),
        ("loader-workers", "make(data)  # @loader", {}, "A library makes the loader"),
        ("gc-in-loop", "print(gc.collect())  # @gc", {}, "uses what the call at train.py:1 returns"),
        ("torch-compile", "for model in models:\n    model(x)  # @forward", {}, "No variable holds the model"),
        ("threads", "def (", {"stacks": {"backward": [("train.py", 1)]}}, "cannot be read as Python"),
    ],
)
def test_no_edit_is_made_where_it_has_no_place(tmp_path, name, text, setup, why):
    with pytest.raises(NoEdit, match=why):
        cured(script_of(tmp_path, text, **setup), name)


def test_autocast_goes_inside_no_sync_and_a_bare_model_still_trains(tmp_path):
    text = "if many:\n  model = DDP(model)  # @ddp\n"
    text += "for i in range(k):\n  f(model(x), y).backward()  # @forward @backward\n"
    script = script_of(tmp_path, f"import torch\n{text}step()  # @update", ddp=DDP)
    context = 'nullcontext() if i == k - 1 else getattr(model, "no_sync", nullcontext)()'
    assert (
        f"  with {context}:\n    {AUTOCAST}\n      loss = f(model(x), y)\n    loss.backward()"
        in cured(script, "no-sync", "bf16")[0]
    )


def test_a_flag_that_an_edit_overrules_is_named(tmp_path):
    [edit] = BY_ID["find-unused-parameters"].edits(
        script_of(tmp_path, "DDP(m, find_unused_parameters=args.freeze)  # @ddp")
    )
    assert edit.caution == "args.freeze no longer has any effect at train.py:1."


def test_workers_do_not_persist_over_a_data_set_that_changes(tmp_path):
    script = script_of(tmp_path, "DataLoader(data)  # @loader")
    script.original.epoch_steps = 20
    assert cured(script, "loader-workers")[0] == "DataLoader(data, num_workers=8, persistent_workers=True)"
    script.setup.loading.changed = True
    assert cured(script, "loader-workers")[0] == "DataLoader(data, num_workers=2)"


@pytest.mark.parametrize(
    ("trainer", "made", "text", "arguments"),
    [
        ("transformers", "TrainingArguments('out')", "TrainingArguments('out', bf16=True)", []),
        ("transformers", "parser.parse_args_into_dataclasses()", "", ["--bf16=true"]),
        ("lightning", "L.Trainer(devices=1)", 'L.Trainer(devices=1, precision="bf16-mixed")', []),
        ("lightning", "LightningCLI(Net)", "", ["--trainer.precision=bf16-mixed"]),
        ("lightning", "hydra.utils.instantiate(cfg.trainer)", "", ["++trainer.precision=bf16-mixed"]),
    ],
)
def test_under_a_trainer_the_cure_is_its_own_argument(tmp_path, trainer, made, text, arguments):
    assert cured(script_of(tmp_path, f"{made}  # @trainer", trainer=trainer), "bf16") == (text, arguments)


def test_a_key_that_other_loaders_may_read_is_left_as_it_is(tmp_path):
    script = script_of(tmp_path, "DataLoader(data, num_workers=cfg.num_workers)  # @loader")
    assert cured(script, "loader-workers") == ("DataLoader(data, num_workers=max(cfg.num_workers, 8))", [])


def test_autocast_is_off_once_data_parallel_finds_a_second_gpu(tmp_path):
    text = "import torch\nloss = model(x)  # @forward\nloss.backward()  # @backward"
    script = script_of(tmp_path, text, data_parallel_gpus=1, visible_gpus=1)
    assert "dtype=torch.bfloat16, enabled=torch.cuda.device_count() == 1):" in cured(script, "bf16")[0]


@pytest.mark.parametrize("backend", ["nccl", "undefined", "cpu:gloo,cuda:nccl"])
def test_gradients_go_in_bfloat16_whatever_the_backend_is_called(tmp_path, backend):
    script = script_of(tmp_path, "model = DDP(model)  # @ddp")
    script.original.launch.first.backend = backend
    assert "default_hooks.bf16_compress_hook" in cured(script, "half-exchange")[0]


@pytest.mark.parametrize("name", ["train.py", "my project/tråin.py", "../beside/train.py"])
@pytest.mark.parametrize(
    "text",
    [b"f(1)\n", b"f(1)", b"x = 1\r\nf(1)\r\n", b"\xef\xbb\xbff(1)\n", b"# coding: latin-1\n# \xe9\x0c\nf(1)\n"],
    ids=["plain", "no last newline", "windows", "bom", "latin-1"],
)
def test_patch_applies_it_to_a_file_as_it_was_saved(tmp_path, monkeypatch, name, text):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    (path := here / name).parent.mkdir(exist_ok=True)
    path.write_bytes(text)
    file = edits.File(name)
    written = patch.unified(edits.applied([file.calls()[0].set_keyword("a", "2")]))
    assert (patch.root([file]) == here.resolve()) == (".." not in name)
    subprocess.run(["patch", "-p1"], input=written, cwd=patch.root([file]), check=True)
    assert path.read_bytes() == text.replace(b"f(1)", b"f(1, a=2)")
