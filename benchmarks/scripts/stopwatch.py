"""stopwatch.py SKIPPED TIMED SCRIPT ARGS: runs a script, and prints its start-up, its step and its peak GPU memory.

It only counts updates, or backward passes where there is no optimizer, and reads the clock twice.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

began = time.perf_counter()
import torch  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

skipped, timed = map(int, sys.argv[1:3])
del sys.argv[:3]
steps, clock, optimizers = 0, {}, set()


def step(*_):
    global steps
    steps += 1
    if steps in (1, skipped, skipped + timed):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        clock[steps] = time.perf_counter()
    if steps == skipped + timed:
        seen = {"startup_s": clock[1] - began, "step_s": (clock[steps] - clock[skipped]) / timed}
        print(f"\nSTOPWATCH {json.dumps(seen | {'peak_bytes': torch.cuda.max_memory_allocated()})}", flush=True)
        os._exit(0)


def backward(*args, own=torch.autograd.backward, **kwargs):
    own(*args, **kwargs)
    if not optimizers:
        step()


def new_optimizer(optimizer, *args, own=torch.optim.Optimizer.__init__, **kwargs):
    optimizers.add(type(optimizer))
    own(optimizer, *args, **kwargs)


register_optimizer_step_post_hook(step)
torch.autograd.backward, torch.optim.Optimizer.__init__ = backward, new_optimizer
sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
