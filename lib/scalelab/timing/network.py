"""Worker environments that change how two ranks reach each other: a rate-limited link, or one of NCCL's transports."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from scalelab.timing.pool import Placement, Unavailable, WorkerEnv
from scalelab.timing.processes import NCCL_LOG

LINK = "scalelab0"  # exists only inside our own namespaces, so no command here can touch the host's network
SUBNET = "10.213.0"
# Above the 64 KiB in which TCP hands packets down, which the limiter would otherwise have to cut up.
LEAST_BURST_BYTES, BURST_S, QUEUE_BYTES = 96 * 1024, 0.001, 16 * 2**20


def _tool(name: str) -> str:
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"):
        return path
    raise Unavailable(f"The {name} command of {'iproute2' if name in ('ip', 'tc') else 'util-linux'} is missing.")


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
    ip, unshare, nsenter = _tool("ip"), _tool("unshare"), _tool("nsenter")
    with ExitStack() as holders:

        def hold(command: list[str]) -> int:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            script = ["sh", "-c", "echo ready; exec cat"]
            holder = holders.enter_context(subprocess.Popen([*command, *script], start_new_session=True, **pipes))  # type: ignore[call-overload]
            if (said := holder.stdout.readline().decode(errors="replace").strip()) != "ready":
                raise Unavailable(f"This user may not create network namespaces ({said}).")
            return holder.pid

        user = ["--user", "--preserve-credentials"]
        try:  # a user namespace needs no privileges, and root can do without one
            first = hold([unshare, "--map-root-user", "--net"])
        except Unavailable:
            first, user = hold([unshare, "--net"]), []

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


def _with_variables(of_rank: Callable[[int], dict[str, str]]) -> WorkerEnv:
    return lambda: nullcontext(lambda rank: ([], NCCL_LOG | of_rank(rank)))


nccl_sockets = _with_variables(_over_sockets)
nccl_shared_memory = _with_variables(lambda rank: {"NCCL_P2P_DISABLE": "1"})
nccl_default = _with_variables(lambda rank: {})
