"""The hosts that the user has opened. It needs only the standard library, since the command's Pythons import it."""

import ipaddress
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

RESOLVED, REFUSED = "resolved.txt", "refused.txt"  # in the layer's folder, with a line for each
# The kernel's filter sees only an address's length. Python pads the paths of the command's own sockets to this one.
OWN_PATH_LENGTH = 103


class Host(NamedTuple):
    name: str  # a name or an address, in which * is any text; or a Unix socket's path
    port: int | None = None  # None is any

    def __str__(self) -> str:
        if self.port is None:
            return self.name
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"

    def covers(self, other: "Host") -> bool:
        return fnmatch(other.name, self.name) and self.port in (None, other.port)


def is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def parse(text: str) -> Host:
    """HOST, HOST:PORT, a URL or a socket's path. Raises ValueError for anything else."""
    if text.startswith(("/", "./")):
        return Host(os.path.realpath(text))
    if is_address(text):
        return Host(text)
    url = urlsplit(text if "://" in text else f"//{text}")
    if not url.hostname or set(url.hostname) & set(" ,"):
        raise ValueError("it is no host")
    return Host(url.hostname, url.port)


def is_opened(folder: Path, opened: list[Host], host: Host) -> bool:
    """A name can lead to another address each time, so those that the command's Pythons were given count too."""
    return any(each.covers(host) for each in [*opened, *map(parse, recorded(folder / RESOLVED))])


def record(file: Path, host: Host) -> None:
    if str(host) not in recorded(file):
        with file.open("a") as lines:
            print(host, file=lines)


def recorded(file: Path) -> list[str]:
    return file.read_text().splitlines() if file.exists() else []
