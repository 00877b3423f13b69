"""Rehearsed settings: what their one process carries, and over which link."""

import uuid

import pytest
import torch

from scalelab import BadInput, Setting, strategies, workload
from scalelab.links.link import Group
from scalelab.links.presets import PRESETS
from scalelab.timing import remote, runner, wires
from scalelab.timing.experiment import measure
from scalelab.timing.machine import describe_machine
from tests.helpers import CPU

NET = workload("transformer", width=32, depth=2, optimizer=torch.optim.AdamW)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def one_step(pool, setting, device):
    """The seconds that a step puts on the wire, the gradients' bytes, the bytes that the rank keeps, and its batch."""

    def carried():
        setting, seconds = remote._settings[0], []
        wire = wires.GpuWire if setting.on_gpu else wires.HostWire
        carry = wire.carry
        wire.carry = lambda self, each, outputs: (seconds.append(each), carry(self, 0, outputs))[1]
        built = runner.Runner(setting, 0, remote._group(setting))
        built.run(2)
        seconds.clear()
        built.run(1)
        wire.carry = carry
        weights = list(built.job.model.parameters())
        kept = sum(getattr(each, "_local_tensor", each).nbytes for each in built.job.optimizer.state)
        return sum(seconds), sum(4 * each.numel() for each in weights), kept, len(next(built.batches)[1])

    placed = {0: setting.on(describe_machine(device))}
    pool.call(remote.install, placed, 1, str(pool.folder / uuid.uuid4().hex), timeout_s=200)
    [outcome] = pool.call(carried, timeout_s=200)
    pool.call(remote.release, timeout_s=200)
    return outcome


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("options", "passes"), [({}, 2), ({"half": True}, 1), ({"no_sync": True}, 1)])
def test_ddp_puts_its_gradients_on_the_link(pool, device, options, passes):
    setting = Setting("x", NET, workers=64, global_batch=256, link=2, micro_batches=2, **options)
    seconds, gradient_bytes, kept, batch = one_step(pool, setting, device)
    assert seconds == pytest.approx(passes * 2 * 63 / 64 * gradient_bytes / 2e9)
    assert (kept, batch) == (gradient_bytes, 4)


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp_updates_a_shard(pool, device):
    seconds, gradient_bytes, kept, _ = one_step(pool, Setting("x", NET, strategies.fsdp, workers=8, link=2), device)
    assert kept == pytest.approx(gradient_bytes / 8, rel=0.05) and seconds > 2 * 7 / 8 * gradient_bytes / 2e9


def test_a_pair_of_links_makes_nodes_of_eight():
    few, many = (Setting("x", NET, workers=n, link=("nvlink-h100", "IB-200G")).on(CPU) for n in (8, 64))
    assert [each.as_point().tags["link"] for each in (few, many)] == ["nvlink-h100", "nvlink-h100 + ib-200g"]
    assert many.fabric.first(64) == Group(64, 8) and many.fabric.inter == PRESETS["ib-200g"]


def test_rehearsed_and_real_workers_share_an_experiment(pool):
    one = Setting("one", NET, batch=2)
    real = one.vary("real", workers=2)
    emulated = real.vary("emulated", link_mbit_s=900, emulate_link=True)
    settings = [
        one,
        real,
        real.vary("real FSDP", strategies.fsdp),
        one.vary("many", workers=16, link="pcie4"),
        emulated,
    ]
    points = measure(settings, CPU, "", 2, 0.001, 200).points
    assert [each.worker_kind for each in points] == ["cores"] * 3 + ["rehearsed"] * 2
    assert [(each.global_batch, len(each.samples)) for each in points[2:]] == [(4, 2), (32, 2), (4, 2)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"link": "nvlink"}, "not a positive number, a file or a preset"),
        ({"link": "pcie4", "strategy": strategies.threads}, "link rehearses processes"),
        ({"link": "pcie4", "target_accuracy": 0.5}, "cannot train to a target"),
        ({"link": ["pcie4"] * 3}, "at most 2"),
    ],
)
def test_what_cannot_be_rehearsed_is_refused(given, message):
    with pytest.raises(BadInput, match=message):
        Setting("x", NET, workers=2, **given).on(CPU)


def frozen_but_its_head():
    net = torch.nn.Sequential(torch.nn.Linear(4, 2**20), torch.nn.AdaptiveAvgPool1d(4), torch.nn.Linear(4, 2))
    net[0].requires_grad_(False)
    return net


def test_frozen_weights_count_as_memory_and_never_wait_for_the_link(pool):
    net = workload(frozen_but_its_head, (torch.ones(8, 4), torch.zeros(8).long()))
    setting = Setting("x", net, batch=1, workers=2, link=1e-6)  # would take hours for the 20 MiB that DDP starts with
    [point] = measure([setting], CPU, "x", rounds=2, block_s=0.001, timeout_s=200).points
    assert point.status == "ok" and point.facts.get("peak_bytes", float("inf")) > 20 * 2**20
