"""Ranks meet through a private file, so that launches do not fight over a port that the script has fixed."""

import os
import sys
from itertools import count
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from scalelab.harness.connection import tell
from scalelab.harness.messages import Assignment, Joins, Note
from scalelab.sandbox.inside.patching import wrap


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def install(assignment: Assignment, folder: str) -> None:
    request, address, *_ = assignment
    meetings = count()

    def rendezvous(_: Any, url: str, rank: int = -1, world: int = -1, **__: Any) -> Any:
        query = dict(parse_qsl(urlparse(url).query))
        is_spawned = sys.modules["multiprocessing"].parent_process()  # by the script itself
        if url.startswith("env:") and not is_spawned:
            tell(address, Note.ASKS_FOR_RANK)
        rank = rank if rank >= 0 else int(query.get("rank") or os.environ["RANK"])
        world = world if world >= 0 else int(query.get("world_size") or os.environ["WORLD_SIZE"])
        store = dist.FileStore(f"{folder}/meeting-{next(meetings)}", world)
        if request.rehearsed:
            return iter([(store, rank, world)])
        tell(address, Joins(rank, world))
        started = request.copies or (request.launcher and request.limit)
        if not started and os.getppid() == assignment.parent and not _has_children():
            started = 1
        if started and (world != started or (world > 1 and is_spawned)):  # it would wait, or meet its twin
            tell(address, Note.REFUSED)
            tell(address, Note.OWN_WORLD_SIZE)
            raise RuntimeError(f"scalelab started {started} worker(s), and the script wants a world size of {world}.")
        return iter([(store, rank, world)])

    wrap(dist.distributed_c10d, "rendezvous", rendezvous)
