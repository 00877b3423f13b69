"""What one run's log says of its steps: their time, stalls, drift and data loading. And how two such runs compare."""

from scalelab.answers.times import duration, long_duration
from scalelab.explain.record import Evidence, Findings, LoggedRun, Pace
from scalelab.explain.trace_findings import LOAD_FASTER
from scalelab.results.findings import Finding, Quote
from scalelab.results.words import number, plural, sentence

STALLING = 0.05  # of the time
DRIFTING = 1.15
MOST_RUNS = 8
CAVEATS = {
    "logged step": " Weights & Biases counts a step for each call of log(), unless the script gives its own.",
    "sample": " Such a log usually counts samples, perhaps of one rank. If it counts batches, that is a step's time.",
}
FIND_STALLS = (
    "See what the script does at those steps. Checkpoints and evaluation come at round numbers, and a loader that "
    "cannot keep up stalls once for each round of its workers."
)
FIND_DRIFT = (
    "Look for something that grows, such as a list of losses with their graphs, or longer samples. "
    "A GPU that gets hot and a busy disk do this too."
)


def _of_pace(run: LoggedRun, pace: Pace, subject: str) -> Findings:
    first, last, worst = (Quote(run.file, *line) for line in pace.lines)
    a_step = "an epoch" if pace.noun == "epoch" else f"a {pace.noun}"
    early_s, late_s = pace.drift_s or (1, 1)
    drifts = max(early_s, late_s) > DRIFTING * min(early_s, late_s)
    if pace.stall_share > STALLING:
        message = (
            f"{subject}{pace.stall_share:.0%} of the time goes to {plural(pace.stalls, 'stall')}. Without stalls "
            f"{a_step} takes {long_duration(pace.mean_step_s * (1 - pace.stall_share))}, and "
            f"{long_duration(pace.mean_step_s)} with them. The longest cost {long_duration(pace.longest_stall_s)}, "
            f"before {pace.noun} {pace.longest_stall_step:,}"
        )
        yield Finding("stalls", "warning", sentence(message), FIND_STALLS, quotes=(worst,))
    if drifts:
        message = (
            f"{subject}training {'slows down' if late_s > early_s else 'speeds up'}: {a_step} takes "
            f"{long_duration(early_s)} in the first fifth of the log, and {long_duration(late_s)} in the last"
        )
        remedy = FIND_DRIFT * (late_s > early_s)
        yield Finding("drift", "warning" if remedy else "info", sentence(message), remedy, quotes=(first, last))
    if run.by_clock:
        over = plural(pace.steps, pace.noun)
        message = sentence(f"{subject}{a_step} takes {long_duration(pace.step_s)}, by the timestamps of {over}")
        if pace.drift_s and pace.stall_share <= STALLING:  # a few readings show neither
            message += f" Stalls take {number(100 * pace.stall_share, 2)}%." if pace.stalls else " There are no stalls."
        message += " The pace does not drift." * bool(pace.drift_s and not drifts) + CAVEATS.get(pace.noun, "")
        message += " If the script counts epochs there, that is an epoch." * (pace.noun == "step" and pace.step_s > 60)
        yield Finding("step-time", "info", message, "", quotes=(first, last))


def of_file(evidence: Evidence, is_alone: bool) -> Findings:
    runs = evidence.runs()
    for run in runs[:MOST_RUNS]:
        subject = "" if is_alone and len(runs) == 1 else f"in {run.name}, "
        if run.loading and run.loading.is_input_bound:
            data_s, step_s, line = run.loading.data_s, run.loading.step_s, run.loading.line
            message = f"data loading is {run.loading.share:.0%} of a step, or {duration(data_s)}"
            remedy = f"{LOAD_FASTER} That gains at most {number(step_s / max(step_s - data_s, step_s / 100), 2)}×."
            yield Finding(
                "input-bound", "problem", sentence(subject + message), remedy, quotes=(Quote(run.file, *line),)
            )
        if run.pace:
            yield from _of_pace(run, run.pace, subject)


def against_first(runs: list[LoggedRun]) -> Findings:
    """For runs that were timed by their clock, and that no count of GPUs sets against each other."""
    paced = [(run, run.pace) for run in runs[:MOST_RUNS] if run.pace and run.by_clock]
    for run, pace in paced[1:]:
        base, base_pace = paced[0]
        resumes = run.name == base.name and pace.plot[0][0] > base_pace.plot[-1][0] / 2
        if resumes or pace.noun != base_pace.noun:
            continue
        rates = [each.timings.get("samples") for each in (run, base)]
        ratio = base_pace.step_s / pace.step_s
        name, base_name = (run.file, base.file) if run.name == base.name else (run.name, base.name)
        message = f"{name} makes {number(ratio)}× as many {pace.noun}s a second as {base_name}."
        if rates[0] and rates[1] and (rates[0].is_tokens, rates[0].per) == (rates[1].is_tokens, rates[1].per):
            whose = " of each GPU" * (rates[0].per == "worker")
            message += f" By the logged rates, the speed-up{whose} is {number(rates[0].per_s / rates[1].per_s)}×."
        else:
            message += " That is its speed-up if both have the same global batch."
        in_all = base_pace.mean_step_s / pace.mean_step_s
        message += f" With their stalls, it makes {number(in_all)}× as many." * (abs(in_all / ratio - 1) > STALLING)
        remedy = "If their GPUs differ, put the count in each file's or folder's name, as in run_4gpu."
        yield Finding("two-runs", "info", message, remedy * (not (run.workers and base.workers)))
