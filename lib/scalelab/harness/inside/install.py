"""Prepares a process of the script. The probe is attached when it imports torch."""

import faulthandler
import sys
from importlib import import_module

from scalelab.harness.connection import tell
from scalelab.harness.inside import knobs, patched, places, seeds, takeover
from scalelab.harness.messages import SHOW_STACK, Assignment, Note
from scalelab.sandbox.inside.patching import after_import


def install(assignment: Assignment, folder: str) -> None:
    request = assignment.request
    if request.arguments and "\0".join(request.arguments) in "\0".join(sys.argv):
        tell(assignment.address, Note.GOT_ARGUMENTS)
    if request.seeded:
        patched.install(request.seeded.sources)  # first, since it may start this Python anew
        seeds.install(request.seeded.seed)
    takeover.install(assignment, folder)
    places.install()
    knobs.install()
    faulthandler.enable()
    if SHOW_STACK:
        faulthandler.register(SHOW_STACK, all_threads=False)
    after_import("torch", lambda _: import_module(f"{__package__}.attach").attach(assignment, folder))
