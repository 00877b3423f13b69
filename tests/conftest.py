import os
import random

import psutil
import pytest
import torch

from scalelab.results import paths
from scalelab.results.format import Experiment, Sample
from scalelab.timing.pool import worker_pool
from tests.helpers import command


def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("gpu")) and torch.cuda.device_count() < (needed := mark.kwargs.get("n", 1)):
            item.add_marker(pytest.mark.skip(reason=f"needs {needed} CUDA GPU(s)"))


@pytest.fixture(scope="module")
def pool():
    """Workers for a whole module, since each takes seconds to start."""
    with worker_pool() as shared:
        yield shared


@pytest.fixture(scope="session")
def rendered(tmp_path_factory):
    """The report of the stored GPU runs, made where torch cannot be imported."""
    out, blocked = tmp_path_factory.mktemp("rendered"), tmp_path_factory.mktemp("blocked")
    (blocked / "torch.py").write_text("raise SystemError('Rendering must not import torch.')")
    command("report", "--from", paths.REFERENCE, "--out", out, env=os.environ | {"PYTHONPATH": str(blocked)})
    return out


@pytest.fixture
def untimed(monkeypatch):
    """Settings get made-up samples in place of workers: a step takes 1 ms a sample. Gives the titles that were run."""
    titles = []

    def run_rounds(settings, title, rounds, *_):
        titles.append(title.partition(": ")[2])
        points = [setting.as_point() for setting in settings]
        for point in (point for point in points if point.status == "ok"):
            seconds = point.global_batch / point.workers / 1000
            point.samples = [
                Sample(round=n, steps=1, elapsed_s=seconds * random.uniform(1, 1.01)) for n in range(rounds)
            ]
        return Experiment(points=points)

    monkeypatch.setattr("scalelab.timing.experiment.run_rounds", run_rounds)
    return titles


@pytest.fixture(scope="module", autouse=True)
def no_process_is_left():
    yield
    assert [child.cmdline() for child in psutil.Process().children(recursive=True)] == []
