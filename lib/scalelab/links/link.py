"""The one model of what a collective costs: a latency, and its bytes over a bandwidth."""

import math

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from scalelab.results.format import Record

TCP_PAYLOAD = 1448 / 1514  # of an Ethernet frame; a link's rate counts the headers too
REACHED = 0.78  # of the nominal rate within a node: public nccl-tests output of 8 A100s shows 235 of 300 GB/s
# Latencies, rounded from public nccl-tests output.
RDMA_S = 10e-6
TCP_S = 100e-6


class Link(Record):
    """What joins the workers of a collective."""

    gbytes_s: PositiveFloat  # bus bandwidth, as nccl-tests reports it
    latency_s: NonNegativeFloat = 0  # of a tiny all-reduce between two workers
    source: str = "as given"

    def all_reduce_s(self, message_bytes: float, workers: int = 2) -> float:
        return self.delay_s(workers) + self.transfer_s(message_bytes, workers)

    def delay_s(self, workers: int) -> float:
        """What an all-reduce costs whatever its size. Each doubling of the workers adds the latency again."""
        return self.latency_s * math.log2(workers)

    def transfer_s(self, message_bytes: float, workers: int) -> float:
        """The time in which each worker sends its part of a ring all-reduce."""
        return 2 * (workers - 1) / workers * message_bytes / self.gbytes_s / 1e9


def over_tcp(mbit_s: float, latency_s: float = 0) -> Link:
    """Ethernet that runs at its nominal rate."""
    return Link(gbytes_s=TCP_PAYLOAD * mbit_s / 8000, latency_s=latency_s)


def break_even_mbit_s(saved_s: float, all_reduces: int, message_bytes: float) -> float:
    """The rate at which the all-reduces, with none hidden, take just the time that a second worker saves."""
    return all_reduces * over_tcp(1).all_reduce_s(message_bytes) / saved_s


def fit_link(seconds_by_bytes: dict[float, float]) -> Link | None:
    """Fit two workers' all-reduces by relative error. None if their sizes do not separate latency from bandwidth."""
    from scipy.optimize import nnls  # slow to import, and `explain` needs only the presets

    sizes, times = np.array(list(seconds_by_bytes.items())).T
    terms = np.stack([1 / times, sizes / sizes.max() / times], axis=1)
    latency_s, largest_s = nnls(terms, np.ones(len(times)))[0]
    return Link(gbytes_s=sizes.max() / largest_s / 1e9, latency_s=latency_s) if latency_s and largest_s else None


_NOMINAL_GBYTES_S = {
    "pcie3": 15.75,
    "pcie4": 31.5,
    "pcie5": 63,
    "nvlink-v100": 150,
    "nvlink-a100": 300,
    "nvlink-h100": 450,
}
PRESETS = (
    {name: Link(gbytes_s=REACHED * rate, latency_s=RDMA_S) for name, rate in _NOMINAL_GBYTES_S.items()}
    | {f"ethernet-{gbit}g": over_tcp(1000 * gbit, TCP_S) for gbit in (1, 10, 25, 100)}
    | {f"ib-{gbit}g": Link(gbytes_s=gbit / 8, latency_s=RDMA_S) for gbit in (100, 200, 400)}
    | {f"ib-8x{gbit}g": Link(gbytes_s=gbit, latency_s=RDMA_S) for gbit in (200, 400)}
)
