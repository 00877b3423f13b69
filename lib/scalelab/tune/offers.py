"""A cure with its changes to one script, and the version of the script that some of those make."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeVar

from scalelab.cures import Cure
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Edit, File
from scalelab.cures.source.script import Change
from scalelab.harness.program import shown_path
from scalelab.tune import patch
from scalelab.tune.stored import Outcome, Status
from scalelab.tune.versions import Version

T = TypeVar("T")


class Offer(NamedTuple):
    cure: Cure
    changes: list[Change]

    @property
    def key(self) -> str:
        """Tells it from another offer of its cure. Empty if it changes nothing."""
        texts = list(texts_of([self]).values())
        arguments = changes_of([self], str)
        return f"{self.cure.id} {texts} {arguments}" if texts or arguments else ""


def changes_of(offers: Iterable[Offer], kind: type[T]) -> list[T]:
    """Those of one kind of `Change`."""
    return [each for offer in offers for each in offer.changes if isinstance(each, kind)]


def texts_of(offers: Iterable[Offer]) -> dict[File, bytes]:
    return edits.applied(changes_of(offers, Edit))


def version_of(name: str, offers: Collection[Offer]) -> Version:
    return Version(
        name,
        {str(file.path): text for file, text in texts_of(offers).items()},
        list(dict.fromkeys(changes_of(offers, str))),
        passes=sum(changes_of(offers, int)),
        calm=not any(offer.cure.records for offer in offers),
    )


def outcome_of(offer: Offer, status: Status, why: str, rounds: bool) -> Outcome:
    cure = offer.cure
    written = changes_of([offer], Edit)
    return Outcome(
        id=cure.id,
        title=cure.title,
        status=status,
        why=why,
        lines=patch.new_lines(texts_of([offer])) if status == "advice" else [],
        place=(shown_path(written[0].file.path), written[0].file.line(written[0].node)) if written else None,
        arguments=changes_of([offer], str),
        numerics="rounding" if rounds else "exact",
        settles=list(cure.settles),
        caution=" ".join(filter(None, (each.caution for each in written))),
    )
