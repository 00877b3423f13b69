"""What runs in the script's own processes, beside the probe of a diagnosis."""

import sys
from pathlib import Path
from typing import Any

from scalelab.tune.inside import patched, seeds, setup


def install(settings: dict[str, Any], given: dict[str, Any]) -> None:
    if (words := given["arguments"]) and "\0".join(words) in "\0".join(sys.argv):
        Path(settings["folder"], "got-arguments.note").touch()
    patched.install(given["sources"])
    seeds.install()
    setup.install()


def attach(probe: Any, given: dict[str, Any]) -> None:
    record, seen = seeds.Record(given["passes"], given["nudge"]), setup.Setup(probe)
    probe.watch.listeners += [record.hear, seen.hear]
    probe.answers |= {"record": record.report, "setup": seen.report}
