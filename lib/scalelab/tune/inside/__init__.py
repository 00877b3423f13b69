"""What runs in the script's own processes, beside the probe of a diagnosis."""

import sys
from pathlib import Path
from typing import Any

from scalelab.tune.inside import epochs, patched, seeds, setup


def install(settings: dict[str, Any], given: dict[str, Any]) -> None:
    if (words := given["arguments"]) and "\0".join(words) in "\0".join(sys.argv):
        Path(settings["folder"], "got-arguments.note").touch()
    patched.install(given["sources"])
    seeds.install(settings["folder"])
    setup.install()


def attach(probe: Any, given: dict[str, Any]) -> None:
    record = seeds.Record(given["passes"], given["nudge"], probe.settings["folder"])
    epoch = epochs.ShortEpoch(probe, given["epoch_batches"])
    probe.watch.listeners.append(record.hear)
    probe.answers["record"] = lambda: record.report() | epoch.report()
    if given["inspects"]:
        inspector = setup.Inspector(probe, given["collects"])
        probe.watch.listeners.append(inspector.hear)
        probe.answers["setup"] = inspector.report
