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


class _Matrix(Struct):
    columns: int
    rows: dict[str, list[str]] = {}
    quotes: Quotes = {}


class Topologies:
    def __init__(self) -> None:
        self.matrices: list[_Matrix] = []

    def feed(self, first: int, text: str) -> None:
        for number, line in enumerate(text.split("\n") if "GPU0" in text or self.matrices else [], first):
            for row in re.finditer(HEADER_OR_ROW, line) if "GPU" in line else []:
                gpu = row[1]
                if not gpu or not self.matrices or gpu in self.matrices[-1].rows:
                    self.matrices.append(_Matrix(row[0].count("GPU")))
                if gpu:
                    self.matrices[-1].rows[gpu] = re.findall(r"\w+", row[2])
                    self.matrices[-1].quotes[gpu] = quoted(number, row[0])

    def result(self) -> Parts:
        """Of machines that are alike, the first."""
        different: dict[str, _Matrix] = {}
        for matrix in self.matrices:
            different.setdefault(str(matrix.rows), matrix)
        return [part for rows, matrix in different.items() if "'X'" in rows for part in attempt(_evidence, matrix)]


def _evidence(printed: _Matrix) -> Iterator[Evidence]:
    if re.search(f"'(?:{P2P_STATUS})'", str(printed.rows)):
        raise Unreadable("It is the matrix of “nvidia-smi topo -p2p”, which names no links. Run “nvidia-smi topo -m”.")
    gpus = max(printed.columns, max(map(int, printed.rows)) + 1)
    matrix = [printed.rows.get(str(gpu), [])[:gpus] for gpu in range(gpus)]
    for gpu, row in enumerate(matrix):
        mirrored = [above[gpu] for above in matrix[:gpu]]
        if len(row) < gpus or row[: gpu + 1] != [*mirrored, "X"] or row.count("X") > 1:
            raise Unreadable(
                f"It is a topology of {gpus} GPUs, but the row of GPU{gpu} is missing, damaged or another machine's."
            )
    links = Counter(matrix[a][b] for a, b in combinations(range(gpus), 2))
    facts = {"gpus": gpus, "links": dict(links), "nics": len(printed.rows["0"]) - gpus}
    yield Evidence(kind="topology", facts=facts, quotes=printed.quotes, details={"matrix": matrix})
