"""Finds out, by running the user's command, how it gets its workers, and prepares one launch for each worker count."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from scalelab.errors import BadInput
from scalelab.harness.failures import Crashed, Hung, ScriptFailed, error_line, last_line
from scalelab.harness.inside.takeover import RANK_VARIABLES
from scalelab.harness.launch import Launch
from scalelab.harness.messages import Joins, Note
from scalelab.harness.progress import say

WANTS_A_LAUNCHER = re.compile("RANK|WORLD_SIZE|MASTER_|SLURM_|world size|process group")


@dataclass
class Launches:
    top: Launch  # the largest count, with the user's own settings. Only this one has been started
    smaller: list[Launch]
    notes: dict[str, str]  # on the counts, for the result file


def _failure(launch: Launch, how: str) -> ScriptFailed | None:
    say(f"Starting the script {how}")
    try:
        launch.start()
    except ScriptFailed as failure:
        return failure
    return None


def _with_smaller(
    top: Launch, counts: list[int], launch_for: Callable[[int], Launch], notes: dict[str, str] | None = None
) -> Launches:
    """They get its threads per worker."""
    smaller = [launch_for(count).varied(threads=top.first.threads) for count in counts or [1] if count < top.workers]
    return Launches(top, smaller, notes or {})


def start_launches(like: Launch, counts: list[int]) -> Launches:
    """All are varied from one that has not started. Without `counts`, they are 1 and the command's own."""
    rehearsed = like.request.rehearsed
    if rehearsed:
        say("Starting the script as rank 0, with its collectives rehearsed")
        like.start()
        if like.workers == 1:
            raise BadInput("The command runs on one GPU, and so needs no link. Say how many to rehearse, with `gpus`.")
        return _with_smaller(like, counts, lambda count: like.varied(rehearsed=rehearsed._replace(gpus=count)))
    if like.cluster.size > 1:
        return _across_machines(like, counts)
    bare = like.cluster.program.bare
    unset = RANK_VARIABLES if "TORCHELASTIC_RUN_ID" in os.environ else ()  # those of scalelab's own process
    own = like.varied(limit=counts[-1] if bare and counts else None, unset=unset)
    failure = _failure(own, "as it is")
    if Note.LAUNCHED in own.notes:
        return _under_its_launcher(own, failure, counts)

    wants_ranks = failure or (own.workers == 1 and (counts[-1] > 1 if counts else bare))
    is_stuck = isinstance(failure, Hung) and not own.told(Joins)
    notes: dict[str, str] = {}
    if wants_ranks and Note.ASKS_FOR_RANK in own.notes and not is_stuck:
        launches = _as_torchrun_would(own, failure, counts, notes)
        if launches:
            return launches
    if not failure and not own.is_alive:
        failure = _failure(own, "as it is again")
    if failure:
        raise failure
    if counts and own.workers < counts[-1]:
        notes["workers"] = f"{counts[-1]} workers were asked for, but the script runs {own.workers}."
    elif own.workers == 1 and Note.ASKS_FOR_RANK in own.notes and not bare:
        notes["workers"] = "The command runs one worker. Give the command that runs several, or --workers 1,2."
    if own.workers > 1 and own.first.device == "cpu":
        return Launches(own, [], notes | {"1 worker": "It fixes its own worker count."})
    return _with_smaller(own, counts, lambda count: like.varied(limit=count), notes)


def _under_its_launcher(own: Launch, failure: ScriptFailed | None, counts: list[int]) -> Launches:
    if isinstance(failure, Crashed) and Note.MORE_RANKS_THAN_GPUS in own.notes:
        own = own.varied(shares_gpus=own.cluster.nodes[0].gpus)
        failure = _failure(own, "again, with its ranks sharing GPUs")
    if failure:
        raise failure
    if counts and counts[-1] > own.workers:
        raise BadInput(f"`workers` asks for {counts[-1]}, and the command starts {own.workers}. Raise its own count.")
    shared = own.request.shares_gpus
    return _with_smaller(
        own,
        counts,
        lambda count: own.varied(limit=count, shares_gpus=shared * (count > shared), launcher=True),
    )


def _as_torchrun_would(
    own: Launch, failure: ScriptFailed | None, counts: list[int], notes: dict[str, str]
) -> Launches | None:
    """For a script that asks for its rank. If it does not train that way, `notes` says why."""
    cluster = own.cluster
    gpus = cluster.nodes[0].gpus if failure or own.on_gpu else 0
    slurm = bool(failure and "SLURM_" in error_line(failure))

    def launch_for(count: int, *unset: str) -> Launch:
        return own.varied(copies=count, limit=count, shares_gpus=gpus * (gpus < count), slurm=slurm, unset=unset)

    def largest() -> Launch:
        count = max(counts, default=gpus or 2)
        if count == 1 and "OMP_NUM_THREADS" not in cluster.program.environment:  # as with torchrun
            return launch_for(1, "OMP_NUM_THREADS")
        return launch_for(count)

    top = largest()
    if top.request.copies == 1 and not failure:
        return None
    own.stop()
    problem = _failure(top, f"as torchrun would, with {top.request.copies}")
    if not problem and gpus and not top.on_gpu:
        gpus = 0
        if largest().request != top.request:
            top.stop()
            top = largest()
            problem = _failure(top, f"on the CPU, with {top.request.copies}")
    if not problem and len(top.ranks) == top.request.copies:
        return _with_smaller(top, counts, launch_for, {} if cluster.program.bare else {"as-torchrun": "yes"})
    top.stop()
    if problem:
        # A launch that does not suit the script fails for that reason, and must not hide the error that the user needs.
        is_unsuited = Note.OWN_WORLD_SIZE in top.notes or WANTS_A_LAUNCHER.search(error_line(problem))
        if (failure and WANTS_A_LAUNCHER.search(error_line(failure))) or ((failure or counts) and not is_unsuited):
            raise problem
        notes[f"{top.request.copies} workers"] = last_line(problem)
    return None


def _across_machines(like: Launch, counts: list[int]) -> Launches:
    size = like.cluster.size
    if counts and counts[-1] > size:
        raise BadInput(f"`workers` asks for {counts[-1]}, and torchrun has started {size}.")

    def launch_for(count: int) -> Launch:
        return like.varied(copies=count, limit=1 if count == 1 else None)

    top = launch_for(max(counts, default=size))
    failure = _failure(top, f"with {top.request.copies}")
    if failure and Note.OWN_WORLD_SIZE not in top.notes:
        raise failure
    if failure or len(top.ranks) != top.request.copies:
        raise BadInput("The script does not join torchrun's job. Run scalelab diagnose without torchrun.")
    return _with_smaller(top, counts, launch_for)
