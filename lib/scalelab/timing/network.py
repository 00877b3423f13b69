"""Worker environments that change how two ranks reach each other: a rate-limited link, or one of NCCL's transports."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from scalelab.timing.environments import Placement, Unavailable, held, with_variables
from scalelab.timing.processes import NCCL_LOG

LINK = "scalelab0"  # exists only inside our own namespaces, so no command here can touch the host's network
SUBNET = "10.213.0"
# Above the 64 KiB in which TCP hands packets down, which the limiter would otherwise have to cut up.
LEAST_BURST_BYTES = 96 * 1024
BURST_S = 0.001
QUEUE_BYTES = 16 * 2**20


def _tool(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if not path:
        raise Unavailable(f"The {name} command is missing. iproute2 has ip and tc, and util-linux unshare and nsenter.")
    return path


def _run(command: list[str]) -> None:
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if ended.returncode:
        raise Unavailable(f"The kernel refused a rate-limited link: {ended.stderr.strip().rstrip('.')}.")


def _limit_command(mbit_s: float) -> list[str]:
    burst = max(LEAST_BURST_BYTES, int(mbit_s * 1e6 / 8 * BURST_S))
    limits = ["rate", f"{int(mbit_s * 1e6)}bit", "burst", str(burst), "limit", str(QUEUE_BYTES)]
    return [_tool("tc"), "qdisc", "replace", "dev", LINK, "root", "tbf", *limits]


def limit_link(mbit_s: float) -> None:
    """Limit what this worker sends. Called inside its namespace."""
    _run(_limit_command(mbit_s))


def _over_sockets(rank: int) -> dict[str, str]:
    """NCCL takes ranks with different host ids for different machines, as it does containers."""
    return {"NCCL_HOSTID": f"scalelab-{rank}", "NCCL_MNNVL_ENABLE": "0", "NCCL_NET": "Socket"}


@contextmanager
def linked_namespaces() -> Iterator[Placement]:
    """Two network namespaces, joined by a veth pair and by nothing else.

    They have no names. Each is held by a process that ends when our pipe to it closes, so the kernel removes them
    however scalelab ends.
    """
    if sys.platform != "linux":
        raise Unavailable("Network namespaces need Linux.")
    ip, unshare, nsenter = map(_tool, ("ip", "unshare", "nsenter"))
    with ExitStack() as holders:

        def hold(command: list[str]) -> int:
            waiting = [*command, "sh", "-c", "echo ready; exec cat"]
            return holders.enter_context(held(waiting, "This user may not create network namespaces"))

        user = ["--user", "--preserve-credentials"]
        try:  # a user namespace needs no privileges, and root can do without one
            first = hold([unshare, "--map-root-user", "--net"])
        except Unavailable:
            first = hold([unshare, "--net"])
            user = []

        def inside(pid: int) -> list[str]:
            return [nsenter, "--target", str(pid), "--net", *user]

        pids = [first, hold([*inside(first), unshare, "--net"])]
        _run([*inside(first), ip, "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", str(pids[1])])
        for rank, pid in enumerate(pids):
            _run([*inside(pid), ip, "address", "add", f"{SUBNET}.{rank + 1}/30", "dev", LINK])
            for device in ("lo", LINK):
                _run([*inside(pid), ip, "link", "set", device, "up"])
            _run([*inside(pid), *_limit_command(1000)])  # finds out now whether the kernel has the limiter
        interfaces = {"GLOO_SOCKET_IFNAME": LINK, "NCCL_SOCKET_IFNAME": LINK}
        yield lambda rank: (inside(pids[rank]), interfaces | _over_sockets(rank))


nccl_sockets = with_variables(lambda rank: NCCL_LOG | _over_sockets(rank))
nccl_shared_memory = with_variables(lambda rank: NCCL_LOG | {"NCCL_P2P_DISABLE": "1"})
nccl_default = with_variables(lambda rank: NCCL_LOG)
