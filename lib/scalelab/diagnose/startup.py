"""Finds out, by running the user's command, how it gets its workers, and prepares one launch for each worker count."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from scalelab.diagnose.cluster import Cluster
from scalelab.diagnose.failures import Crashed, Ended, Hung, error_line, last_line
from scalelab.diagnose.inside.takeover import RANK_VARIABLES
from scalelab.diagnose.launch import Budget, Launch
from scalelab.errors import BadInput, RunFailed

UNSUITED = re.compile("scalelab started|RANK|WORLD_SIZE|MASTER_|SLURM_|world size|process group")
MOST_MEMORY_SHARE = 0.9  # of a card, for all launches together
Say = Callable[[str], None]


@dataclass
class Launches:
    top: Launch  # the largest count, with the user's own settings. Only this one has been started
    smaller: list[Launch] = field(default_factory=list)
    together: bool = True  # whether they fit side by side, and so can take turns
    notes: dict[str, str] = field(default_factory=dict)


def fit_together(launch: Launch, count: int) -> bool:
    """Whether its card has room for that many like it. It must be the only one that runs."""
    return bool((1 - launch.ask("machine")[0]["free_share"]) * count < MOST_MEMORY_SHARE)


def _is_unsuited(failure: RunFailed) -> bool:
    """It only chooses which of two errors is shown."""
    return bool(UNSUITED.search(error_line(failure)))


def _failure(launch: Launch, how: str, say: Say) -> RunFailed | None:
    say(f"Starting the script {how}")
    try:
        launch.start()
    except (Crashed, Ended, Hung) as failure:
        return failure
    return None


def start_launches(cluster: Cluster, budget: Budget, counts: list[int] | None, say: Say) -> Launches:
    if cluster.size > 1:
        return _across_machines(cluster, budget, counts, say)
    bare, own = cluster.program.bare, Launch(cluster, budget)
    own.limit = counts[-1] if bare and counts else None
    if "TORCHELASTIC_RUN_ID" in os.environ:  # those of scalelab's own process
        own.environment = dict.fromkeys(RANK_VARIABLES)
    failure = _failure(own, "as it is", say)
    if "launched" in own.notes:
        return _under_its_launcher(own, failure, counts, say)

    wants_ranks = failure or (own.workers == 1 and (counts[-1] > 1 if counts else bare))
    is_stuck = isinstance(failure, Hung) and not any(note.startswith("joins") for note in own.notes)
    notes = {}
    if wants_ranks and "asks-for-rank" in own.notes and not is_stuck:
        if isinstance(tried := _as_torchrun_would(own, failure, counts, say), Launches):
            return tried
        notes = tried
    if failure or (own.number is None and (failure := _failure(own, "as it is again", say))):
        raise failure
    if counts and own.workers < counts[-1]:
        notes["workers"] = f"{counts[-1]} workers were asked for, but the script runs {own.workers}."
    elif own.workers == 1 and "asks-for-rank" in own.notes and not bare:
        notes["workers"] = "The command runs one worker. Give the command that runs several, or --workers 1,2."
    can_vary = own.hellos[0]["device"] != "cpu"
    if own.workers > 1 and not can_vary:
        notes["1 worker"] = "It fixes its own worker count."
    return _with_smaller(own, counts, lambda count: Launch(cluster, budget, 0, count) if can_vary else None, notes)


def _with_smaller(
    top: Launch, counts: list[int] | None, make: Callable[[int], Launch | None], notes: dict[str, str] | None = None
) -> Launches:
    smaller = [launch for count in counts or [1] if count < top.workers and (launch := make(count))]
    return Launches(top, smaller, notes=notes or {})


def _under_its_launcher(own: Launch, failure: RunFailed | None, counts: list[int] | None, say: Say) -> Launches:
    if isinstance(failure, Crashed) and "more-ranks-than-gpus" in own.notes:
        own = replace(own, shares_gpus=own.cluster.descriptions[0]["gpus"], notes=set())
        failure = _failure(own, "again, with its ranks sharing GPUs", say)
    if failure:
        raise failure
    if counts and counts[-1] > own.workers:
        raise BadInput(f"`workers` asks for {counts[-1]}, and the command starts {own.workers}. Raise its own count.")

    def make(count: int) -> Launch:
        shares_gpus = own.shares_gpus if count > own.shares_gpus else 0
        return Launch(own.cluster, own.budget, 0, count, own.environment, shares_gpus, launcher=True)

    return _with_smaller(own, counts, make)


def _as_torchrun_would(
    own: Launch, failure: RunFailed | None, counts: list[int] | None, say: Say
) -> Launches | dict[str, str]:
    """For a script that asks for its rank. If it does not train that way, there are only notes on why."""
    gpus, slurm = own.cluster.descriptions[0]["gpus"], "SLURM_" in error_line(failure) if failure else False

    def make(count: int) -> Launch:
        shares_gpus = gpus if on_gpu and gpus < count else 0
        return Launch(own.cluster, own.budget, count, count, shares_gpus=shares_gpus, slurm=slurm)

    def largest() -> Launch:
        top = make(counts[-1] if counts else gpus if on_gpu else 2)
        if top.ranks == 1 and "OMP_NUM_THREADS" not in own.cluster.program.environment:  # as with torchrun
            top.environment["OMP_NUM_THREADS"] = None
        return top

    on_gpu = gpus > 0 and (bool(failure) or own.hellos[0]["device"] == "cuda")
    if (top := largest()).ranks == 1 and not failure:
        return {}
    own.stop()
    problem = _failure(top, f"as torchrun would, with {top.ranks}", say)
    if not problem and on_gpu and top.hellos[0]["device"] != "cuda":
        on_gpu = False
        if ((wanted := largest()).ranks, 0) != (top.ranks, top.shares_gpus):
            top.stop()
            problem = _failure(top := wanted, f"on the CPU, with {wanted.ranks}", say)
    if not problem and len(top.hellos) == top.ranks:
        return _with_smaller(top, counts, make, {} if own.cluster.program.bare else {"as-torchrun": "yes"})
    top.stop()
    # A launch that does not suit the script fails for that reason, and must not hide the error that the user needs.
    if problem and failure and (_is_unsuited(failure) or not _is_unsuited(problem)):
        raise problem
    if problem and counts and not failure and not _is_unsuited(problem):
        raise problem
    return {f"{top.ranks} workers": last_line(problem)} if problem else {}


def _across_machines(cluster: Cluster, budget: Budget, counts: list[int] | None, say: Say) -> Launches:
    if counts and counts[-1] > cluster.size:
        raise BadInput(f"`workers` asks for {counts[-1]}, and torchrun has started {cluster.size}.")

    def make(count: int) -> Launch:
        return Launch(cluster, budget, count, 1 if count == 1 else None)

    top = make(counts[-1] if counts else cluster.size)
    if (failure := _failure(top, f"with {top.ranks}", say)) and "own-world-size" not in top.notes:
        raise failure
    if failure or len(top.hellos) != top.ranks:
        raise BadInput("The script does not join torchrun's job. Run scalelab diagnose without torchrun.")
    return _with_smaller(top, counts, make)
