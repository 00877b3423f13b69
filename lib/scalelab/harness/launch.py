"""One way of starting the script, and its ranks while they run."""

import math
import queue
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, repeat
from typing import Any, TypeVar

from scalelab.answers import harmless
from scalelab.errors import RunFailed
from scalelab.harness import failures
from scalelab.harness.budget import Budget, OutOfTime
from scalelab.harness.cluster import Cluster, Inbox
from scalelab.harness.connection import Connection
from scalelab.harness.messages import (
    HARDWARE,
    Answer,
    Block,
    BlockReport,
    Note,
    Question,
    RankInfo,
    Rehearsed,
    Reply,
    Request,
    Saving,
    Signal,
    StandsFor,
    Told,
)
from scalelab.harness.node import Node, Running
from scalelab.links.link import FREE
from scalelab.results.format import WorkerKind
from scalelab.sandbox.sandbox import Obstacles, Variables

POLL_S = 0.25
LEAST_PATIENCE_S = 30
SLOWEST = 10  # a block counts as hung after this many times its usual time
COMPILING_PATIENCE = 5  # times that for a start-up
SAVING_PATIENCE_S = 600
IDLE_SHARE = 0.05  # of a core; polling takes less
MOST_MEMORY_SHARE = 0.9  # of a GPU, for all launches together
NO_GROUP = "Several of the script's processes train without a common process group."
TRAINS_ALONE = (
    "The script does not join a process group, so more GPUs would each train alone. Wrap its model in "
    "DistributedDataParallel or FSDP, or give the arguments with which it does that."
)
T = TypeVar("T")
_numbers = count()


class Launch:
    def __init__(self, cluster: Cluster, budget: Budget, request: Request) -> None:
        self.cluster = cluster
        self.budget = budget
        self.request = request
        self.may_hang = False  # and not by the script's fault. That is waited out, at no cost to the budget
        self.number = -1
        self.ranks: list[RankInfo] = []
        self.notes: list[Told] = []
        self.passes = 0
        self.saved_at: set[int] = set()  # in backward passes
        self.started_s = 0.0  # how long its start-up took
        self.saving_s = 0.0  # how long a checkpoint had taken when the budget ran out
        self.obstacles: list[Obstacles] = []  # of each node, once it has been stopped
        self._connections: list[Connection] = []

    def varied(self, **changes: Any) -> "Launch":
        """A new one, with these changes to the request."""
        return Launch(self.cluster, self.budget, self.request._replace(**changes))

    def gather(self, method: Callable[..., list[T]], *args: bool) -> list[T]:
        """What each node knows of it."""
        return self.cluster.gather(Node.ask, self.number, method.__name__, *args)

    def told(self, kind: type[T]) -> list[T]:
        return [note for note in self.notes if isinstance(note, kind)]

    @property
    def is_alive(self) -> bool:
        return self.number in self.cluster.inboxes

    @property
    def first(self) -> RankInfo:
        return self.ranks[0]

    @property
    def on_gpu(self) -> bool:
        return self.first.device == "cuda"

    @property
    def workers(self) -> int:
        return max(self.first.world_size, len(self.first.gpus))

    @property
    def stands_for(self) -> StandsFor:
        return [StandsFor(1, 1), *self.told(StandsFor)][-1]

    @property
    def rehearsed_links(self) -> str:
        return self.request.rehearsed.fabric.used_by(*self.stands_for).names if self.request.rehearsed else ""

    @property
    def ranks_per_machine(self) -> Counter[int]:
        return Counter(self.cluster.nodes[rank.node].machine for rank in self.ranks)

    @property
    def cores_per_rank(self) -> float:
        """Of the cores that the ranks may use together, since a launcher may bind each to some."""
        cpus: dict[int, set[int]] = defaultdict(set)
        cores = {}
        for rank in self.ranks:
            node = self.cluster.nodes[rank.node]
            cpus[node.machine].update(rank.cpus or range(node.cores))
            cores[node.machine] = max(1, int(min(len(cpus[node.machine]), node.quota or math.inf)))
        return min(cores[machine] / ranks for machine, ranks in self.ranks_per_machine.items())

    @property
    def replicas_per_gpu(self) -> int:
        return max(Counter(gpu for rank in self.ranks for gpu in rank.gpus).values(), default=0)

    @property
    def worker_kind(self) -> WorkerKind:
        if self.request.rehearsed and self.workers > 1:
            return "rehearsed"
        if self.first.gpus:
            return "shared-gpu" if self.replicas_per_gpu > 1 else "gpus"
        return "cores" if self.cores_per_rank >= 1 else "shared-cores"

    def has_room_for(self, launches: float) -> bool:
        """Whether that many like it fit on its GPU. It must be the only one that runs."""
        return (1 - self.ask(HARDWARE)[0].free_share) * launches < MOST_MEMORY_SHARE

    def _as_torchrun(self, rank: int, port: int) -> Variables:
        copies = self.request.copies
        groups = [node.group for node in self.cluster.nodes[:copies]] if self.cluster.size > 1 else []
        values: dict[str, Any] = {
            "WORLD_SIZE": copies,
            "ROLE_WORLD_SIZE": copies,
            "LOCAL_WORLD_SIZE": groups.count(groups[rank]) if groups else copies,
            "GROUP_WORLD_SIZE": len(set(groups)) or 1,
            "MASTER_ADDR": self.cluster.address.host,
            "MASTER_PORT": port,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        if not groups:  # else the real torchrun has set these
            values |= {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
            values |= {"TORCHELASTIC_RUN_ID": "scalelab", "TORCHELASTIC_RESTART_COUNT": 0}
            values["OMP_NUM_THREADS"] = self.cluster.program.environment.get("OMP_NUM_THREADS", 1)
        return {name: str(value) for name, value in values.items()}

    def start(self) -> None:
        """Run the script up to the end of its first backward pass."""
        with self.budget.aside(), self._stopped_on_failure():
            if not self.is_alive:
                self.begin()
            self._greet()
            if self.stands_for.gpus > self.first.world_size:
                raise failures.Unrehearsable(TRAINS_ALONE)
        self.passes = 1
        self.started_s = time.monotonic() - self._began

    def begin(self) -> None:
        """Start its processes, and do not wait for them."""
        cluster = self.cluster
        self._began = time.monotonic()
        self.number = next(_numbers)
        cluster.inboxes[self.number] = Inbox()
        self.notes = cluster.inboxes[self.number].notes
        self.passes = 0
        self.saved_at = set()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        copies = [self._as_torchrun(rank, port) for rank in range(self.request.copies)] or [{}]
        copies = [each | dict.fromkeys(self.request.unset) for each in copies]
        address = cluster.address._replace(launch=self.number)
        for node, own in enumerate([copies] if cluster.size == 1 else [[each] for each in copies]):
            cluster.call(node, Node.start, self.request, address, own, cluster.peers(node))

    def _greet(self) -> None:
        greeted: dict[Connection, RankInfo] = {}
        began = time.monotonic()
        polls = count()
        expected = 1
        idleness = self._idleness()
        while len(greeted) < expected:
            connection, info = self._next()
            waited_s = time.monotonic() - began
            if connection:
                if info.rank in (each.rank for each in greeted.values()):
                    raise failures.Crashed(NO_GROUP)
                greeted[connection] = info
                expected = 1 if self.request.rehearsed else info.world_size
            elif not greeted and next(polls) % 4 == 0 and self.gather(Running.escaped_pids):
                raise RunFailed(failures.ESCAPED)
            elif next(idleness):
                raise failures.waiting(self)
            elif waited_s > self.startup_limit_s():
                raise failures.hang(
                    self,
                    f"The script made no training step in {waited_s:.0f} s: it hangs, or never calls backward(). "
                    "If it only starts slowly, raise `startup_s`.",
                )
        self._connections = sorted(greeted, key=lambda connection: greeted[connection].rank)
        self.ranks = [greeted[connection] for connection in self._connections]

    def _idleness(self) -> Iterator[bool]:
        """Whether a rehearsed rank has done next to nothing for a long while, each time that it is asked."""
        while self.request.rehearsed:
            idle_s = self.request.rehearsed.idle_s
            began = time.monotonic()
            before_s = self.work_s()
            while time.monotonic() < began + idle_s:
                yield False
            yield self.work_s() - before_s < IDLE_SHARE * idle_s
        yield from repeat(False)

    def work_s(self, with_files: bool = True) -> float:
        return sum(self.gather(Running.work_s, with_files))

    def startup_limit_s(self) -> float:
        return self.budget.startup_s * (COMPILING_PATIENCE if Note.COMPILES in self.notes else 1)

    def run(self, block: Block, usual_s: float | None) -> list[BlockReport]:
        """Without `usual_s`, the block is part of start-up."""
        fabric = block.switches.fabric or (self.request.rehearsed or Rehearsed()).fabric
        reports = self._converse(block, usual_s, block.lone_rank, fabric != FREE)
        self.passes += block.untimed + block.passes
        return reports

    def ask(self, question: Question[Answer], *details: object, usual_s: float | None = None) -> list[Answer]:
        return self._converse((question, details), usual_s)

    def _converse(
        self, order: object, usual_s: float | None, lone_rank: int | None = None, may_idle: bool = True
    ) -> list[Any]:
        """Each rank's reply."""
        idleness = self._idleness()
        patience_s = self.startup_limit_s() if usual_s is None else max(LEAST_PATIENCE_S, SLOWEST * usual_s)
        replies: dict[Connection, object] = {}
        heard_at = time.monotonic()
        evaluating = saving = False
        with self._stopped_on_failure():
            for each in self._connections:
                each.send(order)
            while len(replies) < len(self._connections):
                connection, message = self._next()
                if connection:
                    if connection not in self._connections:
                        raise failures.Crashed(NO_GROUP)
                    heard_at = time.monotonic()
                    if isinstance(message, Saving):
                        saving = True
                        self.saved_at.add(message.passes)
                    elif message is Signal.EVALUATING:
                        evaluating = usual_s is not None  # it may use up the budget
                    elif self._connections.index(connection) == lone_rank:
                        for other in set(self._connections) - {connection}:
                            other.send(Signal.GO)
                    if isinstance(message, Reply):
                        replies[connection] = message.value
                elif not (may_idle or saving or evaluating) and next(idleness):
                    raise failures.waiting(self)
                silent_s = time.monotonic() - heard_at
                late = usual_s is not None and self.budget.left() < 0 and not self.may_hang
                stuck = silent_s > patience_s or (late and silent_s > max(5, SLOWEST * (usual_s or 0)))
                if saving and silent_s < SAVING_PATIENCE_S:
                    self.saving_s = silent_s if late else 0
                elif stuck and not evaluating:
                    self.budget.refund(silent_s if self.may_hang else 0)
                    what = f"The script hangs after {self.passes} or more backward passes"
                    raise failures.hang(self, f"{what}: nothing came for {silent_s:.0f} s.")
                if late:
                    raise OutOfTime
        return [replies[connection] for connection in self._connections]

    def _next(self) -> tuple[Connection | None, Any]:
        """The next message, if one comes soon. Raises if the script has ended."""
        if self.budget.until_deadline() < 0:
            raise OutOfTime
        try:
            connection, message = self.cluster.inboxes[self.number].get(timeout=POLL_S)
            if message is not None:
                return connection, message
        except queue.Empty:
            if set(self.gather(Running.statuses)) <= {None}:
                return None, None
        raise failures.death(self)

    @contextmanager
    def _stopped_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (RunFailed, OutOfTime) as failure:
            if isinstance(failure, failures.QuotesScript):
                failure.hidden = harmless.command([*self.cluster.program.typed, *self.request.arguments]).hidden
            self.stop()
            raise

    def stop(self) -> None:
        if self.is_alive:
            self.obstacles += self.gather(Running.all_obstacles, False)
            self.cluster.call_all(Node.stop, self.number)
            del self.cluster.inboxes[self.number]
