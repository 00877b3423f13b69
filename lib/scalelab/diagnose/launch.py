"""One way of starting the script, and its ranks while they run: gives orders, and says what went wrong."""

import queue
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from scalelab.answers import harmless
from scalelab.diagnose import failures
from scalelab.diagnose.cluster import Cluster
from scalelab.diagnose.failures import Crashed
from scalelab.diagnose.wire import Message, Wire
from scalelab.errors import RunFailed

POLL_S, LEAST_PATIENCE_S, SLOWEST = 0.25, 30, 10  # a block counts as hung after 30 s and ten times its usual time
COMPILING_PATIENCE, SAVING_PATIENCE_S = 5, 600
_numbers = count()


class OutOfTime(Exception):
    pass


class Budget:
    def __init__(self, seconds: float, startup_s: float) -> None:
        self.seconds, self.startup_s, self._began = seconds, startup_s, time.monotonic()

    def spent(self) -> float:
        return time.monotonic() - self._began

    def left(self) -> float:
        return self.seconds - self.spent()

    def refund(self, seconds: float) -> None:
        self._began += seconds

    def renew(self) -> None:
        self._began = time.monotonic()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Stops the clock. It may be nested."""
        spent_s = self.spent()
        try:
            yield
        finally:
            self._began = time.monotonic() - spent_s


@dataclass(eq=False)
class Launch:
    cluster: Cluster
    budget: Budget
    ranks: int = 0  # copies of the command, started as torchrun would; or 0 for the command as it is
    limit: int | None = None  # of the GPUs that it sees, of nn.DataParallel's replicas, and of its launcher's ranks
    environment: dict[str, str | None] = field(default_factory=dict)
    shares_gpus: int = 0  # this many, among more ranks
    launcher: bool = False  # the command has one of its own, whose count is to be lowered
    slurm: bool = False  # the script needs Slurm's variables
    variables: dict[str, str | None] = field(default_factory=dict)  # these hold even if the command sets them
    arguments: list[str] = field(default_factory=list)  # added to the command
    plugin: Message | None = None  # names a "module" whose install() and attach() get this in the script's processes
    may_hang: bool = False  # and not by the script's fault. That is waited out, at no cost to the budget

    number: int | None = None
    hellos: list[Message] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    passes: int = 0
    saved_at: list[int] = field(default_factory=list)  # in backward passes
    saving_s: float = 0  # how long a checkpoint had taken when the budget ran out
    blocked: str = ""  # a path that it could not write, and did without
    refused: list[str] = field(default_factory=list)  # likewise, hosts that it could not reach
    _wires: list[Wire] = field(default_factory=list)

    @property
    def workers(self) -> int:
        return max(len(self.hellos), len(self.hellos[0]["cards"]))

    def _environment(self, rank: int, port: int) -> dict[str, str | None]:
        groups = [node["group"] for node in self.cluster.descriptions[: self.ranks]] if self.cluster.size > 1 else []
        values: dict[str, Any] = {
            "WORLD_SIZE": self.ranks,
            "ROLE_WORLD_SIZE": self.ranks,
            "LOCAL_WORLD_SIZE": groups.count(groups[rank]) if groups else self.ranks,
            "GROUP_WORLD_SIZE": len(set(groups)) or 1,
            "MASTER_ADDR": self.cluster.host,
            "MASTER_PORT": port,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        if not groups:  # else the real torchrun has set these
            values |= {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
            values |= {"TORCHELASTIC_RUN_ID": "scalelab", "TORCHELASTIC_RESTART_COUNT": 0}
            values["OMP_NUM_THREADS"] = self.cluster.program.environment.get("OMP_NUM_THREADS", 1)
        return {name: str(value) for name, value in values.items()} | self.environment

    def start(self) -> None:
        """Run the script up to the end of its first backward pass."""
        cluster, self.number = self.cluster, next(_numbers)
        cluster.inboxes[self.number] = queue.Queue()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        environments = [self._environment(rank, port) for rank in range(self.ranks)] or [self.environment]
        settings = {"host": cluster.host, "port": cluster.port, "token": cluster.token, "launch": self.number}
        settings |= {name: getattr(self, name) for name in ("ranks", "limit", "shares_gpus", "launcher", "slurm")}
        settings |= {"one_machine": cluster.size == 1, "variables": self.variables}
        settings |= {"arguments": self.arguments, "plugin": self.plugin}
        self.passes, self.saved_at = 0, []
        with self.budget.aside(), self._stopped_on_failure():
            for node, own in enumerate([environments] if cluster.size == 1 else [[each] for each in environments]):
                here = {"gpus": cluster.descriptions[node]["gpus"], "peers": cluster.peers(node)}
                cluster.call(node, "start", settings | here, own)
            self._greet()
        self.passes = 1

    def _greet(self) -> None:
        greeted: dict[int, tuple[Wire, Message]] = {}
        began, polls = time.monotonic(), count()
        while not greeted or len(greeted) < next(iter(greeted.values()))[1]["world"]:
            if found := self._next():
                if found[1]["rank"] in greeted:
                    raise Crashed("Several of the script's processes train without a common process group.")
                greeted[found[1]["rank"]] = found
            elif not greeted and next(polls) % 4 == 0 and any(self.cluster.call_all("has_escaped", self.number)):
                raise RunFailed(failures.ESCAPED)
            elif (waited_s := time.monotonic() - began) > self.budget.startup_s and waited_s > self.startup_limit_s():
                raise self._hung(
                    f"The script made no training step in {waited_s:.0f} s: it hangs, or never calls backward(). "
                    "If it only starts slowly, raise `startup_s`."
                )
        self._wires, self.hellos = (list(each) for each in zip(*(greeted[r] for r in sorted(greeted)), strict=True))
        self.read_notes()

    def startup_limit_s(self) -> float:
        self.read_notes()
        return self.budget.startup_s * (COMPILING_PATIENCE if "compiles" in self.notes else 1)

    def read_notes(self) -> None:
        if self.number is not None:
            self.notes.update(*self.cluster.call_all("notes", self.number))

    def read_blocked(self) -> None:
        if self.number is not None:
            self.refused = failures.refused_hosts(self.cluster, self.number, "") or self.refused
        if self.number is not None and not self.blocked:
            self.blocked = next(filter(None, self.cluster.call_all("blocked_path", self.number)), "")

    def run(self, order: Message, usual_s: float | None) -> list[Message]:
        """Let every rank run a block, and return their replies. Without `usual_s`, the block is part of start-up."""
        replies = self._exchange(order, usual_s)
        self.passes += order.get("untimed", 0) + order["passes"]
        return replies

    def ask(self, question: str, usual_s: float | None = None, **details: Any) -> list[Any]:
        return [reply["answer"] for reply in self._exchange({"ask": question} | details, usual_s)]

    def _exchange(self, order: Message, usual_s: float | None) -> list[Message]:
        patience_s = self.startup_limit_s() if usual_s is None else max(LEAST_PATIENCE_S, SLOWEST * usual_s)
        replies: dict[Wire, Message] = {}
        lone = self._wires[order["alone"]] if "alone" in order else None
        heard_at, evaluating, saving = time.monotonic(), False, False
        with self._stopped_on_failure():
            for wire in self._wires:
                wire.send(order)
            while len(replies) < len(self._wires):
                if found := self._next():
                    wire, message = found
                    if wire not in self._wires:
                        raise Crashed("Several of the script's processes train without a common process group.")
                    if wire is lone and message.get("event") not in ("evaluating", "saving"):
                        for other in set(self._wires) - {lone}:
                            other.send({"event": "go"})
                    if "event" not in message:
                        replies[wire] = message
                    if message.get("event") == "saving":
                        saving, self.saved_at = True, sorted({*self.saved_at, message["passes"]})
                    heard_at, evaluating = time.monotonic(), evaluating or message.get("event") == "evaluating"
                silent_s = time.monotonic() - heard_at
                late = usual_s is not None and self.budget.left() < 0 and not self.may_hang
                stuck = silent_s > patience_s or (late and silent_s > max(5, SLOWEST * (usual_s or 0)))
                if saving and silent_s < SAVING_PATIENCE_S:
                    stuck, self.saving_s = False, silent_s if late else 0
                if stuck and not (evaluating and usual_s is not None):  # an evaluation may use up the budget
                    self.budget.refund(silent_s if self.may_hang else 0)
                    when = f"after {self.passes} or more backward passes"
                    raise self._hung(f"The script hangs {when}: nothing came for {silent_s:.0f} s.")
                if late:
                    raise OutOfTime
        return [replies[wire] for wire in self._wires]

    def _next(self) -> tuple[Wire, Message] | None:
        """The next message, if one comes soon. Raises if the script has ended."""
        assert self.number is not None
        try:
            wire, message = self.cluster.inboxes[self.number].get(timeout=POLL_S)
        except queue.Empty:
            if any(status is not None for status in failures.statuses(self.cluster, self.number)):
                raise failures.death(self.cluster, self.number, self.passes) from None
            return None
        if message is None:
            raise failures.death(self.cluster, self.number, self.passes)
        return wire, message

    def _hung(self, what: str) -> RunFailed:
        assert self.number is not None
        return failures.hang(self.cluster, self.number, what)

    @contextmanager
    def _stopped_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (RunFailed, OutOfTime) as failure:
            if isinstance(failure, failures.ScriptFailed):
                failure.hidden = harmless.command([*self.cluster.program.typed, *self.arguments]).hidden
            self.stop()
            raise

    def stop(self) -> None:
        if self.number is not None:
            self.read_notes()
            self.read_blocked()
            self.cluster.call_all("stop", self.number)
            del self.cluster.inboxes[self.number]
        self.number = None
