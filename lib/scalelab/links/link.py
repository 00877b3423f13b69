"""The one model of what a collective costs. It needs no package, because it also runs inside a user's script.

The latencies and shares are those of NCCL's own model, in its src/graph/tuning.cc.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

Kind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter", "barrier"
]
Wire = Literal["", "nvlink", "pcie", "network"]


class Protocol(NamedTuple):
    share: float  # of the bandwidth
    base_us: float
    ring_hop_us: dict[Wire, float]
    tree_hop_us: dict[Wire, float]


PROTOCOLS = [  # LL, LL128 and Simple
    Protocol(0.5, 6.6, {"nvlink": 0.6, "pcie": 1, "network": 2.7}, {"nvlink": 0.6, "pcie": 1, "network": 5}),
    Protocol(0.92, 14, {"nvlink": 1.9, "pcie": 2.5, "network": 4}, {"nvlink": 1.25, "pcie": 1.9, "network": 8.5}),
    Protocol(1, 8.4, {"nvlink": 3.4, "pcie": 5.7, "network": 14}, {"nvlink": 4, "pcie": 4, "network": 14}),
]
TREE_SHARE = 0.6  # of a ring's bandwidth, at the middle sizes for which NCCL picks a tree
SWITCHED_RANKS = 8  # from here an NVSwitch's own sums beat a ring
TCP_PAYLOAD = 1448 / 1514  # of an Ethernet frame; a link's rate counts the headers too


@dataclass(frozen=True)
class Link:
    """What joins the GPUs of a node, or a node to the others."""

    gbytes_s: float  # bus bandwidth of a large all-reduce, as nccl-tests reports it
    latency_s: float = 0  # of a tiny all-reduce between two ranks
    source: str = "as given"
    wire: Wire = ""  # whose latencies in NCCL's model stand in for `latency_s`
    ring_gbytes_s: float | None = None  # where only a whole node's all-reduce reaches `gbytes_s`
    curve: tuple[tuple[float, float], ...] = ()  # measured bytes on the bus, and their seconds beyond the latency

    def all_reduce_s(self, message_bytes: float, ranks: int = 2) -> float:
        return Fabric(self, None, ranks).seconds("all_reduce", message_bytes, Group(ranks, 1))

    def transfer_s(self, bus_bytes: float, is_switched: bool) -> float:
        for (smaller, shorter_s), (larger, longer_s) in pairwise([(0, 0), *self.curve]):
            if bus_bytes < larger:
                return shorter_s + (longer_s - shorter_s) * (bus_bytes - smaller) / (larger - smaller)
        return bus_bytes / 1e9 / (self.gbytes_s if is_switched else self.ring_gbytes_s or self.gbytes_s)

    def hop_s(self, modelled_us: dict[Wire, float]) -> float:
        return modelled_us.get(self.wire, 0) / 1e6 + self.latency_s / 2


class Group(NamedTuple):
    """The ranks of a collective."""

    size: int
    nodes: int
    over_gloo: bool = False


class _Leg(NamedTuple):
    """A collective's way within a node, or between the nodes."""

    link: Link
    ends: float
    hops: int  # in one lap of a ring
    bus_bytes: float


@dataclass(frozen=True)
class Fabric:
    """A cluster's links. One that is None is free."""

    intra: Link | None = None
    inter: Link | None = None
    gpus_per_node: int = 8

    def first(self, ranks: int) -> Group:
        return Group(ranks, math.ceil(ranks / self.gpus_per_node))

    def used_by(self, gpus: int, gpus_per_node: int) -> "Fabric":
        """Without a link that so many do not use."""
        intra = self.intra if min(gpus, gpus_per_node) > 1 else None
        return Fabric(intra, self.inter if gpus > gpus_per_node else None, gpus_per_node)

    @property
    def names(self) -> str:
        return " + ".join(link.source for link in (self.intra, self.inter) if link)

    def seconds(self, kind: Kind, message_bytes: float, group: Group) -> float:
        """By the fastest protocol, over a ring or a tree. `message_bytes` is the whole buffer, as in nccl-tests."""
        is_nccls = any(link and link.wire for link in (self.intra, self.inter))
        if group.over_gloo and not is_nccls and group.size > 1:
            if kind == "reduce_scatter":  # Gloo has none of its own, and all-reduces the whole buffer
                kind = "all_reduce"
            if kind == "all_gather":  # it sends parts in halves, and a request for the first waits behind one
                message_bytes *= 1 + 0.5 / (group.size - 1)
        reduces = kind in ("all_reduce", "barrier")
        laps = 2 if reduces else 1
        bus_bytes = message_bytes if kind in ("broadcast", "reduce") else laps * message_bytes * (1 - 1 / group.size)
        on_node = group.size / group.nodes
        # Groups with a part of each node's GPUs run side by side, and share its network cards.
        between_bytes = bus_bytes * (self.gpus_per_node // on_node)
        if kind == "all_to_all":  # every GPU sends its own buffer through them
            between_bytes = message_bytes * (1 - 1 / group.nodes) * self.gpus_per_node
        legs = []
        if self.intra and on_node > 1:
            legs.append(_Leg(self.intra, on_node, group.size - group.nodes, bus_bytes))
        if self.inter and group.nodes > 1:
            legs.append(_Leg(self.inter, group.nodes, group.nodes - 1, between_bytes))
            if self.inter.curve:  # it was measured over both links
                legs = [_Leg(self.inter, group.size, group.size - 1, between_bytes)]
        transfers_s = [leg.link.transfer_s(leg.bus_bytes, reduces and leg.ends >= SWITCHED_RANKS) for leg in legs]
        is_modelled = any(leg.link.wire for leg in legs)
        ways_s = []
        for protocol in PROTOCOLS:
            base_s = is_modelled * protocol.base_us / 1e6
            transfer_s = max(transfers_s, default=0) / protocol.share
            ring_s = sum(laps * leg.hops * leg.link.hop_s(protocol.ring_hop_us) for leg in legs)
            ways_s.append(base_s + ring_s + transfer_s)
            if reduces:
                tree_s = sum(2 * math.log2(leg.ends) * leg.link.hop_s(protocol.tree_hop_us) for leg in legs)
                ways_s.append(base_s + tree_s + transfer_s / (TREE_SHARE if is_modelled else 1))
        return min(ways_s)


FREE = Fabric()


def over_tcp(mbit_s: float, latency_s: float = 0) -> Link:
    """Ethernet that runs at its nominal rate."""
    return Link(TCP_PAYLOAD * mbit_s / 8000, latency_s)


def break_even_mbit_s(saved_s: float, all_reduces: int, message_bytes: float) -> float:
    """The rate at which the all-reduces, with none hidden, take just the time that a second worker saves."""
    return all_reduces * over_tcp(1).all_reduce_s(message_bytes) / saved_s
