"""Says why a launch has ended or hangs."""

import re
import shlex
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from scalelab.answers import harmless
from scalelab.errors import BadInput, RunFailed
from scalelab.harness.messages import Joins, Note, Refusal, Request, Shortage
from scalelab.harness.node import Node, Running
from scalelab.harness.program import shown_path
from scalelab.harness.setup import Place
from scalelab.results.privacy import scrub, without
from scalelab.sandbox.sandbox import Obstacles
from scalelab.timing.processes import NO_MEMORY, how_it_ended

if TYPE_CHECKING:
    from scalelab.harness.launch import Launch

PEER_DIED = re.compile("closed by peer|reset by peer|remote process exited|Broken pipe")
RAISED = re.compile(r"Traceback \(most recent|Fatal Python error")
IN_USE = re.compile(r"busy or unavailable|[Aa]ddress already in use|EADDRINUSE|exitcode *: -9")
USERS_FRAME = re.compile(r'File "(?!<|.*(?:-packages|lib/python3|lib/scalelab))(.+)", line (\d+) in')
MOST_HOSTS = 3
LOST = 'The command does not pass added arguments on to the script. In a shell script, end its line with "$@".'
ESCAPED = (
    "The command starts a Python that scalelab is not in. Keep the old PYTHONPATH where you set it, as in "
    "PYTHONPATH=src:$PYTHONPATH ($$PYTHONPATH in a Makefile), and leave out Python's -I, -E and -S."
)


class QuotesScript(RunFailed):
    hidden: Sequence[str] = ()  # values of its command, which a page does not show


class Crowded(QuotesScript):
    """It lacked something that another launch holds: memory, a GPU in exclusive mode, or a port."""


class ScriptFailed(QuotesScript):
    pass


class Crashed(ScriptFailed):
    pass


class RanOut(Crashed):
    """Of memory, with nothing else of ours running."""

    shortage: Shortage
    request: Request


class Hung(ScriptFailed):
    pass


class Ended(ScriptFailed):
    """The script came to its end."""


class Unrehearsable(QuotesScript, BadInput):
    """One rank cannot stand for this job."""


def _refusal(what: str, place: Place | None, more: str = "") -> Unrehearsable:
    where = f" at {shown_path(place[0])}:{place[1]}" if place else ""
    return Unrehearsable(f"The script cannot be rehearsed by one rank: it {what}{where}.{more}")


def error_line(error: Exception) -> str:
    lines = [line.removeprefix("  | ").strip() for line in str(error).splitlines()]
    telling = [line for line in lines[1:] if re.search("Error|Exception|: error: ", line)]
    return (telling or lines[:1])[-1]


def last_line(error: Exception) -> str:
    """As a page may show it."""
    line = without(list(getattr(error, "hidden", ())), error_line(error))
    return scrub(harmless.log_line(line[:3000]))[:300]


def quoted(output: str, whose: str = "Its") -> str:
    lines = [f"\n  | {line}" for line in output.splitlines() if not re.search(r"scalelab.\w+.inside.*\d+ in", line)]
    return f"\n{whose} output:{''.join(lines)}" if lines else "\nIt printed nothing."


def outputs_of(launch: "Launch", method: Callable[..., list[str]] = Running.outputs) -> list[str]:
    secrets = harmless.command(launch.cluster.program.typed).secrets
    return [without(secrets, output) for output in launch.gather(method)]


def refused_hosts(obstacles: list[Obstacles], crashed: bool = False) -> list[str]:
    """The last few."""
    hosts = [host for each in obstacles for host in each.hosts + each.offline_hosts * crashed]
    return list(dict.fromkeys(hosts))[-MOST_HOSTS:]


def _closed_network(refused: list[str]) -> str:
    if not refused:
        return ""
    flags = " ".join(f"`allow_hosts` {shlex.quote(host)}" for host in refused)
    is_remote = any(re.match(r"(?!127\.)\d+\.\d|\[\w", host) for host in refused)
    by_name = "\nIf a name leads there, give that name in full, since its address can change." * is_remote
    return (
        f"\nscalelab kept the script from reaching {', '.join(refused)}. If it needs that, add {flags}{by_name}\n"
        "What it sends there then really arrives, and a diagnosis spoils the weights. It is safer to switch uploads "
        "and notices off, and to download what it needs beforehand."
    )


def _ending(launch: "Launch", when: str) -> tuple[type[ScriptFailed], str]:
    """How it ended, and a sentence that says so, with the output that shows why."""
    for waited in range(100):  # for the rank that was first to fail, or for a parent to report on its workers
        statuses = launch.gather(Running.statuses)
        if None not in statuses or (any(statuses) and waited >= 5):
            break
        time.sleep(0.1)
    outputs = outputs_of(launch)
    ranks = outputs_of(launch, Running.rank_outputs)
    failed = [rank for rank, status in enumerate(statuses) if status]
    rank = min(failed or [0], key=lambda each: bool(PEER_DIED.search(outputs[each])))
    output = quoted("\n".join([outputs[rank], *ranks[:1]]).strip())
    if not failed and Note.RAISED not in launch.notes:
        return Ended, f"The script ended {when}.{output}"
    raised = [each for each in ranks if RAISED.search(each)]
    for first in sorted(raised, key=lambda each: bool(PEER_DIED.search(each)))[:1]:
        if not (PEER_DIED.search(first) and IN_USE.search(outputs[0])):  # or another one was killed
            return Crashed, f"Rank {ranks.index(first)} of {len(ranks)} of the script crashed {when}.{quoted(first)}"
    who = f"Rank {rank} of {len(statuses)} of the script" if len(statuses) > 1 else "The script"
    status = statuses[rank]
    how = f": it died {how_it_ended(status)}" if status else ""
    return Crashed, f"{who} crashed {when}{how}.{output}"


def death(launch: "Launch") -> RunFailed:
    for note in launch.told(Refusal):
        return _refusal(*note)
    when = f"after {launch.passes} or more backward passes" if launch.passes else "before its first training step"
    kind, said = _ending(launch, when)
    is_crowded = len(launch.cluster.inboxes) > 1 and (NO_MEMORY.search(said) or IN_USE.search(said))
    obstacles = launch.gather(Running.all_obstacles, True)
    said += _closed_network(refused_hosts(obstacles, kind is Crashed))
    if kind is Ended and launch.passes:
        return Ended(said)
    for each in obstacles:
        if each.full_disk:
            return RunFailed(
                f"{said}\nThe disk that holds {each.full_disk} is full. The files that the script writes during a "
                "diagnosis are kept there: set TMPDIR to a folder with more room."
            )
    said += next((each.write.advice() for each in obstacles if each.write), "")
    if kind is Ended and launch.gather(Running.python_pids):
        said += "\nA Python runs on in the background. If it is the training, remove the & or add wait."
    shortages = launch.told(Shortage)
    if shortages and NO_MEMORY.search(said) and not is_crowded:
        failure = RanOut(said)
        failure.shortage = shortages[-1]
        failure.request = launch.request
        return failure
    return Crowded(said) if is_crowded else kind(said)


def _stacks(launch: "Launch") -> list[str]:
    launch.cluster.call_all(Node.show_stacks, launch.number)
    time.sleep(0.3)
    return outputs_of(launch, Running.rank_outputs) or outputs_of(launch)


def waiting(launch: "Launch") -> Unrehearsable:
    """Of a rehearsed rank that does nothing."""
    output = _stacks(launch)[0]
    places = [(file, int(line)) for file, line in USERS_FRAME.findall(output)]
    more = f" If it only starts slowly, give `startup_s`.{quoted(output)}"
    return _refusal("seems to wait for another rank's file or message", next(iter(places), None), more)


def hang(launch: "Launch", what: str) -> Hung:
    joined = list(set(launch.told(Joins)))
    if joined and len(joined) < joined[0].world_size:
        what += (
            f" It waits for a world size of {joined[0].world_size} in init_process_group, and only {len(joined)} came."
        )
    outputs = _stacks(launch)
    for rank, output in enumerate(outputs[:4]):
        what += quoted(output, f"Rank {rank}'s" if len(outputs) > 1 else "Its")
    return Hung(what + _closed_network(refused_hosts(launch.gather(Running.all_obstacles, True))))
