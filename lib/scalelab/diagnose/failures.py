"""Says why a launch has ended or hangs."""

import re
import shlex
import time
from collections.abc import Sequence
from typing import Any

from scalelab.answers import harmless
from scalelab.diagnose.cluster import Cluster
from scalelab.diagnose.program import NO_SRUN
from scalelab.errors import RunFailed
from scalelab.results.privacy import scrub, without
from scalelab.timing.processes import NO_MEMORY, how_it_ended

PEER_DIED = re.compile("closed by peer|reset by peer|remote process exited|Broken pipe")
RAISED = re.compile(r"Traceback \(most recent|Fatal Python error")
IN_USE = re.compile(r"busy or unavailable|[Aa]ddress already in use|EADDRINUSE|exitcode *: -9")
MOST_HOSTS = 3
ESCAPED = (
    "The command starts a Python that scalelab is not in. Keep the old PYTHONPATH where you set it, as in "
    "PYTHONPATH=src:$PYTHONPATH ($$PYTHONPATH in a Makefile), and leave out Python's -I, -E and -S."
)


class ScriptFailed(RunFailed):
    hidden: Sequence[str] = ()  # values of its command, which a page does not show


class Crashed(ScriptFailed):
    pass


class Hung(ScriptFailed):
    pass


class Ended(ScriptFailed):
    """The script came to its end."""


class Crowded(ScriptFailed):
    """It lacked something that another launch holds: memory, a card in exclusive mode, or a port."""


def error_line(error: Exception) -> str:
    lines = [line.removeprefix("  | ").strip() for line in str(error).splitlines()]
    telling = [line for line in lines[1:] if re.search("Error|Exception|: error: ", line)]
    return (telling or lines[:1])[-1]


def last_line(error: Exception) -> str:
    """As a page may show it."""
    line = without(list(error.hidden) if isinstance(error, ScriptFailed) else [], error_line(error))
    return scrub(harmless.log_line(line[:3000]))[:300]


def quoted(output: str, whose: str = "Its") -> str:
    lines = [line for line in output.splitlines() if not re.search(r"diagnose.inside.*line \d+ in", line)]
    return f"\n{whose} output:\n" + "\n".join(f"  | {line}" for line in lines) if lines else "\nIt printed nothing."


def _gathered(cluster: Cluster, method: str, *args: Any) -> list[Any]:
    return [each for node in cluster.call_all(method, *args) for each in node]


def _outputs(cluster: Cluster, method: str, launch: int) -> list[str]:
    secrets = harmless.command(cluster.program.typed).secrets
    return [without(secrets, output) for output in _gathered(cluster, method, launch)]


def statuses(cluster: Cluster, launch: int) -> list[int | None]:
    return _gathered(cluster, "statuses", launch)


def refused_hosts(cluster: Cluster, launch: int, output: str) -> list[str]:
    """The last few."""
    return list(dict.fromkeys(_gathered(cluster, "refused_hosts", launch, output)))[-MOST_HOSTS:]


def _closed_network(cluster: Cluster, launch: int, output: str) -> str:
    if not (refused := refused_hosts(cluster, launch, output)):
        return ""
    flags = " ".join(f"`allow_hosts` {shlex.quote(host)}" for host in refused)
    is_remote = any(re.match(r"(?!127\.)\d+\.\d|\[\w", host) for host in refused)
    by_name = "\nIf a name leads there, give that name in full, since its address can change." * is_remote
    return (
        f"\nscalelab kept the script from reaching {', '.join(refused)}. If it needs that, add {flags}{by_name}\n"
        "What it sends there then really arrives, and a diagnosis spoils the weights. It is safer to switch uploads "
        "and notices off, and to download what it needs beforehand."
    )


def _ending(cluster: Cluster, launch: int, when: str) -> tuple[type[RunFailed], str, str]:
    """How it ended, a sentence that says so, and the output that shows why."""
    for waited in range(100):  # for the rank that was first to fail, or for a parent to report on its workers
        if None not in (ended := statuses(cluster, launch)) or (any(ended) and waited >= 5):
            break
        time.sleep(0.1)
    outputs, ranks = _outputs(cluster, "outputs", launch), _outputs(cluster, "rank_outputs", launch)
    failed = [rank for rank, status in enumerate(ended) if status]
    if not failed and "raised" not in _gathered(cluster, "notes", launch):
        return Ended, f"The script ended {when}.", "\n".join([outputs[0], *ranks[:1]]).strip()
    if raised := [rank for rank, output in enumerate(ranks) if RAISED.search(output)]:
        rank = min(raised, key=lambda each: bool(PEER_DIED.search(ranks[each])))
        killed = PEER_DIED.search(ranks[rank]) and IN_USE.search(outputs[0])
        if not killed:
            return Crashed, f"Rank {rank} of {len(ranks)} of the script crashed {when}.", ranks[rank]
    rank = min(failed or [0], key=lambda each: bool(PEER_DIED.search(outputs[each])))
    who = f"Rank {rank} of {len(ended)} of the script" if len(ended) > 1 else "The script"
    how = f": it died {how_it_ended(status)}" if (status := ended[rank]) else ""
    return Crashed, f"{who} crashed {when}{how}.", "\n".join([outputs[rank], *ranks[:1]]).strip()


def death(cluster: Cluster, launch: int, passes: int) -> RunFailed:
    when = f"after {passes} or more backward passes" if passes else "before its first training step"
    kind, sentence, output = _ending(cluster, launch, when)
    said = sentence + quoted(output) + _closed_network(cluster, launch, output if kind is Crashed else "")
    if kind is Ended and passes:
        return Ended(said)
    if not passes and "srun" in _gathered(cluster, "notes", launch):
        return RunFailed(f"{said}\n{NO_SRUN}")
    if folder := next(filter(None, cluster.call_all("full_disk", output)), None):
        return RunFailed(
            f"{said}\nThe disk that holds {folder} is full. The files that the script writes during a diagnosis are "
            "kept there: set TMPDIR to a folder with more room."
        )
    if blocked := next(filter(None, cluster.call_all("blocked_write", launch, output)), None):
        return RunFailed(
            f"{said}\nscalelab kept the script from really writing {blocked[0]}. If that is why it failed, add "
            f"`writable` {blocked[1]}\n{blocked[2]}"
        )
    if kind is Ended and any(cluster.call_all("is_in_background", launch)):
        return Ended(f"{said}\nA Python runs on in the background. If it is the training, remove the & or add wait.")
    if len(cluster.running()) > 1 and (NO_MEMORY.search(said) or IN_USE.search(said)):
        return Crowded(said)
    return kind(said)


def hang(cluster: Cluster, launch: int, what: str) -> Hung:
    joined = [note.split("-") for note in set(_gathered(cluster, "notes", launch)) if note.startswith("joins-")]
    if joined and len(joined) < int(world := joined[0][-1]):
        what += f" It waits for a world size of {world} in init_process_group, and only {len(joined)} came."
    cluster.call_all("show_stacks", launch)
    time.sleep(0.3)
    outputs = (_outputs(cluster, "rank_outputs", launch) or _outputs(cluster, "outputs", launch))[:4]
    what += "".join(quoted(o, f"Rank {n}'s" if len(outputs) > 1 else "Its") for n, o in enumerate(outputs))
    return Hung(what + _closed_network(cluster, launch, ""))
