"""A cure with its changes to one script, and the version of the script that some of those make."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from scalelab.cures import Cure
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Edit, File
from scalelab.cures.source.script import Change
from scalelab.harness.program import shown_path
from scalelab.tune import patch
from scalelab.tune.stored import Outcome, Status
from scalelab.tune.versions import Version


class Offer(NamedTuple):
    cure: Cure
    changes: list[Change]

    @property
    def edits(self) -> list[Edit]:
        return [each for each in self.changes if isinstance(each, Edit)]

    @property
    def arguments(self) -> list[str]:
        return [each for each in self.changes if isinstance(each, str)]

    @property
    def passes(self) -> list[int]:
        return [each for each in self.changes if isinstance(each, int)]

    @property
    def key(self) -> str:
        """Tells it from another offer of its cure. Empty if it changes nothing."""
        texts = list(texts_of([self]).values())
        return f"{self.cure.id} {texts} {self.arguments}" if texts or self.arguments else ""


def texts_of(offers: Iterable[Offer]) -> dict[File, bytes]:
    return edits.applied([edit for offer in offers for edit in offer.edits])


def version_of(name: str, offers: Collection[Offer]) -> Version:
    arguments = dict.fromkeys(each for offer in offers for each in offer.arguments)
    return Version(
        name,
        {str(file.path): text for file, text in texts_of(offers).items()},
        list(arguments),
        passes=sum(each for offer in offers for each in offer.passes),
        calm=not any(offer.cure.records for offer in offers),
    )


def outcome_of(offer: Offer, status: Status, why: str, rounds: bool) -> Outcome:
    cure = offer.cure
    written = offer.edits
    return Outcome(
        id=cure.id,
        title=cure.title,
        status=status,
        why=why,
        lines=patch.new_lines(texts_of([offer])) if status == "advice" else [],
        place=(shown_path(written[0].file.path), written[0].line) if written else None,
        arguments=offer.arguments,
        numerics="rounding" if rounds else "exact",
        settles=list(cure.settles),
        caution=" ".join(filter(None, (each.caution for each in written))),
    )
