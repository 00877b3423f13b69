"""The script's processes on one machine. Arguments and results are plain JSON, so a node can be called from afar."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from scalelab.diagnose import blocked, confine, reaper
from scalelab.diagnose.inside import tools
from scalelab.diagnose.program import Program
from scalelab.diagnose.wire import BOOT, SETTINGS, SHOW_STACK, with_boot
from scalelab.errors import BadInput
from scalelab.results.nccl import telling_lines
from scalelab.timing import processes, telemetry
from scalelab.timing.machine import cgroup_quota, gpu_count, usable_cores

NO_SPACE, LEAST_FREE_BYTES = re.compile("No space left|Disk quota exceeded"), 2**22


class Node:
    def __init__(self, program: Program, writable: list[str], name: str, index: int) -> None:
        self.program, self.name, self.index, self.confined = program, name, index, not confine.missing()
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
        self._caches = ExitStack()
        self.writable = writable + self._caches.enter_context(confine.caches(program.environment))

    def _log(self, launch: int, number: int) -> Path:
        return self.folder / str(launch) / f"{self.index + number}.log"

    def _sign(self, launch: int) -> str:
        """What the settings of all of a launch's processes hold, orphans too."""
        return json.dumps(str(self.folder / str(launch)))

    def _prepare(self, folder: Path) -> dict[str, str]:
        """A launch's folder, and the variables that lead its processes there."""
        own, search_path = self.program.environment, os.pathsep.join(os.get_exec_path(self.program.environment))
        (temporary := folder / "tmp").mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # a job's data is often put there beforehand
            for entry in Path(own.get("TMPDIR") or self.folder.parent).absolute().iterdir():
                with suppress(FileExistsError):
                    (temporary / entry.name).symlink_to(entry)
        tools.write(stand_ins := folder / f"bin-{self.index}", search_path, folder, self.writable)
        return {
            "PYTHONPATH": with_boot(own.get("PYTHONPATH", "")),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(temporary),
            "PATH": f"{stand_ins}{os.pathsep}{search_path}",
            "BASH_ENV": str(BOOT / "bash_env.sh"),
            "SCALELAB_OWN_BASH_ENV": own.get("BASH_ENV", ""),
        }

    def start(self, settings: dict[str, Any], environments: list[dict[str, str | None]]) -> None:
        """One process for each environment, in which None removes a variable."""
        folder = self.folder / str(settings["launch"])
        variables = settings["variables"] | processes.NCCL_LOG | {"NCCL_DEBUG_FILE": str(folder / "nccl.%p")}
        settings = settings | {"folder": str(folder), "writable": self.writable, "variables": variables}
        settings |= {"node": self.index, "parent": os.getpid(), "confined": self.confined}
        common = (processes.ON_LOOPBACK if settings["one_machine"] else {}) | self.program.environment
        common |= self._prepare(folder)
        if settings["plugin"]:  # it may be too large for a variable
            (file := folder / f"plugin-{self.index}.json").write_text(json.dumps(settings["plugin"]))
            settings["plugin"] = str(file)
        common[SETTINGS], words = json.dumps(settings), self.program.plus(settings["arguments"]).words
        self.launches[settings["launch"]] = started = []

        def start_all() -> None:
            for number, own in enumerate(environments):
                environment = {name: value for name, value in (common | own).items() if value is not None}
                try:
                    started.append(processes.start(words, environment, self._log(settings["launch"], number)))
                except OSError as error:
                    raise BadInput(f"{self.program.words[0]} cannot be started: {error.strerror}.") from None

        confine.confined([str(folder), *self.writable], start_all) if self.confined else start_all()

    def statuses(self, launch: int) -> list[int | None]:
        return [process.poll() for process in self.launches.get(launch, [])]

    def notes(self, launch: int) -> list[str]:
        return [file.stem for file in (self.folder / str(launch)).glob("*.note")]

    def outputs(self, launch: int) -> list[str]:
        return [processes.tail(self._log(launch, number)) for number in range(len(self.launches.get(launch, [])))]

    def rank_outputs(self, launch: int) -> list[str]:
        """The errors of the ranks that the command's own launcher has started."""
        logs = (self.folder / str(launch)).glob("rank-*.log")
        return [processes.tail(log) for log in sorted(logs, key=lambda log: (len(log.name), log.name))]

    def _blocked(self, launch: int, output: str) -> tuple[str, str, bool] | None:
        allowed = [os.path.realpath(path) for path in (str(self.folder), *self.writable)]
        return blocked.blocked_write(output, self.folder / str(launch) / "changed", allowed) if self.confined else None

    def blocked_write(self, launch: int, output: str) -> tuple[str, str, str] | None:
        """The path in a failed launch's output, what `writable` needs for it, and more advice."""
        return (found[0], found[1], blocked.advice(*found)) if (found := self._blocked(launch, output)) else None

    def blocked_path(self, launch: int) -> str | None:
        """In all that the launch has printed."""
        logs = (self.folder / str(launch)).glob("*.log")
        lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
        found = self._blocked(launch, "\n".join(line for line in lines if "Permission denied" in line))
        return found[0] if found else None

    def full_disk(self, output: str) -> str | None:
        """The folder that holds the layers, if it has no room."""
        said = NO_SPACE.search(output) and not re.search("shm|shared memory|</torch_", output)
        return str(self.folder.parent) if said or shutil.disk_usage(self.folder).free < LEAST_FREE_BYTES else None

    def _members(self, launch: int) -> list[psutil.Process]:
        found: list[psutil.Process] = []
        for process in self.launches.get(launch, []):
            with suppress(psutil.Error):
                found += [*(leader := psutil.Process(process.pid)).children(recursive=True), leader]
        return found

    def is_in_background(self, launch: int) -> bool:
        """Whether a Python lives on after the command has ended."""
        for member in reaper.members([], self._sign(launch)):
            with suppress(psutil.Error):
                if "python" in Path(member.exe()).name and "resource_tr" not in str(member.cmdline()):
                    return True
        return False

    def has_escaped(self, launch: int) -> bool:
        """Whether torch runs in a Python that scalelab is not in."""
        for member in self._members(launch):
            with suppress(psutil.Error, OSError):
                environment, flags = member.environ(), "".join(member.cmdline()[1:2])
                lost = "PATH" in environment and str(BOOT) not in environment.get("PYTHONPATH", "")
                apart = "python" in Path(member.exe()).name and (lost or re.fullmatch("-[a-zB]*[IES][a-zA-Z]*", flags))
                if apart and any("libtorch_python" in each.path for each in member.memory_maps()):
                    return True
        return False

    def show_stacks(self, launch: int) -> None:
        for member in self._members(launch) if SHOW_STACK else []:
            with suppress(psutil.Error):  # a loader's worker ends with each epoch
                if "python" in Path(member.exe()).name and not re.search("resource_tr|-ISB", str(member.cmdline())):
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
        listed = self.program.variables.get("CUDA_VISIBLE_DEVICES")
        gpus = gpu_count() if listed is None else min(gpu_count(), len(re.findall(r"(?<![-\w])\w[^,]*", listed)))
        return {
            "machine": zlib.crc32(identity.encode()),
            "cores": usable_cores(),
            "quota": cgroup_quota(),
            "gpus": gpus,
            "group": os.environ.get("GROUP_RANK", "0"),
        }

    def cpu_counters(self) -> dict[str, Any]:
        pids = [process.pid for started in self.launches.values() for process in started]
        return {"busy_s": list(telemetry.busy_cpu_s().items()), "own_s": telemetry.own_cpu_s(pids)}

    def busiest(self) -> list[tuple[float, str, int]]:
        return telemetry.busiest_others()

    def others_gpu_pct(self, cards: list[str]) -> float | None:
        with telemetry.watch_gpus(cards) as watch:
            return watch.others_pct()

    def close(self) -> None:
        try:
            for launch in list(self.launches):
                self.stop(launch)
        finally:
            self._caches.close()
            self._reaper.communicate()
