"""Whether a version that takes more memory has room for the data's largest batch."""

from scalelab.cures.source.script import Script
from scalelab.harness import survey
from scalelab.results.words import size
from scalelab.tune.versions import Version, Versions

MOST_SHARE = 0.85  # of the memory. The rest is for fragmentation, and for what the first steps do not show
READING_S = 8


def check(versions: Versions, script: Script, version: Version) -> tuple[str, str]:
    """Why it must be rejected, and what the user must check. The script may run out on the way."""
    training = version.training
    knows_all = not training.is_uneven or survey.read_lengths(training, READING_S)
    if training.is_uneven and not training.launch.has_room_for(1.3):
        versions.stop(version)
    peak_bytes = survey.largest_batch(training).peak_bytes
    if peak_bytes > MOST_SHARE * script.capacity_bytes:
        script.lacked_memory = True
        return f"It leaves too little memory: {size(peak_bytes)} of {size(script.capacity_bytes)} were in use.", ""
    if knows_all:
        return "", ""
    seen = f"the longest of {len(training.lengths):,} samples" if training.lengths else "the first batches"
    return "", f"Check that the data's largest batch fits: {seen} took {size(peak_bytes)}, but not all could be read."
