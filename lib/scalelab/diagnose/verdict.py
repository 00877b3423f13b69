"""A diagnosis's answer in words."""

from scalelab.answers.times import duration
from scalelab.causes.breakdown import NOTICEABLE, Breakdown
from scalelab.cures.remedy import factor
from scalelab.diagnose.cause_findings import CAUSES
from scalelab.results.points import GOOD_EFFICIENCY
from scalelab.results.words import rounded, workers_noun

BORDER = 0.03
SCALING = {"weak": ", at the same batch per worker", "strong": ", at the same global batch"}
FAULTS = {
    "no-gradient-exchange": "The workers never exchange gradients, so each trains a model of its own.",
    "duplicate-data": "The workers repeat each other's samples, so more workers do not shorten an epoch.",
    "epoch-not-split": "Each worker reads the whole stream, so more workers do not shorten an epoch.",
}
DOUBTS = {
    "baseline": "the baseline was slower than one of the ranks on its own",
    "slow-rank": "one of the ranks on its own was slower than the baseline",
    "drift": "its speed changed while it was measured",
    "shared-gpu": "its ranks share one GPU, and most of the loss comes from that",
}


def can_run_distributed(breakdown: Breakdown) -> bool:
    facts = breakdown.facts
    return bool(facts.asks_for_rank or facts.backend or facts.trainer)


def _speed(breakdown: Breakdown) -> str:
    """The headline's comparison: the only one that carries its interval."""
    if not breakdown.speedup or not breakdown.efficiency or not breakdown.baseline:
        return ""
    side = breakdown.speedup.side_of(1)
    base = "one worker" if breakdown.baseline.workers == 1 else f"{breakdown.baseline.workers} workers"
    times = breakdown.speedup.inverse() if side < 0 else breakdown.speedup
    _, low, high = rounded(times, "×")
    how = f"{factor(times)} {'faster' if side > 0 else 'slower'}" if side else "not clearly faster or slower"
    return (
        f" {workers_noun(breakdown.top)} are {how} than {base} ({'' if side else 'a speed-up of '}{low} to {high})."
        f" That is {breakdown.efficiency.value:.0%} of linear scaling{SCALING.get(breakdown.scaling or '', '')}."
    )


def in_words(breakdown: Breakdown) -> str:
    verdict = breakdown.verdict
    efficiency = breakdown.efficiency
    speed = _speed(breakdown)
    step = f"A step takes {duration(breakdown.step_s)}"
    if verdict == "out-of-memory":
        return "The script runs out of memory."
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
        also = breakdown.runner_up and f" It loses about as much because {CAUSES[breakdown.runner_up].meaning}."
        return f"It scales poorly, mostly because {CAUSES[verdict].meaning}.{also}{speed}"
    if efficiency.high < GOOD_EFFICIENCY:
        return f"It scales poorly, but we cannot tell why: no cause that was measured stands out.{speed}"
    return f"We cannot tell whether it scales well, because the timings vary too much.{speed}"
