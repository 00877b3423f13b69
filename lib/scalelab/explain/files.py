"""Finds the user's files, and opens each as bytes or text within stated limits."""

import glob
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from bs4 import UnicodeDammit

from scalelab.errors import BadInput
from scalelab.results.paths import PathLike, located

CHUNK_BYTES = 4 * 2**20
MOST_BYTES = 8 * 2**30  # on disk, and again once decompressed
LIMIT = f"the limit of {MOST_BYTES >> 30} GiB"
MOST_GZIP_LAYERS = 2
MOST_RATIO, RATIO_FROM_BYTES = 600, 256 * 2**20  # real logs and traces shrink 10 to 50 times
MOST_FILES = 10_000
MOST_FOLDER_DEPTH = 20
STDIN = "-"
INVISIBLE = r"[\x1b\u200b\ufeff](?:(?<=\x1b)\[[0-9;?]{0,20}[A-Za-z])?"  # a terminal's codes too
FOREIGN = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save the sheet as CSV",
    b"\x89PNG|\xff\xd8\xff": "a picture. Paste its text into a file",
    b"%PDF": "a PDF. Paste its text into a file",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"[(]\xb5/\xfd": "compressed with zstd. Unpack it",
    b"BZh9": "compressed with bzip2. Unpack it",
    b".{257}ustar": "a tar archive. Unpack it",
}


class Unreadable(Exception):
    """The message is a sentence that says why."""


def expanded(given: PathLike) -> list[str]:
    """The path, or if there is no such file, the paths that it matches as a glob."""
    path = os.fspath(given if located(given) == Path(given) else located(given))  # as typed, so that ./- is a file
    if os.path.lexists(path) or not re.search(r"[*?[]", path):
        return [path]
    if not (matches := sorted(glob.glob(path, recursive=True), key=_in_number_order)):  # noqa: PTH207  May be absolute
        raise BadInput(f"No file matches {given}.")
    return matches


def _in_number_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def find(given: str) -> Iterator[tuple[str, str, str]]:
    """Each file's path, a short name for it, and what is wrong with it, if that is clear already."""
    if given == STDIN or not (root := Path(given)).is_dir():
        yield given, "standard input" if given == STDIN else Path(given).name, ""
        return
    count = 0
    closed = list[OSError]()
    for folder, folders, names in os.walk(root, onerror=closed.append):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if len((below := Path(folder).relative_to(root)).parts) > MOST_FOLDER_DEPTH:
            yield folder, below.name, f"It is nested more than {MOST_FOLDER_DEPTH} folders deep."
            folders.clear()
            continue
        for name in sorted(names, key=_in_number_order):
            if not name.startswith(".") and Path(folder, name).is_file():
                if (count := count + 1) > MOST_FILES:
                    yield given, root.name, f"It holds more than {MOST_FILES:,} files, and the rest were left."
                    return
                yield str(Path(folder, name)), str(below / name), ""
    for error in closed:
        yield error.filename, Path(error.filename).name, f"It cannot be read: {error.strerror}."
    if not count and not closed:
        yield given, root.name, "The folder holds no files."


class _Limited(io.RawIOBase):
    """Counts what is read, and stops at the limits. `packed` counts the same file before decompression."""

    def __init__(self, stream: Any, packed: "_Limited | None" = None) -> None:
        self.stream = stream
        self.packed = packed or self
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self.stream.readinto(buffer)
        self.count += count
        if self.count > MOST_BYTES:
            raise Unreadable(f"It holds more than {LIMIT}.")
        if self.count > max(RATIO_FROM_BYTES, MOST_RATIO * self.packed.count):
            raise Unreadable(f"It decompresses to over {MOST_RATIO} times its size, which is beyond the limit.")
        return count


def _unpacked(file: BinaryIO) -> io.BufferedReader:
    packed = _Limited(file)
    stream = io.BufferedReader(packed)
    for _ in range(MOST_GZIP_LAYERS + 1):
        if not stream.peek().startswith(b"\x1f\x8b"):
            return io.BufferedReader(stream, CHUNK_BYTES)
        stream = io.BufferedReader(_Limited(gzip.GzipFile(fileobj=stream), packed))
    raise Unreadable(f"It has more than {MOST_GZIP_LAYERS} nested layers of gzip.")


def _check_size(file: BinaryIO, size: int) -> None:
    """Gzip's own count wraps at 4 GiB, and to unpack all takes a minute. So the start's ratio stands for the rest."""
    if size > MOST_BYTES:
        raise Unreadable(f"It is larger than {LIMIT}.")
    stream = _unpacked(file)
    unpacked = 0
    while chunk := stream.read(CHUNK_BYTES):
        unpacked += len(chunk)
        whole = unpacked * size / file.tell()
        is_settled = unpacked > RATIO_FROM_BYTES
        if is_settled and whole > MOST_BYTES:
            raise Unreadable(f"By the ratio of its start, it unpacks to more than {LIMIT}. Unpack it, or a part.")
        if whole <= size or (is_settled and whole < MOST_BYTES / 2):  # not packed, or far from the limit
            break
    file.seek(0)


@contextmanager
def opened(path: str) -> Iterator[io.BufferedReader]:
    """A file's bytes, decompressed. Errors while it is read inside the block become `Unreadable`."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else Path(path).open("rb") as file:
            if path != STDIN and file.seekable():
                _check_size(file, Path(path).stat().st_size)
            stream = _unpacked(file)
            for sign, what in FOREIGN.items():
                if re.match(sign, stream.peek(), re.DOTALL):
                    raise Unreadable(f"It is {what}.")
            yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Unreadable(f"Its gzip data is damaged or cut short: {error}.") from None
    except OSError as error:
        raise Unreadable(f"It cannot be read: {error.strerror or error}.") from None
    except MemoryError:
        raise Unreadable("It does not fit in this machine's memory.") from None


def encoding_of(head: bytes) -> str:
    return UnicodeDammit(head, [json.detect_encoding(head), "cp1252", "latin-1"]).original_encoding or "utf-8"


def text_chunks(stream: io.BufferedReader, encoding: str) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with its first line's number, without colour codes. Only a giant line is split."""
    file = io.TextIOWrapper(stream, encoding, "replace")
    line = 1
    while text := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
        if not text.isascii() or "\x1b" in text:
            text = re.sub("[\u00a0\u2009\u202f]", " ", re.sub(INVISIBLE, "", text))
        yield line, text
        line += text.count("\n")
