"""Findings on what the ranks get wrong, whatever the timings: they repeat samples, or train apart."""

from collections.abc import Iterator
from dataclasses import replace

from scalelab.answers.times import duration
from scalelab.causes import lines
from scalelab.causes.breakdown import (
    Breakdown,
    epoch_stays,
    faults,
    mean_step,
    measured,
    stream_steps,
)
from scalelab.causes.lines import place
from scalelab.results.findings import Finding
from scalelab.results.format import Experiment


def findings(found: Breakdown, experiment: Experiment) -> list[Finding]:
    return [*_apart(found, experiment), *_repeats(found, experiment), *_whole_stream(found, experiment)]


def _apart(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    if "no-gradient-exchange" in faults(found, experiment):
        message = "The ranks' weights change differently, and no gradients pass between them."
        remedy = "Wrap the model in DistributedDataParallel."
        if "backend" not in experiment.notes:
            remedy = "Call init_process_group(), and wrap the model in DistributedDataParallel."
        elif "ddp" in experiment.places:
            remedy = "Call the DDP wrapper itself, not the model inside it, and end each step outside no_sync()."
        remedy += " If you average the weights only now and then, on purpose, there is nothing to mend."
        where = place(experiment, *["forward"] * ("ddp" in experiment.places), "optimizer", "backward")
        yield Finding("no-gradient-exchange", "problem", message, remedy, where=where)


def _repeats(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    kind, workers = experiment.notes.get("repetition"), found.top.workers
    if kind == "synthetic":
        message = "Every rank trains on the same fixed batch at every step, as a benchmark does."
        yield Finding("fixed-batch", "info", message, "Diagnose it on its real data to see what data loading costs.")
    elif kind:
        message = (
            f"The {workers} workers train on the same samples, so all but one add nothing."
            if kind == "samples"
            else f"Each of the {workers} workers goes through the whole data set, in an order of its own. An epoch "
            f"therefore takes as many steps as on one worker, and holds every sample {workers} times."
        )
        remedy = "Give the DataLoader sampler=DistributedSampler(dataset), and call its set_epoch() in each epoch."
        if experiment.facts["streams"] or "no-loader" in experiment.notes:
            remedy = "Let each rank read its own part of the data, or seed its sampling with its rank."
        after = mean_step(point).value if (point := measured(experiment, "sampler", workers)) else None
        tried = f" With it, a step took {duration(after)}, and an epoch has 1/{workers} of the steps." if after else ""
        where = place(experiment, "dataset" if experiment.facts["streams"] else "sampler") or lines.loading(
            experiment, found.costs
        )
        yield Finding("duplicate-data", "problem", message, remedy + tried, after, where=where)


def _whole_stream(found: Breakdown, experiment: Experiment) -> Iterator[Finding]:
    if not epoch_stays(found, experiment) or not (steps := stream_steps(found, experiment)):
        return
    message = f"An epoch has {steps[0]:.0f} steps on {found.top.workers} workers, and {steps[1]:.0f} on the baseline."
    remedy = "Let the data set yield only its rank's part, such as every n-th sample or file for n ranks."
    finding = Finding("epoch-not-split", "problem", message, remedy, where=place(experiment, "dataset"))
    if "streams-differ" in experiment.notes:
        message += " The ranks' samples look different, so that is fine if each draws its own."
        finding = replace(finding, severity="info", message=message, remedy=f"If they do not: {remedy}")
    yield finding
