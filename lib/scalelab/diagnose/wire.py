"""JSON objects over TCP, one a line: how the coordinator talks to the script's ranks and to other machines."""

import json
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

Message = dict[str, Any]
SETTINGS = "SCALELAB_DIAGNOSIS"  # the environment variable that tells a script's processes where to report
# Makes a hung script print where it is. Not SIGUSR1 or 2: under Slurm, trainers take those as the cue to requeue.
SHOW_STACK = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else None
BOOT = Path(__file__).parent / "inside" / "boot"
LONGEST_BYTES = 64 * 2**20


def with_boot(python_path: str) -> str:
    """A PYTHONPATH under which Python prepares each new process for the diagnosis."""
    return os.pathsep.join(dict.fromkeys(filter(None, [str(BOOT), *python_path.split(os.pathsep)])))


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(None)
        self._connection, self._lines = connection, connection.makefile("rb")

    def send(self, message: Message) -> None:
        with suppress(OSError):  # the reader notices that the other end has gone
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Message | None:
        """None once the other end has gone, or has sent anything but an object."""
        try:
            message = json.loads(self._lines.readline(LONGEST_BYTES))
        except (OSError, ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._lines.close()
        self._connection.close()


def connect(host: str, port: int, hello: Message) -> Wire:
    (wire := Wire(socket.create_connection((host, port), timeout=60))).send(hello)
    return wire
