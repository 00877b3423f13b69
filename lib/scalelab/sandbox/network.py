"""Judges connections. A command reaches its own processes, the name service and the hosts that the user has opened."""

import errno
import ipaddress
import os
import socket
import sys
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice, takewhile
from pathlib import Path

import psutil

from scalelab.sandbox import hosts
from scalelab.sandbox.files import beneath, real_path
from scalelab.sandbox.hosts import REFUSED, Host
from scalelab.sandbox.seccomp import GO_ON, Call, Verdict

DNS_PORT, LOOK_UP_PORTS, LISTENING = 53, (0, 1, 9, 80), "0A"
# Looking up names and users, the system's log, and the GPU driver's daemons.
SYSTEM_SOCKETS = (
    "*/run/nscd/*",
    "*/run/nslcd/*",
    "*/run/avahi-daemon/*",
    "/var/lib/sss/*",
    "/dev/log",
    "*/nvidia-*",
    "/run/systemd/resolve/*",
    "/run/systemd/userdb/*",
    "/run/systemd/journal/*",
)
Peers = dict[str, list[int]]  # the addresses of the job's machines, each with the ports of its other servers


def listeners() -> list[tuple[int, str]]:
    """This machine's TCP servers, each with its port and its socket's name."""
    found = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError), Path("/proc/net", table).open() as lines:
            rows = takewhile(lambda row: row[3] == LISTENING, map(str.split, islice(lines, 1, None)))  # they come first
            found += [(int(row[1].rpartition(":")[2], 16), f"socket:[{row[9]}]") for row in rows]
    return found


def as_peer() -> Peers:
    ports = [port for port, _ in listeners()]
    addresses = [each.address for interface in psutil.net_if_addrs().values() for each in interface]
    return {address.partition("%")[0]: ports for address in addresses if hosts.is_address(address)}


def _is_local(address: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return True
    return False


def addresses_of(host: Host) -> list[Host]:
    with suppress(OSError, UnicodeError):
        if not set(host.name) & set("*/"):
            return [Host(str(found[4][0]), host.port) for found in socket.getaddrinfo(host.name, None)]
    return []


class Network:
    def __init__(self, folder: Path, opened: list[Host], peers: Peers) -> None:
        self.folder, self.opened, self.peers = folder, opened, peers
        self._own_sockets: set[str] = set()
        self._own_folders = [os.path.realpath(folder)]

    def judge(self, call: Call) -> Verdict:
        if call.name == "listen":
            self._own_sockets.add(os.readlink(f"/proc/{call.thread}/fd/{call.integer(0)}"))
            return GO_ON
        position = 1 if call.name == "connect" else 4
        raw = call.read(call.arguments[position], min(call.integer(position + 1), 128))
        family = int.from_bytes(raw[:2], sys.byteorder)
        verdict = GO_ON
        if family == socket.AF_UNIX:
            verdict = self._unix(call, os.fsdecode(raw[2:].partition(b"\0")[0]))
        elif family in (socket.AF_INET, socket.AF_INET6):
            address = ipaddress.ip_address(raw[4:8] if family == socket.AF_INET else raw[8:24])
            verdict = self._internet(
                call, Host(str(getattr(address, "ipv4_mapped", None) or address), int.from_bytes(raw[2:4]))
            )
        if call.name == "sendto" and not verdict.goes_on:  # a sender of datagrams expects no error, and no answer
            return Verdict(value=call.arguments[2])
        return verdict

    def _unix(self, call: Call, name: str) -> Verdict:
        """CUDA and NCCL meet on sockets without a path, where no server of data listens."""
        path = real_path(call, name)
        if not name or beneath(path, self._own_folders) or not os.path.exists(path):
            return GO_ON
        is_systems = any(fnmatch(path, pattern) for pattern in SYSTEM_SOCKETS)
        return GO_ON if is_systems else self._if_opened(Host(path))

    def _internet(self, call: Call, host: Host) -> Verdict:
        machine = "127.0.0.1" if host.name.startswith("127.") else host.name
        if host.port == DNS_PORT or host.port not in self.peers.get(machine, [host.port]):
            return GO_ON
        if os.getxattr(f"/proc/{call.thread}/fd/{call.integer(0)}", "system.sockprotoname").startswith(b"UDP"):
            return self._datagrams(call, host)
        if _is_local(host.name):
            servers = {name for port, name in listeners() if port == host.port}
            if not servers:  # as when a rank comes before the one that it is to meet
                return GO_ON if self._is_opened(host) else Verdict(error=errno.ECONNREFUSED)
            if servers & self._own_sockets:
                return GO_ON
        return self._if_opened(host)

    def _datagrams(self, call: Call, host: Host) -> Verdict:
        """Connecting sends nothing. That is how programs find their own address, and how glibc sorts a name's."""
        is_look_up = call.name == "connect" and host.port in LOOK_UP_PORTS
        return GO_ON if is_look_up or self._is_opened(host) else Verdict(error=errno.ENETUNREACH)

    def _is_opened(self, host: Host) -> bool:
        if hosts.is_opened(self.folder, self.opened, host):
            return True
        return any(address.covers(host) for each in self.opened for address in addresses_of(each))

    def _if_opened(self, host: Host) -> Verdict:
        if self._is_opened(host):
            return GO_ON
        hosts.record(self.folder / REFUSED, host)
        return Verdict(error=errno.EPERM)
