"""The closed network as Python sees it. The kernel knows only addresses, so a host's name is judged here."""

import errno
import os
import socket
from pathlib import Path
from typing import Any

from scalelab.sandbox import hosts
from scalelab.sandbox.hosts import OWN_PATH_LENGTH, REFUSED, RESOLVED, Host
from scalelab.sandbox.inside.patching import after_import, wrap


def install(folder: str, opened: list[Host], judged: bool) -> None:
    """Unless the kernel has its connections `judged`, Python's own are judged here too."""
    own_names = {"", "localhost", socket.gethostname().lower(), os.environ.get("MASTER_ADDR", "").lower()}

    def check(host: Host) -> None:
        if not hosts.is_opened(Path(folder), opened, host):
            hosts.record(Path(folder, REFUSED), host)
            raise PermissionError(errno.EPERM, f"scalelab keeps the network closed, and so {host}")

    def look_up(original: Any, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(host or "").lower()
        if name in own_names or hosts.is_address(name):
            return original(host, port, *args, **kwargs)
        number = int(port) if os.fsdecode(port if isinstance(port, bytes) else str(port)).isdigit() else None
        check(Host(name, number or None))
        found = original(host, port, *args, **kwargs)
        for *_, address in found:
            hosts.record(Path(folder, RESOLVED), Host(*address[:2]))
        return found

    def connect(original: Any, connection: Any, *args: Any) -> Any:
        address = args[-1]
        if isinstance(address, tuple):
            check(Host(*address[:2]))
        elif os.fsdecode(address)[:1] != "\0" and not os.path.realpath(address).startswith(os.path.realpath(folder)):
            check(Host(os.path.realpath(address)))
        return original(connection, *args)

    def own_client(original: Any, address: Any) -> Any:
        is_own = isinstance(address, str) and address.startswith(f"{folder}/tmp/pymp-")
        return original(address.rjust(OWN_PATH_LENGTH, "/") if is_own else address)

    after_import("multiprocessing.connection", lambda module: wrap(module, "SocketClient", own_client))
    wrap(socket, "getaddrinfo", look_up)
    for method in () if judged else ("connect", "connect_ex", "sendto"):
        wrap(socket.socket, method, connect)
