"""Namespaces, the MPS daemon's keeper, and the steps that cross a link."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from scalelab import workload
from scalelab.results.nccl import telling_lines, transports
from scalelab.timing import mps, network, remote
from scalelab.timing.experiment import measure
from scalelab.timing.pool import Unavailable
from scalelab.timing.runner import Runner
from scalelab.timing.setting import Setting
from scalelab.timing.timeline import overlap, read_kernels, window
from tests.helpers import CPU
from tests.timing.test_pool import gone


def linked(pool):
    try:
        return pool.at(network.linked_namespaces)
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.mark.slow
def test_no_sync_and_float16_send_less_over_a_real_limited_link(pool):
    def sent_per_step():
        setting = remote._settings[0]
        runner = Runner(setting, remote._rank(), remote._group(setting))
        runner.run(2)
        before = psutil.net_io_counters(pernic=True)[network.LINK].bytes_sent
        runner.run(4)
        limiter = subprocess.check_output([network._tool("tc"), "qdisc", "show", "dev", network.LINK], text=True)
        assert "tbf" in limiter and "rate 777Mbit" in limiter
        assert set(psutil.net_if_addrs()) >= {"lo", network.LINK}
        return (psutil.net_io_counters(pernic=True)[network.LINK].bytes_sent - before) / 4

    def gradients_sent(**options):
        ranks, given = {"processes": 2, "timeout_s": 200}, {"workers": 2, "link_mbit_s": 777, "micro_batches": 4}
        setting = Setting("x", workload("mlp"), global_batch=24, **given, **options).on(CPU)
        inside.call(remote.install, {0: setting}, 2, str(inside.folder / uuid.uuid4().hex), **ranks)
        sent = inside.call(sent_per_step, **ranks)[0]
        inside.call(remote.release, **ranks)
        return sent / (4 * 101_770)

    inside = linked(pool)
    sent = gradients_sent(), gradients_sent(no_sync=True), gradients_sent(half=True)
    assert sent == pytest.approx((4, 1, 2), rel=0.25)
    assert network.LINK not in psutil.net_if_addrs()

    namespaces = set(inside.call(os.readlink, "/proc/self/ns/net", processes=2, timeout_s=200))
    assert len(namespaces | {str(Path("/proc/self/ns/net").readlink())}) == 3
    pool.close_envs()
    assert not [child for child in psutil.Process().children(recursive=True) if child.pid not in pool.pids()]


def test_a_killed_caller_leaves_no_namespace(pool):
    linked(pool)
    pool.close_envs()
    code = "from scalelab.timing.network import *\nwith linked_namespaces():\n print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        holders = [child.pid for child in psutil.Process(caller.pid).children()]
        caller.kill()
    assert len(holders) == 2 and all(map(gone, holders))


def test_without_iproute2_the_link_is_emulated_and_labelled(monkeypatch, untimed):
    monkeypatch.setattr(network.shutil, "which", lambda *_, **__: None)
    [point] = measure([Setting("slow", workload("mlp"), workers=2, link_mbit_s=100)], CPU, "", 2, 1, 1).points
    assert point.tags["link_mbit_s"] == 100 and ("iproute2" in point.tags["emulated"] or sys.platform != "linux")


@pytest.mark.parametrize("starts", [True, False])
def test_the_mps_daemon_is_private_and_always_told_to_quit(tmp_path, monkeypatch, starts):
    (control := tmp_path / "control").write_text(
        f'#!/bin/sh\necho "$CUDA_MPS_PIPE_DIRECTORY $* $(cat)" >> "{tmp_path}/calls"\necho '
        f"no driver\nexit {int(not starts)}\n"
    )
    control.chmod(0o755)
    monkeypatch.setattr(mps, "_control", lambda: str(control))
    monkeypatch.setattr(mps, "_first_gpu", dict)
    with pytest.raises(KeyboardInterrupt if starts else Unavailable), mps.private_mps():
        raise KeyboardInterrupt
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert [call[1] for call in calls] == ["-d", *["quit"] * 2 * starts]
    assert len({call[0] for call in calls}) == 1 and not Path(calls[0][0]).exists()


def test_only_via_lines_show_the_transport():
    log = (
        "box:1:1 [0] NCCL INFO NCCL version 2.28.9+cuda13.0\n"
        "box:1:2 [0] NCCL INFO Using network Socket\n"
        "box:1:2 [0] NCCL INFO Channel 00/02 : 0 1\n"
        "box:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n"
    )
    assert telling_lines(log) == ["NCCL version 2.28.9+cuda13.0", "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM"]
    assert transports(telling_lines(log)) == ["P2P"]
    late_socket = log * 9 + "box:1:2 [0] NCCL INFO Channel 00/0 : 7[7] -> 8[0] [send] via NET/Socket/0\n"
    assert transports(telling_lines(late_socket)) == ["NET/Socket", "P2P"]
    assert transports(["Ring 00 : 0 -> 1 [send] via NET/Socket/0"]) == ["NET/Socket"]


def test_overlap_counts_kernels_that_run_at_once(tmp_path):
    kernels = [(7, 0, 10), (9, 5, 10), (7, 30, 10)]
    events = [{"cat": "kernel", "ts": 1000 + ts, "dur": dur, "args": {"stream": stream}} for stream, ts, dur in kernels]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": [{"ph": "M"}, *reversed(events)]}))
    found = read_kernels(tmp_path / "trace.json")
    assert overlap(found) == pytest.approx({"busy_pct": 62.5, "kernels_at_once": 1.2})
    assert window(found, 20) == [(0, -5, 10), (1, 0, 10)]
