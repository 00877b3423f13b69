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
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from scalelab.diagnose import blocked, reaper
from scalelab.diagnose.inside import tools
from scalelab.diagnose.program import Program
from scalelab.diagnose.wire import BOOT, SETTINGS, SHOW_STACK, with_boot
from scalelab.errors import BadInput
from scalelab.results.nccl import telling_lines
from scalelab.sandbox import caches, files, hosts, network
from scalelab.sandbox.guard import Guard, Permissions
from scalelab.timing import processes, telemetry
from scalelab.timing.machine import cgroup_quota, gpu_count, usable_cores

NO_SPACE, LEAST_FREE_BYTES = re.compile("No space left|Disk quota exceeded"), 2**22
OFFLINE = re.compile("OfflineModeIsEnabled|LocalEntryNotFoundError|OSError: We couldn't connect to 'http")


class Node:
    def __init__(self, program: Program, permissions: Permissions, name: str, index: int) -> None:
        self.program, self.name, self.index = program, name, index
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
        self._guards: dict[int, Guard] = {}
        self._compiled = self.folder / "compiled"
        self.writable = [*permissions.writable, str(self._compiled)]
        self._permissions = permissions._replace(writable=self.writable, kept_shared=files.shared_memory())
        caches.make_copies(self._compiled, program.environment)

    def _log(self, launch: int, number: int) -> Path:
        return self.folder / str(launch) / f"{self.index + number}.log"

    def _sign(self, launch: int) -> str:
        """What the settings of all of a launch's processes hold, orphans too."""
        return json.dumps(str(self.folder / str(launch)))

    def _prepare(self, folder: Path) -> dict[str, str]:
        """A launch's folder, and the variables that lead its processes there."""
        own, search_path = self.program.environment, os.pathsep.join(os.get_exec_path(self.program.environment))
        (temporary := folder / "tmp").mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            (temporary / caches.inductor_name()).symlink_to(self._compiled / caches.INDUCTOR)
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
        variables |= {"HF_HUB_DISABLE_XET" if self._opens(self._hub()) else "HF_HUB_OFFLINE": "1"}  # Xet is native
        coordinator = hosts.Host(settings["host"], settings["port"])
        permissions = self._permissions._replace(hosts=[*self._permissions.hosts, coordinator])
        settings = settings | {"folder": str(folder), "writable": self.writable, "variables": variables}
        settings |= {"node": self.index, "parent": os.getpid(), "compiled": str(self._compiled)}
        settings |= {"hosts": permissions.hosts, "judged": permissions.judged}
        peers = settings.pop("peers")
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

        def is_own(pid: int) -> bool:
            return reaper.is_member(pid, [process.pid for process in started], self._sign(settings["launch"]))

        self._guards[settings["launch"]] = guard = Guard(folder, permissions, peers, is_own)
        guard.start(start_all)

    def _hub(self) -> hosts.Host:
        return hosts.Host(urlsplit(self.program.environment.get("HF_ENDPOINT", "")).hostname or "huggingface.co")

    def _opens(self, host: hosts.Host) -> bool:
        return any(each._replace(port=None).covers(host) for each in self._permissions.hosts)

    def refused_hosts(self, launch: int, output: str = "") -> list[str]:
        """Hugging Face's libraries are told to stay offline, so only a failure's `output` shows their need."""
        wants_hub = OFFLINE.search(output) and not self._opens(self._hub())
        return hosts.recorded(self.folder / str(launch) / hosts.REFUSED) + [self._hub().name] * bool(wants_hub)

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

    def _blocked(self, launch: int, output: str) -> blocked.Blocked | None:
        denied = list(self._guards[launch].files.denied) if launch in self._guards else []
        return blocked.blocked_write(output, denied, self.folder / str(launch) / "changed")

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
        if guard := self._guards.pop(launch, None):
            guard.close()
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
            "peer": network.as_peer(),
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
            self._reaper.communicate()
