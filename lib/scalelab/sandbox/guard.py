"""Starts processes that the kernel keeps from the user's files, servers and other processes."""

import errno
import functools
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from scalelab.sandbox import landlock, seccomp
from scalelab.sandbox.files import DEVICES, Files
from scalelab.sandbox.hosts import Host
from scalelab.sandbox.network import Network, Peers
from scalelab.sandbox.seccomp import GO_ON, HELD, Call, Verdict


class Permissions(NamedTuple):
    """What the user lets a command really reach."""

    writable: list[str]
    hosts: list[Host]
    judged: bool = True  # the kernel holds its calls for us. Only the user may do without that
    kept_shared: frozenset[str] = frozenset()  # the user's entries in /dev/shm. It may change any other


class Guard:
    """Of one command. Its `folder` is writable too, and `is_own` tells its processes by their ids."""

    def __init__(self, folder: Path, permissions: Permissions, peers: Peers, is_own: Callable[[int], bool]) -> None:
        self.files = Files([str(folder), *permissions.writable], permissions.kept_shared)
        self._network = Network(folder, permissions.hosts, peers)
        self._is_own = is_own
        self._judged = permissions.judged
        self._stop = threading.Event()

    def start(self, start_processes: Callable[[], object]) -> None:
        """In a thread of their own, since the restrictions cannot be taken off again."""
        with ThreadPoolExecutor(1) as thread:
            if landlock.version():
                thread.submit(landlock.restrict_thread, [*self.files.writable, *DEVICES]).result()
            if self._judged:
                listener = thread.submit(seccomp.hold_calls).result()
                threading.Thread(
                    target=seccomp.judge_calls, args=(listener, self._judge, self._stop), daemon=True
                ).start()
            thread.submit(start_processes).result()

    def _judge(self, call: Call) -> Verdict:
        if HELD[call.name].arguments:
            return self.files.judge(call)
        return self._signal(call) if call.name == "kill" else self._network.judge(call)

    def _signal(self, call: Call) -> Verdict:
        """So that a script's `pkill python` spares the user's real jobs. A group is known by its leader."""
        target = abs(call.integer(0))
        is_harmless = not call.integer(1) or not target or not Path(f"/proc/{target}").exists()
        return GO_ON if is_harmless or self._is_own(target) else Verdict(error=errno.EPERM)

    def close(self) -> None:
        """Once the processes have ended."""
        self._stop.set()
        self.files.remove_shared_memory()


@functools.cache
def missing() -> str:
    """Why the kernel cannot guard a command here, or nothing. A real one is tried."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with closing(Guard(Path(folder), Permissions([], []), {}, bool)) as guard:
                guard.start(lambda: subprocess.run(["/bin/sh", "-c", ": > made"], cwd=folder, capture_output=True))
        except OSError as error:
            return str(error.strerror)
        return "" if Path(folder, "made").exists() else "it needs Linux 5.5, and leave to read a child's memory"
