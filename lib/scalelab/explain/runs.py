"""Sums up each run of a training log: its workers, its batch, and its best timing of each quantity."""

import re
from itertools import pairwise, starmap
from pathlib import Path

from scalelab.answers.harmless import printable
from scalelab.explain import data_time, pace
from scalelab.explain.cells import GPU_TYPE, column_mark, words
from scalelab.explain.files import HOST_IN_NAME, Unreadable
from scalelab.explain.headers import BATCHES
from scalelab.explain.record import Evidence, Facts, LoggedRun, Numbers, Pace, Parts, Timing, quoted
from scalelab.explain.training_log import Reading, Section, Track, TrainingLog
from scalelab.results.privacy import scrub

NUMBERS = (*BATCHES, "accumulation", "sharing", "shared")
SIZES = ("num layers", "hidden size", "seq length")
SUREST_FIRST = ("world", "gpus", "machines", "per node", "replicas", "total batch", "alone", "visible")
MOST_LINES = 6  # that are quoted for a run's settings
IN_DOUBT = "On line {}, a comma may mark a fraction or thousands: “{}”. Write it without doubt."
IN_NAME = rf"(?im)^(?!.*node).*?(?<![a-z\d])(?:(\d{{1,4}})|single|one)[_ -]?(?:x?gpus?(?!\d)|x{GPU_TYPE})"
NAMED_BY_A_TRAINER = r"events\.out\.tfevents.*|metrics\.csv"


def _is_trainers(reading: Reading) -> bool:
    """The Trainer's own figures are the whole job's."""
    return reading.speed.label in ("train_samples_per_second", "train_steps_per_second")


def _first_pass(track: Track) -> Track:
    """Where the steps are counted anew, another run may begin, of which the settings above say nothing."""
    for at, reading in enumerate(track):
        if reading.entry.progress < track[at // 2].entry.progress:
            return track[:at]
    return track


def _is_speed(track: Track) -> bool:
    """Not if its times only grow, as those since the start do."""
    first = track[0]
    last = track[-1]
    gaps = [1 / after.per_s - 1 / before.per_s for before, after in pairwise(track)]
    grows = min(gaps, default=0) > 0 and (
        first.per_s > 1.4 * last.per_s or (len(gaps) > 2 and max(gaps) < 2 * min(gaps))
    )
    return first.meaning.is_rate or first.entry.is_bar or not grows


def _worth(track: Track) -> tuple[float, ...]:
    """The Trainer's own figure is best, then the bar that ran longest, and then the commonest line."""
    last = track[-1]
    spent_s = last.entry.progress[-1] / last.per_s if last.entry.is_bar else 0
    return _is_trainers(last), bool(spent_s and last.entry.shape), spent_s, len(track), not last.meaning.per


def _medians(section: Section) -> dict[str, Reading]:
    """By quantity, that of the later half of its best track."""
    medians: dict[str, Reading] = {}
    tracks = filter(_is_speed, map(_first_pass, section.tracks.values()))
    for track in sorted(tracks, key=_worth, reverse=True):
        later = sorted(track[len(track) // 2 :], key=lambda each: each.per_s)
        medians.setdefault(track[0].meaning.quantity, later[len(later) // 2])
    return medians


def _timing(median: Reading) -> Timing:
    is_a_ranks = re.search(r"(?i)rank ?\d|gpu \d+: ", median.line[1])
    per = "job" if _is_trainers(median) else median.meaning.per or ("unsure" if is_a_ranks else "")
    return Timing(
        per_s=median.per_s,
        per=per if median.meaning.quantity == "samples" else "",
        line=quoted(*median.line),
        is_tokens=bool(re.search("tok|word", words(" ".join(median.speed)))),
        length=median.entry.length,
        of_epoch=median.entry.shape == "epoch",
    )


def _pace(section: Section) -> Pace | None:
    """That of the commonest line, and of steps rather than epochs."""
    keys = sorted(section.ticks, key=lambda key: (key[1] == "epoch", -len(section.ticks[key])))
    return next(filter(None, (pace.of(section.ticks[key], key[1]) for key in keys)), None)


def _workers(settings: Numbers) -> int | None:
    counts = settings | {"per node": settings.get("per node", 0) * settings.get("nodes", 1)}
    if settings.keys() >= {"global batch", "worker batch", "accumulation"}:
        counts["total batch"] = settings["global batch"] / settings["worker batch"] / settings["accumulation"]
    return next((int(count) for count in map(counts.get, SUREST_FIRST) if count and not count % 1), None)


def _run(section: Section, medians: dict[str, Reading]) -> LoggedRun:
    settings = section.settings
    labels = section.labels | {name: f"{name} {settings[name]}" for name in SIZES if name in settings}
    steps = [each.entry.progress[-1] for track in section.tracks.values() for each in track if each.entry.is_bar]
    timings = {quantity: _timing(median) for quantity, median in medians.items()}
    loading = data_time.of(section)
    if loading and (loading.of_means or loading.is_input_bound):  # a median would miss the bursts
        timings["step"] = Timing(per_s=1 / loading.step_s, line=loading.line)
    own_pace = _pace(section)
    by_clock = bool(own_pace) and (section.has_metrics or not timings.keys() - {"time"})
    if own_pace and by_clock:
        quantity = {"epoch": "epoch", "sample": "samples"}.get(own_pace.noun, "step")
        per = "unsure" if quantity == "samples" else ""
        timings.setdefault(quantity, Timing(per_s=1 / own_pace.step_s, per=per, line=own_pace.lines[1]))
    if "tokens" in settings and "step" in timings:
        step = timings["step"]
        timings.setdefault(
            "samples", Timing(per_s=step.per_s * settings["tokens"], per="job", line=step.line, is_tokens=True)
        )
    return LoggedRun(
        workers=_workers(settings) or _count_in(section.title),
        nodes=settings.get("machines", settings.get("nodes", 0)),
        title=printable(section.title, 60),
        pace=own_pace,
        by_clock=by_clock,
        loading=loading,
        unit="machines" if "machines" in settings and "world" not in settings else "gpus",
        batches={name: settings[name] for name in NUMBERS if name in settings},
        timings=timings,
        steps_seen=max(steps, default=None),
        labels={name: printable(label, 60) for name, label in labels.items() if label},
        lines=list(starmap(quoted, section.lines[-MOST_LINES:])),
    )


def _count_in(*names: str) -> int | None:
    name = re.search(IN_NAME, re.sub(HOST_IN_NAME, "", "\n".join(names)))
    return int(name[1] or 1) if name else None


def _facts(run: LoggedRun) -> Facts:
    """Of a file's only run."""
    step = run.timings.get("step")
    rate = run.timings.get("samples")
    facts = {"step_s": step and 1 / step.per_s, "data_share": run.loading and run.loading.share}
    facts["tokens_per_s"] = rate.per_s if rate and rate.is_tokens and rate.per == "job" else None
    return facts | (
        run.pace.model_dump(include={"mean_step_s", "stalls", "stall_share", "drift_s"}) if run.pace else {}
    )


def read(log: TrainingLog, path: str) -> Parts:
    """A name such as train_2gpu.log, or its folder's, gives the count if the file holds one run and does not."""
    runs = []
    rates = []
    if len(log.sections) == 1 and not _workers(log.sections[0].settings):  # then what stands below it is its own too
        log.sections[0].settings = log.next.settings | log.sections[0].settings
        log.sections[0].lines += log.next.lines
    for section in log.sections:
        if len(log.batches) == 1 and not section.settings.keys() & BATCHES:
            section.add(*log.batches[0])
        medians = _medians(section)
        rates += [(each.line[0], each.speed.value) for quantity, each in medians.items() if quantity == "samples"]
        run = _run(section, medians)
        if run.timings.keys() - {"time"} or (medians and run.workers):
            runs.append(run)
    column_mark(rates)  # refuses 1.800 beside 950
    if len(runs) == 1:
        file = Path(path).absolute()
        runs[0].workers = runs[0].workers or _count_in(file.name, file.parent.name)
        if re.fullmatch(NAMED_BY_A_TRAINER, file.name):
            runs[0].title = scrub(printable(re.sub(HOST_IN_NAME, "", file.parent.name), 60))
    if not runs:
        if "unclear" in log.quotes:
            raise Unreadable(IN_DOUBT.format(*log.quotes["unclear"]))
        return []
    facts = {"runs": len(runs), "workers": [run.workers for run in runs]} | ({} if runs[1:] else _facts(runs[0]))
    log.quotes["first"] = min([*runs[0].lines, *(timing.line for timing in runs[0].timings.values())])
    return [Evidence(kind="training-log", facts=facts, quotes=log.quotes, details={"runs": runs})]
