"""Changes to what is trained. They are timed in the running script, and are only ever advice."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from scalelab.cures.padding import grouping_advice
from scalelab.cures.remedy import set_to
from scalelab.cures.source.script import Script
from scalelab.harness import survey
from scalelab.harness.messages import LoaderChange
from scalelab.tune.stored import Outcome


class Idea(NamedTuple):
    outcome: Outcome  # if it helps
    change: Callable[[], LoaderChange | None]
    batch_times: int = 1


def offered(script: Script) -> Iterator[Idea]:
    now = script.now
    survey.count_tokens(now)

    def by_length() -> LoaderChange | None:
        survey.read_lengths(now, survey.SAMPLING_S)
        return survey.by_length(now)

    if now.loader and (now.usage.padding_share or 0) - now.usage.trimmed_share > survey.NOTICEABLE_PADDING:
        why = grouping_advice(script.trainer)
        yield Idea(_advice("group-by-length", "Batches grouped by length", why, "padding"), by_length)
    if now.loader and now.loader.batch_size and script.idles_with_room:
        rows = 2 * now.loader.batch_size
        how = set_to(script.diagnosed.usage, "batch", rows) or f"Give the DataLoader batch_size={rows}."
        why = f"{how} That is another training, with half as many updates, so its learning rate needs tuning anew."
        yield Idea(_advice("larger-batch", "Twice the batch", why), lambda: survey.doubled(now), 2)


def _advice(name: str, title: str, why: str, *settles: str) -> Outcome:
    return Outcome(id=name, title=title, status="advice", why=why, settles=list(settles), changes_training=True)
