"""Turns edited files into a patch that `patch -p1` applies."""

import difflib
import io
import os
from collections.abc import Callable
from pathlib import Path

from scalelab.answers.harmless import source_lines
from scalelab.cures.source.edits import File
from scalelab.harness import snippets

SNIPPETS = Path(snippets.__file__).parent


def root(files: list[File]) -> Path:
    """The folder that the command ran in, or else the files' own: `patch` refuses a path with ".."."""
    here = Path.cwd().resolve()
    folders = [file.path.parent for file in files]
    return here if all(each.is_relative_to(here) for each in folders) else Path(os.path.commonpath(folders))


def unified(texts: dict[File, bytes], seen: Callable[[bytes], bytes] = bytes) -> bytes:
    lines: list[bytes] = []
    for file, text in sorted(texts.items(), key=lambda each: each[0].path):
        name = os.fsencode(file.path.relative_to(root(list(texts))).as_posix())
        name += b"\t" if b" " in name else b""  # or `patch` ends the name at its first space
        old, new = (io.BytesIO(seen(each)).readlines() for each in (file.text, text))
        lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _harmless(text: bytes) -> bytes:
    """Only a whole file tells which of its lines are inside a string."""
    return "\n".join(source_lines(text.decode(errors="replace"))).encode()


def shown(texts: dict[File, bytes]) -> str:
    """For a page."""
    return "\n".join(unified(texts, _harmless).decode(errors="replace").splitlines())


def new_lines(texts: dict[File, bytes]) -> list[str]:
    """For a page: those that the edits write, without their indentation."""
    lines = []
    for file, text in texts.items():
        old = set(map(bytes.strip, _harmless(file.text).splitlines()))
        for snippet in SNIPPETS.glob("[a-z]*.py"):  # too long to quote, so it is named
            if f"def {snippet.stem}(".encode() in text:
                old |= set(map(bytes.strip, _harmless(snippet.read_bytes()).splitlines()))
                lines.append(f"from {snippets.__name__}.{snippet.stem} import {snippet.stem}")
        lines += [line.decode() for line in map(bytes.strip, _harmless(text).splitlines()) if line and line not in old]
    return lines
