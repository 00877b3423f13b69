"""Reads an NCCL log of any size, a chunk at a time. Lines may have any prefix, and be cut or run into each other."""

import re
from collections.abc import Iterator

from scalelab.explain.record import Evidence, Quotes, printable
from scalelab.results.nccl import TRANSPORTS

# By topic: a piece of plain text that is quick to look for, and the pattern. Only the first such line is kept.
SIGNS = {
    name: (" via NET/" if name.startswith("NET/") else " via ", pattern) for name, pattern in TRANSPORTS.items()
} | {
    "gpudirect": ("GDRDMA", r"/GDRDMA"),
    "gpudirect-possible": ("RDMA Enabled", r"GPU Direct RDMA Enabled"),
    "gpudirect-off": ("RDMA Disabled", r"GPU Direct RDMA Disabled for HCA"),
    "nvls": ("NVLS tree", r"Connected NVLS tree"),
    "shm-full": ("No space left", r"(?:posix_fallocate|/dev/shm)[^\n]{0,200}No space left"),
    "shm-not-extended": ("failed to extend", r"failed to extend /dev/shm\S{0,80} to \d+ bytes(?!\W*error|\s*:)"),
    "shm-error": ("creating shared memory", r"Error while creating shared memory segment"),
    "duplicate-gpu": ("Duplicate GPU", r"Duplicate GPU detected"),
    "same-gpu": ("using the same GPU", r"Multiple [Rr]anks (?:detected|are) using the same GPU"),
    "no-verbs": ("libibverbs", r"Failed to open libibverbs"),
    "no-ib": ("No device found", r"NET/IB ?: No device found"),
    "ib-asked": ("NCCL_IB_", r"NCCL_IB_(?:HCA set|DISABLE set by environment to 0)"),
    "socket-network": ("Using network", r"Using network Socket"),
    "timeout": ("Watchdog caught", r"Watchdog caught collective operation timeout"),
    "warning": ("NCCL WARN", r"NCCL WARN (?!Failed to open libibverbs|NET/OFI|NET/IB : No device)"),
    "any": ("NCCL ", r"NCCL (?:INFO|WARN|version \d)"),
}
FAILURES = {"shm-full", "shm-not-extended", "shm-error", "duplicate-gpu", "same-gpu", "warning", "timeout"}
SETTING = re.compile(
    r"NCCL_(?:(?:P2P|SHM|IB)_DISABLE(?= set by environment to 1)|(?:P2P|NET_GDR)_LEVEL(?= set by environment to [L0])"
    r"|NET(?= set by environment to Socket)|HOSTID(?= set))"
)
VERSION = re.compile(r"NCCL version (\d+\.\d+\.\d+)(?=[+\s,-]|$)")
SIZE = re.compile(r"anks[ =](?<=n[rR]anks.)(\d{1,7})(?= cudaDev| total|\]| nNodes (\d{1,7}) localRanks)")
INIT = re.compile(
    r" rank (\d{1,7}) nranks (\d{1,7}) cudaDev \d+(?: nvmlDev (\d+))?(?: busId (\w+))?(?: commId (\w+))? - Init"
)
ADDRESS = re.compile(r"Bootstrap ?: Using (?:\[0\])?[\w.@-]{1,40}:([\w.:]{3,45})[<%]")
SOCKET = re.compile(r" \[(send|receive)\] via NET/Socket")
PAIR = re.compile(r"\d+(?:\[\w+\])? -> \d+(?:\[\w+\])?$")
PROCESS = re.compile(r"(?<![\w.-])([\w.-]+):(\d+):\d+ \[(\d+)\] $")
TIMEOUT = re.compile(
    r"(?:\[rank(\d{1,7})\][^\n]{0,200}?)?(?:Rank (\d{1,7})\]\s+)?Watchdog caught collective operation timeout:?\s*"
    r"(?:WorkNCCL\((?:SeqNum=(\d{1,18}),?\s*)?(?:OpType=(\w{1,40}))?(?:,\s*NumelIn=(\d{1,18}))?(?:[^(]{0,200}\(ms\)=(\d{1,12}))?)?"
)
MOST_MATCHES = 60_000  # of each pattern that is looked at line by line; enough for thousands of ranks


def _start(text: str, at: int) -> tuple[int, int]:
    """Where the line at `at` starts, or 400 characters back, and where NCCL's own message in it does."""
    start = max(text.rfind("\n", max(0, at - 400), at) + 1, at - 400, 0)
    return start, max(text.rfind("NCCL ", start, at + 5), start)


def _process(text: str, at: int) -> list[str]:
    """The host, process and device that wrote the message at `at`. They are empty if the prefix was removed."""
    start, own = _start(text, at)
    found = PROCESS.search(text[max(start, own - 120) : own])
    return list(found.groups()) if found else ["", "", ""]


class NcclLog:
    def __init__(self) -> None:
        self.quotes: Quotes = {}
        self.versions: dict[str, None] = {}
        self.sizes: set[tuple[str, str]] = set()
        self.inits: set[tuple[str, ...]] = set()
        self.addresses: list[list[str]] = []
        self.sockets: set[tuple[str, ...]] = set()
        self.timeouts: dict[str, list[str]] = {}  # each rank's first: its number, kind, size and limit
        self._left = dict.fromkeys((INIT, ADDRESS, SOCKET, SETTING, TIMEOUT), MOST_MATCHES)

    def _quote(self, topic: str, line: int, text: str, at: int) -> None:
        if topic not in self.quotes:
            message = text[at if topic == "timeout" else _start(text, at)[1] : at + 400].partition("\n")[0]
            self.quotes[topic] = line + text.count("\n", 0, at), printable(message)

    def _matches(self, pattern: re.Pattern[str], plain: str, text: str) -> Iterator[re.Match[str]]:
        for found in pattern.finditer(text) if self._left[pattern] > 0 and plain in text else []:
            yield found
            self._left[pattern] -= 1
            if not self._left[pattern]:
                return

    def feed(self, line: int, text: str) -> None:
        if not any(sign in text for sign in ("NCCL", "nccl", " via ", "Watchdog")):
            return
        for topic, (plain, pattern) in SIGNS.items():
            if topic not in self.quotes and plain in text and (sign := re.search(pattern, text)):
                self._quote(topic, line, text, sign.start())
        if "NCCL version" in text:
            self.versions |= dict.fromkeys(VERSION.findall(text))
        self.sizes.update(SIZE.findall(text))
        for found in self._matches(SETTING, " set by environment", text):
            self._quote(found[0], line, text, text.rfind("NCCL_", 0, found.end()))
        for found in self._matches(INIT, " - Init", text):
            rank, size, nvml, bus, communicator = found.groups("")
            self.inits.add((*_process(text, found.start())[:2], rank, size, bus or nvml, communicator))
            self._quote("init", line, text, found.start())
        for found in self._matches(ADDRESS, "Bootstrap", text):
            self.addresses.append([_process(text, found.start())[0], found[1]])
            self._quote("address", line, text, found.start())
        for found in self._matches(TIMEOUT, "Watchdog caught", text):
            self.timeouts.setdefault(found[1] or found[2] or "", list(found.groups("")[2:]))
        for found in self._matches(SOCKET, "via NET/Socket", text):
            if pair := PAIR.search(text[max(0, found.start() - 50) : found.start()]):
                self.sockets.add((*_process(text, found.start()), pair[0], found[1]))

    def result(self) -> list[Evidence]:
        used = sorted(TRANSPORTS.keys() & self.quotes.keys())
        if not used and not self.quotes.keys() & {"any", "no-ib", *FAILURES}:
            return []
        facts = {
            "version": next(iter(self.versions), None),
            "ranks": max((int(size) for size, _ in self.sizes), default=None),  # of the largest communicator
            "transports": used,
            "nodes": max((int(nodes) for _, nodes in self.sizes if nodes), default=None),  # as NCCL believes
            "nvls": True if "nvls" in self.quotes else None,
            "gpudirect": "gpudirect" in self.quotes if {"NET/IB", "NET/plugin"} & set(used) else None,
        }
        details = {
            "versions": list(self.versions),
            "inits": sorted(self.inits),
            "addresses": self.addresses,
            "sockets": sorted(self.sockets),
            "timeouts": [[rank, *work] for rank, work in self.timeouts.items()],
        }
        return [Evidence(kind="nccl-log", facts=facts, quotes=self.quotes, details=details)]
