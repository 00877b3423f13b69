"""Works out data loading's share of a step, from log lines that give both times."""

from scalelab.explain.record import Loading, quoted
from scalelab.explain.training_log import Reading, Section, Track


def _data_s(reading: Reading) -> float:
    """Without a unit of its own, it has that of the step's time."""
    data = reading.entry.data
    parsed = data and data.parsed(reading.line[0])
    return (1 if data.unit else reading.meaning.unit_s) / parsed[1] if data and parsed else 0


def _is_running_mean(track: Track) -> bool:
    """MMEngine gives the mean of its last ten steps."""
    last = track[-1]
    return "running_mean" in last.entry.shape or ("mmengine" in last.line[1] and last.entry.progress[-1:] <= (10,))


def _weighted(track: Track) -> list[tuple[float, Reading]]:
    """All steps count alike, since a loader's waits come in bursts. The first waits for its start, and is left out."""
    first = track[0]
    steps = [(0, *each.entry.progress)[-1] for each in track]
    if not _is_running_mean(track):
        starts = len(track) > 1 and steps[0] <= steps[1] - steps[0]
        return [(1, each) for each in track[max(starts, len(track) // 10) :]]
    furthest = max(track, key=lambda each: each.entry.progress[::-1])
    if steps[0] <= 1 < max(steps) and first.entry.progress[:-1] == furthest.entry.progress[:-1]:
        return [(max(steps) - steps[0] + 1, furthest), (-1, first)]
    return [(1, furthest)]


def of(section: Section) -> Loading | None:
    steps = (track for track in section.tracks.values() if track[0].meaning[:2] == ("step", False))
    track = max(([each for each in track if each.entry.data] for track in steps), key=len, default=[])
    if not track:
        return None
    weighted = _weighted(track)
    count = sum(weight for weight, _ in weighted)
    data_s = max(0, sum(weight * _data_s(each) for weight, each in weighted) / count)
    step_s = sum(weight / each.per_s for weight, each in weighted) / count
    if data_s > step_s:  # so the step's time does not hold it
        step_s += data_s
    line = quoted(*track[-1].line)
    return Loading(data_s=data_s, step_s=step_s, of_means=_is_running_mean(track), line=line) if step_s > 0 else None
