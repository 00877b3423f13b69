"""Takes a forecast's numbers from where users have them: presets, nccl-tests output and scalelab's own results."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter

from scalelab.causes import breakdown as causes
from scalelab.errors import BadInput
from scalelab.explain.hardware_findings import FULL_RATE_BYTES, RUN_TESTS
from scalelab.explain.reading import read_file
from scalelab.forecast.model import RUNS_OUT, Measured, slowest_of
from scalelab.links.link import PRESETS, Link
from scalelab.results.arguments import Number
from scalelab.results.format import CPU_KINDS, Point, Result, load_result
from scalelab.results.paths import PathLike, located
from scalelab.results.points import INPUT_BOUND_PCT, maybe, ok, step_s
from scalelab.results.stats import NotMeasured
from scalelab.results.words import plural
from scalelab.studies import batch_lr, interconnect


def _in_range(value: float) -> float:
    if not 1e-9 < value < 1e12:
        raise ValueError("it should be a positive number, between 1e-9 and 1e12")
    return value


Positive = Annotated[float, Number, AfterValidator(_in_range)]
NumberOrPath = Annotated[Positive | PathLike, Field(union_mode="left_to_right")]


def _result(given: Any, study: str) -> Result:
    path = located(given) / f"{study}.json" if located(given).is_dir() else located(given)
    if (result := load_result(path)).study != study:
        raise BadInput(f"{path} holds a result of {result.study!r}, not of {study}.")
    return result


def _experiment(given: Any, study: str, name: str) -> Any:
    if name not in (result := _result(given, study)).experiments:
        raise BadInput(f"{given} is unfinished: it lacks {name}.")
    return result.experiments[name]


def read_link(given: Any, within_node: bool) -> Link:
    """From GB/s, a preset's name, nccl-tests output or an interconnect result."""
    if isinstance(given, int | float):
        return Link(gbytes_s=given)
    if (name := str(given).lower()) in PRESETS:
        return PRESETS[name].model_copy(update={"source": f"the preset {name}, not measured"})
    if not (path := located(given)).exists():
        raise BadInput(f"{given} is not a positive number, a file or a preset ({', '.join(PRESETS)}).")
    if path.is_dir() or path.suffix == ".json":
        return _measured_link(path, within_node)
    found = read_file(str(path))
    if not (tests := next((each for each in found if each.kind == "nccl-tests"), None)):
        raise BadInput(f"{given} holds no nccl-tests table. {found[0].error}")
    facts, largest = tests.facts, tests.facts["largest_row"]
    if largest["bytes"] < FULL_RATE_BYTES or not facts["busbw_gb_s"]:
        raise BadInput(f"{given} has no large message between two ranks to show the bandwidth. {RUN_TESTS}")
    if facts["hosts"] == 1 and not within_node:
        raise BadInput(f"{given} was run on one host, so it says nothing of the link between nodes.")
    source = f"nccl-tests, {path.name}"
    if facts["collective"] not in (None, "all_reduce"):
        source += f", which timed {facts['collective']} and not an all-reduce"
    if within_node and (facts["hosts"] or 1) > 1:
        source += f", which spans {facts['hosts']} hosts and so understates a node"
    latency_s = (facts["latency_us"] or 0) / 1e6 / math.log2(max(2, facts["ranks"] or 2))
    return Link(gbytes_s=facts["busbw_gb_s"], latency_s=latency_s, source=source)


def _measured_link(path: Path, within_node: bool) -> Link:
    """NCCL's before Gloo's, and then the fastest. Only sockets say anything about a link between nodes."""
    runs = _experiment(path, "interconnect", "all-reduce")
    names = [name for name in interconnect.transport_names(runs) if within_node or re.search("socket|TCP", name)]
    if not (fits := {name: fit for name in names if (fit := maybe(interconnect.fitted, runs, name))}):
        raise BadInput(f"{path} has no transport whose latency and bandwidth could be fitted.")
    name = max(fits, key=lambda name: ("NCCL" in name, fits[name][1].value))
    source = f"“{name}” in an interconnect result, measured on one machine"
    return Link(gbytes_s=fits[name][1].value / 1e9, latency_s=fits[name][0].value, source=source)


def read_curve(given: Any) -> list[tuple[float, float]]:
    """From "8:0.05,16:0.06", (batch, seconds) pairs, a mapping from batch to seconds, or a batch-lr result."""
    if isinstance(given, str | os.PathLike) and os.path.exists(located(given)):  # noqa: PTH110  It never raises
        points = ok(_experiment(given, "batch-lr", "throughput").points)
        return sorted((point.global_batch, found.value) for point in points if (found := maybe(step_s, point)))
    pairs = given.items() if isinstance(given, Mapping) else given
    if isinstance(given, str):
        pairs = [pair.split(":") for pair in given.split(",")]
    try:
        curve = TypeAdapter(list[tuple[Positive, Positive]]).validate_python(pairs)
    except ValueError:
        example = "8:0.05,32:0.07" if isinstance(given, str) else "[(8, 0.05), (32, 0.07)]"
        raise BadInput(f"`curve` is a file or pairs of batch and seconds, such as {example}, not {given!r}.") from None
    return sorted(dict(curve).items())


def read_critical_batch(given: Any) -> dict[str, Any]:
    """From a number or a batch-lr result."""
    try:
        return {"critical_batch": float(given)}
    except (TypeError, ValueError):
        pass
    try:
        critical, fewest = batch_lr.critical_batch(_experiment(given, "batch-lr", "rules"))
    except NotMeasured as reason:
        raise BadInput(f"{given} gives no critical batch size. {reason}") from None
    note = (
        "The critical batch size and the steps to accuracy are those of the batch-lr result's model, data and target."
    )
    return {"critical_batch": critical.value, "fewest_steps": fewest.value, "notes": [note]}


def _measured(found: causes.Breakdown, result: Result, one: Point) -> Measured:
    """Ranks that share a GPU, or are spread over machines, show nothing of what one node's workers cost each other."""
    experiment, seen = result.experiments[causes.EXPERIMENT], Measured()
    if found.baseline == one and found.ideal_s and not found.artefacts and experiment.facts.get("machines", 1) == 1:
        cost_s = {each.id: each.seconds.value for each in found.causes}
        alone_s = found.ideal_s + max(0, cost_s.get("fixed-cost", 0)) * (found.scaling != "weak")
        share = {each.id: each.seconds.value / alone_s for each in found.causes if each.seconds.low > 0}
        seen.workers, seen.exchange_s = found.top.workers, max(0, cost_s.get("communication", 0))
        seen.slowdown = max(1, (found.step_s - seen.exchange_s) / alone_s)
        seen.shared = min(seen.slowdown - 1, sum(share.get(name, 0) for name in ("input", "contention")))
        unsynced = causes.measured(experiment, "unsynced", seen.workers)
        if not (unsynced and causes.late_ranks(unsynced)):  # a rank that is always late is no later among more
            seen.jitter = share.get("imbalance", 0) / slowest_of(seen.workers)
        if min(seen.shared, share.get("input", 0)) > RUNS_OUT:
            seen.ceiling, seen.lacks = seen.workers / (1 + seen.shared), "faster data loading"
    waiting = found.input_share.value if found.input_share else 0
    if 100 * waiting > INPUT_BOUND_PCT or seen.shared > RUNS_OUT:  # then its loader workers are never idle
        loading = (one.loader_workers or 0) * (100 * waiting > INPUT_BOUND_PCT)
        own = (one.threads if one.worker_kind in CPU_KINDS else 1) * (1 - waiting * bool(loading))
        fed = max(result.machine.cores / (own + loading), seen.workers / (1 + seen.shared))
        if fed < (seen.ceiling or math.inf):
            seen.ceiling, seen.lacks = fed, f"more than {plural(result.machine.cores, 'core')}"
    return seen


def read_diagnosis(given: Any) -> dict[str, Any]:
    """One worker's step with its input, and at a smaller batch too if the script scales strongly."""
    result = _result(given, causes.STUDY)
    experiment = _experiment(given, causes.STUDY, causes.EXPERIMENT)
    found = causes.breakdown(result)
    if found.busy:
        raise BadInput(f"{given} was measured while other programs used {found.busy}. Diagnose again.")
    if not (one := causes.measured(experiment, "as is", 1)) or not experiment.facts["batch_known"]:
        raise BadInput(f"{given} has no step of one worker with a known batch: diagnose one worker too.")
    if "sharding" in experiment.notes:
        raise BadInput(
            f"{given} is of a script under {experiment.notes['sharding']}, and the forecast models only DDP."
        )
    curve = {float(one.global_batch): causes.mean_step(one).value}
    for cause in found.causes:
        if cause.id == "fixed-cost" and found.scaling != "weak" and found.ideal_s:
            curve[found.top.global_batch / found.top.workers] = found.ideal_s + cause.seconds.value
    notes = [f"The step and the gradients are from a diagnosis of {result.parameters['script']}."]
    facts = experiment.facts
    inputs = {
        "curve": sorted(curve.items()),
        "worker_batch": one.global_batch,
        "grad_bytes": facts["grad_bytes"] or None,
        "measured": _measured(found, result, one),
    }
    return inputs | {"exchanges": max(1, round(facts["syncs_per_step"])), "notes": notes}
