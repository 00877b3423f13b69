"""The one launcher: starts a process with all that it may start in turn, and ends them together."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

READ_BYTES = 2**20
TAIL_CHARACTERS = 4000
TAIL_LINES = 40
MOST_STACKS = 8
INNER_FRAMES = 20
OUTER_FRAMES = 4
# What faulthandler prints for a thread, and after a fatal signal.
STACK = re.compile(r"((?:Stack|Thread 0x|Current thread 0x).*\(most recent call first\):)\r?\n((?:  .*\n)*)")
MODULE_LIST = re.compile(r"^Extension modules: .*", re.MULTILINE)
LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK} if LOOPBACK else {}
NCCL_LOG = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,BOOTSTRAP,ENV,P2P,SHM,NET"}
NO_MEMORY = re.compile(
    "out of memory|OutOfMemory|can't allocate memory|not enough memory|_ALLOC_FAILED|bad_alloc|MemoryError|of signal 9",
    re.IGNORECASE,
)


def own_imports() -> dict[str, str]:
    """Lets a new Python import what this one can."""
    return {"PYTHONPATH": os.pathsep.join(path or str(Path.cwd()) for path in sys.path)}


def start(command: list[str], environment: Mapping[str, str], log: Path, **pipes: Any) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that one signal reaches its loader workers too. What is not piped goes to `log`."""
    with log.open("wb") as file:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | pipes
        return subprocess.Popen(command, env=environment, start_new_session=True, **streams)


def kill(pid: int) -> None:
    """End a process that `start` started, and its descendants."""
    with suppress(OSError, psutil.Error):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            leader = psutil.Process(pid)
            for member in [*leader.children(recursive=True), leader]:
                member.kill()


def how_it_ended(status: int) -> str:
    return f"of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"


def _shortened(frames: list[str]) -> list[str]:
    if len(frames) <= INNER_FRAMES + OUTER_FRAMES:
        return frames
    return [*frames[:INNER_FRAMES], "  ...", *frames[-OUTER_FRAMES:]]


def tail(log: Path) -> str:
    """A process's last words, then any stacks that it dumped. Each has its own room, or deep stacks would take all."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - READ_BYTES))
        text = file.read(READ_BYTES).decode(errors="replace")
    lines = MODULE_LIST.sub("", STACK.sub("", text)).strip()[-TAIL_CHARACTERS:].splitlines()[-TAIL_LINES:]
    headings = {frames: heading for heading, frames in STACK.findall(text)}  # idle workers share one
    for frames, heading in list(headings.items())[-MOST_STACKS:]:
        lines += [heading, *_shortened(frames.splitlines())]
    return "\n".join(lines)
