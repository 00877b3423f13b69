"""Times `scalelab explain` on large generated files, and on traces beside Holistic Trace Analysis if it is given."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
from tensorboard.compat.proto.event_pb2 import Event

MOST_SECONDS, MOST_MB, LOG_MB = 5, 300, 100
HTA = """
import sys, time
from hta.trace_analysis import TraceAnalysis
start = time.perf_counter()
analysis = TraceAnalysis(trace_dir=sys.argv[1])
print("reading_s", time.perf_counter() - start)
"""
OURS = """
import sys, time
from scalelab.explain.explanation import explain_files
start = time.perf_counter()
explain_files(sys.argv[1])
print("reading_s", time.perf_counter() - start)
"""


def nccl_line(n: int) -> str:
    message = [
        f"comm 0x{n:x} rank {n % 512} nranks 512 cudaDev {n % 8} nvmlDev {n % 8} busId {n % 8}000 commId 0xab - "
        "Init COMPLETE",
        f"Channel {n % 32:02}/0 : {n % 512}[0] -> {(n + 1) % 512}[1] [send] via NET/Socket/0",
        f"Channel {n % 32:02}/0 : {n % 512}[0] -> {(n + 1) % 512}[1] via P2P/CUMEM/read",
        f"AllReduce: opCount {n:x} sendbuff 0x7f{n:x} count 2097152 datatype 7 op 0 root 0 comm 0x1 [nranks=512]",
    ][n % 4]
    return f"[1,{n % 512}]<stdout>:node{n % 512 // 8}:{n % 512}:77 [{n % 8}] NCCL INFO {message}\n"


def gpu_line(n: int) -> str:
    header = "timestamp, index, name, utilization.gpu [%], memory.used [MiB]\n" if n == 0 else ""
    clock = time.strftime("%H:%M:%S", time.gmtime(n // 80)) + f".{n // 8 % 10}00"
    return f"{header}2026/01/02 {clock}, {n % 8}, NVIDIA H100 80GB HBM3, {n * 7 % 101} %, 25073 MiB\n"


def bar_line(n: int) -> str:
    return (
        f"Epoch {n // 9000}: {n % 9000 // 90}%|████  | {n % 9000}/9000 [01:00<02:00, 9.{n % 90:02}it/s, loss=1.{n}]\r"
    )


def stamped_line(n: int) -> str:
    clock = time.strftime("%Y/%m/%d %H:%M:%S", time.gmtime(1.7e9 + n / 2))
    return f"{clock} - mmengine - INFO - Iter(train) [{n}/900000]  time: 0.5000  data_time: 0.3{n % 97}  loss: 1.{n}\n"


def step_line(n: int) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(1.7e9 + n / 2))} step {n}\n"


def metrics_line(n: int) -> str:
    return "_step,_runtime,_timestamp,loss,lr\n" * (n == 0) + f"{n},{n / 2.1},{1.7e9 + n / 2.1},{1 / (n + 1)},0.0001\n"


def event_line(n: int) -> str:
    """Without checksums, which are not read."""
    summary = {"value": [{"tag": f"train/metric_{n % 8}", "simple_value": 1}]}
    what = {"summary": summary} if n else {"file_version": "brain.Event:2"}
    event = Event(wall_time=1.7e9 + n / 16, step=n // 8, **what).SerializeToString()
    return (len(event).to_bytes(12, "little") + event + bytes(4)).decode("latin-1")


def trace_line(n: int) -> str:
    args = {"stream": 7, "correlation": n // 2, "grid": [n % 99, 1, 1], "External id": n, "registers per thread": 32}
    event = {"ph": "X", "cat": ["cuda_runtime", "kernel"][n % 2], "name": f"kernel<{n % 300}>", "pid": 0, "tid": 7}
    return ('{"traceEvents": [' if n == 0 else ",") + json.dumps(event | {"ts": 10.5 * n, "dur": 7, "args": args})


def write(path: Path, line: Callable[[int], str], megabytes: int) -> Path:
    with path.open("w", encoding="latin-1" if line is event_line else "utf-8", newline="") as file:
        for start in range(0, sys.maxsize, 1000):
            file.write("".join(map(line, range(start, start + 1000))))
            if file.tell() >= megabytes * 1e6:
                file.write("]}" if line is trace_line else "")
                return path
    raise AssertionError


def run(command: list[str]) -> tuple[float, float, str]:
    """Seconds, peak megabytes and output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - start, usage.ru_maxrss / 1000, output if status == 0 else ""


def reading_s(python: str, code: str, folder: str) -> float:
    """Without the imports, or 0 if it fails."""
    return float(run([python, "-c", code, folder])[2].rpartition("reading_s")[2] or 0)


@click.command()
@click.option("--hta-python", help="A Python that has HolisticTraceAnalysis.")
@click.option("--skip-generated", is_flag=True, help="Only compare on the folders.")
@click.argument("trace_folders", nargs=-1)
def main(hta_python: str | None, skip_generated: bool, trace_folders: tuple[str, ...]) -> None:
    checks, explain = [], [sys.executable, "-m", "scalelab", "explain"]
    with tempfile.TemporaryDirectory() as folder:
        for name, line in {
            "NCCL log": nccl_line,
            "GPU log": gpu_line,
            "training log": bar_line,
            "log with data times": stamped_line,
            "log with timestamps": step_line,
            "CSV of metrics": metrics_line,
            "TensorBoard file": event_line,
            "trace": trace_line,
        }.items():
            for megabytes in () if skip_generated else (LOG_MB, 1000 if line is trace_line else 3 * LOG_MB):
                seconds, peak_mb, output = run([*explain, str(write(Path(folder, "file"), line, megabytes))])
                in_time = megabytes > LOG_MB or line is trace_line or (seconds < MOST_SECONDS and peak_mb < MOST_MB)
                checks.append((output and in_time, f"{name} of {megabytes} MB: {seconds:.1f} s, {peak_mb:.0f} MB"))
    for each in trace_folders if hta_python else []:
        ours, theirs = reading_s(sys.executable, OURS, each), reading_s(str(hta_python), HTA, each)
        beside = f"Holistic Trace Analysis {theirs:.2f} s" if theirs else "Holistic Trace Analysis gave no time"
        checks.append((0 < ours <= theirs, f"{Path(each).name}: {ours:.2f} s; {beside}"))
    for met, text in checks:
        print("met   " if met else "MISSED", text)
    sys.exit(0 if all(met for met, _ in checks) else 1)


if __name__ == "__main__":
    main()
