"""Takes a forecast's numbers from where users have them: presets, nccl-tests output and scalelab's own results."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import charset_normalizer
from pydantic import AfterValidator, Field, TypeAdapter

from scalelab.causes.breakdown import EXPERIMENT, STUDY, Breakdown
from scalelab.causes.chain import mean_step, measured
from scalelab.errors import BadInput
from scalelab.forecast.model import Curve, MeasuredNode
from scalelab.links import nccl_tests
from scalelab.links.link import PRESETS, Link
from scalelab.results.arguments import Number
from scalelab.results.format import Result, load_result
from scalelab.results.paths import PathLike, located
from scalelab.results.points import INPUT_BOUND_PCT, maybe, ok, step_s
from scalelab.studies import batch_lr, interconnect

LACKS = {"input": "faster data loading", "contention": "more cores"}  # by a diagnosis's verdict


def _in_range(value: float) -> float:
    if not 1e-9 < value < 1e12:
        raise ValueError("it should be a positive number, between 1e-9 and 1e12")
    return value


Positive = Annotated[float, Number, AfterValidator(_in_range)]
NumberOrPath = Annotated[Positive | PathLike, Field(union_mode="left_to_right")]


@dataclass
class DiagnosedJob:
    """What a diagnosis tells of a job. Typed numbers replace any of it."""

    curve: Curve = field(default_factory=list)
    batch: float | None = None
    grad_bytes: float | None = None
    all_reduces: int = 1
    node: MeasuredNode = field(default_factory=MeasuredNode)
    notes: list[str] = field(default_factory=list)


def _result(given: PathLike, study: str, experiment: str) -> Result:
    path = located(given)
    result = load_result(path / f"{study}.json" if os.path.isdir(path) else path)  # noqa: PTH112  It never raises
    if result.study != study:
        raise BadInput(f"{given} holds a result of {result.study!r}, not of {study}.")
    if experiment not in result.experiments:
        raise BadInput(f"{given} is unfinished: it lacks {experiment}.")
    return result


def read_link(given: float | PathLike, within_node: bool) -> Link:
    """From GB/s, a preset's name, nccl-tests output or an interconnect result."""
    if isinstance(given, int | float):
        return Link(gbytes_s=given)
    name = str(given).lower()
    if name in PRESETS:
        return PRESETS[name].model_copy(update={"source": f"the preset {name}, not measured"})
    path = located(given)
    if not os.access(path, os.R_OK):
        raise BadInput(f"{given} is not a positive number, a file or a preset ({', '.join(PRESETS)}).")
    return (_fitted_link if path.is_dir() or path.suffix == ".json" else _tested_link)(path, within_node)


def _tested_link(path: Path, within_node: bool) -> Link:
    text = charset_normalizer.from_path(path, threshold=math.inf).best()
    test = next(iter(nccl_tests.read(str(text))), None)
    if not test or test.largest_bytes < nccl_tests.FULL_RATE_BYTES or not test.busbw_gb_s:
        raise BadInput(
            f"{path} is not the plain text of an nccl-tests table with a large message between two ranks. "
            f"{nccl_tests.RUN_TESTS}"
        )
    if test.hosts == 1 and not within_node:
        raise BadInput(f"{path} was run on one host, so it says nothing of the link between nodes.")
    source = f"nccl-tests, {path.name}"
    if test.collective not in (None, "all_reduce"):
        source += f", which timed {test.collective} and not an all-reduce"
    if within_node and test.hosts not in (None, 1):
        source += f", which spans {test.hosts} hosts and so understates a node"
    latency_s = (test.latency_us or 0) / 1e6 / math.log2(max(2, test.ranks or 2))
    return Link(gbytes_s=test.busbw_gb_s, latency_s=latency_s, source=source)


def _fitted_link(path: Path, within_node: bool) -> Link:
    """NCCL's before Gloo's, and then the fastest. Only sockets say anything about a link between nodes."""
    runs = _result(path, "interconnect", "all-reduce").experiments["all-reduce"]
    links = []
    for name in interconnect.transport_names(runs):
        fit = maybe(interconnect.fitted, runs, name)
        if fit and (within_node or re.search("socket|TCP", name)):
            source = f"“{name}” in an interconnect result, measured on one machine"
            links.append(Link(gbytes_s=fit[1].value / 1e9, latency_s=fit[0].value, source=source))
    if not links:
        raise BadInput(f"{path} has no transport whose latency and bandwidth could be fitted.")
    return max(links, key=lambda link: ("NCCL" in link.source, link.gbytes_s))


def read_curve(given: Any) -> Curve:
    """From "8:0.05,16:0.06", (batch, seconds) pairs, a mapping from batch to seconds, or a batch-lr result."""
    if isinstance(given, str | os.PathLike) and os.path.exists(located(given)):  # noqa: PTH110  It never raises
        points = ok(_result(given, "batch-lr", "throughput").experiments["throughput"].points)
        return sorted((point.global_batch, step.value) for point in points if (step := maybe(step_s, point)))
    pairs = given.items() if isinstance(given, Mapping) else given
    if isinstance(given, str):
        pairs = [pair.split(":") for pair in given.split(",")]
    try:
        return sorted(dict(TypeAdapter(list[tuple[Positive, Positive]]).validate_python(pairs)).items())
    except ValueError:
        raise BadInput(
            f"`curve` is a file or pairs of batch and seconds, as in 8:0.05,32:0.07, not {given!r}."
        ) from None


def read_critical_batch(given: PathLike) -> tuple[float, float]:
    """A batch-lr result's critical batch size, and its steps to accuracy at a very large batch."""
    try:
        critical, fewest = batch_lr.critical_batch(_result(given, "batch-lr", "rules").experiments["rules"])
    except BadInput as reason:
        raise BadInput(
            f"`critical_batch` cannot be {given}: give a positive number or a batch-lr result. {reason}"
        ) from None
    return critical.value, fewest.value


def read_diagnosis(given: PathLike) -> DiagnosedJob:
    """One worker's step with its input, and at a smaller batch too if the script scales strongly."""
    result = _result(given, STUDY, EXPERIMENT)
    experiment = result.experiments[EXPERIMENT]
    breakdown = Breakdown(result)
    one = measured(experiment, "as is", 1)
    if breakdown.busy:
        raise BadInput(f"{given} was measured while other programs used {breakdown.busy}. Diagnose again.")
    if not one or not experiment.facts["batch_known"]:
        raise BadInput(f"{given} has no step of one worker with a known batch: diagnose one worker too.")
    sharding = experiment.notes.get("sharding")
    if sharding:
        raise BadInput(f"{given} is of a script under {sharding}, and the forecast models only DDP.")

    curve = {float(one.global_batch): mean_step(one).value}
    cost_s = {cause.id: cause.seconds.value for cause in breakdown.causes}
    top = breakdown.top
    alone_s = breakdown.ideal_s
    if alone_s and "fixed-cost" in cost_s and breakdown.scaling != "weak":
        curve[top.global_batch / top.workers] = alone_s + cost_s["fixed-cost"]
        alone_s += max(0, cost_s["fixed-cost"])

    node = MeasuredNode()
    # Ranks that share a GPU, or are spread over machines, show nothing of what one node's workers cost each other.
    if alone_s and breakdown.baseline == one and not breakdown.artefacts and experiment.facts.get("machines", 1) == 1:
        node.workers = top.workers
        node.exchange_s = max(0, cost_s.get("communication", 0))
        node.slowdown = max(1, (breakdown.step_s - node.exchange_s) / alone_s)
        node.lacks = LACKS.get(breakdown.verdict, "")
    if breakdown.input_share and 100 * breakdown.input_share.value > INPUT_BOUND_PCT:
        node.lacks = LACKS["input"]
    return DiagnosedJob(
        curve=sorted(curve.items()),
        batch=one.global_batch,
        grad_bytes=experiment.facts["grad_bytes"] or None,
        all_reduces=max(1, round(experiment.facts["syncs_per_step"])),
        node=node,
        notes=[f"The step and the gradients are from a diagnosis of {result.parameters['script']}."],
    )
