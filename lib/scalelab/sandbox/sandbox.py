"""One machine's sandbox, and the commands that run in it."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from scalelab.errors import BadInput
from scalelab.sandbox import blocked, caches, files, hosts, reaper
from scalelab.sandbox.guard import Guard, Permissions
from scalelab.sandbox.inside import stand_ins
from scalelab.sandbox.inside.settings import BOOT, VARIABLE, Settings, with_boot
from scalelab.sandbox.network import Peers
from scalelab.timing import processes

NO_SPACE = re.compile("(?m)^(?!.*(shm|shared memory|</torch_)).*(No space left|Disk quota exceeded)")
LEAST_FREE_BYTES = 2**22
OFFLINE = re.compile("OfflineModeIsEnabled|LocalEntryNotFoundError|OSError: We couldn't connect to 'http")
Variables = dict[str, str | None]  # None removes one


class Obstacles(NamedTuple):
    """What the sandbox may have put in a command's way."""

    write: blocked.Blocked | None
    hosts: list[str]
    offline_hosts: list[str]  # Hugging Face's libraries are told to stay offline, so only an error shows their need
    full_disk: str  # the folder that holds the layers, if it has no room


def _refusals(log: Path) -> str:
    return "\n".join(line for line in log.read_text(errors="replace").splitlines() if "Permission denied" in line)


class Sandbox:
    """Sandboxes of one `name` share a folder, as the ranks of one machine do under torchrun."""

    def __init__(self, name: str, index: int, environment: dict[str, str], permissions: Permissions) -> None:
        self.index = index
        self.environment = environment
        self.folder = Path(tempfile.gettempdir(), f"scalelab-{name}")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._reaper = processes.start(
            [sys.executable, "-P", "-m", reaper.__name__, str(self.folder)],
            os.environ | processes.own_imports(),
            self.folder / f"reaper-{index}.log",
            stdin=subprocess.PIPE,
        )
        self.compiled = self.folder / "compiled"
        writable = [*permissions.writable, str(self.compiled)]
        self.permissions = permissions._replace(writable=writable, kept_shared=files.shared_memory())
        hub = hosts.Host(urlsplit(environment.get("HF_ENDPOINT", "")).hostname or "huggingface.co")
        self.closed_hubs = [] if any(each._replace(port=None).covers(hub) for each in permissions.hosts) else [hub.name]
        caches.make_copies(self.compiled, environment)

    def close(self) -> None:
        """Ends whatever still runs, and removes the folder."""
        self._reaper.communicate()


class Command:
    """One run of a command, over a layer of its own. Beside the user's hosts it may reach `peers` and `server`."""

    def __init__(self, sandbox: Sandbox, name: str, peers: Peers, server: hosts.Host) -> None:
        self.sandbox = sandbox
        self.folder = sandbox.folder / name
        self._settings_file = self.folder / f"settings-{sandbox.index}"
        self.processes: list[subprocess.Popen[bytes]] = []
        self.logs: list[Path] = []
        self._permissions = sandbox.permissions._replace(hosts=[*sandbox.permissions.hosts, server])
        self._guard = Guard(self.folder, self._permissions, peers, lambda pid: reaper.is_member(pid, *self._signs()))

    def _signs(self) -> tuple[list[int], Path]:
        return [process.pid for process in self.processes], self._settings_file

    def _prepare(self, plugin: str, payload: Any) -> Variables:
        """Fills the folder. Returns the variables that lead the processes there."""
        sandbox = self.sandbox
        own = sandbox.environment
        temporary = self.folder / "tmp"
        temporary.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            (temporary / caches.inductor_name()).symlink_to(sandbox.compiled / caches.INDUCTOR)
        with suppress(OSError):  # a job's data is often put there beforehand
            for entry in Path(own.get("TMPDIR") or sandbox.folder.parent).absolute().iterdir():
                with suppress(FileExistsError):
                    (temporary / entry.name).symlink_to(entry)
        writable, opened, judged, _ = self._permissions
        hub = "HF_HUB_OFFLINE" if sandbox.closed_hubs else "HF_HUB_DISABLE_XET"  # Xet is native
        settings = Settings(str(self.folder), writable, str(sandbox.compiled), opened, judged, hub, plugin, payload)
        self._settings_file.write_bytes(pickle.dumps(settings))
        search_path = os.pathsep.join(os.get_exec_path(own))
        programs = self.folder / f"bin-{sandbox.index}"
        stand_ins.write(programs, search_path, [settings.folder, *writable])
        return {
            VARIABLE: str(self._settings_file),
            "PYTHONPATH": with_boot(own.get("PYTHONPATH", "")),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(temporary),
            "PATH": f"{programs}{os.pathsep}{search_path}",
            "BASH_ENV": str(BOOT / "bash_env.sh"),
            "SCALELAB_OWN_BASH_ENV": own.get("BASH_ENV", ""),
        }

    def start(self, words: list[str], copies: list[Variables], plugin: str = "", payload: Any = None) -> None:
        """One process for each of `copies`. Each Python among them and their children installs the plugin."""
        common = self.sandbox.environment | self._prepare(plugin, payload)

        def start_all() -> None:
            for number, own in enumerate(copies, self.sandbox.index):
                environment = {name: value for name, value in (common | own).items() if value is not None}
                self.logs.append(self.folder / f"{number}.log")
                try:
                    self.processes.append(processes.start(words, environment, self.logs[-1]))
                except OSError as error:
                    raise BadInput(f"{words[0]} cannot be started: {error.strerror}.") from None

        self._guard.start(start_all)

    def obstacles(self, failed: bool) -> Obstacles:
        """If it has `failed`, its last words count. If it goes on, only a refusal that it has printed does."""
        output = "\n".join(map(processes.tail if failed else _refusals, self.folder.glob("*.log")))
        is_full = NO_SPACE.search(output) or shutil.disk_usage(self.folder).free < LEAST_FREE_BYTES
        return Obstacles(
            blocked.blocked_write(output, list(self._guard.files.denied), self.folder / "changed"),
            hosts.recorded(self.folder / hosts.REFUSED),
            self.sandbox.closed_hubs if OFFLINE.search(output) else [],
            str(self.sandbox.folder.parent) if is_full else "",
        )

    def pythons(self) -> list[psutil.Process]:
        """Those of the user's that are alive, orphans too."""
        pythons = []
        for member in reaper.members(*self._signs()):
            with suppress(psutil.Error):
                if "python" in Path(member.exe()).name and not re.search("resource_tr|-ISBc", str(member.cmdline())):
                    pythons.append(member)
        return pythons

    def stop(self) -> None:
        reaper.end(*self._signs())
        for process in self.processes:
            process.wait()
        self._guard.close()
        shutil.rmtree(self.folder, ignore_errors=True)
