"""Sums up each run of a training log: its workers, its batch, and its best timing of each quantity."""

import re
from itertools import pairwise
from pathlib import Path

from scalelab.explain.cells import CARD, column_mark, words
from scalelab.explain.headers import BATCHES
from scalelab.explain.record import Evidence, LoggedRun, Timing, printable, quoted
from scalelab.explain.training_log import Reading, Section, Setting, TrainingLog

NUMBERS = (*BATCHES, "accumulation", "sharing", "shared")
SIZES = ("num layers", "hidden size", "seq length")
SUREST_FIRST = ("world", "gpus", "machines", "per node", "replicas", "total batch", "alone", "visible")
IN_NAME = re.compile(rf"(?i)(?!.*node).*?(?<![a-z\d])(\d{{1,4}}|single|one)[_ -]?(?:x?gpus?(?!\d)|x{CARD.pattern})")


def _is_trainers(reading: Reading) -> bool:
    """The Trainer's own figures are the whole job's."""
    return bool(re.fullmatch("train_(?:samples|steps)_per_second", reading.speed.label))


def _first_pass(track: list[Reading]) -> list[Reading]:
    """Where the steps are counted anew, another run may begin, of which the settings above say nothing."""
    for at, reading in enumerate(track):
        if reading.entry.progress < track[at // 2].entry.progress:
            return track[:at]
    return track


def _is_speed(track: list[Reading]) -> bool:
    """Not if its times only grow, as those since the start do."""
    first, last = track[0], track[-1]
    gaps = [1 / after.per_s - 1 / before.per_s for before, after in pairwise(track)]
    grows = min(gaps, default=0) > 0 and (
        first.per_s > 1.4 * last.per_s or (len(gaps) > 2 and max(gaps) < 2 * min(gaps))
    )
    return first.meaning.is_rate or first.entry.is_bar or not grows


def _worth(track: list[Reading]) -> tuple[float, ...]:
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
    is_a_ranks = median.meaning.quantity == "samples" and re.search(r"(?i)rank ?\d", median.line[1])
    return Timing(
        per_s=median.per_s,
        per=median.meaning.per or ("unsure" if is_a_ranks and not _is_trainers(median) else ""),
        line=quoted(median.line),
        is_tokens=bool(re.search("tok|[tw]ps|word", words(" ".join(median.speed)))),
        length=median.entry.length,
        of_epoch=median.entry.shape == "epoch",
        is_whole=_is_trainers(median),
    )


def _count(settings: dict[str, Setting]) -> tuple[str, Setting | None]:
    """The workers, and the source that states them."""
    counts = dict(settings)
    if "per node" in settings and "nodes" in settings:
        counts["per node"] = Setting(settings["per node"].value * settings["nodes"].value, settings["per node"].line)
    if settings.keys() >= {"global batch", "worker batch", "accumulation"}:
        total = settings["global batch"]
        implied = total.value / settings["worker batch"].value / settings["accumulation"].value
        if implied.is_integer():
            counts["total batch"] = Setting(implied, total.line)
    source = next((name for name in SUREST_FIRST if name in counts), "")
    return source, counts.get(source)


def _run(section: Section, medians: dict[str, Reading], general: dict[str, Setting]) -> LoggedRun:
    settings = section.settings if section.settings.keys() & BATCHES else general | section.settings
    source, count = _count(settings)
    numbers = {name: settings[name] for name in NUMBERS if name in settings}
    sizes = ", ".join(f"{name} {settings[name].value}" for name in SIZES if name in settings)
    labels = section.labels | ({"model": sizes} if sizes else {})
    steps = [each.entry.progress[-1] for track in section.tracks.values() for each in track if each.entry.is_bar]
    return LoggedRun(
        workers=round(count.value) if count else None,
        unit="machines" if source == "machines" else "gpus",
        batches={name: each.value for name, each in numbers.items()},
        timings={quantity: _timing(median) for quantity, median in medians.items()},
        steps_seen=max(steps, default=None),
        labels={name: printable(label, 60) for name, label in labels.items() if label},
        lines=sorted({quoted(each.line) for each in (count, *numbers.values()) if each}),
    )


def _count_in_name(path: str) -> int | None:
    for part in reversed(Path(path).parts[-2:]):
        if found := IN_NAME.match(part):
            return int(found[1]) if found[1].isdigit() else 1
    return None


def evidence(log: TrainingLog, path: str) -> list[Evidence]:
    """A name such as train_2gpu.log, or its folder's, gives the count if the file holds one run and does not."""
    medians = [_medians(section) for section in log.sections]
    rates = [each["samples"] for each in medians if "samples" in each]
    column_mark([(each.line[0], each.speed.value) for each in rates], "", "")  # refuses 1.800 beside 950
    general = log.batches[0] if len(log.batches) == 1 else {}
    runs = [_run(*each, general) for each in zip(log.sections, medians, strict=True)]
    runs = [run for run in runs if run.timings.keys() - {"time"} or (run.timings and run.workers)]
    if len(runs) == 1:
        runs[0].workers = runs[0].workers or _count_in_name(path)
    if not runs and "unclear" not in log.quotes:
        return []
    facts = {"runs": len(runs), "workers": [run.workers for run in runs]}
    return [Evidence(kind="training-log", facts=facts, quotes=log.quotes, details={"runs": runs})]
