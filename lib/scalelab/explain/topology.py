"""Reads the matrix of `nvidia-smi topo -m`."""

import re
from collections import Counter
from itertools import combinations

from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Line, printable

LINK = r"NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C"
P2P_STATUS = r"OK|CNS|GNS|TNS|NS|U|DR"
GAP = r"""[ \t|,;"']{1,40}"""
ROW = re.compile(rf"GPU(\d{{1,3}})\**((?:{GAP}(?:X|{LINK}|{P2P_STATUS})\b){{1,300}})")
HEADER = re.compile(rf"GPU0(?:\**{GAP}\**GPU\d{{1,3}}){{1,300}}")


class Topology:
    """Of several matrices in one file, the first."""

    def __init__(self) -> None:
        self.rows: dict[int, list[str]] = {}
        self.quotes: dict[str, Line] = {}
        self.columns, self._done = 0, False

    def feed(self, first: int, text: str) -> None:
        if self._done or ("GPU0" not in text and not self.rows):
            return
        if not self.rows and (header := HEADER.search(text)):
            self.columns = header[0].count("GPU")
        line, counted_to = first, 0
        for row in ROW.finditer(text):
            if (gpu := int(row[1])) in self.rows:
                self._done = True
                return
            line, counted_to = line + text.count("\n", counted_to, row.start()), row.start()
            self.rows[gpu] = re.findall(r"\w+", row[2])
            self.quotes[str(gpu)] = line, printable(row[0])

    def result(self) -> Evidence | None:
        rows = self.rows
        if not any("X" in row for row in rows.values()):
            return None
        if any(re.fullmatch(P2P_STATUS, cell) for row in rows.values() for cell in row):
            raise Unreadable(
                "It is the matrix of “nvidia-smi topo -p2p”, which names no links. Run “nvidia-smi topo -m”."
            )
        gpus = max(self.columns, max(rows) + 1)
        for gpu in range(gpus):
            if len(row := rows.get(gpu, [])) < gpus or row[gpu] != "X" or row.count("X") > 1:
                raise Unreadable(f"It is a topology of {gpus} GPUs, but the row of GPU{gpu} is missing or damaged.")
        for a, b in combinations(range(gpus), 2):
            if rows[a][b] != rows[b][a]:
                raise Unreadable(f"It is a damaged topology: GPU{a} to GPU{b} is {rows[a][b]}, and back {rows[b][a]}.")
        links = Counter(rows[a][b] for a, b in combinations(range(gpus), 2))
        facts = {"gpus": gpus, "links": dict(links), "nics": len(rows[0]) - gpus}
        matrix = [rows[gpu][:gpus] for gpu in range(gpus)]
        return Evidence(kind="topology", facts=facts, quotes=self.quotes, details={"matrix": matrix})
