"""A worker that fails says why, and nothing is left behind."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from scalelab.errors import BadInput, RunFailed
from scalelab.timing.pool import OutOfMemory, TimedOut, worker_pool
from scalelab.timing.processes import tail

pytestmark = pytest.mark.slow  # most of these start a worker anew
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux signals")


def gone(pid):
    for _ in range(600):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_kept_workers_start_early_and_are_replaced_only_in_other_surroundings(tmp_path):
    program = """
import os
from scalelab.timing.pool import keep_workers, worker_pool

def pids(**variables):
    os.environ.update(variables)
    keep_workers()
    with worker_pool() as pool:
        early = pool.pids()
        assert pool.call(os.getpid, processes=2, timeout_s=200) == early
    return early

assert pids() == pids(TORCHINDUCTOR_CACHE_DIR="set by torchvision") != pids(NCCL_DEBUG="INFO")
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=600, cwd=tmp_path).returncode == 0


def test_local_functions_run_on_each_rank_and_may_print(pool):
    offset = 10

    def work(scale):
        print("chatter")
        return offset + scale * int(os.environ["RANK"]), os.environ["OMP_NUM_THREADS"]

    assert pool.call(work, 2, processes=2, timeout_s=200) == [(10, "1"), (12, "1")]


def test_an_error_brings_its_traceback_and_ends_the_waiting_peer(pool):
    def faulty_step():
        if os.environ["RANK"] == "1":
            raise KeyError("the missing layer")
        time.sleep(1000)

    pids = pool.call(os.getpid, processes=2, timeout_s=200)
    with pytest.raises(RunFailed, match=r"(?s)Worker 1 failed.*in faulty_step.*the missing layer"):
        pool.call(faulty_step, processes=2, timeout_s=200)
    assert all(map(gone, pids))


@LINUX
def test_a_hang_names_where_it_hangs_and_its_children_end_too(pool):
    def stuck_here():
        time.sleep(1000)

    [child] = pool.call(lambda: subprocess.Popen(["sleep", "1000"]).pid, timeout_s=200)
    with pytest.raises(TimedOut, match=r"(?s)no answer within 3 s.*stuck_here"):
        pool.call(stuck_here, timeout_s=3)
    assert gone(child)


@LINUX
def test_a_crash_names_its_signal(pool):
    def segfaulting():
        os.kill(os.getpid(), signal.SIGSEGV)

    with pytest.raises(RunFailed, match=r"(?s)signal 11.*segfaulting"):
        pool.call(segfaulting, timeout_s=200)


def test_deep_stacks_hide_neither_the_last_words_nor_each_other(tmp_path):
    def stack(innermost):
        frames = [innermost, *["wrapper"] * 90, "main"]
        return "Stack (most recent call first):\n" + "".join(f'  File "a.py", line 1 in {name}\n' for name in frames)

    dumps = stack("read_image") + stack("idle") * 16 + stack("next_batch") + "Extension modules: " + "numpy, " * 900
    (log := tmp_path / "log").write_text("chatter\n" * 5000 + "the last words\n" + dumps)
    text = tail(log)
    assert [text.count(each) for each in ("the last words", "read_image", "idle", "next_batch")] == [1] * 4
    assert text.count("in main") == 3 and "numpy" not in text and len(text.splitlines()) < 150


@LINUX
def test_a_kill_by_the_system_counts_as_out_of_memory(pool):
    with pytest.raises(OutOfMemory):
        pool.call(lambda: os.kill(os.getpid(), signal.SIGKILL), timeout_s=200)


def test_a_loaders_sockets_are_in_the_folder_that_the_pool_removes(pool):
    def socket_folder():
        from multiprocessing.util import get_temp_dir

        return get_temp_dir()

    assert pool.call(socket_folder, timeout_s=200) == [str(pool.folder)]


def test_what_cannot_be_sent_is_refused():
    with worker_pool() as pool, pytest.raises(BadInput, match="cannot be sent"):
        pool.call(print, (n for n in range(3)), timeout_s=1)


CALLER = """
import os, time
from scalelab.timing.pool import worker_pool
with worker_pool() as pool:
    print(*pool.call(os.getpid, timeout_s=200), pool.folder, flush=True)
    pool.call(time.sleep, 1000, timeout_s=2000)
"""


@LINUX
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_caller(ending):
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # background jobs ignore it
    with subprocess.Popen([sys.executable, "-c", restore + CALLER], stdout=subprocess.PIPE, text=True) as caller:
        pid, folder = caller.stdout.readline().split()
        caller.send_signal(ending)
    assert gone(int(pid))
    assert not os.path.exists(folder)  # noqa: PTH110
