import subprocess
import sys

import psutil
import pytest
import torch

from scalelab.results import paths
from scalelab.timing.pool import worker_pool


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
    """The report of the stored GPU runs."""
    out = tmp_path_factory.mktemp("rendered")
    subprocess.run([sys.executable, "-m", "scalelab", "report", "--from", paths.REFERENCE, "--out", out], check=True)
    return out


@pytest.fixture(scope="module", autouse=True)
def no_process_is_left():
    yield
    assert [child.cmdline() for child in psutil.Process().children(recursive=True)] == []
