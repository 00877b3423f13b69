"""Finds, in a script's output, a write that did not reach the user's files, and says how to allow it."""

import os
import re
from itertools import islice
from pathlib import Path

DENIED = re.compile(r"Permission denied|os error 13|cannot be opened|[uU]nable to (?:open|create)|errno:? 13")
ABSENT = re.compile("No such file|Directory nonexistent|does not exist|can't cd")
PATHS = re.compile(
    r"""(?<!\w)['"‘`]([^'"’`]+)['"’]"""
    r"""|(?<!\S)([^\s'"‘`:]*[/.]\w[^\s'":,]*|[^\s:]+(?=: (?:Perm|No such))|(?<=cd to )\S+)"""
)
PROGRAM = re.compile(r"^\S+: (?!Perm|No such)")
DATED = re.compile(r"\d{4}")  # such a file has another name in the next run
WEIGHTS, MOST_SEARCHED = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp", ".tar"), 20_000


def blocked_write(output: str, changed: Path, allowed: list[str]) -> tuple[str, str, bool] | None:
    """The last path that the script would have reached without us, what `writable` needs, and if > led there."""
    for line in reversed(output.splitlines()):
        denied = DENIED.search(line)
        if line.startswith("  ") or not (denied or ABSENT.search(line)):  # a traceback's code is indented
            continue
        names = [(match[1] or match[2]).rstrip(".") for match in PATHS.finditer(PROGRAM.sub("", line))][::-1]
        for name in sorted(names, key=str.isalpha):  # a plain word may be a file, or part of the message
            path = Path(os.path.realpath(name))
            there = next(each for each in (path, *path.parents) if os.path.lexists(each))
            new = there.joinpath(*path.relative_to(there).parts[:1])
            if not os.access(there, os.W_OK) or any(path.is_relative_to(each) for each in [*allowed, "/dev", "/proc"]):
                continue
            redirected = bool(re.search(rf"(?:line \d+:|\d: cannot create) {re.escape(name)}: ", line))
            if new != there and os.path.isdir(f"{changed}{new}"):  # noqa: PTH112  A folder that only the layer has
                needed = f"{new}/"
            elif denied and there in (path, path.parent):
                is_alone = redirected and path.suffix and not DATED.search(path.name)
                needed = str(path if is_alone else path.parent)
            elif denied and "mkdir" in line:
                needed = f"{new}/"
            else:
                continue
            return str(path), needed, redirected
    return None


def advice(path: str, needed: str, redirected: bool) -> str:
    inside = islice(Path(needed).rglob("*"), MOST_SEARCHED)
    weights = next((each for each in inside if each.suffix in WEIGHTS), None)
    said = ["What is there then really changes, and a diagnosis spoils the weights."]
    said += [f"The script could then overwrite {weights}." if weights else "Keep your checkpoints out of it."]
    if redirected:
        said += ["It is safer to remove the redirection, or to use “| tee”, which writes to a copy."]
    elif Path.cwd().is_relative_to(needed):
        only = f"Try `writable` {path} first, with a / at its end if it is a folder."
        said += ["That is the whole working folder.", only]
    return " ".join(said)
