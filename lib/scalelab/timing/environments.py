"""Somewhere special to start workers, such as network namespaces or an MPS server."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from subprocess import PIPE, STDOUT

# For each rank, the command to start its Python under, and additions to its environment.
Placement = Callable[[int], tuple[list[str], dict[str, str]]]
WorkerEnv = Callable[[], AbstractContextManager[Placement]]  # it lasts as long as its block


class Unavailable(Exception):
    """This machine cannot provide a worker environment. The message is a sentence that says why."""


def with_variables(of_rank: Callable[[int], dict[str, str]]) -> WorkerEnv:
    return lambda: nullcontext(lambda rank: ([], of_rank(rank)))


@contextmanager
def held(command: list[str], refusal: str, environment: dict[str, str] | None = None) -> Iterator[int]:
    """The id of a command that prints "ready" and then waits on our pipe, so that it ends however scalelab ends."""
    with subprocess.Popen(
        command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, errors="replace", env=environment, start_new_session=True
    ) as holder:
        try:
            said = ""
            for line in holder.stdout or ():
                if line == "ready\n":
                    break
                said += line
            else:
                raise Unavailable(f"{refusal} ({' '.join(said.split())}).")
            yield holder.pid
        finally:  # Popen alone would not wait after Ctrl-C
            if holder.stdin:
                holder.stdin.close()
            holder.wait()
