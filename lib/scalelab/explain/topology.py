"""Reads the matrices of `nvidia-smi topo -m`."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from msgspec import Struct

from scalelab.explain.files import Unreadable
from scalelab.explain.record import Evidence, Parts, Quotes, attempt, quoted

LINK = r"NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C"
P2P_STATUS = r"OK|CNS|GNS|TNS|NS|U|DR"
GAP = r"""[ \t|,;"']{1,40}"""
ROW = rf"GPU(\d{{1,3}})\**((?:{GAP}(?:X|{LINK}|{P2P_STATUS})\b){{1,300}})"
HEADER_OR_ROW = rf"{ROW}|GPU0(?:\**{GAP}\**GPU\d{{1,3}}){{1,300}}"
LABEL = re.compile(r"^\s*((?!\d{4}-)[\w.-]+: |\[\d+,\d+\]<stdout>:)")  # srun's or mpirun's, whose lines may alternate
MOST_DIFFERENT = 16


class _Matrix(Struct):
    columns: int
    rows: dict[str, list[str]] = {}
    quotes: Quotes = {}


class Topologies:
    def __init__(self) -> None:
        self.matrices: list[_Matrix] = []
        self._open: dict[str, _Matrix] = {}

    def feed(self, first: int, text: str) -> None:
        for number, line in enumerate(text.split("\n") if "GPU0" in text or self.matrices else [], first):
            for found in re.finditer(HEADER_OR_ROW, line) if "GPU" in line else []:
                label = "".join(LABEL.findall(line))
                if not found[1] or label not in self._open or found[1] in self._open[label].rows:
                    self._open[label] = _Matrix(found[0].count("GPU"))
                    self.matrices.append(self._open[label])
                if found[1]:
                    self._open[label].rows[found[1]] = re.findall(r"\w+", found[2])
                    self._open[label].quotes[found[1]] = quoted(number, found[0])

    def result(self) -> Parts:
        """Of machines that are alike, the first."""
        different: dict[str, _Matrix] = {}
        for matrix in self.matrices:
            if any("X" in row for row in matrix.rows.values()):
                different.setdefault(str(matrix.rows), matrix)
        return [each for matrix in list(different.values())[:MOST_DIFFERENT] for each in attempt(_evidence, matrix)]


def _evidence(found: _Matrix) -> Iterator[Evidence]:
    if any(re.search(rf"\b(?:{P2P_STATUS})\b", text) for _, text in found.quotes.values()):
        raise Unreadable("It is the matrix of “nvidia-smi topo -p2p”, which names no links. Run “nvidia-smi topo -m”.")
    gpus = max(found.columns, max(map(int, found.rows)) + 1)
    matrix = [found.rows.get(str(gpu), [])[:gpus] for gpu in range(gpus)]
    for gpu, row in enumerate(matrix):
        if len(row) < gpus or row[gpu] != "X" or row.count("X") > 1:
            raise Unreadable(f"It is a topology of {gpus} GPUs, but the row of GPU{gpu} is missing or damaged.")
    links = Counter[str]()
    for a, b in combinations(range(gpus), 2):
        if matrix[a][b] != matrix[b][a]:
            raise Unreadable(f"It is a damaged topology: GPU{a} to GPU{b} differs from the way back.")
        links[matrix[a][b]] += 1
    facts = {"gpus": gpus, "links": dict(links), "nics": len(found.rows["0"]) - gpus}
    yield Evidence(kind="topology", facts=facts, quotes=found.quotes, details={"matrix": matrix})
