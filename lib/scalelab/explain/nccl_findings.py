"""What NCCL logs say, alone or beside a topology. Logs of one job's ranks are read as one."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from scalelab.explain.nccl_job import NcclJob, jobs, shares_a_gpu, why_one_machine
from scalelab.explain.record import Evidence, Findings, Parts, listed
from scalelab.explain.topology_findings import is_all_nvlink
from scalelab.results.findings import Finding, Severity
from scalelab.results.words import plural

# Topics of which any one will do.
NETWORK = "NET/IB|NET/plugin"
NO_NETWORK = "P2P|SHM|NET/Socket"
FAST = "P2P|NET/IB|NET/plugin"
P2P_OFF = "NCCL_P2P_DISABLE|NCCL_P2P_LEVEL"
GPUDIRECT_OFF = "NCCL_NET_GDR_LEVEL|gpudirect-off"
SHM_FULL = "shm-full|shm-not-extended"
GPU_REFUSED = "duplicate-gpu|same-gpu"

ON_ONE_HOST = "NCCL sends data through slow TCP sockets, although the ranks are on one machine ({why}).{nvlink}"
BETWEEN_HOSTS = (
    "NCCL sends data through TCP sockets, because it takes the ranks for separate machines. The log cannot show "
    "whether they are: containers and pods on one machine look the same."
)
ONE_CONTAINER = "Run all of a machine's ranks in one container or pod that holds all its GPUs."
NVLINK_UNUSED = " The topology shows NVLink, which is many times faster and goes unused."
USE_NETWORK = "If they are separate and have InfiniBand, RoCE or EFA, {network}. If they are one: {container_fix}"
NO_P2P = "GPUs of a machine exchange data through host memory, without P2P."
USE_P2P = "Unset {switches}, unless P2P hangs on this machine."
NO_GPUDIRECT = "Data between machines passes through host memory, without GPUDirect RDMA."
USE_GPUDIRECT = (
    "Load the nvidia-peermem module, leave NCCL_NET_GDR_LEVEL unset, and use cards on the GPU's own PCIe switch."
)
NO_INFINIBAND = (
    "InfiniBand was asked for, but NCCL found no device. Without a plugin, it uses TCP sockets between machines."
)
FIND_INFINIBAND = (
    "Run ibv_devinfo where the job runs. A container needs /dev/infiniband and libibverbs, and NCCL_IB_HCA must name "
    "ports that are active."
)
SET_DEVICE = "Call torch.cuda.set_device(LOCAL_RANK) before anything else, and start one rank for each visible GPU."


class Rule(NamedTuple):
    """It holds if the job has all the topics that it `needs`, and none of `unless`. It quotes those, and `also`."""

    severity: Severity
    needs: list[str]
    message: str
    remedy: str = ""
    unless: str = ""
    also: str = ""


# For each finding, the first rule that holds. Once one is raised, "a problem" or "a warning" is a topic too.
RULES = {
    "socket-on-one-host": [
        Rule(
            "problem",
            ["NET/Socket", "one machine", "NCCL_SHM_DISABLE"],
            ON_ONE_HOST,
            "Unset {switches}.",
            also=f"{P2P_OFF}|nvlink",
        ),
        Rule(
            "problem",
            ["NET/Socket", "one machine", "NCCL_HOSTID"],
            ON_ONE_HOST,
            f"Give all of a machine's ranks the same NCCL_HOSTID, or unset it. {ONE_CONTAINER}",
            also=f"{P2P_OFF}|nvlink",
        ),
        Rule("problem", ["NET/Socket", "one machine"], ON_ONE_HOST, "{container_fix}", also=f"{P2P_OFF}|nvlink"),
    ],
    "socket-between-hosts": [
        Rule(
            "problem",
            ["NET/Socket", "fits the topology"],
            f"{BETWEEN_HOSTS}{NVLINK_UNUSED} That one machine has room for all the ranks.",
            USE_NETWORK,
            unless="one machine",
            also="no-verbs|no-ib|NCCL_IB_DISABLE|NCCL_NET|nvlink",
        ),
        Rule(
            "warning",
            ["NET/Socket"],
            BETWEEN_HOSTS,
            USE_NETWORK,
            unless="one machine",
            also="no-verbs|no-ib|NCCL_IB_DISABLE|NCCL_NET",
        ),
    ],
    "shm-too-small": [
        Rule(
            "problem",
            [SHM_FULL],
            "NCCL ran out of room in /dev/shm.",
            "Enlarge it: --shm-size=1g or --ipc=host in Docker, a memory emptyDir at /dev/shm in Kubernetes.",
        )
    ],
    "shm-error": [
        Rule(
            "problem",
            ["shm-error"],
            "NCCL could not create a shared-memory segment. The log does not say why.",
            "Check “df -h /dev/shm” and “ulimit -l” in the container. NCCL_SHM_DISABLE=1 avoids it, but is slower.",
            unless=SHM_FULL,
            also="warning",
        )
    ],
    "nccl-warning": [
        Rule(
            "warning",
            ["warning"],
            "NCCL gave a warning that scalelab has no explanation for.",
            "Look up its text in NCCL's issues.",
            unless=f"{SHM_FULL}|shm-error|{GPU_REFUSED}",
        )
    ],
    "ranks-share-gpu": [
        Rule("problem", [GPU_REFUSED], "Several ranks use the same GPU, which NCCL refuses.", SET_DEVICE),
        Rule(
            "warning",
            ["shared gpu"],
            "Several ranks use the same GPU, so they take turns on it.",
            SET_DEVICE,
            also="init",
        ),
    ],
    "mixed-versions": [
        Rule(
            "warning",
            ["several versions"],
            "The log shows several versions of NCCL: {versions}.",
            "If it is one job, give all ranks the same version.",
        )
    ],
    "no-p2p": [
        Rule("problem", ["SHM", P2P_OFF, "all nvlink"], NO_P2P + NVLINK_UNUSED, USE_P2P, also="nvlink"),
        Rule(
            "problem",
            ["SHM", "all nvlink"],
            NO_P2P + NVLINK_UNUSED,
            "Let every rank see all of the machine's GPUs, in one container.",
            also="nvlink",
        ),
        Rule("warning", ["SHM", P2P_OFF], NO_P2P, USE_P2P),
        Rule(
            "info",
            ["SHM"],
            NO_P2P,
            "That is normal for GeForce cards, and for GPUs on different CPU sockets. “nvidia-smi topo -m” shows "
            "whether a faster path exists.",
        ),
    ],
    "no-gpudirect": [
        Rule("problem", [GPUDIRECT_OFF, NETWORK], NO_GPUDIRECT, USE_GPUDIRECT, unless="gpudirect"),
        Rule("info", [NETWORK], NO_GPUDIRECT, USE_GPUDIRECT, unless="gpudirect"),
        Rule(
            "warning",
            [GPUDIRECT_OFF],
            "GPUDirect RDMA is off for a network card. The log does not show whether the job uses that card.",
            USE_GPUDIRECT,
            unless=f"gpudirect|{NO_NETWORK}|one node",
        ),
    ],
    # Every machine without it says so, which matters only if it was asked for or the log shows nothing else.
    "no-infiniband": [
        Rule(
            "problem", ["ib-asked", "no-ib", "NET/Socket"], NO_INFINIBAND, FIND_INFINIBAND, unless=f"{NETWORK}|one node"
        ),
        Rule(
            "problem",
            ["ib-asked", "no-ib"],
            NO_INFINIBAND,
            FIND_INFINIBAND,
            unless=f"{FAST}|SHM|one node",
            also="socket-network",
        ),
        Rule(
            "info",
            ["no-ib"],
            "NCCL found no InfiniBand device. Without a plugin, it uses TCP sockets between machines. Within one "
            "machine, that does not matter.",
            FIND_INFINIBAND,
            unless=f"{NETWORK}|{NO_NETWORK}|one node",
            also="socket-network",
        ),
    ],
    "fast-transport": [
        Rule(
            "info",
            [FAST],
            "NCCL uses fast links ({fast}). No connection in the log is a TCP socket.",
            unless="a problem|a warning",
            also="nvls",
        )
    ],
    "one-rank": [
        Rule("info", ["one rank"], "The job has one rank, so NCCL carries nothing.", unless=FAST, also="init")
    ],
    "cannot-tell": [
        Rule(
            "info",
            [],
            "We cannot tell what carries the data: {file} has no “via” line.{nvls}",
            "Run with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,BOOTSTRAP,ENV,P2P,SHM,NET, and keep the log until the "
            "first step has ended: from 2.22, NCCL connects at first use.",
            unless=f"{NETWORK}|{NO_NETWORK}|one rank|a problem",
            also="nvls|any",
        )
    ],
}


def _container_fix(version: str) -> str:
    if version and tuple(map(int, version.split("."))) < (2, 5, 6):
        return (
            f"{ONE_CONTAINER} In NCCL 2.4, separate containers always count as separate hosts, whatever they share: "
            "use one, or upgrade."
        )
    return (
        f"{ONE_CONTAINER} Or, from NCCL 2.5.6, give the containers the same host name or NCCL_HOSTID, and also the "
        "same /dev/shm (--ipc=host). Both are needed. For P2P, each container must also see all the GPUs."
    )


def _ranks(ranks: Iterable[str]) -> str:
    known = sorted(map(int, filter(None, ranks)))
    return f"{'ranks' if len(known) > 1 else 'rank'} {listed(known, 8)}" if known else "a rank"


def _timeout(job: NcclJob) -> Finding:
    waiting = defaultdict(list)
    limit = ""
    for rank, (number, kind, size, limit_ms) in reversed(job.timeouts.items()):
        sized = size and f" of {plural(int(size), 'element')}"
        numbered = number and f", number {number},"
        waiting[f"{kind.strip('_') or 'one'}{sized}{numbered}"].append(rank)
        limit = limit or (limit_ms and f" after {int(limit_ms) / 1000:,.0f} s")
    clauses = [f"{work} on {_ranks(ranks)}" for work, ranks in waiting.items()]
    message = f"A collective timed out{limit}: {'; '.join(clauses[:4])}."
    remedy = "Look for a rank that was evaluating, saving, loading data or out of batches, or that failed before."
    links = []
    if len(waiting) > 1:
        message += " The ranks wait in different collectives, so they may have taken different paths through the code."
        remedy = f"TORCH_DISTRIBUTED_DEBUG=DETAIL names the first mismatch. {remedy}"
    elif ", number 1," in message:
        links = job.has(NO_NETWORK, NETWORK)
        over = " and ".join(links) or "a link that the log does not show"
        message += (
            f" It is the very first of its group, over {over}. Either the link does not work, or a rank "
            "never got there."
        )
        remedy = (
            "Check that every rank gets there, and then try NCCL_P2P_DISABLE=1. If that helps, P2P is broken: "
            "check PCIe ACS and the IOMMU. Between machines, check NCCL_SOCKET_IFNAME and the firewall."
        )
    silent = set(map(str, range(min(job.ranks, 10**5)))) - job.timeouts.keys()
    if silent and all(job.timeouts):
        message += f" The log has no timeout of {_ranks(silent)}, so look there first."
    return Finding("collective-timeout", "problem", message, remedy, quotes=job.cite("timeout", *links))


def _findings(job: NcclJob, topology: Evidence | None) -> Findings:
    why = why_one_machine(job)
    versions = sorted(set(job.detail("versions")))
    network_off = " and ".join(job.has("NCCL_IB_DISABLE|NCCL_NET"))
    inferred = {
        "one node": job.is_one_node,
        "one rank": job.ranks == 1,
        "shared gpu": shares_a_gpu(job),
        "several versions": versions[1:],
        "all nvlink": topology and is_all_nvlink(topology),
        "fits the topology": topology and 0 < job.ranks <= topology.facts["gpus"],
        "a problem": job.timeouts,
    }
    job.topics |= {topic: () for topic, holds in inferred.items() if holds}
    if why:
        job.topics["one machine"] = job.cite("address" if "address" in why else "init")
    if topology:
        job.topics["nvlink"] = topology.cite("0")
    if job.has("gpudirect-possible"):
        job.topics.pop("gpudirect-off", None)
    words = {
        "why": why,
        "nvlink": NVLINK_UNUSED if topology else "",
        "container_fix": _container_fix(min(versions, default="")),
        "network": f"unset {network_off}" if network_off else "give the job its devices and libraries",
        "switches": " and ".join(job.has(P2P_OFF, "NCCL_SHM_DISABLE")),
        "versions": listed(versions, 5),
        "fast": " and ".join(job.has(FAST)),
        "file": job.logs[0].name,
        "nvls": " NVLink SHARP (NVLS) is connected, which has none." if job.has("nvls") else "",
    }
    if job.timeouts:
        yield _timeout(job)
    for name, rules in RULES.items():
        for severity, needs, message, remedy, unless, also in rules:
            if all(map(job.has, needs)) and not job.has(unless):
                yield Finding(
                    name, severity, message.format_map(words), remedy.format_map(words), quotes=job.cite(*needs, also)
                )
                job.topics[f"a {severity}"] = ()
                break


def findings(logs: Parts, topology: Evidence | None) -> Findings:
    for job in jobs(logs):
        yield from _findings(job, topology)
