"""What a result file records about the script at its largest worker count."""

import itertools
import statistics
from typing import Any

from scalelab.diagnose import plan
from scalelab.diagnose.launch import Launch
from scalelab.diagnose.plan import Run
from scalelab.results.format import Machine, Result, new_result
from scalelab.results.privacy import scrub
from scalelab.timing.machine import describe_machine


def blank_result(study: str, launch: Launch, parameters: dict[str, Any]) -> Result:
    """With the machine as the script sees it."""
    machine = Machine(**describe_machine("cpu").model_dump() | launch.ask("machine")[0]["machine"])
    script = launch.cluster.program.bare or launch.hellos[0]["script"]
    return new_result(study, "custom", {"script": script} | parameters, machine)


def wanted_cores(run: Run) -> int:
    threads = run.launch.hellos[0]["threads"] if run.launch.hellos[0]["device"] == "cpu" else 1
    return max(plan.ranks_per_machine(run.launch).values()) * (threads + run.stats.loader.get("workers", 0))


def listed(switches: dict[str, str]) -> str:
    return ", ".join(f"{name} in {scrub(file)}" if file else name for name, file in switches.items())


def describe(top: Run) -> tuple[dict[str, float], dict[str, str]]:
    """Facts and notes."""
    launch, stats, first, report = top.launch, top.stats, top.launch.hellos[0], top.stats.reports[0]
    per_machine = plan.ranks_per_machine(launch)
    gaps = [b - a for a, b in itertools.pairwise([0, *launch.saved_at]) if b > a][-1:]
    facts = {
        "surveyed_step_s": stats.step_s,
        "ranks": len(launch.hellos),
        "machines": len({launch.cluster.descriptions[hello["node"]]["group"] for hello in launch.hellos}),
        "one_machine": len(per_machine) == 1,
        "passes_per_step": stats.passes_per_step,
        "syncs_per_step": plan.syncs_per_step(top),
        "grad_bytes": report["grad_bytes"],
        "cores_per_rank": plan.cores_per_rank(launch),
        "wanted_cores": wanted_cores(top),
        "replicas_per_card": plan.replicas_per_card(launch),
        "forced_sockets": bool(launch.shares_gpus),
        "data_parallel": first["data_parallel"],
        "streams": stats.loader.get("streams", False),
        "epoch_steps": stats.epoch_steps or 0,
        "model_cards": report["cards"] if launch.workers == 1 else 0,
        "checkpoint_s": statistics.fmean(stats.checkpoints_s or [0]),
        "checkpoint_steps": min(gaps, default=0) / stats.passes_per_step,
        "evaluation_s": statistics.fmean(stats.evaluations_s or [0]),
    }
    notes = {"repetition": stats.repetition, "sharding": report["sharding"], "backend": first["backend"]}
    notes["socket-switches"] = listed(plan.nccl_switches(launch, plan.SOCKET_SWITCHES))
    notes["network-switches"] = listed(plan.nccl_switches(launch, plan.NETWORK_SWITCHES))
    notes["trainer"] = "transformers" if report["trainer"] else ""
    notes["trains-apart"] = "yes" if plan.exchanges_nothing(top) else ""
    notes["blocked-write"] = scrub(launch.blocked)
    notes["blocked-connection"] = scrub(", ".join(launch.refused))
    if not stats.loader:
        notes["no-loader"] = "another thread reads its DataLoader" if report["loader"] else "it has no DataLoader"
    return facts, notes
