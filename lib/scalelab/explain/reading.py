"""Recognises what a file holds by its content, and hands each part to its reader."""

import re
import unicodedata
from collections.abc import Callable
from itertools import chain
from typing import Any

from scalelab.explain import (
    files,
    lightning_profile,
    metrics,
    p2p_test,
    profile_table,
    questions,
    runs,
    tables,
    timings,
    trace,
    trace_summary,
)
from scalelab.explain.files import Unreadable
from scalelab.explain.gpu_log import GpuLog
from scalelab.explain.nccl_log import FAILURES, NcclLog
from scalelab.explain.nccl_tests import NcclTests
from scalelab.explain.out_of_memory import OutOfMemory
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
    "": "It is not an NCCL log, a training log with a speed or timestamps, a file of metrics, output of nvidia-smi, "
    "nccl-tests or a profiler, or a timing table of at most 1 MiB with a column of GPU counts. For a start, two lines "
    "such as “1 GPU: 0.6 s per step, batch 128” will do.",
}
# What is not read at all, by how it begins. Ranks that share a log file leave runs of zeros in it.
REFUSALS = {
    r'\s*\{\s*"format":\s*\d+,\s*"scalelab"': (
        "It is one of scalelab's own results. “scalelab report --from” shows those."
    ),
    r"\s*\Z": "It is empty, or begins with megabytes of blanks.",
    r"(?s)(?:[^\0]{0,1000}\0){9}(?!.*NCCL)": (
        "It is a binary file, or UTF-16 without a byte-order mark. Save text as UTF-8."
    ),
}
TOO_BRIEF = "It has steps and times, but too few to give a step's time."
MOST_TABLE_BYTES = 2**20


def read_file(path: str, column: str | None = None) -> Parts:
    """What a file holds, its main content first: a job's log may hold a topology and an nccl-tests table too."""
    return attempt(_read, path, column)


def _read(path: str, column: str | None) -> Parts:
    with files.opened(path) as stream:
        head = stream.peek()
        if re.match(metrics.EVENTS, head):
            return _metrics(path, metrics.read_events, stream)
        encoding = files.encoding_of(head)
        start = head.decode(encoding, "replace").removeprefix("\ufeff")
        if re.match(trace.START, start):
            return [trace_summary.summarise(trace.read(stream, encoding))]
        for sign, reason in REFUSALS.items():
            if re.match(sign, start):
                raise Unreadable(reason)
        chunks = files.text_chunks(stream, encoding)
        _, text = next(chunks)
        timing_tables: list[tables.Table] = []
        rest = text
        if len(head) < min(files.CHUNK_BYTES, MOST_TABLE_BYTES):
            text = re.sub(r"(?m)^(?:> ?)+", "", unicodedata.normalize("NFKC", text))  # a post may quote its evidence
            timing_tables, rest = tables.find(text)
        timed = list(timings.read(timing_tables, column))

        compares_workers = any(timings.ONE_COUNT not in part.error for part in timed)
        header = None if compares_workers else metrics.header_of(text)
        texts = chain([text], (chunk for _, chunk in chunks))
        logged = attempt(_metrics, path, metrics.read_csv, texts, header) if header else []
        if logged and not logged[0].error:
            timed = logged
            rest = ""

        readers: list[Any] = [NcclLog(), NcclTests(), Topologies(), GpuLog(), Screens(), OutOfMemory()]
        training = TrainingLog()
        for line, chunk in chain([(1, text)], chunks):
            for reader in readers:
                reader.feed(line, chunk)
            training.feed(line, rest if timed and line == 1 else chunk)
    parts = [part for reader in readers for part in attempt(reader.result)]
    parts += [*attempt(p2p_test.read, text), *profile_table.read(text), *lightning_profile.read(text)]
    parts += [*timed, *attempt(runs.read, training, path)]
    parts = [*_without_passing_mentions(parts), *questions.read(text)]
    parts.sort(key=lambda part: part.kind == "unknown")
    if training.post.quotes:
        parts.append(training.post)
    if parts or logged:
        return parts or logged
    if timing_tables:
        raise Unreadable(
            f"It looks like a timing table. Line {timing_tables[0].header.line} names no step time, it/s, samples/s "
            "or epoch time. Use a header such as seconds_per_step."
        )
    raise Unreadable(next(reason for sign, reason in NEAR_MISSES.items() if re.search(sign, start)))


def _metrics(path: str, read: Callable[..., None], *source: object) -> Parts:
    training = TrainingLog()
    read(*source, training)
    return runs.read(training, path) or [Evidence(kind="unknown", error=TOO_BRIEF)]


def _without_passing_mentions(parts: Parts) -> Parts:
    """A line or two of NCCL's come with every run of nccl-tests, and a table's caption may name its version."""
    if len(parts) < 2 or parts[0].kind != "nccl-log" or parts[0].facts["transports"]:
        return parts
    log, *others = parts
    says_more = log.quotes.keys() - {"any"} and others[0].kind != "nccl-tests"
    return [*others, log] if log.quotes.keys() & FAILURES or says_more else others
