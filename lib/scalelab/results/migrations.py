"""Brings what an earlier release stored up to date, as it is read. No other code knows of earlier releases."""

from contextlib import suppress
from typing import Any


def migrate(stored: dict[str, Any]) -> dict[str, Any]:
    """Takes each object of a JSON file, so it also meets the results inside a difference."""
    for name in ("shared", "jitter", "ceiling") if "slowdown" in stored else ():  # a forecast once extrapolated by them
        stored.pop(name, None)
    with suppress(LookupError, TypeError, AttributeError):  # not a result, or damage that validation will name
        if stored["study"] not in ("diagnosis", "tuning"):
            for experiment in stored["experiments"].values():
                for point in experiment["points"]:
                    _add_split(point)
        if {"raft", "iterations"} <= stored["parameters"].keys():  # I3D once had only its own width
            stored["parameters"].setdefault("i3d_width", 64)
    return stored


def _add_split(point: dict[str, Any]) -> None:
    """A study once had no fact `split`. It tagged only the settings whose workers each had their own batch."""
    if point["workers"] > 1:
        point.setdefault("facts", {}).setdefault("split", float(point.get("tags", {}).get("scaling") != "weak"))
