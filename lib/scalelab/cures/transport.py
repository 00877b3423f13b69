"""Cures for gradients that take a slow way between GPUs: Gloo, sockets, or host memory."""

from collections.abc import Iterator

from scalelab.causes.breakdown import Breakdown
from scalelab.cures.cure import cure
from scalelab.cures.remedy import Remedy
from scalelab.cures.source import edits
from scalelab.cures.source.script import Change, Script
from scalelab.harness.launch import Launch
from scalelab.harness.messages import Switches
from scalelab.harness.training import Training
from scalelab.results.findings import Finding
from scalelab.results.nccl import transports

SOCKET_SWITCHES = ("NCCL_SHM_DISABLE", "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_NET", "NCCL_HOSTID")
NETWORK_SWITCHES = ("NCCL_IB_DISABLE", "NCCL_NET")


def nccl_switches(launch: Launch, names: tuple[str, ...] = SOCKET_SWITCHES) -> dict[str, str]:
    """Those of these settings that the user has made, each with the file that sets it, or "" for the environment."""
    return {
        name: file
        for name, (value, file) in launch.first.nccl.items()
        if name in names and value and not value.startswith("scalelab-") and (value != "0" or "_DISABLE" not in name)
    }


def without_switches(launch: Launch, log: list[str]) -> Launch | None:
    """NCCL reads them once, so this remedy needs a launch of its own."""
    names = nccl_switches(launch)
    if not names or not {"NET/Socket", "SHM"} & set(transports(log)) or len(launch.ranks_per_machine) > 1:
        return None
    varied = launch.varied(variables={name: "0" if "_DISABLE" in name else None for name in names})  # over nccl.conf
    varied.may_hang = True  # that is why people switch P2P off
    return varied


def _transport_findings(breakdown: Breakdown) -> Iterator[Finding]:
    facts = breakdown.facts
    switches = facts.socket_switches
    sockets = [line for line in breakdown.top.log if "NET/Socket" in transports([line])]
    if facts.transport_hung:
        advice = "Ask whoever runs it to check P2P. The usual causes are PCIe's ACS and the IOMMU."
        message = f"Keep {switches}: without that, the job hung."
        where = breakdown.place(*SOCKET_SWITCHES)
        yield Finding("transport-hangs", "warning", message, advice * ("NCCL_P2P_" in switches), where=where)
    elif "NCCL_P2P_" in switches and transports(breakdown.top.log) == ["SHM"]:
        message = "The GPUs exchange gradients through host memory, without P2P."
        advice = f"Unset {switches}, unless P2P hangs on this machine."
        yield DEFAULTS.tried(breakdown, "no-p2p", message, advice, "NCCL's default settings")
    elif sockets and not facts.one_machine:
        message = f"NCCL joins the machines through TCP sockets: “{sockets[0]}”."
        change = (
            f"unset {facts.network_switches}" if facts.network_switches else "give the job its devices and libraries"
        )
        where = breakdown.place(*NETWORK_SWITCHES) if facts.network_switches else None
        advice = f"If they have InfiniBand, RoCE or EFA, {change}."
        yield Finding("socket-between-hosts", "warning", message, advice, where=where)
    elif sockets and (switches or not facts.forced_sockets):
        message = f"NCCL sends the gradients through TCP sockets within one machine: “{sockets[0]}”."
        advice = f"Unset {switches}." if switches else "Run all of a machine's ranks in one container or pod."
        yield DEFAULTS.tried(breakdown, "socket-on-one-host", message, advice, "NCCL's default settings")


def _nccl_switches(training: Training) -> Switches | None:
    launch = training.launch
    can_meet = launch.replicas_per_gpu == 1 or launch.request.shares_gpus
    applies = launch.first.ddp and launch.on_gpu and launch.first.backend == "gloo" and can_meet
    return Switches(all_reduce="nccl") if applies else None


def _nccl_findings(breakdown: Breakdown) -> Iterator[Finding]:
    if breakdown.facts.backend == "gloo" and breakdown.facts.replicas_per_card and breakdown.facts.ranks > 1:
        message = "The ranks train on GPUs, but exchange gradients through Gloo, which copies them to the CPU."
        yield NCCL.tried(breakdown, "gloo-on-gpus", message, 'Use init_process_group("nccl").', "NCCL")


NCCL = Remedy("nccl", "with NCCL", _nccl_switches, _nccl_findings, ("process-group",))
DEFAULTS = Remedy("transport", "with NCCL's own transport", lambda _: None, _transport_findings, SOCKET_SWITCHES)
REMEDIES = [NCCL, DEFAULTS]


def _nccl_rule(script: Script) -> Iterator[str]:
    yield script.on_own_gpu()
    differs = "monitored_barrier|get_backend|i?send|i?recv|new_group"
    if script.trainer == "transformers":  # it leaves no Gloo for tensors on the CPU
        differs += "|all_reduce|all_gather|broadcast|gather|reduce"
    yield script.mentions(differs, "Check that {} works under NCCL.")


@cure(
    "NCCL in place of Gloo",
    lambda script: script.saved_s(NCCL) * (script.original.launch.replicas_per_gpu == 1),
    _nccl_rule,
    "measured",
    "gloo-on-gpus",
)
def nccl(script: Script) -> list[Change]:
    if script.trainer == "transformers":
        return script.trainer_argument("ddp_backend", "nccl")
    call = script.call("process-group", "init_process_group")
    both = '"cpu:gloo,cuda:nccl"'  # NCCL alone would refuse the script's collectives on the CPU
    for first in call.node.args[:1]:
        if not first.keyword and not first.star:
            return [edits.replace(call.file, first.value, both)]
    return [call.set_keyword("backend", both)]
