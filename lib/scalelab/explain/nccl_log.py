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
SWITCHES = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_LEVEL": "[L0]",
    "NCCL_NET_GDR_LEVEL": "[L0]",
    "NCCL_NET": "Socket",
    "NCCL_HOSTID": "",
}
SIGNS |= {name: (" set by environment", f"{name} set by environment to {value}") for name, value in SWITCHES.items()}
# Likewise, the lines of which many are kept, each as its writer's host and process, and then the pattern's groups.
ROWS = {
    "init": (
        " - Init",
        r" rank (\d{1,7}) nranks (\d{1,7}) cudaDev \d+(?: nvmlDev \d+(?= busId))?(?: (?:busId|nvmlDev) (\w+))?"
        r"(?: commId (\w+))? - Init",
    ),
    "address": ("Bootstrap", r"Bootstrap ?: Using (?:\[0\])?[\w.@-]{1,40}:([\w.:]{3,45})[<%]"),
    "socket": ("via NET/Socket", r": (\d+(?:\[\w+\])? -> \d+(?:\[\w+\])?) \[(send|receive)\] via NET/Socket"),
    "watchdog": (
        "Watchdog caught",
        r"(?:(?:\[rank|Rank )(\d{1,7})\][^\n]{0,200}?)?Watchdog caught collective operation timeout:?\s*"
        r"(?:WorkNCCL\((?:SeqNum=(\d{1,18}),?\s*)?(?:OpType=(\w{1,40}))?(?:,\s*NumelIn=(\d{1,18}))?"
        r"(?:[^(]{0,200}\(ms\)=(\d{1,12}))?)?",
    ),
}
DETAILS = {"inits": "init", "addresses": "address", "sockets": "socket", "timeouts": "watchdog"}
# What stands before a match: the host and process that wrote the line, and the start of NCCL's own message.
BEFORE = re.compile(r"(?:.*(?<![\w.-])([\w.-]++):(\d+):\d+ \[\d+\] (?=NCCL (?!.*NCCL )))?(?:.*(NCCL .*))?")
MOST_ROWS = 60_000  # of each kind; enough for thousands of ranks


class NcclLog:
    def __init__(self) -> None:
        self.quotes: Quotes = {}
        self.versions: dict[str, None] = {}
        self.sizes: set[tuple[str, str]] = set()
        self.rows: dict[str, list[Any]] = defaultdict(list)

    def feed(self, first: int, text: str) -> None:
        if not any(sign in text for sign in ("NCCL", "nccl", " via ", "Watchdog")):
            return
        self.versions |= dict.fromkeys(re.findall(VERSION, text))
        self.sizes.update(re.findall(SIZE, text))
        for topic, (plain, pattern) in (SIGNS | ROWS).items():
            rows = self.rows[topic]
            room = (MOST_ROWS if topic in ROWS else 1) - len(rows)
            for match in islice(re.finditer(pattern, text), room if room and plain in text else 0):
                at = match.start()
                before: Any = BEFORE.match(text[max(0, at - 200) : at].rpartition("\n")[2])
                host, process, message = before.groups("")
                if not rows:
                    message += text[at : at + 400].partition("\n")[0]
                    self.quotes[topic] = quoted(first + text.count("\n", 0, at), message)
                rows.append((host, process, *match.groups("")))

    def result(self) -> Parts:
        used = sorted(TRANSPORTS.keys() & self.quotes)
        if not used and not self.quotes.keys() & {"any", "no-ib", *FAILURES}:
            return []
        facts = {
            "version": next(iter(self.versions), None),
            "ranks": max((int(size) for size, _ in self.sizes), default=None),  # of the largest communicator
            "transports": used,
            "nodes": max((int(nodes) for _, nodes in self.sizes if nodes), default=None),  # as NCCL believes
            "nvls": "nvls" in self.quotes or None,
            "gpudirect": "gpudirect" in self.quotes if self.quotes.keys() & {"NET/IB", "NET/plugin"} else None,
        }
        details = {name: self.rows[topic] for name, topic in DETAILS.items()}
        details["versions"] = list(self.versions)
        return [Evidence(kind="nccl-log", facts=facts, quotes=self.quotes, details=details)]
