"""The cores, memory and GPUs that a job may really use."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from scalelab.harness.inside import takeover
from scalelab.results.format import Gpu
from scalelab.timing.machine import (
    cgroup_quota,
    describe_machine,
    gpu_count,
    usable_memory_bytes,
    worker_counts,
    worker_kind,
)


@pytest.fixture
def cgroups(tmp_path, membership, files, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("scalelab.timing.machine.CGROUPS", tmp_path)
    monkeypatch.setattr("scalelab.timing.machine.MEMBERSHIP", tmp_path / "membership")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_cgroup_quotas(cgroups, cores):
    assert cgroup_quota() == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_affinity_limits_the_cores():
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(before)})
        assert describe_machine("cpu").cores == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(
    ("cores", "gpus", "counts", "kind"),
    [
        (1, 0, [1, 2], "shared-cores"),
        (6, 0, [1, 2, 4], "cores"),
        (16, 1, [1, 2, 4, 8], "shared-gpu"),
        (16, 3, [1, 2], "gpus"),
    ],
)
def test_the_best_hardware_is_chosen(cores, gpus, counts, kind):
    cards = [Gpu(name="card", memory_bytes=1, multiprocessors=1)] * gpus
    machine = describe_machine("cpu").model_copy(update={"cores": cores, "gpus": cards})
    assert (worker_counts(machine, 8), worker_kind(machine, counts[-1])) == (counts, kind)


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/job/step", {"job/memory.max": "4096\n", "job/step/memory.max": "max\n"}, 4096),
        ("0::/", {"memory.max": "8192\n"}, 8192),
        ("4:memory:/docker/a1", {"memory/memory.limit_in_bytes": "2048\n"}, 2048),
        ("4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": "1024\n"}, 1024),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
        ("0::/", {}, None),
    ],
)
def test_a_cgroup_limits_the_memory(cgroups, limit):
    assert usable_memory_bytes() == (limit or psutil.virtual_memory().total)


def test_gpus_are_counted_as_the_runtime_sees_them(monkeypatch):
    started = []  # under MIG, NVML counts four cards, and a process gets one instance
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: started.append(True))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1 if started else 4)
    assert gpu_count() == 1


CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("variables", "seen", "expected"),
    [
        ({}, 4, {CUDA: "0,1"}),
        ({}, 2, {}),
        ({CUDA: "5, 3,4"}, 3, {CUDA: "5,3"}),
        ({CUDA: "GPU-b2,GPU-a1,GPU-c3"}, 3, {CUDA: "GPU-b2,GPU-a1"}),
        ({CUDA: ""}, 0, {}),
        ({CUDA: "0,9,1"}, 1, {CUDA: "0,9"}),  # CUDA stops at a card that is not there, before and after
        ({CUDA: "4,5,6"}, 0, {CUDA: "4,5"}),  # a shell script has set it
        ({HIP: "7,6,5"}, 3, {HIP: "7,6", CUDA: "0,1"}),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6"}, 3, {CUDA: "0,1"}),
        ({HIP: "3,2,1", CUDA: "3,2,1"}, 3, {HIP: "3,2", CUDA: "3,2"}),
    ],
)
def test_a_launch_sees_the_first_of_the_visible_gpus(monkeypatch, variables, seen, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert takeover.only_first_gpus(2, seen) == expected


@pytest.mark.gpu(n=2)
@pytest.mark.parametrize(("listed", "count"), [("", 0), ("1", 1), ("1,0", 2), ("0,99,1", 1), ("{1},{0}", 2)])
def test_real_gpus_are_counted_under_each_kind_of_list(listed, count):
    listed = listed.format(*(f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(2)))
    code = "from scalelab.timing.machine import gpu_count; print(gpu_count())"
    assert int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | {CUDA: listed})) == count
