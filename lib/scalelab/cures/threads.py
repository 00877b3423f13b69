"""The cure for too many threads, or too few."""

from collections.abc import Iterator

from scalelab.causes.breakdown import Breakdown
from scalelab.cures.cure import cure
from scalelab.cures.remedy import Remedy
from scalelab.cures.source import edits
from scalelab.cures.source.script import Change, Script
from scalelab.harness.messages import Switches
from scalelab.harness.training import Training
from scalelab.results.findings import Finding
from scalelab.results.points import select


def _switches(training: Training) -> Switches | None:
    cores = max(1, training.launch.cores_per_rank)
    return Switches(threads=int(cores)) if training.launch.first.threads > cores else None


def _findings(breakdown: Breakdown) -> Iterator[Finding]:
    for point in select(breakdown.experiment, REMEDY.name):
        cores = breakdown.facts.cores_per_rank
        message = f"Each process runs {breakdown.top.threads} threads on only {cores:.3g} of the CPU cores."
        advice = (
            f"Call torch.set_num_threads({point.threads}), or set OMP_NUM_THREADS={point.threads} if nothing calls it."
        )
        yield REMEDY.tried(breakdown, "thread-oversubscription", message, advice, "Fewer threads")


REMEDY = Remedy("threads", "with fewer threads", _switches, _findings, ("threads",))


def _count(script: Script) -> int:
    """As many as each rank has cores, if it has too many, or too few to train on a CPU."""
    fewer = _switches(script.now)
    spare = int(script.now.launch.cores_per_rank) - script.now.loader_workers
    too_few = not script.on_gpu and spare >= 2 * script.now.launch.first.threads
    return fewer.threads if fewer else spare * too_few


def _rule(script: Script) -> Iterator[str]:
    yield script.mentions("[sg]et_num_threads", "Check that the count suits {} too.", later=True)


@cure(
    "A thread for each core",
    lambda script: script.saved_s(REMEDY) or bool(_count(script)) * 0.2 * script.now.step_s,
    _rule,
    "measured",
    "thread-oversubscription",
)
def threads(script: Script) -> list[Change]:
    for file, call in script.calls("threads", "set_num_threads"):
        return [edits.replace(file, call.args[0].value, str(_count(script)))]
    return [script.after_imports(f"torch.set_num_threads({_count(script)})")]
