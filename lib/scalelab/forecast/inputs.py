"""Takes a forecast's numbers from scalelab's own results, and reads a typed curve."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from scalelab.causes.breakdown import EXPERIMENT, STUDY, Breakdown
from scalelab.causes.chain import mean_step, measured, worker_batch
from scalelab.errors import BadInput
from scalelab.forecast.model import Curve, Job, MeasuredNode
from scalelab.links.named import Positive, finished
from scalelab.results.format import CPU_KINDS
from scalelab.results.paths import PathLike, located
from scalelab.results.points import INPUT_BOUND_PCT, maybe, ok, step_s
from scalelab.studies import batch_lr

LACKS = {"input": "faster data loading", "contention": "more cores"}  # by a diagnosis's verdict


def read_curve(given: Any) -> tuple[Curve, bool]:
    """From "8:0.05,16:0.06", pairs, a mapping from batch to seconds or a batch-lr result; and whether it is a CPU's."""
    if isinstance(given, str | os.PathLike) and os.path.exists(located(given)):  # noqa: PTH110  It never raises
        result = finished(given, "batch-lr", "throughput")
        points = ok(result.experiments["throughput"].points)
        curve: Curve = sorted((point.global_batch, step.value) for point in points if (step := maybe(step_s, point)))
        return curve, not result.machine.gpus
    pairs = given.items() if isinstance(given, Mapping) else given
    if isinstance(given, str):
        pairs = [pair.split(":") for pair in given.split(",")]
    try:
        return sorted(dict(TypeAdapter(list[tuple[Positive, Positive]]).validate_python(pairs)).items()), False
    except ValueError:
        raise BadInput(
            f"`curve` is a file or pairs of batch and seconds, as in 8:0.05,32:0.07, not {given!r}."
        ) from None


def read_critical_batch(given: PathLike) -> tuple[float, float]:
    """A batch-lr result's critical batch size, and its steps to accuracy at a very large batch."""
    try:
        critical, fewest = batch_lr.critical_batch(finished(given, "batch-lr", "rules").experiments["rules"])
    except BadInput as reason:
        raise BadInput(
            f"`critical_batch` cannot be {given}: give a positive number or a batch-lr result. {reason}"
        ) from None
    return critical.value, fewest.value


def read_diagnosis(given: PathLike) -> Job:
    """One worker's step with its input, and at a smaller batch too if the script scales strongly."""
    result = finished(given, STUDY, EXPERIMENT)
    breakdown = Breakdown(result)
    facts = breakdown.facts
    one = measured(breakdown.experiment, "as is", 1)
    if breakdown.busy:
        raise BadInput(f"{given} was measured while other programs used {breakdown.busy}. Diagnose again.")
    if not one or not facts.batch_known:
        raise BadInput(f"{given} has no step of one worker with a known batch: diagnose one worker too.")
    if facts.sharding:
        raise BadInput(f"{given} is of a script under {facts.sharding}, and the forecast models only DDP.")

    curve = {worker_batch(one): mean_step(one).value}
    top = breakdown.top
    alone_s = breakdown.ideal_s
    fixed_cost = breakdown.causes.get("fixed-cost")
    if fixed_cost and breakdown.scaling != "weak":
        curve[worker_batch(top)] = alone_s + fixed_cost.value
        alone_s += max(0, fixed_cost.value)

    node = MeasuredNode()
    # Ranks that share a GPU, or are spread over machines, show nothing of what one node's workers cost each other.
    if breakdown.baseline == one and not breakdown.artefacts and facts.machines == 1 and top.worker_kind != "rehearsed":
        node.workers = top.workers
        node.exchange_s = max(0, breakdown.cause_s("communication"))
        node.slowdown = max(1, (breakdown.step_s - node.exchange_s) / alone_s)
        node.lacks = LACKS.get(breakdown.verdict, "")
    if 100 * breakdown.loading_s > INPUT_BOUND_PCT * breakdown.step_s:
        node.lacks = LACKS["input"]
    return Job(
        curve=sorted(curve.items()),
        worker_batch=one.global_batch,
        grad_bytes=facts.grad_bytes or None,
        exchanges=max(1, facts.syncs_per_step),
        on_cpu=one.worker_kind in CPU_KINDS,
        measured=node,
        notes=[f"The step and the gradients are from a diagnosis of {result.parameters['script']}."],
    )
