"""Reads the matrices of `nvidia-smi topo -m`."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from msgspec import Struct

from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Quotes, printable

LINK = r"NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C"
P2P_STATUS = r"OK|CNS|GNS|TNS|NS|U|DR"
GAP = r"""[ \t|,;"']{1,40}"""
ROW = rf"GPU(\d{{1,3}})\**((?:{GAP}(?:X|{LINK}|{P2P_STATUS})\b){{1,300}})"
HEADER_OR_ROW = re.compile(rf"{ROW}|GPU0(?:\**{GAP}\**GPU\d{{1,3}}){{1,300}}")
LABEL = re.compile(r"\s*(?:(?!\d{4}-)[\w.-]+: |\[\d+,\d+\]<stdout>:)")  # srun's or mpirun's, whose lines may alternate
MOST_DIFFERENT = 16


class _Matrix(Struct):
    columns: int = 0
    rows: dict[int, list[str]] = {}
    quotes: Quotes = {}


class Topologies:
    def __init__(self) -> None:
        self.matrices: list[_Matrix] = []
        self._open: dict[str, _Matrix] = {}

    def feed(self, first: int, text: str) -> None:
        line, counted_to = first, 0
        for found in HEADER_OR_ROW.finditer(text) if "GPU0" in text or self.matrices else []:
            line, counted_to = line + text.count("\n", counted_to, found.start()), found.start()
            prefix = LABEL.match(text, text.rfind("\n", 0, found.start()) + 1, found.start())
            matrix = self._open.get(label := prefix[0].strip() if prefix else "")
            if not found[1] or not matrix or int(found[1]) in matrix.rows:
                self._open[label] = matrix = _Matrix(0 if found[1] else found[0].count("GPU"))
                self.matrices.append(matrix)
            if found[1]:
                matrix.rows[int(found[1])] = re.findall(r"\w+", found[2])
                matrix.quotes[str(int(found[1]))] = line, printable(found[0])

    def result(self) -> Iterator[Evidence]:
        """Of machines that are alike, the first."""
        different: dict[str, _Matrix] = {}
        for matrix in self.matrices:
            if any("X" in row for row in matrix.rows.values()):
                different.setdefault(str(matrix.rows), matrix)
        for matrix in list(different.values())[:MOST_DIFFERENT]:
            try:
                yield _evidence(matrix)
            except Unreadable as reason:
                yield Evidence(kind="unknown", error=str(reason))


def _evidence(found: _Matrix) -> Evidence:
    rows = found.rows
    if any(re.fullmatch(P2P_STATUS, cell) for row in rows.values() for cell in row):
        raise Unreadable("It is the matrix of “nvidia-smi topo -p2p”, which names no links. Run “nvidia-smi topo -m”.")
    gpus = max(found.columns, max(rows) + 1)
    for gpu in range(gpus):
        if len(row := rows.get(gpu, [])) < gpus or row[gpu] != "X" or row.count("X") > 1:
            raise Unreadable(f"It is a topology of {gpus} GPUs, but the row of GPU{gpu} is missing or damaged.")
    for a, b in combinations(range(gpus), 2):
        if rows[a][b] != rows[b][a]:
            raise Unreadable(f"It is a damaged topology: GPU{a} to GPU{b} is {rows[a][b]}, and back {rows[b][a]}.")
    links = Counter(rows[a][b] for a, b in combinations(range(gpus), 2))
    facts = {"gpus": gpus, "links": dict(links), "nics": len(rows[0]) - gpus}
    matrix = [rows[gpu][:gpus] for gpu in range(gpus)]
    return Evidence(kind="topology", facts=facts, quotes=found.quotes, details={"matrix": matrix})
