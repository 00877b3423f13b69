"""Trains in one of the ways that make a script hard to start, to run twice at once, or to watch."""

import fcntl
import itertools
import os
import signal
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


class ConfigurationError(Exception):
    pass


def hold_the_card(error):
    """Only one launch at a time can."""
    if dist.get_rank() == 0:
        try:
            fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise error from None


def end_ahead_of_gloo():
    """As on a busy machine, Gloo's threads get no core while the script has work."""
    core = min(os.sched_getaffinity(0))
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, [core])
        if thread.id != os.getpid():
            os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
    for _ in range(3):
        dist.all_reduce(torch.ones(1000))
    sys.exit()


def main(how):
    if how == "ends":  # beside other work, threads as starved as these need longer than real ones
        sys.modules["scalelab.harness.inside.probe"].PAUSE_AT_EXIT_S *= 40
    if how == "slurm":
        rank, world = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
        dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=world)
    elif how == "fixed-world":
        dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
    elif "RANK" in os.environ:
        assert how != "no-rank"
        dist.init_process_group("gloo")
    if how == "refuses":
        assert dist.get_world_size() > 1, f"one is too few for {sys.argv} and {os.environ['MY_TOKEN']}"
    if how == "misconfigured" and dist.get_world_size() == 1:
        raise ConfigurationError("you asked for two cards")
    if how == "one-card" and os.environ["LOCAL_RANK"] != "0":
        raise RuntimeError("words that no one has seen before")
    if how == "p2p-hangs-at-start" and os.environ["NCCL_P2P_DISABLE"] == "0":
        print("hanging", file=sys.stderr)
        signal.pause()
    if how == "exclusive":
        hold_the_card(RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"))
    layer, data, joined = torch.nn.Linear(8, 1), torch.randn(40_000, 8), dist.is_initialized()
    model = torch.nn.parallel.DistributedDataParallel(layer) if joined else layer
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    workers = {"num_workers": 1, "multiprocessing_context": how} if how in ("spawn", "forkserver") else {}
    loader = DataLoader(data, 4, sampler=DistributedSampler(data) if joined else None, **workers)
    for step, x in enumerate(x for _ in itertools.count() for x in loader):
        model(x).square().mean().backward()
        if step == 0 and how == "adam":
            hold_the_card(RuntimeError("an error that does not speak of memory"))
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 and how == "ends":
            end_ahead_of_gloo()
        if step == 3 and how == "exports":
            torch.jit.trace(layer, x).save("traced.pt")
            torch.export.save(torch.export.export(layer, (x,)), "exported.pt2")
        if step == 3 and how == "full-disk":
            Path("/dev/full").write_bytes(b"weights")


if __name__ == "__main__":
    main(sys.argv[1])
