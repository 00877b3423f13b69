"""The wheel, used from outside the checkout, in an environment whose torchvision does not load."""

import email
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from scalelab.results import paths
from scalelab.results.format import load_result

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=paths.ROOT, check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    (folder / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    return folder


@pytest.fixture
def python(site, tmp_path):
    def run(*args, status=0):
        environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        ended = subprocess.run(
            [sys.executable, *map(str, args)], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert ended.returncode == status, ended.stderr
        return ended.stdout + ended.stderr

    return run


def test_it_asks_for_nothing_that_replaces_torch_or_brings_jupyterlab(site):
    metadata = email.message_from_bytes(next(site.glob("*.dist-info/METADATA")).read_bytes())
    plain = {each.name: each for each in map(Requirement, metadata.get_all("Requires-Dist")) if not each.marker}
    assert not plain.keys() & {"torchvision", "jupyterlab"}
    assert all(version in plain["torch"].specifier for version in ("2.11.0+cu130", "2.11.0a0+vendor", "2.14.1", "3.0"))
    assert metadata["License-Expression"] == "MIT" and list(site.glob("*.dist-info/licenses/data/*/LICENSE"))


def test_its_files_come_from_the_wheel_and_downloads_stay_out_of_it(python, site, tmp_path):
    code = "from scalelab.results.paths import *\n"
    code += "print(NOTEBOOKS, FASHION_MNIST, REFERENCE, located('examples/train.py'), DOWNLOADS, sep='\\n')"
    *shipped, downloads = map(Path, python("-c", code).splitlines())
    assert all(path.is_relative_to(site) and path.exists() for path in shipped)
    assert downloads == tmp_path / "cache" / "scalelab"


def test_help_imports_nothing_heavy(python):
    imported = {
        line.rpartition("|")[2].strip() for line in python("-X", "importtime", "-m", "scalelab", "--help").splitlines()
    }
    assert "click" in imported and not imported & {
        "torch",
        "numpy",
        "pandas",
        "pydantic",
        "matplotlib",
        "seaborn",
        "papermill",
    }


def test_notebooks_are_copied_and_edits_kept(python, tmp_path):
    python("-m", "scalelab", "notebooks", "my notebooks")
    copies = {file.name: file.read_bytes() for file in (tmp_path / "my notebooks").iterdir()}
    assert copies == {file.name: file.read_bytes() for file in paths.NOTEBOOKS.glob("*.ipynb")}
    (edited := tmp_path / "my notebooks" / "forecast.ipynb").write_text("mine")
    said = python("-m", "scalelab", "notebooks", "my notebooks")
    assert edited.read_text() == "mine" and "forecast.ipynb differs" in said and "jupyter lab 'my notebooks'" in said


def test_the_reference_renders_beside_the_users_own_report(python, tmp_path):
    python("-m", "scalelab", "report", "raft-split", "--from", "reference")
    assert [folder.name for folder in (tmp_path / "results").iterdir()] == ["gpu"]
    assert "<img" in (tmp_path / "results" / "gpu" / "raft-split.html").read_text("utf-8")


def test_without_torchvision_only_what_needs_it_is_left_out(python, tmp_path):
    assert "raft-split needs torchvision" in python("-m", "scalelab", "measure", "raft-split", status=2)
    assert "needs torchvision" in python("-m", "scalelab", "measure", "batch-lr", "-p", "model", "resnet18", status=2)
    assert "cnn" in python(
        "-c", "import scalelab; print(scalelab.open_study('interconnect').result.parameters['model'])"
    )
    code = "from scalelab import cli, study_commands; study_commands.STUDIES = ('raft-split',); cli.main()"
    assert "Left out: raft-split" in python("-c", code, "measure")
    python("-m", "scalelab", "measure", "gpu-sharing", "--profile", "smoke", "-p", "device", "cpu")
    pair = load_result(tmp_path / "results" / "measured" / "gpu-sharing.json").experiments["pair"].points[0]
    assert pair.status == "skipped" and "torchvision" in pair.note
