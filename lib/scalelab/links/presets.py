"""Links by name. docs/links.md gives the public nccl-tests output behind each figure."""

from dataclasses import replace

from scalelab.links.link import Fabric, Link, over_tcp

PCIE4_GBYTES_S = 14.5  # the best report for a whole node; others reach a fifth of it
IB_REACHED = 0.93  # of the line rate
MOST_TCP_MBIT_S = 50_000  # NCCL's sockets go no faster on a faster network
TCP_S = 100e-6

_LINKS = (
    {f"pcie{version}": Link(PCIE4_GBYTES_S * 2 ** (version - 4), wire="pcie") for version in (3, 4, 5)}
    | {
        "nvlink-v100": Link(117, wire="nvlink"),
        "nvlink-a100": Link(235, wire="nvlink", ring_gbytes_s=223),
        "nvlink-h100": Link(480, wire="nvlink", ring_gbytes_s=360),
    }
    | {f"ethernet-{gbit}g": over_tcp(min(1000 * gbit, MOST_TCP_MBIT_S), TCP_S) for gbit in (1, 10, 25, 100)}
    | {f"ib-{gbit}g": Link(IB_REACHED * gbit / 8, wire="network") for gbit in (100, 200, 400)}
    | {f"ib-8x{gbit}g": Link(IB_REACHED * gbit, wire="network") for gbit in (200, 400)}
)
PRESETS = {name: replace(link, source=name) for name, link in _LINKS.items()}
USUAL = Fabric(PRESETS["nvlink-h100"], PRESETS["ib-8x400g"])
