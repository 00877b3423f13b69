"""Other programs' load: warns of it at once, and tells which rounds it has disturbed."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from scalelab.harness.cluster import Cluster
from scalelab.harness.messages import RankInfo
from scalelab.harness.node import Node
from scalelab.harness.progress import warn
from scalelab.results.findings import BUSY_GPU_PCT, crowds
from scalelab.results.privacy import scrub

LOOK_S = 0.3
SHORTEST_S = 0.5
UNSEEN = "none that can be seen from here, so perhaps another container or virtual machine"


class Stretch(NamedTuple):
    """Of time, on the busiest machine."""

    others_s: float
    cores: int
    length_s: float


def others_cores(stretches: list[Stretch], shortest_s: float = SHORTEST_S) -> float | None:
    length_s = sum(each.length_s for each in stretches)
    return max(0, sum(each.others_s for each in stretches) / length_s) if length_s > shortest_s else None


class Load:
    def __init__(self, cluster: Cluster) -> None:
        """It looks at once, when it is not yet known how many cores the script wants."""
        self.cluster = cluster
        self.gpu_pct: float | None = None
        self.programs: list[str] = []
        self.repeated_s = 0.0  # of all rounds that it has cost
        self._warned = False
        stretches: list[Stretch] = []
        with self.watched(stretches):
            time.sleep(LOOK_S)
        if (others_cores(stretches, 0) or 0) > 0.5:
            self.disturbs(stretches, 2)

    def _others_s(self) -> dict[int, tuple[float, int]]:
        """For each machine, a counter of the time that its allowed cores gave to others, and how many those are."""
        busy_s: dict[int, dict[int, float]] = defaultdict(dict)
        own_s: dict[int, float] = defaultdict(float)
        for node, (by_core, own) in zip(self.cluster.nodes, self.cluster.call_all(Node.cpu_s), strict=True):
            busy_s[node.machine] |= by_core
            own_s[node.machine] += own
        return {machine: (sum(cores.values()) - own_s[machine], len(cores)) for machine, cores in busy_s.items()}

    @contextmanager
    def watched(self, stretches: list[Stretch]) -> Iterator[None]:
        """A process that ends takes its count of CPU time with it, so a stretch in which one does is left out."""
        alive = list(self.cluster.inboxes)
        before = self._others_s()
        began = time.monotonic()
        yield
        if alive == list(self.cluster.inboxes):
            busiest = max(
                (after_s - before[machine][0], cores) for machine, (after_s, cores) in self._others_s().items()
            )
            stretches.append(Stretch(*busiest, time.monotonic() - began))

    def watch_gpus(self, ranks: list[RankInfo]) -> None:
        gpus: dict[int, set[str]] = defaultdict(set)
        for rank in ranks:
            gpus[rank.node].update(rank.gpus)
        readings = [self.cluster.call(node, Node.others_gpu_pct, sorted(own)) for node, own in gpus.items() if own]
        self.gpu_pct = max(filter(None, readings), default=None)

    @property
    def on_gpu(self) -> bool:
        return (self.gpu_pct or 0) > BUSY_GPU_PCT

    def disturbs(self, stretches: list[Stretch], wanted_cores: float) -> bool:
        """The first time, the user is told by what."""
        cores = others_cores(stretches, LOOK_S / 2) or 0
        on_cpu = cores > 0 and crowds(cores, wanted_cores, stretches[-1].cores)
        if on_cpu and not self.programs:
            busiest = {pid: name for _, name, pid in sorted(self.cluster.gather(Node.busiest), reverse=True)}
            named = list(busiest.items())[:3]
            self.programs = list(dict.fromkeys(scrub(name) for _, name in named))
            if named or not self._warned:
                self._warn(
                    f"{cores:.1f} CPU cores: {', '.join(f'{name} (process {pid})' for pid, name in named) or UNSEEN}"
                )
        elif self.on_gpu and not self._warned:
            self._warn(f"{self.gpu_pct:.0f}% of a GPU: nvidia-smi lists them")
        return on_cpu or self.on_gpu

    def _warn(self, what: str) -> None:
        self._warned = True
        warn(f"Other programs are using {what}. Stop them if you can. Rounds that they disturb are repeated.")
