"""The script's processes on one machine. Arguments and results are records, so a node can be called from afar."""

import os
import re
import socket
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from scalelab.harness.messages import SHOW_STACK, Address, Assignment, Request
from scalelab.harness.program import Program
from scalelab.results.nccl import telling_lines
from scalelab.sandbox import hosts, network
from scalelab.sandbox.guard import Permissions
from scalelab.sandbox.inside.settings import BOOT
from scalelab.sandbox.sandbox import Command, Obstacles, Sandbox, Variables
from scalelab.timing import processes, telemetry
from scalelab.timing.machine import cgroup_quota, gpu_count, usable_cores

SLOW_DISK_BYTES_S = 1e7
GLANCE_S = 0.2  # at other programs
PLUGIN = "scalelab.harness.inside.install"


class NodeInfo(NamedTuple):
    machine: int
    cores: int
    quota: float | None
    gpus: int
    peers: network.Peers
    group: str  # torchrun's


class Running(Command):
    """A launch's part on one machine. Each method gives a list, so that the nodes' lists can be joined."""

    def statuses(self) -> list[int | None]:
        return [process.poll() for process in self.processes]

    def outputs(self) -> list[str]:
        return list(map(processes.tail, self.logs))

    def rank_outputs(self) -> list[str]:
        """The errors of the ranks that the command's own launcher has started."""
        return list(map(processes.tail, sorted(self.folder.glob("rank-*.log"))))

    def nccl_lines(self) -> list[str]:
        return telling_lines("\n".join(log.read_text(errors="replace") for log in self.folder.glob("nccl.*")))

    def all_obstacles(self, failed: bool) -> list[Obstacles]:
        return [self.obstacles(failed)]

    def python_pids(self) -> list[int]:
        return [python.pid for python in self.pythons()]

    def escaped_pids(self) -> list[int]:
        """The Pythons that run torch without scalelab."""
        escaped = []
        for python in self.pythons():
            with suppress(psutil.Error, OSError):
                environment = python.environ()
                lost = "PATH" in environment and str(BOOT) not in environment.get("PYTHONPATH", "")
                apart = lost or re.fullmatch("-[a-zB]*[IES][a-zA-Z]*", "".join(python.cmdline()[1:2]))
                if apart and any("libtorch_python" in each.path for each in python.memory_maps()):
                    escaped.append(python.pid)
        return escaped

    def work_s(self, with_files: bool) -> list[float]:
        """Counters of CPU time, and if asked of the time that a slow disk would take over the files."""
        seconds = []
        for process in telemetry.with_descendants([each.pid for each in self.processes if each.poll() is None]):
            with suppress(psutil.Error, AttributeError):  # it has ended; or macOS, which counts no bytes
                seconds += process.cpu_times()[:4]
                seconds.append(with_files * sum(process.io_counters()[2:]) / SLOW_DISK_BYTES_S)
        return seconds


class Node:
    def __init__(self, program: Program, permissions: Permissions, name: str, index: int) -> None:
        self.program = program
        self.sandbox = Sandbox(name, index, program.environment, permissions)
        self.commands: dict[int, Running] = {}  # by launch
        identity = socket.gethostname()
        with suppress(OSError):  # containers and namespaces of one machine share this
            identity = Path("/proc/sys/kernel/random/boot_id").read_text()
        listed = program.variables.get("CUDA_VISIBLE_DEVICES")
        gpus = gpu_count() if listed is None else min(gpu_count(), len(re.findall(r"(?<![-\w])\w[^,]*", listed)))
        group = os.environ.get("GROUP_RANK", "0")
        self.info = NodeInfo(
            zlib.crc32(identity.encode()), usable_cores(), cgroup_quota(), gpus, network.as_peer(), group
        )

    def start(self, request: Request, address: Address, copies: list[Variables], peers: network.Peers) -> None:
        """Without `peers`, the job has only this machine."""
        command = Running(self.sandbox, str(address.launch), peers, hosts.Host(address.host, address.port))
        self.commands[address.launch] = command
        variables = request.variables | processes.NCCL_LOG | {"NCCL_DEBUG_FILE": f"{command.folder}/nccl.%p"}
        request = request._replace(variables=variables)
        assignment = Assignment(request, address, self.sandbox.index, self.info.gpus, not peers, os.getpid())
        unset = processes.ON_LOOPBACK.keys() - self.program.environment.keys()
        loopback = {name: processes.LOOPBACK for name in unset if not peers}
        command.start(
            self.program.plus(request.arguments).words, [loopback | own for own in copies], PLUGIN, assignment
        )

    def ask(self, launch: int, method: str, *args: bool) -> Iterable[Any]:
        """A launch of a smaller count has no command on the last nodes."""
        return getattr(self.commands[launch], method)(*args) if launch in self.commands else []

    def show_stacks(self, launch: int) -> None:
        for python in self.ask(launch, Running.pythons.__name__) if SHOW_STACK else []:
            with suppress(psutil.Error):  # a loader's worker ends with each epoch
                python.send_signal(SHOW_STACK)
                time.sleep(0.05)  # they share a log

    def stop(self, launch: int) -> None:
        if launch in self.commands:
            self.commands.pop(launch).stop()

    def cpu_s(self) -> tuple[dict[int, float], float]:
        """Counters of each allowed core's busy time, and of our own processes' time."""
        pids = [process.pid for command in self.commands.values() for process in command.processes]
        return telemetry.busy_cpu_s(), telemetry.own_cpu_s(pids)

    def busiest(self) -> list[tuple[float, str, int]]:
        """The cores, name and id of each process that is busy now, and is not this one or a child of it."""
        this = psutil.Process()
        own = {this, *this.children(recursive=True)}

        def used_s() -> dict[tuple[str, int], float]:
            others = (each.info for each in psutil.process_iter(["name", "pid", "cpu_times"]) if each not in own)
            return {(each["name"], each["pid"]): sum(each["cpu_times"][:2]) for each in others if each["cpu_times"]}

        before = used_s()
        time.sleep(GLANCE_S)
        cores = {process: (now - before.get(process, 0)) / GLANCE_S for process, now in used_s().items()}
        return [(used, *process) for process, used in cores.items() if used > 0.15]

    def others_gpu_pct(self, gpus: list[str]) -> float | None:
        with telemetry.watch_gpus(gpus) as watch:
            return watch.others_pct()

    def close(self) -> None:
        try:
            for launch in list(self.commands):
                self.stop(launch)
        finally:
            self.sandbox.close()
