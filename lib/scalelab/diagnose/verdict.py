"""A diagnosis's answer in words."""

from scalelab.answers.times import duration
from scalelab.causes.breakdown import NOTICEABLE, Breakdown
from scalelab.cures.remedy import factor
from scalelab.diagnose.cause_findings import CAUSES
from scalelab.results.findings import Finding
from scalelab.results.points import GOOD_EFFICIENCY
from scalelab.results.words import rounded, workers_noun

BORDER = 0.03
SCALING = {"weak": ", at the same batch per worker", "strong": ", at the same global batch"}
FAULTS = {
    "no-gradient-exchange": "The workers never exchange gradients, so each trains a model of its own.",
    "duplicate-data": "The workers repeat each other's samples, so more workers do not shorten an epoch.",
    "epoch-not-split": "Each worker reads the whole stream, so more workers do not shorten an epoch.",
}
# Problems that open the answer.
LEADING = (
    "costly-line",
    "gc-in-loop",
    "empty-cache-in-loop",
    "anomaly-detection",
    "launch-bound",
    "padding",
    "memory-grows",
)
DOUBTS = {
    "baseline": "the baseline was slower than one of the ranks on its own",
    "slow-rank": "one of the ranks on its own was slower than the baseline",
    "drift": "its speed changed while it was measured",
    "shared-gpu": "its ranks share one GPU, and most of the loss comes from that",
}


def could_be_rehearsed(breakdown: Breakdown) -> bool:
    """Whether it ran on one worker, and can run on more."""
    facts = breakdown.facts
    is_lone = breakdown.top.workers == 1 and not facts.rehearsed_links
    return is_lone and bool(facts.asks_for_rank or facts.backend or facts.trainer) and not breakdown.usage.out_of_memory


def _speed(breakdown: Breakdown) -> str:
    """The headline's comparison: the only one that carries its interval."""
    if not breakdown.speedup or not breakdown.efficiency:
        return ""
    side = breakdown.speedup.side_of(1)
    fewest = breakdown.counts[0].workers
    base = "one worker" if fewest == 1 else f"{fewest} workers"
    times = breakdown.speedup.inverse() if side < 0 else breakdown.speedup
    _, low, high = rounded(times, "×")
    how = f"{factor(times)} {'faster' if side > 0 else 'slower'}" if side else "not clearly faster or slower"
    return (
        f" {workers_noun(breakdown.top)} are {how} than {base} ({'' if side else 'a speed-up of '}{low} to {high})."
        f" That is {breakdown.efficiency.value:.0%} of linear scaling{SCALING.get(breakdown.scaling, '')}."
    )


def in_words(breakdown: Breakdown, findings: list[Finding]) -> str:
    usage = breakdown.usage
    event = usage.out_of_memory
    lead = findings[0].message.partition(". ")[0].removesuffix(".") if findings else ""
    if event:
        fits = 0 < event.fitting_rows < event.rows and not usage.growth_bytes
        return f"The script runs out of memory. {lead}." + f" A batch of {event.fitting_rows} fits." * fits
    answer = _scaling(breakdown)
    if breakdown.facts.rehearsed_links:
        answer = f"Its ranks would share a GPU here, so it was rehearsed. {answer}"
    for first in findings[:1]:  # what most of a step is wasted on comes first, however well that scales
        if first.id in LEADING and first.severity == "problem":
            answer = f"{lead}{first.at and f',{first.at}'}. {answer}"
    return answer


def _scaling(breakdown: Breakdown) -> str:
    verdict = breakdown.verdict
    efficiency = breakdown.efficiency
    speed = _speed(breakdown)
    step = f"A step takes {duration(breakdown.step_s)}"
    if verdict in FAULTS:
        counting = "them as one job" if verdict == "no-gradient-exchange" else "the repeats as samples"
        return FAULTS[verdict] + (speed and f" Counting {counting},{speed}")
    if breakdown.busy:
        return f"We cannot tell how it scales, because other programs used {breakdown.busy}. {step} beside them."
    if verdict == "single-device":
        share = breakdown.input_share
        if share and (share.low > 0 or share.high <= NOTICEABLE):
            step += f", and data loading is {share.value:.0%} of that"
        return f"The script trains on one device. {step}."
    if breakdown.facts.model_cards > 1:
        return (
            f"We cannot tell how it scales, because one process spreads the model over {breakdown.facts.model_cards} "
            f"GPUs, and their number cannot be varied. {step}."
        )
    if not efficiency:
        return f"We cannot tell how it scales, because there is no baseline to compare it with. {step}."
    if breakdown.doubt:
        return f"We cannot tell how well it scales, because {DOUBTS[breakdown.doubt]}.{speed}"
    if abs(efficiency.value - GOOD_EFFICIENCY) < BORDER:
        speed += f" Good scaling starts at {GOOD_EFFICIENCY:.0%}, so another run may judge it differently."
    if verdict == "scales-well":
        return f"It scales well.{speed}"
    if verdict in breakdown.artefacts:
        return f"The ranks share one GPU, and so slow each other down. That is not the script's fault.{speed}"
    if verdict in CAUSES:
        also = breakdown.runner_up and f" It loses about as much because {CAUSES[breakdown.runner_up]}."
        return f"It scales poorly, mostly because {CAUSES[verdict]}.{also}{speed}"
    if efficiency.high < GOOD_EFFICIENCY:
        return f"It scales poorly, but we cannot tell why: no cause that was measured stands out.{speed}"
    return f"We cannot tell whether it scales well, because the timings vary too much.{speed}"
