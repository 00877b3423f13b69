"""A pool of fresh Python processes that run functions on request, and never outlive their caller.

Functions travel by cloudpickle, so a model defined in a notebook cell works, and a script needs no main guard.
"""

import atexit
import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import cloudpickle

from scalelab.errors import BadInput, RunFailed
from scalelab.results.run import RUN
from scalelab.timing.environments import Placement, WorkerEnv
from scalelab.timing.processes import ON_LOOPBACK, how_it_ended, kill, own_imports, start, tail

STARTUP_LIMIT_S = 300  # importing torch from a cold network file system can take minutes
SELDOM = 100_000  # new objects between two collections of garbage


class OutOfMemory(RunFailed):
    pass


class TimedOut(RunFailed):
    pass


class Pool:
    """Worker processes, started when first needed. Any failure ends them all; the next call starts new ones."""

    def __init__(self, place: Placement = lambda rank: ([], {})) -> None:
        self._place = place
        self._envs: dict[WorkerEnv, Pool] = {}
        self._open_envs = ExitStack()
        self.least = 0  # to start together, which takes no longer than one
        self._ready = 0  # of the processes have done their imports
        self.processes: list[Any] = []  # each a Popen with both pipes
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._replies: queue.Queue[tuple[int, Any]] = queue.Queue()

    @property
    def folder(self) -> Path:
        """A private folder for logs and rendezvous files, which lasts as long as the processes."""
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="scalelab-", ignore_cleanup_errors=True)
        return Path(self._folder.name)

    def at(self, env: WorkerEnv | None) -> "Pool":
        """The pool of a worker environment, which is opened on first use."""
        if env is None:
            return self
        if env not in self._envs:
            self._envs[env] = Pool(self._open_envs.enter_context(env()))
            self._open_envs.callback(self._envs[env].close)
        return self._envs[env]

    def close_envs(self) -> None:
        self._envs = {}
        self._open_envs.close()

    def pids(self) -> list[int]:
        return [process.pid for pool in (self, *self._envs.values()) for process in pool.processes]

    def call(self, function: Callable[..., Any], *args: Any, processes: int = 1, timeout_s: float) -> list[Any]:
        """Run `function(*args)` in the first `processes` workers at once, and return what each returned."""
        try:
            request = pickle.dumps(cloudpickle.dumps((function, args)))
        except Exception as error:
            raise BadInput(f"The model or data cannot be sent to a worker process: {error}") from error
        try:
            self.begin(processes)
            self._collect(range(self._ready, len(self.processes)), STARTUP_LIMIT_S)
            self._ready = len(self.processes)
            for process in self.processes[:processes]:
                with suppress(OSError):  # a dead worker is reported below, with its output
                    process.stdin.write(request)
                    process.stdin.flush()
            return self._collect(range(processes), timeout_s)
        except BaseException:
            self.close()
            raise

    def begin(self, count: int) -> None:
        """Start workers, and do not wait for them."""
        environment = {
            **os.environ,
            **own_imports(),
            **ON_LOOPBACK,
            # The same at every worker count; a setting that wants more threads asks for them.
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            # glibc raises these as a process frees large blocks, so a worker that has run more settings would take
            # fewer page faults than its peers. All start at the values where that ends.
            "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
            "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
        }
        for rank in range(len(self.processes), max(count, self.least)):
            prefix, additions = self._place(rank)
            process = start(
                [*prefix, sys.executable, "-u", "-P", "-m", "scalelab.timing.serve", str(rank), str(self.folder)],
                environment | additions,
                self.log(rank),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            self.processes.append(process)
            threading.Thread(target=_read_replies, args=(rank, process.stdout, self._replies), daemon=True).start()

    def _collect(self, ranks: range, timeout_s: float) -> list[Any]:
        deadline = time.monotonic() + timeout_s
        values: dict[int, Any] = {}
        while len(values) < len(ranks):
            try:
                rank, reply = self._replies.get(timeout=0.2)
            except queue.Empty:
                self._check_alive()
                if time.monotonic() > deadline:
                    raise self._timed_out([rank for rank in ranks if rank not in values], timeout_s) from None
                continue
            if isinstance(reply, BadInput | OutOfMemory):
                raise reply
            if isinstance(reply, RunFailed):
                if len(ranks) > 1:  # a worker that died is the cause of its peers' errors, so it goes first
                    time.sleep(0.2)
                    self._check_alive()
                raise RunFailed(f"Worker {rank} failed:\n{reply}")
            values[rank] = reply
        return [values[rank] for rank in ranks]

    def _check_alive(self) -> None:
        for rank, process in enumerate(self.processes):
            status = process.poll()
            if status == -9:
                raise OutOfMemory("The system killed the worker, as it does when memory runs out.")
            if status is not None:
                raise RunFailed(f"Worker {rank} died {how_it_ended(status)}. Its last output:\n{tail(self.log(rank))}")

    def _timed_out(self, late: list[int], timeout_s: float) -> TimedOut:
        if hasattr(signal, "SIGUSR1"):  # makes a worker print where each of its threads is
            for rank in late:
                self.processes[rank].send_signal(signal.SIGUSR1)
            time.sleep(0.5)
        stacks = "\n".join(f"Worker {rank}:\n{tail(self.log(rank))}" for rank in late)
        return TimedOut(f"Timed out: no answer within {timeout_s:.3g} s (timeout_s sets the limit).\n{stacks}")

    def log(self, rank: int) -> Path:
        """What a worker has printed."""
        return self.folder / f"{rank}.log"

    def close(self) -> None:
        """Kill the workers. Their results are already here, and a Gloo process sometimes aborts on a normal exit."""
        for process in self.processes:
            kill(process.pid)
        for process in self.processes:
            process.wait()
            with suppress(OSError):
                process.stdin.close()
        if self._folder:
            self._folder.cleanup()
        self.processes = []
        self._ready = 0
        self._folder = None
        self._replies = queue.Queue()


def _read_replies(rank: int, pipe: IO[bytes], replies: "queue.Queue[tuple[int, Any]]") -> None:
    with pipe, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put((rank, pickle.load(pipe)))


_open: list[Pool] = []  # the one pool, while there is one
_started_in: list[Any] = []


@contextmanager
def worker_pool() -> Iterator[Pool]:
    """A pool that ends with the block. Nested blocks share the outermost one, since a worker takes seconds to start."""
    if _open:
        yield _open[0]
        return
    pool = Pool()
    _open.append(pool)
    with ExitStack() as closing:
        closing.callback(pool.close_envs)
        closing.callback(pool.close)
        closing.callback(_open.clear)
        yield pool


def keep_workers() -> None:
    """Start workers, and keep them until this program ends, or until they would start in other surroundings."""
    # Importing torchvision sets the first variable, to what each worker finds for itself. No worker reads the second.
    surroundings = [Path.cwd(), list(sys.path), os.environ | {"TORCHINDUCTOR_CACHE_DIR": "", RUN: ""}]
    if not _open:
        kept = ExitStack()
        kept.enter_context(worker_pool())
        atexit.register(kept.close)
        # This program only directs the workers. Searching torch's objects for garbage would cost it seconds.
        gc.set_threshold(SELDOM)
        atexit.register(gc.freeze)
    elif _started_in != surroundings:
        _open[0].close()
        _open[0].close_envs()
    _started_in[:] = surroundings
    _open[0].least = 2
    _open[0].begin(0)
