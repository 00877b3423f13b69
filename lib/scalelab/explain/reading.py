"""Recognises what a file holds by its content, and hands each part to its reader."""

import io
import re
import unicodedata
from itertools import chain
from typing import Any

from scalelab.explain import files, p2p_test, profile_table, questions, runs, tables, timings, trace, trace_summary
from scalelab.explain.files import Unreadable
from scalelab.explain.gpu_log import GpuLog
from scalelab.explain.nccl_log import FAILURES, NcclLog
from scalelab.explain.nccl_tests import NcclTests
from scalelab.explain.record import Evidence, Parts, attempt
from scalelab.explain.screen import Screens
from scalelab.explain.topology import Topologies
from scalelab.explain.training_log import TrainingLog

# Why nothing was read, by what the file holds.
NEAR_MISSES = {
    r"algbw\s+busbw": "It has nccl-tests' header, but no whole row.",
    '"log_history"': "It is a checkpoint's trainer_state.json, which holds no speed. Give the one from the end of "
    "training.",
    r'^\s*(?:(?:\[\s*){100}|(?:\{\s*"\w*"\s*:\s*){100})': "It is deeply nested JSON, and no trace.",
    "": "It is not an NCCL log, a training log with a speed, output of nvidia-smi, nccl-tests or the profiler, or a "
    "timing table of at most 1 MiB with a column of GPU counts. For a start, two lines such as "
    "“1 GPU: 0.6 s per step, batch 128” will do.",
}
MOST_TABLE_BYTES = 2**20


def read_file(path: str, column: str | None = None) -> Parts:
    """What a file holds, its main content first: a job's log may hold a topology and an nccl-tests table too."""
    try:
        with files.opened(path) as stream:
            return _read(stream, path, column)
    except Unreadable as reason:
        return [Evidence(kind="unknown", error=str(reason))]


def _read(stream: io.BufferedReader, name: str, column: str | None) -> Parts:
    head = stream.peek()
    encoding = files.encoding_of(head)
    start = head.decode(encoding, "replace").removeprefix("\ufeff")
    if trace.recognises(start):
        return [trace_summary.summarise(trace.decode(_whole(stream, encoding)))]
    if re.match(r'\s*\{\s*"format":\s*\d+,\s*"scalelab"', start):
        raise Unreadable("It is one of scalelab's own results. “scalelab report --from” shows those.")
    if not start.strip():
        raise Unreadable("It is empty, or begins with megabytes of blanks.")
    if start[:4096].count("\0") > 8 and "NCCL" not in start:  # ranks that share a log file leave runs of zeros in it
        raise Unreadable("It is a binary file, and not text.")
    chunks = files.text_chunks(stream, encoding)
    _, text = next(chunks)
    is_whole = len(head) < min(files.CHUNK_BYTES, MOST_TABLE_BYTES)
    if is_whole:  # a post may quote its evidence
        text = re.sub(r"(?m)^(?:> ?)+", "", unicodedata.normalize("NFKC", text))
    found_tables, rest = tables.find(text) if is_whole else ([], text)
    timed = attempt(timings.read, found_tables, column)

    readers: list[Any] = [NcclLog(), NcclTests(), Topologies(), GpuLog(), Screens()]
    training = TrainingLog()
    for line, chunk in chain([(1, text)], chunks):
        for reader in readers:
            reader.feed(line, chunk)
        training.feed(line, rest if timed and line == 1 else chunk)
    found = [each for reader in readers for each in attempt(reader.result)]
    found += [*p2p_test.read(text), *profile_table.read(text), *timed, *attempt(runs.evidence, training, name)]
    found = [*_without_passing_mentions(found), *questions.read(text)]
    found.sort(key=lambda each: each.kind == "unknown")
    if training.post.quotes:
        found.append(training.post)
    if not found:
        raise Unreadable(_why_nothing(start, found_tables))
    return found


def _without_passing_mentions(found: Parts) -> Parts:
    """A line or two of NCCL's come with every run of nccl-tests, and a table's caption may name its version."""
    if len(found) < 2 or found[0].kind != "nccl-log" or found[0].facts["transports"]:
        return found
    log, *others = found
    says_more = log.quotes.keys() - {"any"} and others[0].kind != "nccl-tests"
    return [*others, log] if log.quotes.keys() & FAILURES or says_more else others


def _why_nothing(start: str, found: list[tables.Table]) -> str:
    if found:
        return (
            f"It looks like a timing table. Line {found[0].header.line} names no step time, it/s, samples/s or epoch "
            "time. Use a header such as seconds_per_step."
        )
    return next(reason for sign, reason in NEAR_MISSES.items() if re.search(sign, start))


def _whole(stream: io.BufferedReader, encoding: str) -> bytes | bytearray:
    data = bytearray(stream.read(3).removeprefix(b"\xef\xbb\xbf"))
    while chunk := stream.read(files.CHUNK_BYTES):
        data += chunk
        if len(data) > trace.MOST_BYTES:
            raise Unreadable(
                f"It is a trace of more than the limit of {trace.MOST_BYTES >> 30} GiB. Profile fewer steps."
            )
    return data.decode(encoding, "replace").encode() if encoding.startswith(("utf-16", "utf-32")) else data
