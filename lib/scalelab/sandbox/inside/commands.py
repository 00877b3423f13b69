"""The programs that a script starts. They do not see the layer, and so are told where its files are."""

import os
import subprocess
import sys
from typing import Any

from scalelab.sandbox.inside.layer import Layer, is_path, kind
from scalelab.sandbox.inside.native import redirect
from scalelab.sandbox.inside.patching import wrap

LONGEST_PATH = 400


def install(layer: Layer) -> None:
    def as_written(word: Any) -> Any:
        if not is_path(word) or len(os.fspath(word)) > LONGEST_PATH:
            return word
        name = os.fsdecode(word)
        is_meant = os.path.isfile(name) or (os.sep in name and os.path.isdir(name))
        return layer.for_reading(word) if is_meant and layer.find(name).copied else word

    def with_new_files(command: Any) -> Any:
        return command if is_path(command) else [as_written(word) for word in command]

    def popen(original: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("cwd") is not None:
            kwargs["cwd"] = layer.for_reading(kwargs["cwd"])
        redirect(with_new_files, 1, "args", original, *args, **kwargs)

    def failed(original: Any, failure: Any, *args: Any, **kwargs: Any) -> None:
        """What a program says of a blocked write is needed to name the path, and the script may have captured it."""
        original(failure, *args, **kwargs)
        said = os.fsdecode(failure.stderr or failure.output or "")
        here = layer.find(os.curdir)
        if "Permission denied" in said:
            print(said[-1000:], file=sys.stderr)
        elif here.copied and not kind(here.own):
            print(f"scalelab: '{here.name}' does not exist outside the script's copy of your files", file=sys.stderr)

    wrap(subprocess.Popen, "__init__", popen)
    wrap(subprocess.CalledProcessError, "__init__", failed)
