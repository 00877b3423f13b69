"""The remedy for ranks that repeat each other's samples. It changes what is trained, so `tune` never patches it."""

from collections.abc import Iterator

from scalelab.answers.times import duration
from scalelab.causes.breakdown import Breakdown
from scalelab.causes.chain import mean_step
from scalelab.cures.remedy import Remedy
from scalelab.harness.messages import LoaderChange, Switches
from scalelab.harness.training import Training
from scalelab.results.findings import Finding


def _switches(training: Training) -> Switches | None:
    loader = training.loader
    can_shard = training.launch.first.backend and loader and loader.batch_size and not loader.streams
    return (
        Switches(loader=LoaderChange(shard=True))
        if can_shard and training.repetition in ("samples", "epochs")
        else None
    )


def _findings(breakdown: Breakdown) -> Iterator[Finding]:
    facts = breakdown.facts
    workers = breakdown.top.workers
    messages = {
        "samples": f"The {workers} workers train on the same samples, so all but one add nothing.",
        "epochs": f"Each of the {workers} workers goes through the whole data set, in an order of its own. An epoch "
        f"therefore takes as many steps as on one worker, and holds every sample {workers} times.",
    }
    if facts.repetition in messages:
        advice = "Give the DataLoader sampler=DistributedSampler(dataset), and call its set_epoch() in each epoch."
        if facts.streams or facts.no_loader:
            advice = "Let each rank read its own part of the data, or seed its sampling with its rank."
        point = breakdown.measured(REMEDY.name)
        after_s = mean_step(point).value if point else None
        if after_s:
            advice += f" With it, a step took {duration(after_s)}, and an epoch has 1/{workers} of the steps."
        where = breakdown.place("dataset" if facts.streams else "sampler") or breakdown.source.loading()
        yield Finding("duplicate-data", "problem", messages[facts.repetition], advice, after_s, where=where)


REMEDY = Remedy("sampler", "with a DistributedSampler", _switches, _findings, ())
