"""A link as users name it: GB/s, a preset, nccl-tests output or an interconnect result."""

import math
import os
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated

import charset_normalizer
from pydantic import AfterValidator, BeforeValidator, Field

from scalelab.errors import BadInput
from scalelab.links import nccl_tests
from scalelab.links.fit import fitted, transport_names
from scalelab.links.link import Fabric, Link
from scalelab.links.presets import PRESETS, USUAL
from scalelab.results.arguments import Number
from scalelab.results.format import Result, load_study
from scalelab.results.paths import PathLike, located
from scalelab.results.points import maybe


def _in_range(value: float) -> float:
    if not 1e-9 < value < 1e12:
        raise ValueError("it should be a positive number, between 1e-9 and 1e12")
    return value


Positive = Annotated[float, Number, AfterValidator(_in_range)]
NumberOrPath = Annotated[Positive | PathLike, Field(union_mode="left_to_right")]
Links = Annotated[
    list[NumberOrPath],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    Field(min_length=1, max_length=2),
]


def finished(given: PathLike, study: str, experiment: str) -> Result:
    result = load_study(given, study)
    if experiment not in result.experiments:
        raise BadInput(f"{given} is unfinished: it lacks {experiment}.")
    return result


def read_link(given: float | PathLike, within_node: bool) -> Link:
    if isinstance(given, int | float):
        return Link(given, source=f"{given:g} GB/s")
    name = str(given).lower()
    if name in PRESETS:
        return PRESETS[name]
    path = located(given)
    if not os.access(path, os.R_OK):
        raise BadInput(f"{given} is not a positive number, a file or a preset ({', '.join(PRESETS)}).")
    return (_fitted_link if path.is_dir() or path.suffix == ".json" else _tested_link)(path, within_node)


def read_fabrics(intra: Sequence[float | PathLike] | None, inter: Sequence[float | PathLike] | None) -> list[Fabric]:
    """Every pair of them, with the usual link where none is given."""
    within: list[Link | None] = [read_link(each, within_node=True) for each in intra or []]
    between: list[Link | None] = [read_link(each, within_node=False) for each in inter or []]
    return [Fabric(*links) for links in product(within or [USUAL.intra], between or [USUAL.inter])]


def fabric_of(links: Sequence[float | PathLike], workers: int) -> Fabric:
    """One link joins all workers. Of two, the first joins those of a node, and the second the nodes."""
    if len(links) == 1:
        return Fabric(read_link(links[0], within_node=True), None, workers)
    return read_fabrics(links[:1], links[1:])[0].used_by(workers, USUAL.gpus_per_node)


def _tested_link(path: Path, within_node: bool) -> Link:
    text = charset_normalizer.from_path(path, threshold=math.inf).best()
    test = next(iter(nccl_tests.read(str(text))), None)
    if not test or test.largest_bytes < nccl_tests.FULL_RATE_BYTES or not test.busbw_gb_s:
        raise BadInput(
            f"{path} is not the plain text of an nccl-tests table with a large message between two ranks. "
            f"{nccl_tests.RUN_TESTS}"
        )
    if test.hosts == 1 and not within_node:
        raise BadInput(f"{path} was run on one host, so it says nothing of the link between nodes.")
    source = path.name
    if test.collective not in (None, "all_reduce"):
        source += f", which timed {test.collective} and not an all-reduce"
    if within_node and test.hosts not in (None, 1):
        source += f", which spans {test.hosts} hosts and so understates a node"
    latency_us = test.latency_us or 0
    last = test.rows[-1]
    on_bus = last.busbw * last.time_us * 1e3 / last.bytes  # of a message's bytes
    sized = [row for row in test.rows if row.bytes > nccl_tests.SMALL_BYTES]
    curve = tuple((on_bus * row.bytes, max(0, row.time_us - latency_us) / 1e6) for row in sized)
    return Link(test.busbw_gb_s, latency_us / 1e6 / math.log2(max(2, test.ranks or 2)), source, curve=curve)


def _fitted_link(path: Path, within_node: bool) -> Link:
    """NCCL's before Gloo's, and then the fastest. Only sockets say anything about a link between nodes."""
    runs = finished(path, "interconnect", "all-reduce").experiments["all-reduce"]
    links = []
    for name in transport_names(runs):
        fit = maybe(fitted, runs, name)
        if fit and (within_node or re.search("socket|TCP", name)):
            source = f"“{name}” in an interconnect result, measured on one machine"
            links.append(Link(fit[1].value / 1e9, fit[0].value, source))
    if not links:
        raise BadInput(f"{path} has no transport whose latency and bandwidth could be fitted.")
    return max(links, key=lambda link: ("NCCL" in link.source, link.gbytes_s))
