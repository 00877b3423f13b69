"""The machines of a diagnosis: this one, or under torchrun all of the job's, whose first rank coordinates."""

import hmac
import os
import queue
import secrets
import socket
import threading
from collections import defaultdict
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

from scalelab.diagnose.node import Node
from scalelab.diagnose.program import Program
from scalelab.diagnose.wire import Message, Wire, connect
from scalelab.errors import RunFailed
from scalelab.sandbox.guard import Permissions
from scalelab.sandbox.hosts import Host
from scalelab.sandbox.network import Peers, addresses_of

JOIN_LIMIT_S = 300
AGENTS = -1  # stands in for a launch's number
Inbox = queue.Queue[tuple[Wire, Message | None]]


def torchrun_rank() -> tuple[int, int]:
    """This process's rank and the job's size, or (0, 1)."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _torchrun_store() -> Any:
    import torch.distributed as dist

    store, *_ = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_LIMIT_S)))
    return dist.PrefixStore(f"scalelab/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


class Cluster:
    """Listens for the script's ranks and for the other machines. Whoever lacks the token is hung up on."""

    def __init__(self, program: Program, permissions: Permissions) -> None:
        self.program, self.size = program, torchrun_rank()[1]
        self.host = os.environ["MASTER_ADDR"] if self.size > 1 else "127.0.0.1"
        both = self.size > 1 and socket.has_dualstack_ipv6()
        self._server = socket.create_server(
            ("" if self.size > 1 else self.host, 0),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=4096,
        )
        self.port, self.token = self._server.getsockname()[1], secrets.token_hex(16)
        self.inboxes: dict[int, Inbox] = {AGENTS: queue.Queue()}
        self.descriptions: list[dict[str, Any]] = []
        self._agents: dict[int, Wire] = {}
        self._node = Node(program, permissions, secrets.token_hex(6), 0)
        threading.Thread(target=self._accept, daemon=True).start()

    def join(self) -> None:
        if self.size > 1:
            (store := _torchrun_store()).set("coordinator", f"{self.port} {self.token} {self._node.name}")
            while len(self._agents) < self.size - 1:
                wire, hello = self._from_agent(JOIN_LIMIT_S)
                self._agents[hello["node"]] = wire
            del store
        self.descriptions = self.call_all("describe")

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._listen, args=(Wire(self._server.accept()[0]),), daemon=True).start()

    def _listen(self, wire: Wire) -> None:
        with closing(wire):
            message = wire.receive()
            if not message or not hmac.compare_digest(str(message.pop("token", "")).encode(), self.token.encode()):
                return
            inbox = self.inboxes.get(message["launch"], queue.Queue())
            while message is not None:
                inbox.put((wire, message))
                message = wire.receive()
            inbox.put((wire, None))

    def _from_agent(self, limit_s: float) -> tuple[Wire, Message]:
        try:
            wire, message = self.inboxes[AGENTS].get(timeout=limit_s)
        except queue.Empty:
            raise RunFailed(f"Another rank of this torchrun job has not answered for {limit_s} s.") from None
        if message is None:
            raise RunFailed("Another rank of this torchrun job has ended. Its own output says why.")
        return wire, message

    def call(self, node: int, method: str, *args: Any) -> Any:
        if node == 0:
            return getattr(self._node, method)(*args)
        self._agents[node].send({"method": method, "args": args})
        return self._from_agent(120)[1]["value"]

    def call_all(self, method: str, *args: Any) -> list[Any]:
        return [self.call(node, method, *args) for node in range(self.size)]

    def peers(self, node: int) -> Peers:
        """Its own come last, since every machine has the loopback address."""
        if self.size == 1:
            return {}
        first_ports = next(iter(self.descriptions[0]["peer"].values()))
        peers = {address.name: first_ports for address in addresses_of(Host(self.host))}  # it may be no interface's
        for each in [*self.descriptions, self.descriptions[node]]:
            peers |= each["peer"]
        return peers

    def running(self) -> list[int]:
        """The launches that are alive."""
        return [launch for launch in self.inboxes if launch != AGENTS]

    def others_cpu_s(self) -> dict[int, tuple[float, int]]:
        """For each machine, a counter of the time that its allowed cores gave to others, and how many those are."""
        busy: dict[int, dict[int, float]] = defaultdict(dict)
        own: dict[int, float] = defaultdict(float)
        for node, counters in zip(self.descriptions, self.call_all("cpu_counters"), strict=True):
            busy[node["machine"]].update(counters["busy_s"])
            own[node["machine"]] += counters["own_s"]
        return {machine: (sum(cores.values()) - own[machine], len(cores)) for machine, cores in busy.items()}

    def close(self) -> None:
        try:
            for wire in self._agents.values():
                wire.send({"method": "close"})
            with suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()
        finally:
            self._node.close()


def open_cluster(program: Program, permissions: Permissions) -> Cluster:
    cluster = Cluster(program, permissions)
    try:
        cluster.join()
    except BaseException:
        cluster.close()
        raise
    return cluster


def assist(program: Program, permissions: Permissions) -> None:
    """What every torchrun rank but the first does: start and end its part of the script when told to."""
    port, token, name = _torchrun_store().get("coordinator").decode().split()
    hello = {"token": token, "launch": AGENTS, "node": (rank := torchrun_rank()[0])}
    with (
        closing(Node(program, permissions, name, rank)) as node,
        closing(connect(os.environ["MASTER_ADDR"], int(port), hello)) as wire,
    ):
        while (request := wire.receive()) is not None:
            if request["method"] == "close":
                return
            wire.send({"value": getattr(node, request["method"])(*request["args"])})
    raise RunFailed("The first rank of this torchrun job has ended. Its own output says why.")
