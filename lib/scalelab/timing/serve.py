"""The main program of a worker process: runs the functions that pool.Pool sends it."""

import faulthandler
import gc
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing import current_process  # noqa: TID251
from pathlib import Path
from typing import IO

from scalelab.errors import BadInput, RunFailed
from scalelab.timing.pool import OutOfMemory
from scalelab.timing.processes import NO_MEMORY


def main(rank: str, folder: str) -> None:
    # The pipes move to private descriptors, so that a print() in the user's model lands in the log.
    request_pipe = os.fdopen(os.dup(0), "rb")
    reply_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(request_pipe, requests, folder), daemon=True).start()
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)
    with suppress(OSError):  # when memory runs out, Linux should take this process and not the user's notebook
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ["RANK"] = rank
    # A DataLoader's sockets would outlive this process, which is killed. TMPDIR would also move torch's caches.
    current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]

    gc.disable()  # looking for garbage among torch's new objects would take a third of the start
    import torch._dynamo  # noqa: F401  The first optimizer would import it, and charge seconds to its setting.

    import scalelab.timing.remote  # noqa: F401

    gc.freeze()
    gc.enable()
    reply = pickle.dumps(None)
    while True:
        reply_pipe.write(reply)
        reply_pipe.flush()
        reply = _answer(requests.get())


def _answer(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return pickle.dumps(function(*args))
    except BadInput as error:
        return pickle.dumps(BadInput(str(error)))
    except Exception as error:
        if isinstance(error, MemoryError) or NO_MEMORY.search(str(error)):
            return pickle.dumps(OutOfMemory(str(error).partition("\n")[0][:160]))
        return pickle.dumps(RunFailed(traceback.format_exc()))


def _listen(pipe: IO[bytes], requests: "queue.Queue[bytes]", folder: str) -> None:
    """Pass requests on until the pipe closes, which it does however the caller ends. Then end this process too."""
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(pipe))
    shutil.rmtree(folder, ignore_errors=True)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
