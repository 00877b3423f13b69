"""The script's processes on one machine. Arguments and results are plain JSON, so a node can be called from afar."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from scalelab.diagnose import reaper
from scalelab.diagnose.wire import SETTINGS, SHOW_STACK, with_boot
from scalelab.results.nccl import telling_lines
from scalelab.timing import processes, telemetry
from scalelab.timing.machine import gpu_count, usable_cores

CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def only_first_gpus(count: int) -> dict[str, str]:
    """The variable that hides all other GPUs from torch, if there are others."""
    import torch

    if gpu_count() <= count:
        return {}
    # ROCm reads both variables, and its own first. Its indices count within ROCR_VISIBLE_DEVICES, which stays.
    variables = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if torch.version.hip else ["CUDA_VISIBLE_DEVICES"]
    listed = next((os.environ[each].split(",") for each in variables if each in os.environ), range(count))
    return dict.fromkeys(variables, ",".join(str(name).strip() for name in listed[:count]))


def _caches() -> list[str]:
    """Downloads and compiled kernels go where they always do: native code reads them, and they take long to make."""

    def folder(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default).absolute()

    # Only the folders that the libraries make for themselves: HF_HOME and the like may be a whole scratch disk.
    cache = folder("XDG_CACHE_HOME", Path.home() / ".cache")
    found = [folder("HF_HOME", cache / "huggingface") / name for name in ("hub", "datasets", "modules", "xet")]
    found += [folder("TORCH_HOME", cache / "torch") / "hub", folder("TRITON_HOME", Path.home()) / ".triton"]
    found += [folder("TORCH_EXTENSIONS_DIR", cache / "torch_extensions")]
    found += [folder(name, cache) for name in CACHE_VARIABLES if os.environ.get(name)]
    with suppress(KeyError, OSError):
        found.append(Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
    return [str(path) for path in found if not Path.cwd().is_relative_to(path)]


class Node:
    def __init__(self, command: list[str], writable: list[str], name: str, index: int) -> None:
        self.command, self.writable, self.name, self.index = command, writable + _caches(), name, index
        # Under torchrun each rank has a node, and those of one machine share this folder.
        self.folder = Path(tempfile.gettempdir(), f"scalelab-{name}")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.launches: dict[int, list[subprocess.Popen[bytes]]] = {}
        self._reaper = processes.start(
            [sys.executable, "-P", "-m", reaper.__name__, name, str(self.folder)],
            os.environ | processes.own_imports(),
            self.folder / f"reaper-{index}.log",
            stdin=subprocess.PIPE,
        )

    def _log(self, launch: int, number: int) -> Path:
        return self.folder / str(launch) / f"{self.index + number}.log"

    def start(self, settings: dict[str, Any], environments: list[dict[str, str | None]], gpus: int | None) -> None:
        """One process for each environment, in which None removes a variable. It sees only the first `gpus` GPUs."""
        (folder := self.folder / str(settings["launch"])).mkdir(exist_ok=True)
        settings = settings | {"folder": str(folder), "writable": self.writable, "node": self.index}
        common: dict[str, str | None] = {
            SETTINGS: json.dumps(settings | {"parent": os.getpid()}),
            "PYTHONPATH": with_boot(os.environ.get("PYTHONPATH", "")),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            **processes.NCCL_LOG,
            "NCCL_DEBUG_FILE": str(folder / "nccl.%p"),
            **(only_first_gpus(gpus) if gpus else {}),
        }
        defaults = processes.ON_LOOPBACK if settings["one_machine"] else {}
        self.launches[settings["launch"]] = started = []
        for number, own in enumerate(environments):
            wanted = defaults | dict(os.environ) | common | own
            environment = {name: value for name, value in wanted.items() if value is not None}
            log = self._log(settings["launch"], number)
            started.append(processes.start([sys.executable, *self.command], environment, log))

    def statuses(self, launch: int) -> list[int | None]:
        return [process.poll() for process in self.launches.get(launch, [])]

    def notes(self, launch: int) -> list[str]:
        return [file.stem for file in (self.folder / str(launch)).glob("*.note")]

    def outputs(self, launch: int) -> list[str]:
        return [processes.tail(self._log(launch, number)) for number in range(len(self.launches.get(launch, [])))]

    def _sign(self, launch: int) -> str:
        return json.dumps(str(self.folder / str(launch)))

    def show_stacks(self, launch: int) -> None:
        for process in self.launches.get(launch, []) if SHOW_STACK else []:
            with suppress(psutil.Error):
                for member in [*(leader := psutil.Process(process.pid)).children(recursive=True), leader]:
                    with suppress(psutil.Error):  # a loader's worker ends with each epoch
                        if member.exe() == leader.exe() and "resource_tracker" not in " ".join(member.cmdline()):
                            member.send_signal(SHOW_STACK)
                            time.sleep(0.05)  # they share a log

    def nccl_lines(self, launch: int) -> list[str]:
        log = "\n".join(file.read_text(errors="replace") for file in (self.folder / str(launch)).glob("nccl.*"))
        return telling_lines(log)

    def stop(self, launch: int) -> None:
        started = self.launches.pop(launch, [])
        reaper.end([process.pid for process in started], self._sign(launch))
        for process in started:
            process.wait()
        shutil.rmtree(self.folder / str(launch), ignore_errors=True)

    def describe(self) -> dict[str, Any]:
        identity = socket.gethostname()
        with suppress(OSError):  # containers and namespaces of one machine share this
            identity = Path("/proc/sys/kernel/random/boot_id").read_text()
        return {
            "machine": zlib.crc32(identity.encode()),
            "cores": usable_cores(),
            "gpus": gpu_count(),
            "group": os.environ.get("GROUP_RANK", "0"),
        }

    def cpu_counters(self) -> dict[str, Any]:
        pids = [process.pid for started in self.launches.values() for process in started]
        return {"busy_s": list(telemetry.busy_cpu_s().items()), "own_s": telemetry.own_cpu_s(pids)}

    def others_gpu_pct(self, cards: list[str]) -> float | None:
        with telemetry.watch_gpus(cards) as watch:
            return watch.others_pct()

    def close(self) -> None:
        try:
            for launch in list(self.launches):
                self.stop(launch)
        finally:
            self._reaper.communicate()
