"""Finds each setting's counterpart in another result."""

from collections.abc import Iterator
from itertools import chain, product
from operator import attrgetter
from typing import NamedTuple

from scalelab.causes.breakdown import STUDY
from scalelab.results.format import Point, Result, Tag
from scalelab.results.words import plural

Traits = dict[str, Tag | None]
NAME = attrgetter("name", "workers")


class Pair(NamedTuple):
    label: str
    a: Point
    b: Point


def compared_points(result: Result, experiment: str) -> list[Point]:
    """Of a diagnosis, only the script as it is. A search's rejected trials were cut short."""
    points = result.experiments[experiment].points
    if result.study == STUDY:
        return [point for point in points if point.name == "as is"]
    return [point for point in points if point.status != "skipped" and point.name != "trial"]


def _traits(point: Point, first_tags: list[str]) -> Traits:
    """What can tell a setting from others, the most telling first."""
    return {
        **dict.fromkeys(first_tags),
        "global batch": point.global_batch,
        "loaders": point.loader_workers,
        "threads": point.threads,
        "kind": point.worker_kind,
        "workload": point.workload,
        "strategy": point.strategy,
        **point.tags,
        "emulated": "emulated" in point.tags,
        "one rank alone": point.strategy == "alone",
    }


def _swept(own: Traits, peers: list[Traits]) -> Iterator[str]:
    """The traits that it takes to tell a setting from its namesakes."""
    for key in dict.fromkeys(chain(own, *peers)):
        alike = [peer for peer in peers if peer.get(key) == own.get(key)]
        if alike != peers:
            yield key
        peers = alike


def pairs(results: tuple[Result, Result], experiment: str) -> Iterator[Pair]:
    """Counterparts agree in name, workers and shared tags, and in whatever else either experiment sweeps."""
    sides = [compared_points(result, experiment) for result in results]
    for a, b in product(*sides):
        if NAME(a) != NAME(b):
            continue
        tags = [key for key in a.tags if key in b.tags and key not in ("lr", "batch")]
        before = _traits(a, tags)
        after = _traits(b, tags)
        swept: set[str] = set()
        for own, points in zip((before, after), sides, strict=True):
            swept.update(_swept(own, [_traits(point, tags) for point in points if NAME(point) == NAME(a)]))
        if all(before.get(key) == after.get(key) for key in (*swept, *tags, "emulated", "one rank alone")):
            yield Pair(", ".join([a.name, plural(a.workers, "worker"), *_details(before, after, swept)]), a, b)


def _details(before: Traits, after: Traits, swept: set[str]) -> Iterator[str]:
    """What tells the setting from its namesakes, and what changed from A to B."""
    for key, value in before.items():
        if value != after.get(key):
            yield f"{key} {value} → {after.get(key)}"
        elif value is True:
            yield key
        elif key in swept:
            yield f"{key} {value}"
