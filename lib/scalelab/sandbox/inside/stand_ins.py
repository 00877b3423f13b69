"""Stand-ins that lead a command's PATH: everyday file commands work on the layer, and srun starts nothing."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

from scalelab.sandbox.inside.overlay import Overlay

UNDER_SLURM = (
    "On one machine, put scalelab inside one task: srun -n 1 scalelab diagnose --workers 1,8 python train.py. "
    "On several, start one torchrun on each: srun torchrun OPTIONS -m scalelab diagnose train.py"
)
NO_SRUN = f"srun starts its tasks where scalelab can neither guard nor end them. {UNDER_SLURM}"
FILE_TOOLS = ("mkdir", "rm", "mv", "cp", "ln", "touch", "tee", "chmod")
PLAIN_OPTIONS = dict.fromkeys(("mkdir", "rm", "mv"), "-[prRfv]+|--parents|--recursive|--force|--verbose")
PLAIN_OPTIONS["cp"] = "-[aprRfv]+|--recursive|--force|--verbose"
MODE_OPTION = re.compile("-[rwxXstugoa]|--ref")  # as in chmod -w
RECURSIVE = re.compile("(?i)(?<!-)-[a-z]*[ra]|--recursive")
KEEPS_TIMES = re.compile(r"(?<!-)-\w*[ap]")


def write(folder: Path, search_path: str, layer_and_writable: list[str]) -> None:
    """One for each program that is installed, since scripts look at which ones are."""
    folder.mkdir()
    code = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); import {__name__} as t; t.main()"
    for name in (*FILE_TOOLS, "srun"):
        program = shutil.which(name, path=search_path)
        if program:
            start = [sys.executable, "-ISBc", code, json.dumps(layer_and_writable), program]
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(start)} "$@"\n')
            (folder / name).chmod(0o700)


def _matches(word: str) -> list[str]:
    """The shell has left a pattern as it is if it matches only files of the layer."""
    return [word] if os.path.lexists(word) else glob(word) or [word]


def _copy_or_move(name: str, options: str, sources: list[str], last: str) -> None:
    if not sources:
        raise OSError(f"no destination after {last!r}")
    if len(sources) > 1 and not os.path.isdir(last):
        raise OSError(f"no folder named {last!r}")
    copy = shutil.copy2 if KEEPS_TIMES.search(options) else shutil.copy
    for path in sources:
        target = os.path.join(last, os.path.basename(path.rstrip("/"))) if os.path.isdir(last) else last
        if name == "mv":
            os.replace(path, target)
        elif RECURSIVE.search(options) and os.path.isdir(path):
            shutil.copytree(path, target, symlinks=True, copy_function=copy, dirs_exist_ok=True)
        else:
            copy(path, target)


def _in_python(name: str, options: str, paths: list[str]) -> None:
    if name in ("mv", "cp"):
        _copy_or_move(name, options, paths[:-1], paths[-1])
        return
    for path in paths:
        if name == "mkdir":
            Path(path).mkdir(parents="p" in options, exist_ok="p" in options)
        elif RECURSIVE.search(options) and os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            Path(path).unlink(missing_ok="f" in options)


def _on_the_layer(layer: Overlay, program: str, words: list[str]) -> int:
    name = Path(program).name
    options = [word for word in words if word.startswith("-") and word != "--"]
    places = [at for at, word in enumerate(words) if not word.startswith("-")]
    if name in PLAIN_OPTIONS and places and all(re.fullmatch(PLAIN_OPTIONS[name], option) for option in options):
        _in_python(name, " ".join(options), [path for at in places for path in _matches(words[at])])
        return 0
    if name in ("mkdir", "rm", "mv"):
        places = []  # the real one is left to be refused
    after_mode = places if any(map(MODE_OPTION.match, options)) else places[1:]
    written = {"cp": places[-1:], "ln": places[1:][-1:], "chmod": after_mode}.get(name, places)
    for at in places:
        if at in written:
            keep = name in ("touch", "chmod") or (name == "tee" and bool({"-a", "--append"} & set(options)))
            words[at] = layer.for_writing(words[at], keep=keep, follow=name != "ln")
        elif name == "cp":
            words[at] = layer.for_reading(words[at])
    status = subprocess.call([program, *words], close_fds=False)
    layer.announce()
    return status


def main() -> None:
    _, folders, program, *words = sys.argv
    if program.endswith("/srun"):
        sys.exit(NO_SRUN)
    folder, *writable = json.loads(folders)
    layer = Overlay(folder, writable)
    layer.install()
    try:
        sys.exit(_on_the_layer(layer, program, words))
    except OSError as error:
        sys.exit(f"{Path(program).name}: {error}")
