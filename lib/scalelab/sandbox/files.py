"""Judges the system calls that change files. Unlike Landlock, it tells old files from new ones in /dev/shm."""

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

from scalelab.sandbox.seccomp import DENIED, GO_ON, HELD, Call, Verdict

SHARED_MEMORY = "/dev/shm/"
DEVICES = ["/dev", "/proc"]
# These mean other files to us than to the caller.
OWN = {"/proc/self/": "", "/proc/thread-self/": "", "/dev/fd/": "fd/", "/dev/stdout": "fd/1", "/dev/stderr": "fd/2"}
MOST_KEPT = 1000
WORKING_FOLDER, NO_FOLLOW = -100, 0x100
# A system call's arguments are "p", a path; "n", one whose last link is not followed; "c" and "r", the same if it is
# created or removed; "d", the folder that the next path starts from; "f", an open file; and "a", the AT_ flags.
PATHS = "pncr"


def beneath(path: str, folders: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def real_path(call: Call, name: str, folder: int = WORKING_FOLDER, follow: bool = True) -> str:
    for prefix, meant in OWN.items():
        if name.startswith(prefix):
            name = f"/proc/{call.thread}/{meant}{name.removeprefix(prefix)}"
    start = "cwd" if folder == WORKING_FOLDER else f"fd/{folder}"
    path = os.path.join(f"/proc/{call.thread}/{start}", name).rstrip("/")
    if follow or not name:
        return os.path.realpath(path)
    parent, last = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def shared_memory() -> frozenset[str]:
    return frozenset(os.listdir(SHARED_MEMORY) if os.path.isdir(SHARED_MEMORY) else [])


class Files:
    def __init__(self, writable: list[str], kept_shared: frozenset[str]) -> None:
        self.writable = [os.path.realpath(path) for path in writable]
        self.denied: deque[str] = deque(maxlen=MOST_KEPT)
        self._kept_shared = kept_shared
        self._shared_made: set[str] = set()

    def judge(self, call: Call) -> Verdict:
        letters = HELD[call.name].arguments
        follows = "a" not in letters or not call.arguments[letters.index("a")] & NO_FOLLOW
        folder = WORKING_FOLDER
        for position, letter in enumerate(letters):
            if letter in "df":
                folder = call.integer(position)
            if letter not in f"f{PATHS}":
                continue
            name = "" if letter == "f" else call.text(call.arguments[position])
            if not name and letter in "ncr":  # CUDA removes "", and expects to hear that there is no such file
                return GO_ON
            path = real_path(call, name, folder, follows and letter == "p")
            if self._may_change(path, letter):
                continue
            exists = os.path.lexists(path)
            if {"c": exists, "r": not exists}.get(letter) or not os.path.isdir(os.path.dirname(path)):
                return GO_ON  # it fails anyway, and with the error that programs expect
            self.denied.append(path)
            return DENIED
        return GO_ON

    def _may_change(self, path: str, letter: str) -> bool:
        if beneath(path, self.writable) or path.endswith(" (deleted)"):
            return True
        if not path.startswith(SHARED_MEMORY):
            return beneath(path, DEVICES)
        entry, _, rest = path.removeprefix(SHARED_MEMORY).partition("/")
        if entry in self._kept_shared:
            return False
        if letter == "r" and not rest:
            self._shared_made.discard(entry)
        elif not os.path.lexists(SHARED_MEMORY + entry):
            self._shared_made.add(entry)
        return True

    def remove_shared_memory(self) -> None:
        """What the command has left there."""
        for entry in self._shared_made:
            shutil.rmtree(SHARED_MEMORY + entry, ignore_errors=True)
            with suppress(OSError):
                Path(SHARED_MEMORY, entry).unlink()
