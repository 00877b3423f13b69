"""Prints the microseconds that the probe adds to a step while it observes: the median over many pairs of blocks."""

import statistics
import threading
import time

import torch
from torch.utils.data import DataLoader

from scalelab.harness.inside.probe import Probe
from scalelab.timing.clock import Clock

STEPS = 200
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_num_threads(1)
weight, loader = torch.ones(1, device=device, requires_grad=True), DataLoader(range(STEPS), None)
optimizer = torch.optim.SGD([weight], 0)
own = torch.autograd.backward, DataLoader.__iter__

probe = Probe(None)
probe.attach()
probe._until = probe._timed_from = 0  # so that it never stops to ask for orders
probed = torch.autograd.backward, DataLoader.__iter__


def block(functions: tuple) -> float:
    torch.autograd.backward, DataLoader.__iter__ = functions
    probe.clock.marks.clear()
    start = time.perf_counter()
    for _ in loader:
        weight.sum().backward()
        optimizer.step()
    return 1e6 * (time.perf_counter() - start) / STEPS


block(probed)
probe.watch.report()  # which ends the watch
probe.clock = Clock(torch.cuda.current_stream() if device.type == "cuda" else None)
probe._timing, probe._thread = True, threading.get_ident()
added_us = statistics.median(block(probed) - block(own) for _ in range(100))
assert block(probed) and len(probe.clock.marks) >= 3 * STEPS
print(added_us)
