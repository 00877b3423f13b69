"""Finds out, by starting it, how a script gets its workers, and prepares one launch for each worker count."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from scalelab.diagnose.cluster import Cluster
from scalelab.diagnose.launch import Budget, Crashed, Ended, Launch
from scalelab.errors import BadInput, RunFailed
from scalelab.results.privacy import scrub
from scalelab.timing.processes import NO_MEMORY

LEAST_FREE_SHARE = 0.55  # of a card, for another launch to fit beside the one-worker one


@dataclass
class Launches:
    top: Launch  # the largest count, with the user's own settings
    smaller: list[Launch] = field(default_factory=list)
    together: bool = True  # whether they fit in memory at once, and so can take turns
    notes: dict[str, str] = field(default_factory=dict)


def last_line(error: Exception) -> str:
    lines = [line.removeprefix("  | ").strip() for line in str(error).splitlines()]
    telling = [line for line in lines[1:] if "Error" in line or "Exception" in line]
    return scrub((telling or lines[:1])[-1])[:300]


def start_launches(cluster: Cluster, budget: Budget, counts: list[int] | None, say: Callable[[str], None]) -> Launches:
    gpus = cluster.descriptions[0]["gpus"]
    if cluster.size > 1 and counts and counts[-1] > cluster.size:
        raise BadInput(f"`workers` asks for {counts[-1]}, and torchrun has started {cluster.size}.")

    def torchrun(count: int) -> Launch:
        if cluster.size > 1:
            return Launch(cluster, budget, count, 1 if count == 1 else None)
        return Launch(cluster, budget, count, count, shares_gpus=gpus if on_gpu and 0 < gpus < count else 0)

    def plain(count: int | None) -> Launch:
        return Launch(cluster, budget, 0, count)

    # One worker in every sense: one rank, one visible GPU, one replica. It shows what kind of script this is.
    on_gpu, together, failures = gpus > 0, True, list[RunFailed]()
    single = torchrun(1)
    say("Starting the script with 1 worker")
    try:
        single.start()
        on_gpu = single.hellos[0]["device"] == "cuda"
        together = single.ask("machine")[0]["free_share"] > LEAST_FREE_SHARE
    except (Crashed, Ended) as failure:
        failures.append(failure)
    most = counts[-1] if counts else cluster.size if cluster.size > 1 else gpus if on_gpu else 2
    if not together or (counts and 1 not in counts):
        single.stop()

    def start(launch: Launch, how: str) -> bool:
        nonlocal together
        say(f"Starting it {how}")
        try:
            launch.start()
        except (Crashed, Ended) as failure:
            if single.number is not None and NO_MEMORY.search(str(failure)):
                together = False
                single.stop()
                return start(launch, "again, with the memory to itself")
            failures.append(failure)
        return launch.number is not None

    top, make = torchrun(most), torchrun
    if most == 1 and "OMP_NUM_THREADS" not in os.environ:  # as with torchrun
        top.environment["OMP_NUM_THREADS"] = None
    may_join = cluster.size > 1 or ("asks-for-rank" in single.notes and "starts-workers" not in single.notes)
    if may_join and (most > 1 or "joins" in single.notes):
        start(top, f"as torchrun would, with {most}")
    suited = cluster.size > 1 or ("joins" in top.notes and "starts-workers" not in top.notes)
    if suited and not top.hellos and "scalelab started" not in str(failures[-1]):
        raise failures[-1]
    if top.number is None or len(top.hellos) != most:
        if cluster.size > 1:
            raise BadInput("The script does not join torchrun's job. Run scalelab diagnose without torchrun.")
        top.stop()
        top, make = plain(counts[-1] if counts else None), plain  # type: ignore[assignment]
        if not start(top, "as plain `python` would"):
            raise _most_telling(failures)

    launches = Launches(top, together=together)
    if counts and top.workers != counts[-1]:
        launches.notes["workers"] = f"{counts[-1]} workers were asked for, but the script runs {top.workers}."
    for count in [count for count in counts or [1] if count < top.workers]:
        if count == 1 and not (single.hellos and single.workers == 1):
            launches.notes["1 worker"] = last_line(failures[0]) if failures else "It fixes its own worker count."
        elif count == 1:
            launches.smaller.append(single)
        else:
            launches.smaller.append(make(count))
    if single not in launches.smaller:
        single.stop()
    return launches


def _most_telling(failures: list[RunFailed]) -> RunFailed:
    """A launch that did not suit the script fails for that reason, and hides the error that the user must see."""
    unsuited = ("scalelab started", "RANK", "WORLD_SIZE", "world size")
    telling = [each for each in failures if not any(sign in last_line(each) for sign in unsuited)]
    return (telling or failures)[-1]
