import getpass
import json
import os
import socket
from pathlib import Path

import pytest

from scalelab.errors import BadInput
from scalelab.results import paths
from scalelab.results.format import load_result, save_result
from scalelab.results.privacy import scrub

STORED = paths.REFERENCE / "raft-split.json"


def test_a_result_survives_saving_and_a_windows_editor(tmp_path):
    save_result(load_result(STORED), tmp_path / "copy.json")
    (tmp_path / "edited.json").write_text(
        json.dumps(json.loads(STORED.read_bytes()), indent=2), "utf-8-sig", newline="\r\n"
    )
    assert load_result(tmp_path / "copy.json") == load_result(tmp_path / "edited.json") == load_result(STORED)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "result.json").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_result(load_result(STORED), tmp_path / "result.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "is not JSON"),
        (lambda text: "[1]", "not a scalelab result"),
        (lambda text: text.replace('"format":1', '"format":99'), "Upgrade scalelab"),
        (lambda text: text.replace('"elapsed_s":', '"elapsed_s":-', 1), r"damaged at experiments\.stages.*elapsed_s"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    (tmp_path / "result.json").write_text(damage(STORED.read_text("utf-8")), "utf-8")
    with pytest.raises(BadInput, match=message):
        load_result(tmp_path / "result.json")


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ('File "/home/user one/src/train.py", line 3', 'File "…/train.py", line 3'),
        ("/scratch/project/images", "…/images"),
        (r"C:\Users\user1\data\clips", "…/clips"),
        ("user1@node-7.cluster.example failed on node-7", "<user>@<host> failed on <host>"),
        ("/data/user1_images", "…/<user>_images"),
        ("token hunter2hunter2 refused", "token <secret> refused"),
        ("https://name:word@proxy.example/a", "https://proxy.example/…"),
        ("samples/s and NET/Socket/0", "samples/s and NET/Socket/0"),
    ],
)
def test_scrubbing(monkeypatch, text, kept):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/user one"))
    monkeypatch.setattr(getpass, "getuser", lambda: "user1")
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7.cluster.example")
    monkeypatch.setenv("TRACKER_API_KEY", "hunter2hunter2")
    assert scrub(text) == kept


def test_format_1_opens_whole(tmp_path):
    """This text is frozen. A later format must still read it."""
    text = """{"format": 1, "scalelab": "0.1.0", "study": "own-model", "profile": "custom", "parameters": {"batch": 8},
    "measured_at": "2026-12-25 00:00 UTC", "machine": {"system": "Linux x86_64", "cpu": "a CPU", "cores": 2,
    "memory_bytes": 1024, "gpus": [{"name": "a GPU", "memory_bytes": 512, "multiprocessors": 4}], "python": "3.11.7",
    "torch": "2.11.0"}, "experiments": {"strategies": {"other_cpu_cores": 0.5, "other_gpu_pct": 2, "facts": {"mig": 0},
    "points": [{"name": "ddp", "workload": "mlp", "strategy": "ddp", "workers": 2, "worker_kind": "gpus",
    "global_batch": 16, "threads": 2, "loader_workers": 1, "tags": {"lr": 0.1}, "status": "timeout", "note": "Stopped.",
    "facts": {"peak_bytes": 64},
    "log": ["via SHM"], "kernels": [[0, 1.5, 2.5]], "samples": [{"round": 0, "steps": 4,
    "elapsed_s": 0.5, "phases_s": {"load": 0.1}, "cpu_cores": 1.5, "gpu_utilization_pct": 50, "trace": [[0.4, 50]],
    "reached": true, "accuracy": 0.8, "noise_scale": 100}]}]}}}"""
    (tmp_path / "old.json").write_text(text)
    migrated = json.loads(text)
    migrated["experiments"]["strategies"]["points"][0]["facts"]["split"] = 1
    assert load_result(tmp_path / "old.json").model_dump(mode="json", exclude_unset=True) == migrated
