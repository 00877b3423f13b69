"""What a result file records about the script at its largest worker count."""

import statistics

from scalelab.diagnose import plan
from scalelab.diagnose.plan import Run


def describe(top: Run) -> tuple[dict[str, float], dict[str, str]]:
    """Facts and notes."""
    launch, shape, first, report = top.launch, top.shape, top.launch.hellos[0], top.shape.reports[0]
    threads, per_machine = first["threads"] if first["device"] == "cpu" else 1, plan.ranks_per_machine(launch)
    facts = {
        "surveyed_step_s": shape.step_s,
        "ranks": len(launch.hellos),
        "machines": len({launch.cluster.descriptions[hello["node"]]["group"] for hello in launch.hellos}),
        "one_machine": len(per_machine) == 1,
        "passes_per_step": shape.ticks_per_step,
        "syncs_per_step": plan.syncs_per_step(top),
        "grad_bytes": report["grad_bytes"],
        "cores_per_rank": plan.cores_per_rank(launch),
        "wanted_cores": max(per_machine.values()) * (threads + shape.loader.get("workers", 0)),
        "replicas_per_card": plan.replicas_per_card(launch),
        "forced_sockets": bool(launch.shares_gpus),
        "data_parallel": first["data_parallel"],
        "streams": shape.loader.get("streams", False),
        "epoch_steps": shape.epoch_steps or 0,
        "evaluation_s": statistics.fmean(shape.evaluations_s or [0]),
    }
    notes = {"repetition": shape.repetition, "sharding": report["sharding"], "backend": first["backend"]}
    if "skips-commands" in launch.notes:
        notes["skipped-commands"] = "they would have changed or uploaded files"
    if not shape.loader:
        notes["no-loader"] = "another thread reads its DataLoader" if report["loader"] else "it has no DataLoader"
    return facts, notes
