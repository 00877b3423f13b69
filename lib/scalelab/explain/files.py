"""Finds the user's files, and opens each as bytes or text within stated limits."""

import glob
import gzip
import io
import math
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

from scalelab.errors import BadInput
from scalelab.results.paths import PathLike, located

CHUNK_BYTES = 4 * 2**20
MOST_BYTES = 8 * 2**30  # on disk, and again once decompressed
LIMIT = f"the limit of {MOST_BYTES >> 30} GiB"
MOST_GZIP_LAYERS = 2
MOST_RATIO = 600  # real logs and traces shrink 10 to 50 times
RATIO_FROM_BYTES = 256 * 2**20
MOST_FILES = 10_000
ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # the last one takes any bytes
STDIN = "-"
PASSED_OVER = r"(?:^|/)\.|hparams\.yaml$|\.(?:ckpt|pth?|safetensors)$"  # in a folder
HOST_IN_NAME = r"(?<=tfevents\.\d{10})\..*|(?<=[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d)_[^/\n]*"  # as TensorBoard names them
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


def _in_number_order(path: object) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def expanded(given: PathLike) -> list[str]:
    """The path, or if there is no such file, the paths that it matches as a glob."""
    path = os.fspath(given if located(given) == Path(given) else located(given))  # as typed, so that ./- is a file
    if os.path.lexists(path) or not re.search(r"[*?[]", path):
        return [path]
    matches = glob.glob(path, recursive=True)  # noqa: PTH207  May be absolute
    if not matches:
        raise BadInput(f"No file matches {given}.")
    return sorted(matches, key=_in_number_order)


def named(given: str) -> dict[str, str]:
    """A short name for a file, or for each in a folder, by its path. What may not be read is kept, to be reported."""
    if given == STDIN:
        return {given: "standard input"}
    root = Path(given)
    shown = (path for path in root.rglob("*") if not re.search(PASSED_OVER, path.relative_to(root).as_posix()))
    paths = list(islice((path for path in shown if path.is_file() or not os.access(path, os.R_OK)), MOST_FILES + 1))
    if len(paths) > MOST_FILES:
        raise BadInput(f"{given} holds more than {MOST_FILES:,} files. Choose some with a glob.")
    return {str(path): str(path.relative_to(root)) for path in sorted(paths, key=_in_number_order)} or {
        given: root.name
    }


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


def _check_size(file: BinaryIO) -> None:
    """Gzip's own count wraps at 4 GiB, and to unpack all takes a minute. So the start's ratio stands for the rest."""
    stream = _unpacked(file)
    unpacked = 0
    while unpacked <= RATIO_FROM_BYTES and stream.peek():
        unpacked += len(stream.read(CHUNK_BYTES))
    if unpacked * os.fstat(file.fileno()).st_size > MOST_BYTES * file.tell():
        raise Unreadable(f"By its size and its start, it holds more than {LIMIT}. Give a part of it.")
    file.seek(0)


@contextmanager
def opened(path: str) -> Iterator[io.BufferedReader]:
    """A file's bytes, decompressed. Errors while it is read inside the block become `Unreadable`."""
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else Path(path).open("rb") as file:
            if path != STDIN and file.seekable():
                _check_size(file)
            stream = _unpacked(file)
            for sign, what in FOREIGN.items():
                if re.match(sign, stream.peek(), re.DOTALL):
                    raise Unreadable(f"It is {what}.")
            yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Unreadable(f"Its gzip data is damaged or cut short: {error}.") from None
    except IsADirectoryError:
        raise Unreadable("The folder holds no files.") from None
    except OSError as error:
        raise Unreadable(f"It cannot be read: {error.strerror or error}.") from None
    except MemoryError:
        raise Unreadable("It does not fit in this machine's memory.") from None


def encoding_of(head: bytes) -> str:
    """A log is full of odd signs, so no text is too messy. A character that the head's end cuts is left out."""
    whole = head.rstrip(bytes(range(128, 256)))
    match: Any = charset_normalizer.from_bytes(whole, cp_isolation=ENCODINGS, threshold=math.inf).best()
    return match.encoding


def text_chunks(stream: io.BufferedReader, encoding: str) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with its first line's number, without colour codes. Only a giant line is split."""
    file = io.TextIOWrapper(stream, encoding, "replace")
    line = 1
    while text := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
        if not text.isascii() or "\x1b" in text:
            text = re.sub("[\u00a0\u2009\u202f]", " ", re.sub(INVISIBLE, "", text))
        yield line, text
        line += text.count("\n")
