"""When a cure is shown safe. Each script really trains for five steps, in this process, under the real inspector.

A comment such as `# @loader` says where a setting is made, and `# !` marks the line that the advice must name.
"""

import gc
import re
import runpy
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from scalelab.cures import CURES
from scalelab.cures.source.script import Script
from scalelab.harness.inside import source
from scalelab.harness.inside.inspector import Inspector
from scalelab.harness.inside.loaders import Loaders
from scalelab.harness.inside.watch import Watch

BY_ID = {cure.id: cure for cure in CURES}
TRAINING = """
import gc, json, random
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
LEVEL = 1
STATE = {"level": 1}
class Data(Dataset):
    scale = 1
    def __init__(self):
        self.x = torch.ones(8, 4)
        self.order = list(range(8))
        self.labels = None
        <init>
    def __len__(self):
        return 8
    def __getitem__(self, i):
        <item>
        return self.x[self.order[i]] * self.scale * LEVEL * STATE["level"]
    def harder(self):
        self.scale += 1
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
    def forward(self, x):
        <forward>
        return self.body(x)
data = Data()
model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.01)  # @optimizer
<setup>
<loader>
for epoch in range(99):
    for n, x in enumerate(loader):
        <step>
    <epoch>
    if epoch == 50:
        <late>
"""
USUAL = {
    "loader": "loader = DataLoader(data, 4)  # @loader",
    "step": "out = model(x)\nloss = out.sum()\nloss.backward()\nopt.step()",
}


class Enough(Exception):
    pass


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Fills the gaps in TRAINING, and returns what the cures would see of it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(source, "_own_file", lambda file, _: file * file.startswith(str(tmp_path)))
    loaders = Loaders(lambda _: None)
    watch = Watch(loaders)
    probe = SimpleNamespace(loaders=loaders, watch=watch, ddp=[], data_parallel=[], device=torch.device("cpu"))
    monkeypatch.setattr(DataLoader, "__iter__", lambda loader: loaders.open(loader, False))

    def trained(helper="", **gaps):
        def fill(gap):
            return textwrap.indent((USUAL | gaps).get(gap[2], "pass"), gap[1])

        path = tmp_path / "train.py"
        path.write_text(re.sub(r"( *)<(\w+)>", fill, TRAINING))
        Path("helper.py").write_text(helper)
        inspector = Inspector(probe)
        own_backward = torch.autograd.backward

        def backward(loss, *args, **kwargs):
            own_backward(loss, *args, **kwargs)
            loaders.passes += 1
            watch.after_backward([], loss)
            if loaders.passes == 5:
                raise Enough(inspector.report())

        monkeypatch.setattr(torch.autograd, "backward", backward)
        watch.start()
        with pytest.raises(Enough) as ended:
            runpy.run_path(str(path), run_name="__main__")
        lines = list(enumerate(path.read_text().splitlines(), 1))
        places = {topic: (str(path), number) for number, line in lines for topic in re.findall(r"@(\w+)", line)}
        training = SimpleNamespace(loader_workers=0, launch=SimpleNamespace(on_gpu=True), places=places, lines=[])
        return Script(None, training, training, list(ended.value.args), training)

    yield trained
    watch._patches.close()
    gc.enable()
    sys.modules.pop("helper", None)


def to_check(name, script):
    return " ".join(filter(None, BY_ID[name].rule(script)))


def assert_advice(name, script, words=""):
    lines = [(path, each) for path in Path().glob("*.py") for each in enumerate(path.read_text().splitlines(), 1)]
    marked = [f"{path}:{number}" for path, (number, line) in lines if "# !" in line]
    said = to_check(name, script)
    assert said and words in said
    assert set(marked) <= set(re.findall(r"\w+\.py:\d+", said))


MAKE = "def make(data):\n    return DataLoader(data, 4)  # @loader\nloader = make(data)"
IMAGES = """from pathlib import Path
from PIL import Image
from torchvision import datasets, transforms as T
Path("cats").mkdir()
for n in range(8):
    Image.new("L", (4, 4), n).save(f"cats/{n}.png")
steps = [T.RandomResizedCrop(2), T.RandomHorizontalFlip(), T.Grayscale(), T.ToTensor(), T.Lambda(lambda x: x.flatten())]
data = datasets.ImageFolder(".", T.Compose(steps))"""
RECIPE = "def seed(_):\n    np.random.seed(torch.initial_seed() % 2**32)"


@pytest.mark.parametrize(
    "gaps",
    [
        {},
        {"loader": MAKE},
        {"item": "noise = np.random.rand() + random.random()\nrow = {'i': i}\nrow['i'] += 1"},
        {"item": "torch.rand(1, generator=torch.Generator().manual_seed(i))"},
        {"item": "if self.labels is None:\n    self.labels = {k: v for k, v in enumerate(self.order)}"},
        {"setup": "data.harder()\ndata.order.reverse()\nLEVEL = 2", "epoch": "print(len(data), len(loader.dataset))"},
        {"setup": "other = Data()", "epoch": "other.scale = 2"},
        {"setup": RECIPE, "loader": "loader = DataLoader(data, 4, worker_init_fn=seed)  # @loader"},
        {"setup": IMAGES, "step": "model(x[0]).sum().backward()\nopt.step()"},
    ],
    ids=["plain", "helper", "global noise", "by index", "lazy", "before", "another", "torch's recipe", "ImageFolder"],
)
def test_ordinary_data_sets_get_workers(trained, gaps):
    script = trained(**gaps)
    assert [to_check(name, script) for name in ("loader-workers", "persistent-workers", "prefetch")] == [""] * 3


@pytest.mark.parametrize(
    "gaps",
    [
        {"late": "data.scale = 2  # !"},
        {"late": "Data.scale = 2  # !"},
        {"late": "data.harder()"},
        {"late": "loader.dataset.scale = 2  # !"},
        {"late": "LEVEL = 2  # !"},
        {"late": "STATE.update(level=2)  # !"},
        {"late": "random.shuffle(data.order)  # !"},
        {"late": "rows = data.x\nrows *= 2  # !"},
        {"late": "getattr(data, name)()  # !"},
        {"setup": "import os", "item": "os.getenv('LEVEL')", "late": "os.environ['LEVEL'] = '2'  # !"},
        {"late": "setattr(data, 'scale', 2)  # !"},
        {"late": "import elsewhere\nelsewhere.schedule(data)  # !"},
        {"late": "from helper import bump\nbump(loader)", "helper": "def bump(it):\n    it.dataset.scale = 2  # !"},
        {"late": "import helper as h\nh.bump(what=data)", "helper": "def bump(what):\n    what.x[0] = 2  # !"},
        {"setup": "import helper", "item": "i *= helper.K", "late": "helper.K = 0  # !", "helper": "K = 1"},
        {"setup": "def up():\n    global LEVEL\n    LEVEL = 2  # !\nhooks = [up]", "late": "hooks[0]()"},
        {"setup": "base = data\ndata = Subset(base, range(8))", "late": "base.scale = 2  # !"},
        {"epoch": "exec('data.scale += 1')"},
        {"item": "if i > 99:\n    self.labels[i] = random.random()  # !"},
        {"item": "self.last = i  # !"},
        {"init": "self.cache = {}", "item": "self.cache[i] = random.random()  # !"},
        {"item": "if i > 99:\n    self.order.pop()  # !"},
        {"item": "if self.labels is None:\n    self.labels = np.random.rand(8)  # !"},
    ],
    ids=lambda gaps: gaps.get("late") or gaps.get("item") or gaps["epoch"],
)
def test_a_data_set_that_changes_gets_no_workers(trained, gaps):
    script = trained(**gaps)
    for name in ("loader-workers", "persistent-workers", "prefetch"):
        assert_advice(name, script, "changes in the data set")


STREAM = (
    "class Stream(IterableDataset):\n    def __iter__(self):\n        return iter(torch.ones(8, 4))\ndata = Stream()"
)
SEEDED = "loader = DataLoader(data, 4, worker_init_fn=lambda _: np.random.seed(0))  # @loader"


@pytest.mark.parametrize(
    ("gaps", "words"),
    [
        ({"loader": MAKE, "late": "make(Data())  # !"}, "every loader"),
        ({"loader": MAKE, "late": "import helper", "helper": "from train import make\nmake([])"}, "every loader"),
        ({"loader": "loader, _ = [DataLoader(d, 4) for d in (data, Data())]  # @loader"}, "every loader"),
        ({"setup": STREAM}, "get_worker_info()"),
        ({"loader": SEEDED}, "random numbers of its own"),
        ({"init": "self.rng = np.random.default_rng(0)", "item": "self.rng.random()"}, "Generator"),
        ({"setup": "RNG = random.Random(0)", "item": "RNG.random()"}, "random.Random"),
        ({"init": "self.draw = np.random.RandomState(0).rand", "item": "self.draw()"}, "RandomState"),
        ({"init": "self.file = __import__('io').BytesIO()"}, "BytesIO"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_else_a_worker_cannot_share(trained, gaps, words):
    assert_advice("loader-workers", trained(**gaps), words)


def test_workers_take_their_seeds_from_torchs(trained):
    script = trained(late="torch.manual_seed(0)  # !")
    assert not to_check("loader-workers", script)
    script.draws_from = {"numpy"}
    assert_advice("loader-workers", script, "one value in each epoch")
    script.setups *= 2
    assert_advice("loader-workers", script, "each rank its own torch seed")


PASSES = "loss = model(x).sum()\nloss.backward()\n"
INNER = "for k in range(2):\n" + textwrap.indent("{}\n" + PASSES, "    ") + "opt.step()"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1)"
UPDATE = "def update():\n    opt.step()"


@pytest.mark.parametrize(
    "step",
    [
        INNER.format("pass"),
        f"{PASSES}if n % 2 or n == len(loader) - 1:\n    {CLIP}\n    opt.step()\nif epoch > 90:\n    break",
        f"{PASSES}if n % 2 == 0:\n    continue\n{CLIP}\nopt.step()",
    ],
)
def test_no_sync_is_patched_where_each_update_follows_an_all_reduce(trained, step):
    assert to_check("no-sync", trained(step=step)) == ""


@pytest.mark.parametrize(
    "gaps",
    [
        {"step": INNER.format("if epoch > 90:\n        break  # !")},
        {"step": INNER.format("if epoch > 90:\n        continue  # !")},
        {"step": "def f():\n" + textwrap.indent(INNER.format("if epoch > 90:\n        return  # !"), "    ") + "\nf()"},
        {"step": "for k in range(2):\n    if k < 9:  # !\n        model(x).sum().backward()\nopt.step()"},
        {"step": f"{PASSES}if n % 2:\n    opt.step()", "late": "opt.step()  # !"},
        {"step": f"{PASSES}if n % 2:\n    update()", "setup": UPDATE, "late": "update()"},
        {"step": f"{PASSES}{CLIP}  # !\nif n % 2:\n    opt.step()"},
        {"step": f"{PASSES}if n % 2 or random.random() > 2:  # !\n    opt.step()"},
    ],
    ids=["break", "continue", "return", "skipped", "flush", "flush by helper", "early clipping", "impure test"],
)
def test_no_sync_is_advice_where_a_group_may_end_unaveraged(trained, gaps):
    assert_advice("no-sync", trained(**gaps), "no_sync()")


HOOK = "model.body.register_forward_hook(lambda *_: None)"
EVALUATES = "model.eval()\nscores = model(x).numpy()\ntorch.save(model.state_dict(), 'last.pt')\nmodel.train()"
TIDY = "def tidy():\n    gc.collect()  # @gc"
OPTIMIZERS = "def make(m):\n    return torch.optim.SGD(m.parameters(), lr=0.01)  # @optimizer\nopt = make(model)"


@pytest.mark.parametrize(
    ("name", "gaps"),
    [
        ("torch-compile", {"late": f"{HOOK}  # !"}),
        ("torch-compile", {"setup": f"handle = {HOOK}", "late": "handle.remove()"}),
        ("torch-compile", {"late": "model.body = nn.Linear(4, 4)  # !"}),
        ("torch-compile", {"late": "for m in model.modules():\n    prune.l1_unstructured(m, 'weight', 0.5)  # !"}),
        ("torch-compile", {"late": "from helper import f\nf(model)", "helper": f"def f(model):\n    {HOOK}  # !"}),
        ("fused-optimizer", {"setup": "if LEVEL > 1:\n    opt.load_state_dict(torch.load('last.pt'))  # !"}),
        ("fused-optimizer", {"late": "for part in parts:\n    part.load_state_dict(saved)  # !"}),
        ("fused-optimizer", {"late": "library.restore(model, opt)  # !"}),
        ("fused-optimizer", {"late": "accelerator.load_state('last')  # !"}),
        ("fused-optimizer", {"setup": OPTIMIZERS, "late": "make(other)  # !"}),
        ("bf16", {"late": "out.detach().numpy()  # !"}),
        ("bf16", {"late": "kept.append(out)\nscore(kept)", "setup": "def score(a):\n    torch.cat(a).numpy()  # !"}),
        ("tf32", {"late": "torch.cdist(x, x)  # !"}),
        ("channels-last", {"late": "features.view(8, -1)  # !"}),
        ("channels-last", {"late": "save_file(model.state_dict(), 'last')  # !"}),
        ("cudnn-benchmark", {"late": "x = nn.functional.interpolate(x, size)  # !"}),
        ("find-unused-parameters", {"forward": "if LEVEL > 1:  # !\n    return x"}),
        ("find-unused-parameters", {"late": "model.body.bias.requires_grad = False  # !"}),
        ("bucket-views", {"late": "kept = model.body.weight.grad  # !"}),
        ("nccl", {"late": "torch.distributed.monitored_barrier()  # !"}),
        ("pinned-memory", {"step": "x.mul_(2)  # !\n" + USUAL["step"]}),
        ("gc-in-loop", {"setup": TIDY, "step": USUAL["step"] + "\ntidy()", "late": "tidy()  # !"}),
        ("gc-in-loop", {"step": USUAL["step"] + "\na = [torch.ones(10**6)]\na.append(a)\ngc.collect()  # @gc"}),
        ("anomaly-detection", {"step": "try:\n    model(x).sum().backward()\nexcept RuntimeError:  # !\n    pass"}),
        ("debug-variables", {"late": "side = torch.cuda.Stream()  # !"}),
        ("threads", {"late": "torch.set_num_threads(8)  # !"}),
    ],
)
def test_code_that_has_not_run_yet_makes_a_cure_advice(trained, name, gaps):
    assert_advice(name, trained(**gaps))


def test_an_ordinary_script_passes_every_rule(trained):
    setup = "if LEVEL > 1:\n    model.load_state_dict(saved)\nrates = torch.optim.lr_scheduler.StepLR(opt, 1)"
    step = (
        USUAL["step"] + "\nout.view(-1).argmax().numpy()\ngc.collect()  # @gc\ntorch.cuda.empty_cache()  # @empty_cache"
    )
    script = trained(setup=setup, step=step, epoch="rates.step()", late=EVALUATES)
    script.setup.has_bfloat16 = True
    script.now.compiles = False
    accumulating = ("no-sync", "fsdp-no-sync", "larger-micro-batches")
    said = {cure.id: to_check(cure.id, script) for cure in CURES if cure.id not in accumulating}
    assert said == dict.fromkeys(said, "")


@pytest.mark.parametrize(
    ("name", "facts", "words"),
    [
        ("bf16", {"data_parallel_gpus": 2}, "float16, unscaled"),
        ("bf16", {"data_parallel_gpus": 2, "trainer": "transformers"}, "float16, unscaled"),
        ("half-exchange", {"has_bfloat16": False}, "only float16"),
        ("nccl", {"on_current_device": False}, "set_device"),
        ("pinned-memory", {"on_current_device": False}, "set_device"),
        ("torch-compile", {"callback": "ModelPruning"}, "ModelPruning"),
        ("fused-optimizer", {"trainer": "lightning"}, "Lightning"),
    ],
)
def test_what_the_running_script_showed_makes_a_cure_advice(trained, name, facts, words):
    script = trained()
    vars(script.setup).update(facts)
    assert_advice(name, script, words)


@pytest.mark.parametrize(
    ("name", "late"),
    [("loader-workers", "trainer.predict(stream)  # !"), ("fused-optimizer", "trainer.train(last)  # !")],
)
def test_the_trainers_argument_holds_for_all_that_it_is_given(trained, name, late):
    script = trained(late=late)
    script.setup.trainer = "transformers"
    assert_advice(name, script)


def test_source_that_cannot_be_read_shows_nothing_to_be_safe(trained):
    script = trained(late="import helper", helper="def (")
    assert "could not follow the source" in BY_ID["loader-workers"].to_check(script)
