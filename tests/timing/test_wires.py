import time
from types import SimpleNamespace

import pytest
import torch

from scalelab.timing import wires


def test_collectives_on_one_wire_queue(monkeypatch):
    slept_s = []
    monkeypatch.setattr(wires, "time", SimpleNamespace(perf_counter=lambda: 100.0, sleep=slept_s.append))
    wire = wires.HostWire()
    for seconds in (1, 2, 0):
        with wire.carry(seconds, [seconds]) as work:
            pass
    assert work.wait() and work.get_future().value() == [0] and slept_s == [1, 3, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("by_future", [False, True])
def test_a_gpus_wire_holds_up_only_what_waits_for_it(by_future):
    tensor = torch.ones(4, device="cuda").mul_(1)
    wire = wires.GpuWire(tensor.device)
    began = time.monotonic()
    with wire.carry(2, [tensor]) as work:
        tensor.mul_(8)
    assert tensor.sum().item() == 32
    assert not work.is_completed() or time.monotonic() - began > 1.5
    (work.get_future() if by_future else work).wait()
    torch.cuda.current_stream().synchronize()
    assert work.is_completed() and time.monotonic() - began > 1.5
