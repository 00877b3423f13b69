"""Reads an NCCL log of any size, a chunk at a time. Lines may have any prefix, and be cut or run into each other."""

import re
from collections import defaultdict
from itertools import islice
from typing import Any

from scalelab.explain.record import Evidence, Parts, Quotes, quoted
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
VERSION = r"NCCL version (\d+\.\d+\.\d+)(?=[+\s,-]|$)"
SIZE = r"anks[ =](?<=n[rR]anks.)(\d{1,7})(?= cudaDev| total|\]| nNodes (\d{1,7}) localRanks)"
SETTING = (
    r"NCCL_(?:(?:P2P|SHM|IB)_DISABLE(?= set by environment to 1)|(?:P2P|NET_GDR)_LEVEL(?= set by environment to [L0])"
    r"|NET(?= set by environment to Socket)|HOSTID(?= set))"
)
# Likewise, the lines of which many are kept.
ROWS = {
    "init": (
        " - Init",
        r" rank (\d{1,7}) nranks (\d{1,7}) cudaDev \d+(?: nvmlDev (\d+))?(?: busId (\w+))?(?: commId (\w+))? - Init",
    ),
    "address": ("Bootstrap", r"Bootstrap ?: Using (?:\[0\])?[\w.@-]{1,40}:([\w.:]{3,45})[<%]"),
    "NET/Socket": ("via NET/Socket", r" \[(send|receive)\] via NET/Socket"),
    "timeout": (
        "Watchdog caught",
        r"(?:\[rank(\d{1,7})\][^\n]{0,200}?)?(?:Rank (\d{1,7})\]\s+)?Watchdog caught collective operation timeout:?\s*"
        r"(?:WorkNCCL\((?:SeqNum=(\d{1,18}),?\s*)?(?:OpType=(\w{1,40}))?(?:,\s*NumelIn=(\d{1,18}))?"
        r"(?:[^(]{0,200}\(ms\)=(\d{1,12}))?)?",
    ),
}
# What stands before those: the host, process and device that wrote the line, and a connection's two ends.
BEFORE = re.compile(
    r"(?:.*(?<![\w.-])([\w.-]++):(\d+):\d+ \[(\d+)\] (?=NCCL (?!.*NCCL )))?"
    r"(?:.*?(\d+(?:\[\w+\])? -> \d+(?:\[\w+\])?)$)?"
)
MOST_ROWS = 60_000  # of each kind; enough for thousands of ranks


def _before(text: str, at: int) -> str:
    return text[max(0, at - 200) : at].rpartition("\n")[2]


class NcclLog:
    def __init__(self) -> None:
        self.quotes: Quotes = {}
        self.versions: dict[str, None] = {}
        self.sizes: set[tuple[str, str]] = set()
        self.rows: dict[str, list[Any]] = defaultdict(list)

    def _quote(self, topic: str, line: int, text: str, at: int) -> None:
        """From where NCCL's own message starts."""
        if topic not in self.quotes:
            own = "" if topic == "timeout" else re.sub(r"^.*(?=NCCL )", "", _before(text, at + 5))[:-5]
            message = own + text[at : at + 400].partition("\n")[0]
            self.quotes[topic] = quoted(line + text.count("\n", 0, at), message)

    def feed(self, line: int, text: str) -> None:
        if not any(sign in text for sign in ("NCCL", "nccl", " via ", "Watchdog")):
            return
        for topic, (plain, pattern) in SIGNS.items():
            if topic not in self.quotes and plain in text and (sign := re.search(pattern, text)):
                self._quote(topic, line, text, sign.start())
        self.versions |= dict.fromkeys(re.findall(VERSION, text))
        self.sizes.update(re.findall(SIZE, text))
        for found in re.finditer(SETTING, text) if " set by environment" in text else []:
            self._quote(found[0], line, text, found.start())
        for topic, (plain, pattern) in ROWS.items():
            rows = self.rows[topic]
            for found in islice(re.finditer(pattern, text) if plain in text else [], MOST_ROWS - len(rows)):
                before: Any = BEFORE.match(_before(text, found.start()))
                rows.append(before.groups("") + found.groups(""))
                self._quote(topic, line, text, found.start())

    def result(self) -> Parts:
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
        inits = {
            (host, process, rank, size, bus or nvml, communicator)
            for host, process, _, _, rank, size, nvml, bus, communicator in self.rows["init"]
        }
        timeouts = {row[4] or row[5]: row[6:] for row in reversed(self.rows["timeout"])}  # each rank's first
        details = {
            "versions": list(self.versions),
            "inits": sorted(inits),
            "addresses": [(host, address) for host, *_, address in self.rows["address"]],
            "sockets": sorted({row for row in self.rows["NET/Socket"] if row[3]}),
            "timeouts": [(rank, *work) for rank, work in reversed(timeouts.items())],
        }
        return [Evidence(kind="nccl-log", facts=facts, quotes=self.quotes, details=details)]
