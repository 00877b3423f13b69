"""Ends a command's processes. As a program, it waits for its parent to die in any way, and then clears up after it."""

import re
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from scalelab.sandbox.inside.settings import VARIABLE
from scalelab.timing.processes import kill

POLL_S = 0.02


def _belongs(process: psutil.Process, leaders: list[int], settings: Path) -> bool:
    """An orphan or a daemon is known by its settings, which are that file or lie in that folder."""
    with suppress(psutil.Error, OSError):
        return process.pid in leaders or Path(process.environ().get(VARIABLE, "")).is_relative_to(settings)
    return False


def members(leaders: list[int], settings: Path) -> set[psutil.Process]:
    everyone: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in everyone and _belongs(process, leaders, settings):
                everyone |= {process, *process.children(recursive=True)}
    return everyone


def is_member(pid: int, leaders: list[int], settings: Path) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return any(_belongs(each, leaders, settings) for each in [process, *process.parents()])
    return False


def end(leaders: list[int], settings: Path) -> None:
    """With SIGKILL, because scripts answer gentler signals by saving a checkpoint or asking to be requeued."""
    everyone = members(leaders, settings)
    for process in everyone:
        with suppress(psutil.Error):  # these two remove the others' shared memory, and end by themselves
            if not re.search("multiprocessing.resource_tracker|torch_shm_manager", str(process.cmdline())):
                process.kill()
    _wait(everyone, 4)
    for leader in leaders:
        kill(leader)
    _wait(everyone, 10)


def _wait(processes: set[psutil.Process], limit_s: float) -> None:
    until = time.monotonic() + limit_s
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < until:
                time.sleep(POLL_S)


if __name__ == "__main__":
    sys.stdin.read()
    end([], Path(sys.argv[1]))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
