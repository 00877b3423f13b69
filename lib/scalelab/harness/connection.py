"""The one channel: records over TCP, from the script's processes and from other machines to the coordinator."""

import dataclasses
import io
import pickle
import socket
from contextlib import closing, suppress
from enum import Enum
from functools import cache
from typing import Any

from scalelab.harness.messages import Address, Told


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, str):  # of a class of the script's, as the name of a module may be
            return str, (str.__str__(value),)
        if isinstance(value, Enum):  # some releases of Python 3.11 would call getattr
            return type(value), (value.value,)
        return NotImplemented


class _OnlyRecords(pickle.Unpickler):
    """So that a message can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        kind = super().find_class(module, name) if module.startswith(("scalelab.", "builtins")) else None
        if kind is str or dataclasses.is_dataclass(kind) or (isinstance(kind, type) and issubclass(kind, tuple | Enum)):
            return kind
        raise RuntimeError(f"A message holds a {module}.{name}, which is none of scalelab's records.")


class Connection:
    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(None)
        self.socket = connected
        self.incoming = connected.makefile("rb")

    def send(self, message: object) -> None:
        packed = io.BytesIO()
        _Packer(packed).dump(message)
        with suppress(OSError):  # the reader notices that the other end has gone
            self.socket.sendall(packed.getvalue())

    def receive(self) -> Any:
        """None once the other end has gone."""
        with suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            return _OnlyRecords(self.incoming).load()
        return None

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.incoming.close()
        self.socket.close()


def connect(address: Address, first: object) -> Connection:
    connection = Connection(socket.create_connection((address.host, address.port), timeout=60))
    connection.socket.sendall(address.token.encode())
    connection.send((address.launch, first))
    return connection


@cache
def tell(address: Address, note: Told) -> None:
    """Returns once the coordinator has the note, since the process may end right after."""
    with suppress(OSError), closing(connect(address, note)) as connection:
        connection.receive()
