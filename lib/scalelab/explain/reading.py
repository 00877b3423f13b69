"""Recognises a file by its content, and hands it to its reader."""

import io
import re
from contextlib import suppress
from itertools import chain

from scalelab.explain import files, gpu_log, timings, trace, trace_summary
from scalelab.explain.files import Unreadable
from scalelab.explain.nccl_log import FAILURES, NcclLog
from scalelab.explain.nccl_tests import NcclTests
from scalelab.explain.record import Evidence
from scalelab.explain.topology import Topology

KINDS = "an NCCL log, “nvidia-smi topo -m”, nccl-tests output, a “--query-gpu” CSV, a torch.profiler trace"


def read_file(path: str) -> list[Evidence]:
    """What a file holds, its main content first: a job's log may hold a topology and an nccl-tests table too."""
    try:
        with files.opened(path) as stream:
            return _read(stream)
    except Unreadable as reason:
        return [Evidence(kind="unknown", error=str(reason))]


def _read(stream: io.BufferedReader) -> list[Evidence]:
    head = stream.read(files.CHUNK_BYTES)
    start = head.decode(encoding := files.encoding_of(head), "replace")
    if trace.recognises(start):
        return [trace_summary.summarise(trace.decode(_whole(head, stream, encoding)))]
    if re.match(r'\s*\{\s*"format":\s*\d+,\s*"scalelab"', start):
        raise Unreadable("It is one of scalelab's own results. “scalelab report --from” shows those.")
    if not start.strip():
        raise Unreadable("It is empty." if len(head) < files.CHUNK_BYTES else "It begins with megabytes of blanks.")
    if start[:4096].count("\0") > 8 and "NCCL" not in start:  # ranks that share a log file leave runs of zeros in it
        raise Unreadable("It is a binary file, and not text.")
    chunks = files.text_chunks(head, stream)
    first = next(chunks)
    if gpu_log.recognises(first[1]) and "NCCL INFO" not in first[1]:
        return [gpu_log.read(chain([first], chunks))]

    readers = NcclLog(), NcclTests(), Topology()
    for line, text in chain([first], chunks):
        for reader in readers:
            reader.feed(line, text)
    found, failures = list[Evidence](), list[Unreadable]()
    for reader in readers:
        try:
            found += filter(None, [reader.result()])
        except Unreadable as reason:
            failures.append(reason)
    if found and found[0].kind == "nccl-log" and not found[0].facts["transports"]:
        # A line or two of NCCL's come with every run of nccl-tests, and a table's caption may name its version.
        if found[0].quotes.keys() <= {"any"} and _is_small(head) and len(found) == 1:
            with suppress(Unreadable):
                found = [timings.read(first[1]) or found[0]]
        elif len(found) > 1:
            log = found.pop(0)
            if log.quotes.keys() & FAILURES or found[0].kind != "nccl-tests":
                found.append(log)
    if found:
        return found + [Evidence(kind="unknown", error=str(reason)) for reason in failures]
    if failures:
        raise failures[0]
    if _is_small(head) and (table := timings.read(first[1])):
        return [table]
    if re.search(r"algbw\s+busbw", start):
        raise Unreadable("It has nccl-tests' header, but no whole row.")
    if re.match(r"\s*(?:\[\s*){100}|\s*(?:\{\s*\"\w*\"\s*:\s*){100}", start):
        raise Unreadable("It is deeply nested JSON, and no trace.")
    table_words = "a timing table with a header such as “gpus,batch_per_gpu,seconds_per_step”"
    raise Unreadable(f"It is not {KINDS}, or {table_words}{'' if _is_small(head) else ' of at most 1 MiB'}.")


def _is_small(head: bytes) -> bool:
    return len(head) <= timings.MOST_BYTES


def _whole(head: bytes, rest: io.BufferedReader, encoding: str) -> bytes | bytearray:
    data = bytearray(head.removeprefix(b"\xef\xbb\xbf"))
    while chunk := rest.read(files.CHUNK_BYTES):
        data += chunk
        if len(data) > trace.MOST_BYTES:
            raise Unreadable(
                f"It is a trace of more than the limit of {trace.MOST_BYTES >> 30} GiB. Profile fewer steps."
            )
    return data.decode(encoding, "replace").encode() if encoding.startswith(("utf-16", "utf-32")) else data
