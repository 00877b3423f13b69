"""The lines of an NCCL log that a result keeps, and the transports that they show."""

import re

# Only a "via" line shows what carries the data. "Using network Socket" appears on healthy single-host runs too.
# A name must be whole, or a cut line would pass for a plugin's.
TRANSPORTS = {
    "P2P": r" via P2P/",
    "SHM": r" via (?:SHM|direct shared memory)",
    "NET/Socket": r" via NET/Socket(?![A-Za-z_])",
    "NET/IB": r" via NET/IB/",
    "NET/plugin": r" via NET/(?!Socket/|IB/)[A-Za-z][\w -]{1,40}/\d",
}


def transports(lines: list[str]) -> list[str]:
    return sorted(name for name, pattern in TRANSPORTS.items() if any(re.search(pattern, line) for line in lines))


def telling_lines(log: str) -> list[str]:
    """The version and the first connection over each transport, without the prefix that names the host."""
    first: dict[str, str] = {}
    for line in (line.rpartition("NCCL INFO ")[2].strip() for line in log.splitlines()):
        if line.startswith("NCCL version"):
            first.setdefault("version", line)
        for topic in transports([line]) if " via " in line else []:
            first.setdefault(topic, line)
    return sorted(first.values(), key=lambda line: " via " in line)
