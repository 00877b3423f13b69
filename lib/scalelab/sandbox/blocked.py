"""Finds, in a command's output, a write that did not reach the user's files, and says how to allow it."""

import os
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

DENIED = re.compile(r"Permission denied|os error 13|cannot be opened|[uU]nable to (?:open|create)|errno:? 13")
ABSENT = re.compile("No such file|Directory nonexistent|does not exist|can't cd")
PATHS = re.compile(
    r"""(?<!\w)['"‘`]([^'"’`]+)['"’]"""
    r"""|(?<!\S)([^\s'"‘`:]*[/.]\w[^\s'":,]*|[^\s:]+(?=: (?:Perm|No such))|(?<=cd to )\S+)"""
)
PROGRAM = re.compile(r"^\S+: (?!Perm|No such)")
NAMES_NO_PATH = "os error 13"  # as libraries in Rust say it
DATED = re.compile(r"\d{4}")  # such a file has another name in the next run
WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp", ".tar")
MOST_SEARCHED = 20_000


class Blocked(NamedTuple):
    path: str
    needed: str  # as `writable`
    redirected: bool = False  # a shell's > led there

    def advice(self) -> str:
        inside = islice(Path(self.needed).rglob("*"), MOST_SEARCHED)
        weights = next((each for each in inside if each.suffix in WEIGHTS), None)
        said = (
            f"\nscalelab kept the script from really writing {self.path}. If that is why it failed, add `writable` "
            f"{self.needed}\nWhat is there then really changes, and a diagnosis spoils the weights. "
        )
        said += f"The script could then overwrite {weights}." if weights else "Keep your checkpoints out of it."
        if self.redirected:
            said += " It is safer to remove the redirection, or to use “| tee”, which writes to a copy."
        elif Path.cwd().is_relative_to(self.needed):
            said += f" That is the whole working folder. Try `writable` {self.path} first, with a / if it is a folder."
        return said


def blocked_write(output: str, denied: list[str], changed: Path) -> Blocked | None:
    """The last one that the command complained of. Many programs do without a write in silence."""
    for line in reversed(output.splitlines()):
        if line.startswith("  ") or not (DENIED.search(line) or ABSENT.search(line)):  # a traceback's code is indented
            continue
        for path in map(Path, reversed(denied) if DENIED.search(line) else []):
            if (path.name in line or NAMES_NO_PATH in line) and os.access(path.parent, os.W_OK):
                redirected = bool(re.search(rf"(?:line \d+:|\d: cannot create) \S*{re.escape(path.name)}: ", line))
                is_alone = redirected and path.suffix and not DATED.search(path.name)
                needed = f"{path}/" if "mkdir" in line else path if is_alone else path.parent
                return Blocked(str(path), str(needed), redirected)
        for match in PATHS.finditer(PROGRAM.sub("", line)):  # other programs do not see a folder of the layer
            path = Path(os.path.realpath((match[1] or match[2]).rstrip(".")))
            missing = [each for each in (path, *path.parents) if not os.path.lexists(each)]
            if missing and os.path.isdir(f"{changed}{missing[-1]}"):  # noqa: PTH112  Path raises on a long name
                return Blocked(str(path), f"{missing[-1]}/")
    return None
