"""Ends a script's processes. As a program, it waits for its parent to die in any way, and then clears up after it."""

import re
import shutil
import sys
import time
from contextlib import suppress

import psutil

from scalelab.diagnose.wire import SETTINGS
from scalelab.timing.processes import kill


def members(leaders: list[int], sign: str) -> list[psutil.Process]:
    """The leaders' descendants, and the orphans and daemons that have `sign` in their settings."""
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid in leaders or sign in process.environ().get(SETTINGS, ""):
                found |= {process, *process.children(recursive=True)}
    return list(found)


def is_member(pid: int, leaders: list[int], sign: str) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        line = [process, *process.parents()]
        return any(each.pid in leaders for each in line) or sign in process.environ().get(SETTINGS, "")
    return False


def end(leaders: list[int], sign: str) -> None:
    """With SIGKILL, because scripts answer gentler signals by saving a checkpoint or asking to be requeued."""
    trackers = []
    for process in (everyone := members(leaders, sign)):
        with suppress(psutil.Error):
            if re.search("multiprocessing.resource_tracker|torch_shm_manager", " ".join(process.cmdline())):
                trackers.append(process)  # it removes the others' semaphores or shared memory, and ends by itself
            else:
                process.kill()
    _wait(trackers, 4)
    for leader in leaders:
        kill(leader)
    _wait(everyone, 10)


def _wait(processes: list[psutil.Process], limit_s: float) -> None:
    for _ in range(int(limit_s / 0.02)):
        if not (processes := [process for process in processes if _running(process)]):
            return
        time.sleep(0.02)


def _running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    sys.stdin.read()
    end([], sys.argv[1])
    shutil.rmtree(sys.argv[2], ignore_errors=True)
