"""What NCCL logs say, alone or beside a topology. Logs of one job's ranks are read as one."""

from collections import defaultdict
from collections.abc import Iterable

from scalelab.explain.hardware_findings import is_all_nvlink, nvlinks
from scalelab.explain.nccl_job import Job, jobs, shares_a_card, why_one_machine
from scalelab.explain.record import Evidence, Findings, Parts, listed
from scalelab.results.words import plural

SHOW_IT = (
    "Run with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,BOOTSTRAP,ENV,P2P,SHM,NET, and keep the log until the first "
    "step has ended: from 2.22, NCCL connects at first use."
)
ONE_CONTAINER = "Run all of a machine's ranks in one container or pod that holds all its GPUs."


def _container_fix(job: Job) -> str:
    version = min(job.detail("versions"), default="")
    if version and tuple(map(int, version.split("."))) < (2, 5, 6):
        return (
            f"{ONE_CONTAINER} In NCCL 2.4, separate containers always count as separate hosts, whatever they share: "
            "use one, or upgrade."
        )
    return (
        f"{ONE_CONTAINER} Or give the containers the same host name or NCCL_HOSTID, and also the same /dev/shm "
        "(--ipc=host). Both are needed. For P2P, each container must also see all the GPUs."
    ) + ("" if version else " That needs NCCL 2.5.6 or later.")


def _beside(topology: Evidence) -> str:
    fast = nvlinks(topology)
    pairs = sum(topology.facts["links"].values())
    share = "its GPUs" if fast == pairs else f"{fast} of its {pairs} pairs of GPUs"
    return f" The topology shows NVLink between {share}, which is many times faster"


def _sockets(job: Job, topology: Evidence | None) -> Findings:
    remedy = _container_fix(job)
    why = why_one_machine(job)
    if why:
        switches = job.has("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_P2P_LEVEL")
        if "NCCL_SHM_DISABLE" in switches:
            remedy = f"Unset {' and '.join(switches)}."
        elif job.has("NCCL_HOSTID"):
            remedy = f"Give all of a machine's ranks the same NCCL_HOSTID, or unset it. {ONE_CONTAINER}"
        message = f"NCCL sends data through slow TCP sockets, although the ranks are on one machine ({why})."
        if topology:
            message += f"{_beside(topology)} and goes unused."
        proof = "NET/Socket", "address" if "address" in why else "init", "NCCL_HOSTID", *switches
        yield job.finding("socket-on-one-host", "problem", message, remedy, *proof, topology=topology)
        return
    message = (
        "NCCL sends data through TCP sockets, because it takes the ranks for separate machines. The log cannot show "
        "whether they are: containers and pods on one machine look the same."
    )
    if topology and 0 < job.ranks <= topology.facts["gpus"]:
        message += f"{_beside(topology)}, and that one machine has room for all {job.ranks} ranks."
    else:
        topology = None
    if job.has("no-ib"):
        message += " NCCL found no InfiniBand device."
    switches = job.has("NCCL_IB_DISABLE", "NCCL_NET")
    network = f"unset {' and '.join(switches)}" if switches else "give the job its devices and libraries"
    remedy = f"If they are separate and have InfiniBand, RoCE or EFA, {network}. If they are one: {remedy}"
    proof = "NET/Socket", "no-verbs", "no-ib", *switches
    yield job.finding(
        "socket-between-hosts", "problem" if topology else "warning", message, remedy, *proof, topology=topology
    )


def _peer_to_peer(job: Job, topology: Evidence | None) -> Findings:
    switches = job.has("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL")
    message = f"{'Some' if job.has('P2P') else 'The'} GPUs of a machine exchange data through host memory, without P2P."
    unset = f"Unset {' and '.join(switches)}, unless P2P hangs on this machine."
    if topology and is_all_nvlink(topology):
        remedy = unset if switches else "Let every rank see all of the machine's GPUs, in one container."
        yield job.finding(
            "no-p2p",
            "problem",
            f"{message}{_beside(topology)} and goes unused.",
            remedy,
            "SHM",
            *switches,
            topology=topology,
        )
    elif switches:
        yield job.finding("no-p2p", "warning", message, unset, "SHM", *switches)
    else:
        remedy = (
            "That is normal for GeForce cards, and for GPUs on different CPU sockets. “nvidia-smi topo -m” shows "
            "whether a faster path exists."
        )
        yield job.finding("no-p2p", "info", message, remedy, "SHM")


def _gpudirect(job: Job) -> Findings:
    network = job.has("NET/IB", "NET/plugin")
    off = job.has("NCCL_NET_GDR_LEVEL") or ([] if job.has("gpudirect-possible") else job.has("gpudirect-off"))
    remedy = (
        "Load the nvidia-peermem module, leave NCCL_NET_GDR_LEVEL unset, and use cards on the GPU's own PCIe switch."
    )
    if network:
        message = "Data between machines passes through host memory, without GPUDirect RDMA."
        yield job.finding("no-gpudirect", "problem" if off else "info", message, remedy, *off, *network)
    elif off and not job.has("P2P", "SHM", "NET/Socket") and not job.is_one_node:
        message = "GPUDirect RDMA is off for a network card. The log does not show whether the job uses that card."
        yield job.finding("no-gpudirect", "warning", message, remedy, *off)


def _no_infiniband(job: Job) -> Findings:
    """Every machine without it says so, which matters only if it was asked for or the log shows nothing else."""
    asked = job.has("ib-asked")
    if job.has("NET/IB", "NET/plugin") or job.is_one_node:
        return
    if job.has("P2P", "SHM", "NET/Socket") and not (asked and job.has("NET/Socket")):
        return
    so = ", so it uses TCP sockets between machines" if job.has("socket-network", "NET/Socket") else ""
    message = f"NCCL found no InfiniBand device{so}. Within one machine, that does not matter."
    if asked:
        message = f"InfiniBand was asked for, but NCCL found no device{so}."
    remedy = (
        "Run ibv_devinfo where the job runs. A container needs /dev/infiniband and libibverbs, and NCCL_IB_HCA must "
        "name ports that are active."
    )
    yield job.finding(
        "no-infiniband", "problem" if asked else "info", message, remedy, *asked, "no-ib", "socket-network"
    )


def _ranks(ranks: Iterable[str]) -> str:
    known = sorted(map(int, filter(None, ranks)))
    return f"{'ranks' if len(known) > 1 else 'rank'} {listed(known, 8)}" if known else "a rank"


def _timeout(job: Job) -> Findings:
    timeouts = job.detail("timeouts")
    waiting = defaultdict(list)
    limit = ""
    for rank, number, kind, size, limit_ms in timeouts:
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
        links = job.has("P2P", "SHM", "NET/Socket", "NET/IB", "NET/plugin")
        over = f" over {' and '.join(links)}," if links else ""
        message += (
            f" It is the very first of its group,{over} so either the link does not work, or a rank never got there."
        )
        remedy = (
            "Check that every rank gets there, and then try NCCL_P2P_DISABLE=1. If that helps, P2P is broken: "
            "check PCIe ACS and the IOMMU. Between machines, check NCCL_SOCKET_IFNAME and the firewall."
        )
    named = {each[0] for each in timeouts}
    silent = set(map(str, range(min(job.ranks, 10**5)))) - named
    if silent and all(named):
        message += f" The log has no timeout of {_ranks(silent)}, so look there first."
    yield job.finding("collective-timeout", "problem", message, remedy, "timeout", "P2P" if links else "")


def _failures(job: Job) -> Findings:
    full = job.has("shm-full", "shm-not-extended")
    refused = job.has("duplicate-gpu", "same-gpu")
    if full:
        remedy = "Enlarge it: --shm-size=1g or --ipc=host in Docker, a memory emptyDir at /dev/shm in Kubernetes."
        yield job.finding("shm-too-small", "problem", "NCCL ran out of room in /dev/shm.", remedy, full[0])
    elif job.has("shm-error"):
        message = "NCCL could not create a shared-memory segment. The log does not say why."
        remedy = "Check “df -h /dev/shm” and “ulimit -l” in the container. NCCL_SHM_DISABLE=1 avoids it, but is slower."
        yield job.finding("shm-error", "problem", message, remedy, "warning", "shm-error")
    elif job.has("warning") and not refused:
        message = "NCCL gave a warning that scalelab has no explanation for."
        yield job.finding("nccl-warning", "warning", message, "Look up its text in NCCL's issues.", "warning")
    remedy = "Call torch.cuda.set_device(LOCAL_RANK) before anything else, and start one rank for each visible GPU."
    if refused:
        yield job.finding(
            "ranks-share-gpu", "problem", "Several ranks use the same GPU, which NCCL refuses.", remedy, *refused
        )
    elif shares_a_card(job):
        yield job.finding(
            "ranks-share-gpu", "warning", "Several ranks use the same GPU, so they take turns on it.", remedy, "init"
        )
    versions = sorted(set(job.detail("versions")))
    if len(versions) > 1:
        message = f"The log shows several versions of NCCL: {listed(versions, 5)}."
        yield job.finding("mixed-versions", "warning", message, "If it is one job, give all ranks the same version.")


def findings(logs: Parts, topology: Evidence | None) -> Findings:
    for job in jobs(logs):
        found = list(_timeout(job)) if job.detail("timeouts") else []
        if job.has("NET/Socket"):
            found += _sockets(job, topology)
        found += _failures(job)
        if job.has("SHM"):
            found += _peer_to_peer(job, topology)
        if not job.has("gpudirect"):
            found += _gpudirect(job)
        if job.has("no-ib"):
            found += _no_infiniband(job)
        yield from found
        severities = {finding.severity for finding in found}
        fast = job.has("P2P", "NET/IB", "NET/plugin")
        if fast:
            if severities <= {"info"}:
                message = f"NCCL uses fast links ({' and '.join(fast)}). No connection in the log is a TCP socket."
                yield job.finding("fast-transport", "info", message, "", *fast, "nvls")
        elif job.ranks == 1:
            yield job.finding("one-rank", "info", "The job has one rank, so NCCL carries nothing.", "", "init")
        elif not job.has("SHM", "NET/Socket") and "problem" not in severities:
            message = f"We cannot tell what carries the data: {job.logs[0].name} has no “via” line."
            message += " NVLink SHARP (NVLS) is connected, which has none." if job.has("nvls") else ""
            yield job.finding("cannot-tell", "info", message, SHOW_IT, "nvls" if job.has("nvls") else "any")
