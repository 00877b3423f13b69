"""Worker environments with and without NVIDIA's Multi-Process Service. Neither changes any setting of the GPU."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from scalelab.timing.environments import Placement, Unavailable, held
from scalelab.timing.telemetry import gpu_uuids

CONTROL = "nvidia-cuda-mps-control"
# The shell waits on our pipe, so the daemon is stopped however scalelab ends. $0 is the control program.
KEEPER = """
trap '' PIPE
PATH="$(dirname "$0"):$PATH"  # the daemon looks for its server there
if "$0" -d </dev/null >"$CUDA_MPS_LOG_DIRECTORY/start.log" 2>&1; then
    echo ready
    cat >/dev/null
    for last_word in "quit -t 10" quit; do  # older drivers have no -t
        echo "$last_word" | "$0" >/dev/null 2>&1
    done
else
    cat "$CUDA_MPS_LOG_DIRECTORY/start.log"
fi
rm -rf -- "$CUDA_MPS_PIPE_DIRECTORY"
"""


def _control() -> str:
    beside_driver = str(Path(shutil.which("nvidia-smi") or "/usr/bin/nvidia-smi").parent)
    path = shutil.which(CONTROL) or shutil.which(CONTROL, path=beside_driver)
    if path:
        return path
    raise Unavailable(f"MPS needs {CONTROL}, which comes with NVIDIA's Linux driver and is missing here.")


def _first_gpu() -> dict[str, str]:
    """By UUID, because a daemon renumbers the devices that it sees."""
    return {"CUDA_VISIBLE_DEVICES": gpu_uuids(1)[0]}


@contextmanager
def without_mps() -> Iterator[Placement]:
    """Workers look for a daemon in an empty folder, so that they cannot join one that the machine already runs."""
    with tempfile.TemporaryDirectory(prefix="scalelab-") as empty:
        yield lambda rank: ([], {"CUDA_MPS_PIPE_DIRECTORY": empty})


@contextmanager
def private_mps() -> Iterator[Placement]:
    """A daemon that only our workers can find."""
    control = _control()
    additions = _first_gpu()
    folder = tempfile.mkdtemp(prefix="scalelab-")
    additions |= {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
    with held(["sh", "-c", KEEPER, control], "The MPS daemon did not start", os.environ | additions):
        yield lambda rank: ([], additions)


def joined_mps() -> bool:
    """Inside a worker: whether a server answered. CUDA goes on without one, and does not say so."""
    torch.zeros(1, device="cuda")
    servers = subprocess.run([_control()], input="get_server_list\n", capture_output=True, text=True, timeout=60)
    return any(word.isdigit() for word in servers.stdout.split())
