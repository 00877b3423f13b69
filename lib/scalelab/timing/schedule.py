"""The one scheduler of rounds. It starts no process, and knows nothing of what is measured."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def in_rounds(groups: Sequence[Sequence[T]], measure: Callable[[list[T], int], object]) -> Iterator[int]:
    """Measures round after round, each in a new random order, so that drift hits everything alike.

    A group's members run one right after the other, and so meet the same machine. `measure` gets a round's order and
    its number, and returns something true if the round is spoilt and must be repeated. After each round that counts,
    this yields how many there are. The caller may then change `groups`, or stop.
    """
    done = 0
    while True:
        order = [each for group in random.sample(groups, len(groups)) for each in random.sample(group, len(group))]
        if not measure(order, done):
            done += 1
            yield done
