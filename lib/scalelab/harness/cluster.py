"""The machines of a job: this one, or under torchrun all of them, whose first rank coordinates."""

import hmac
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar

from scalelab.errors import RunFailed
from scalelab.harness.connection import Connection, connect
from scalelab.harness.messages import Address, Reply, Told
from scalelab.harness.node import Node
from scalelab.harness.program import Program
from scalelab.sandbox.guard import Permissions
from scalelab.sandbox.hosts import Host
from scalelab.sandbox.network import Peers, addresses_of

JOIN_LIMIT_S = 300
AGENTS = -1  # stands in for a launch's number
P = ParamSpec("P")
T = TypeVar("T")


class Inbox(queue.Queue[tuple[Connection, Any]]):
    """Of one launch. A message of None says that its connection has ended."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[Told] = []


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
        self.program = program
        self.size = torchrun_rank()[1]
        host = os.environ["MASTER_ADDR"] if self.size > 1 else "127.0.0.1"
        both = self.size > 1 and socket.has_dualstack_ipv6()
        self._server = socket.create_server(
            ("" if self.size > 1 else host, 0),
            family=socket.AF_INET6 if both else socket.AF_INET,
            dualstack_ipv6=both,
            backlog=4096,
        )
        self.address = Address(host, self._server.getsockname()[1], secrets.token_hex(16), AGENTS)
        self.inboxes: dict[int, Inbox] = {}  # of the launches that are alive
        self._from_agents = Inbox()
        self._agents: dict[int, Connection] = {}
        self._name = secrets.token_hex(6)
        self._node = Node(program, permissions, self._name, 0)
        self.nodes = [self._node.info]
        threading.Thread(target=self._accept, daemon=True).start()

    def join(self) -> None:
        if self.size > 1:
            store = _torchrun_store()
            store.set("coordinator", f"{self.address.port} {self.address.token} {self._name}")
            greetings = [self._from_agent(JOIN_LIMIT_S) for _ in range(1, self.size)]
            for connection, (node, info) in sorted(greetings, key=lambda greeting: greeting[1][0]):
                self._agents[node] = connection
                self.nodes.append(info)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._listen, args=[Connection(self._server.accept()[0])], daemon=True).start()

    def _listen(self, connection: Connection) -> None:
        token = self.address.token.encode()
        with closing(connection), suppress(OSError, TypeError):  # it may hang up at any point
            if not hmac.compare_digest(connection.incoming.read(len(token)), token):
                return
            launch, message = connection.receive()
            inbox = self._from_agents if launch == AGENTS else self.inboxes.get(launch, Inbox())
            if isinstance(message, Told):
                inbox.notes.append(message)
                return
            while message is not None:
                inbox.put((connection, message))
                message = connection.receive()
            inbox.put((connection, None))

    def _from_agent(self, limit_s: float) -> tuple[Connection, Any]:
        try:
            connection, message = self._from_agents.get(timeout=limit_s)
        except queue.Empty:
            raise RunFailed(f"Another rank of this torchrun job has not answered for {limit_s} s.") from None
        if message is None:
            self._from_agents.put((connection, None))  # so that no later call waits for it
            raise RunFailed("Another rank of this torchrun job has ended. Its own output says why.")
        return connection, message

    def call(self, node: int, method: Callable[Concatenate[Node, P], T], *args: P.args, **_: P.kwargs) -> T:
        if node == 0:
            return method(self._node, *args, **_)
        self._agents[node].send((method.__name__, args))
        value: T = self._from_agent(120)[1].value
        return value

    def call_all(self, method: Callable[..., T], *args: object) -> list[T]:
        return [self.call(node, method, *args) for node in range(self.size)]

    def gather(self, method: Callable[..., Iterable[T]], *args: object) -> list[T]:
        return [each for own in self.call_all(method, *args) for each in own]

    def peers(self, node: int) -> Peers:
        """Its own come last, since every machine has the loopback address."""
        if self.size == 1:
            return {}
        first_ports = next(iter(self.nodes[0].peers.values()))
        peers = {each.name: first_ports for each in addresses_of(Host(self.address.host))}  # it may be no interface's
        for info in [*self.nodes, self.nodes[node]]:
            peers |= info.peers
        return peers

    def close(self) -> None:
        try:
            for connection in self._agents.values():
                connection.send(("", ()))
            with suppress(OSError):
                self._server.shutdown(socket.SHUT_RDWR)
            self._server.close()
        finally:
            self._node.close()


def assist(program: Program, permissions: Permissions) -> None:
    """What every torchrun rank but the first does: start and end its part of the script when told to."""
    port, token, name = _torchrun_store().get("coordinator").decode().split()
    address = Address(os.environ["MASTER_ADDR"], int(port), token, AGENTS)
    rank = torchrun_rank()[0]
    with closing(Node(program, permissions, name, rank)) as node, closing(connect(address, (rank, node.info))) as first:
        for method, args in iter(first.receive, None):
            if not method:
                return
            first.send(Reply(getattr(node, method)(*args)))
    raise RunFailed("The first rank of this torchrun job has ended. Its own output says why.")
