"""Checks the arguments that every script tool takes, and opens the machines on which the command runs."""

import math
import os
import shlex
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from numbers import Real
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, TypeAdapter

from scalelab.answers import harmless
from scalelab.errors import BadInput
from scalelab.harness import cluster
from scalelab.harness.budget import Budget
from scalelab.harness.program import refuse_slurm_tasks, understand
from scalelab.harness.progress import say
from scalelab.results.arguments import Seconds
from scalelab.results.paths import PathLike, located
from scalelab.sandbox import guard, hosts

LEAST_STARTUP_S = 60
REPORT_S = 8  # of the budget is kept for ending the script and writing the page
REPORT_SHARE = 0.2  # or this, if it is less
ENDING_S = 3  # more, by the clock, for scalelab's own start and end
ONE_OR_MORE = BeforeValidator(lambda given: [given] if isinstance(given, str | os.PathLike | Real) else given)


def _split(ideas: Any) -> list[list[str]]:
    texts = TypeAdapter(Annotated[list[str], ONE_OR_MORE]).validate_python(ideas or [])
    try:
        split = list(map(shlex.split, dict.fromkeys(texts)))
    except ValueError as error:
        raise ValueError(str(error).lower()) from None
    if not all(split):
        raise ValueError('each needs arguments to add to the command, as in "--batch-size 256"')
    return split


def labels(ideas: list[list[str]]) -> list[str]:
    """A name for each that a page may show, and that tells it from the others."""
    names = [harmless.command(["python", *words]).shown.partition(" ")[2] for words in ideas]
    return [
        f"{name} (idea {number})" if names.count(name) > 1 or harmless.HIDDEN in name else name
        for number, name in enumerate(names, 1)
    ]


Tries = Annotated[list[list[str]], BeforeValidator(_split)]  # each one's words


class ScriptArguments(BaseModel, allow_inf_nan=False):
    script: PathLike
    args: list[Any] | None
    budget_s: Seconds
    startup_s: Seconds | None
    module: bool
    writable: Annotated[list[PathLike] | None, ONE_OR_MORE]
    allow_hosts: Annotated[list[str] | None, ONE_OR_MORE]
    unguarded: bool

    def budget(self, by_the_clock: bool = False) -> Budget:
        seconds = self.budget_s - min(REPORT_S, REPORT_SHARE * self.budget_s)
        deadline = time.monotonic() + seconds - ENDING_S if by_the_clock else math.inf
        return Budget(seconds, self.startup_s or max(LEAST_STARTUP_S, self.budget_s), deadline)


@contextmanager
def opened(given: ScriptArguments) -> Iterator[cluster.Cluster | None]:
    """Under torchrun, all ranks but the first only assist it, and get None."""
    program = understand(os.fspath(given.script), list(map(str, given.args or [])), given.module)
    refuse_slurm_tasks()
    judged = _is_judged(given.unguarded)
    opened_hosts = list(map(_host, given.allow_hosts or []))
    permissions = guard.Permissions(list(map(_writable, given.writable or [])), opened_hosts, judged)
    if cluster.torchrun_rank()[0]:
        cluster.assist(program, permissions)
        yield None
        return
    with closing(cluster.Cluster(program, permissions)) as machines:
        machines.join()
        try:
            yield machines
        finally:
            say("")


def _writable(given: PathLike) -> str:
    """A new one is made if its name says what it is, since the kernel's rules need it to exist."""
    path = located(given).absolute()
    is_folder = os.fspath(given).endswith(os.sep)
    if not path.exists():
        if not path.parent.is_dir() or not (is_folder or path.suffix):
            raise BadInput(f"{given} cannot be made writable: there is no such folder. For a new one, end it with /.")
        try:
            path.mkdir(exist_ok=True) if is_folder else path.touch()
        except OSError as error:
            raise BadInput(f"{given} cannot be made: {error.strerror}.") from None
    return str(path)


def _host(given: str) -> hosts.Host:
    try:
        return hosts.parse(given.strip())
    except ValueError:
        examples = "data.example.com, '*.example.com', 10.0.0.5:9000 or a socket's path"
        raise BadInput(f"`allow_hosts` cannot be {given!r}. Give one host each time, such as {examples}.") from None


def _is_judged(unguarded: bool) -> bool:
    """Where the kernel can guard the script, it always does."""
    reason = guard.missing()
    if reason and not unguarded:
        raise BadInput(
            f"The kernel cannot guard your files and servers here: {reason}. A diagnosis spoils the weights, so it "
            "does not start. With `unguarded` it does: Python's writes still go to a copy, and its connections are "
            "refused. Other programs and native code then really run, so keep your checkpoints out of their reach."
        )
    return not reason
