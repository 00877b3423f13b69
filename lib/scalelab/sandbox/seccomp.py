"""Has the kernel hold chosen system calls of a thread and its children until we have judged them.

This is seccomp's user notification, which needs Linux 5.5 and no privileges. It guards against a program's ordinary
work, and not against one that sets out to escape.
"""

import ctypes
import errno
import os
import platform
import select
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from scalelab.sandbox.hosts import OWN_PATH_LENGTH


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None = None
    arguments: str = ""  # a letter for each, as files.py explains
    only_if: tuple[int, int] | None = None  # an argument's position, and the bits of which it must have one
    unless: tuple[int, int] | None = None  # an argument's position, and the value with which it passes unjudged


WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# A DataLoader's worker hands each tensor over through new shared memory and a connection, which must not wait for us.
# shm_open() has these flags, with which no file that exists can change.
NEW_SHARED_MEMORY = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_CLOEXEC", 0)
HELD = {
    "open": Syscall(2, None, "p", only_if=(1, WRITING)),
    "openat": Syscall(257, 56, "dp", only_if=(2, WRITING), unless=(2, NEW_SHARED_MEMORY)),
    "creat": Syscall(85, None, "p"),
    "truncate": Syscall(76, 45, "p"),
    "unlink": Syscall(87, None, "r"),
    "unlinkat": Syscall(263, 35, "dr"),
    "rmdir": Syscall(84, None, "r"),
    "rename": Syscall(82, None, "rn"),
    "renameat": Syscall(264, 38, "drdn"),
    "renameat2": Syscall(316, 276, "drdn"),
    "mkdir": Syscall(83, None, "c"),
    "mkdirat": Syscall(258, 34, "dc"),
    "mknod": Syscall(133, None, "c"),
    "mknodat": Syscall(259, 33, "dc"),
    "link": Syscall(86, None, "nc"),
    "linkat": Syscall(265, 37, "dndc"),
    "symlink": Syscall(88, None, "-c"),
    "symlinkat": Syscall(266, 36, "-dc"),
    "chmod": Syscall(90, None, "p"),
    "fchmod": Syscall(91, 52, "f"),
    "fchmodat": Syscall(268, 53, "dp"),
    "chown": Syscall(92, None, "p"),
    "fchown": Syscall(93, 55, "f"),
    "lchown": Syscall(94, None, "n"),
    "fchownat": Syscall(260, 54, "dp--a"),
    "utime": Syscall(132, None, "p"),
    "utimes": Syscall(235, None, "p"),
    "futimesat": Syscall(261, None, "dp"),
    "utimensat": Syscall(280, 88, "dp-a"),
    "setxattr": Syscall(188, 5, "p"),
    "lsetxattr": Syscall(189, 6, "n"),
    "fsetxattr": Syscall(190, 7, "f"),
    "removexattr": Syscall(197, 14, "p"),
    "lremovexattr": Syscall(198, 15, "n"),
    "fremovexattr": Syscall(199, 16, "f"),
    "connect": Syscall(42, 203, unless=(2, OWN_PATH_LENGTH + 3)),  # with its family and its last zero
    "sendto": Syscall(44, 206, only_if=(5, 0xFFFFFFFF)),  # with an address
    "listen": Syscall(50, 201),
    "kill": Syscall(62, 129),
}
# Newer ways to do the same. Programs take the older ones when they are told that these do not exist.
ABSENT = {
    "pidfd_send_signal": 424,
    "io_uring_setup": 425,
    "openat2": 437,
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
}
ARCHITECTURES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}  # its audit code, and seccomp's number

# From linux/seccomp.h, linux/filter.h and linux/prctl.h.
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER_AT, ARCHITECTURE_AT, ARGUMENTS_AT = 0, 4, 16
ALLOW, NOTIFY, NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
NO_NEW_PRIVILEGES, SET_FILTER = 38, 1
KEEP_SPECULATION, NEW_LISTENER, NOT_INTERRUPTED = 4, 8, 32
RECEIVE, SEND, SET_FLAGS, WAKE_ON_THE_SAME_CORE = 0xC0502100, 0xC0182101, 0x40082104, 1
NOTIFICATION, RESPONSE, INSTRUCTION = struct.Struct("QIIiIQ6q"), struct.Struct("QqiI"), struct.Struct("HBBI")
LONGEST_PATH, POLL_MS = 4096, 50


class Call(NamedTuple):
    name: str
    thread: int
    arguments: list[int]

    def read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def text(self, address: int) -> str:
        return os.fsdecode(self.read(address, LONGEST_PATH).partition(b"\0")[0]) if address else ""

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value


class Verdict(NamedTuple):
    value: int = 0
    error: int = 0
    goes_on: bool = False


GO_ON, DENIED = Verdict(goes_on=True), Verdict(error=errno.EACCES)


def _held_here() -> dict[int, str]:
    return {number: name for name, call in HELD.items() if (number := getattr(call, platform.machine()))}


def _program(architecture: int) -> list[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how many instructions to skip if it holds and if not, and its operand."""
    program = [
        (LOAD, 0, 0, ARCHITECTURE_AT),
        (IF_EQUAL, 1, 0, architecture),
        (RETURN, 0, 0, NO_SUCH_CALL),
        (LOAD, 0, 0, NUMBER_AT),
    ]
    for number in ABSENT.values():
        program += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, NO_SUCH_CALL)]
    for number, name in _held_here().items():
        action = [(RETURN, 0, 0, NOTIFY)]
        if condition := HELD[name].only_if:
            position, bits = condition
            test = [(LOAD, 0, 0, ARGUMENTS_AT + 8 * position), (IF_ANY_BIT, 0, 1, bits)]
            action = [*test, *action, (RETURN, 0, 0, ALLOW)]
        if exception := HELD[name].unless:
            position, value = exception
            action = [
                (LOAD, 0, 0, ARGUMENTS_AT + 8 * position),
                (IF_EQUAL, 0, 1, value),
                (RETURN, 0, 0, ALLOW),
                *action,
            ]
        program += [(IF_EQUAL, 0, len(action), number), *action]
    return [*program, (RETURN, 0, 0, ALLOW)]


def hold_calls() -> int:
    """Of this thread and of all that it starts, for good. Returns the descriptor on which they arrive."""
    if platform.system() != "Linux" or platform.machine() not in ARCHITECTURES:
        raise OSError(errno.ENOSYS, "that needs Linux on x86-64 or Arm")
    architecture, seccomp = ARCHITECTURES[platform.machine()]
    program = _program(architecture)
    code = ctypes.create_string_buffer(b"".join(INSTRUCTION.pack(*each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_ulong, (NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    for newer in (NOT_INTERRUPTED, 0):  # from Linux 5.19
        listener = libc.syscall(seccomp, SET_FILTER, NEW_LISTENER | KEEP_SPECULATION | newer, header)
        if listener >= 0:
            return int(listener)
    raise OSError(ctypes.get_errno(), f"seccomp says “{os.strerror(ctypes.get_errno())}”")


def judge_calls(listener: int, judge: Callable[[Call], Verdict], stop: threading.Event) -> None:
    """Until `stop`. From then on, and if this process dies, every held call fails."""
    from fcntl import ioctl

    names = _held_here()
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    with suppress(OSError):  # from Linux 6.6
        ioctl(listener, SET_FLAGS, WAKE_ON_THE_SAME_CORE)
    with open(listener, "rb", 0), suppress(OSError):  # before Linux 5.5, no call can be let go on
        while not stop.is_set():
            events = dict(poll.poll(POLL_MS)).get(listener, 0)
            if events & select.POLLHUP:
                return
            if not events:
                continue
            with suppress(FileNotFoundError, InterruptedError):  # the caller has gone
                request, thread, _, number, _, _, *arguments = NOTIFICATION.unpack(
                    ioctl(listener, RECEIVE, bytes(NOTIFICATION.size))
                )
                verdict = DENIED
                with suppress(OSError, ValueError, OverflowError):  # its arguments cannot be read
                    verdict = judge(Call(names[number], thread, arguments))
                ioctl(listener, SEND, RESPONSE.pack(request, verdict.value, -verdict.error, verdict.goes_on))
