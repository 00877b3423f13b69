"""Finds the flag or the config key behind a number that the script trains with, since that is what a user changes."""

import argparse
import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from scalelab.harness.inside import source
from scalelab.harness.setup import Knob, Place
from scalelab.sandbox.inside.patching import wrap

NAMES = {
    "workers": r"(?!.*(val|eval|test|preproc))(\w+_)?workers(_per_gpu)?|j|num_?workers?",
    "batch": r"(?!.*(val|test|global|total))(\w+_)?(batch_?size(_per_\w+)?|batch|bs|bsz)",
    "accumulation": r"\w*accum\w*|update_freq|grad_acc\w*",
}
CONFIGURATION = re.compile(r"(?i).*(args|cfg|conf|opt|hparams|settings|flags).*")
DEPTH = 4
MOST_KEYS = 1000
_flags: dict[str, tuple[str, Place | None]] = {}  # by argparse's name for the value


def install() -> None:
    def add(original: Any, container: Any, action: Any) -> Any:
        if action.option_strings and action.nargs in (None, "?"):
            name = max(action.option_strings, key=len)
            _flags.setdefault(action.dest, (name, source.innermost_place()))
        return original(container, action)

    wrap(argparse._ActionsContainer, "_add_action", add)


def _numbers(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], int]]:
    kind = type(value)
    if kind is int:
        yield path, value
    elif len(path) < DEPTH:
        is_plain = issubclass(kind, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(kind)
        with suppress(Exception):  # the script's own objects may object to being looked at
            keys = value if issubclass(kind, Mapping) else vars(value) if is_plain or source.is_users(kind) else {}
            for key in keys if len(keys) < MOST_KEYS else []:
                if isinstance(key, str) and key.isidentifier() and not key.startswith("_"):
                    with suppress(Exception):  # a key may have no value yet
                        yield from _numbers(keys[key], (*path, key))


def report(values: dict[str, int | None], frames: list[Any] | None = None) -> dict[str, Knob]:
    """For each topic, a setting with a name that suits it and with that value, or with any for None."""
    scopes = [frame.f_globals | source.variables(frame) for frame in reversed(frames or source.own_frames())]
    roots = [(name, value) for scope in scopes for name, value in scope.items() if CONFIGURATION.fullmatch(name)]
    numbers = [each for name, value in roots for each in _numbers(value, (name,))]
    knobs = {}
    for topic, wanted in values.items():
        paths = [(path, n) for path, n in numbers if re.fullmatch(NAMES[topic], path[-1], re.I) and wanted in (n, None)]
        for path, number in sorted(paths, key=lambda each: each[0][-1] not in _flags)[:1]:
            name, place = _flags.get(path[-1], (".".join(path[1:]), None))
            if name:
                knobs[topic] = Knob(name, number, place)
    return knobs
