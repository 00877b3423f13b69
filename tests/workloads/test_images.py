import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10, cifar

from scalelab import open_study, workload
from scalelab.errors import BadInput
from scalelab.results import paths
from scalelab.workloads.images import list_folder, load_images
from scalelab.workloads.models import MODELS

CIFAR_FOLDERS = paths.ROOT.parent / "shared" / "data" / "cifar10-6k.tar.gz"


@pytest.fixture(autouse=True)
def uncached():
    load_images.cache_clear()


def described(images):
    return images.train.tensors[0].shape[1:], int(images.train.tensors[1].max()) + 1


def write(folder: Path, classes=("cat", "dog"), count=6):
    for shade, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.new(["RGB", "L", "RGBA"][number % 3], (40 + number, 30), ["black", "white"][shade]).save(
                folder / name / f"{number}.PNG"
            )


def test_the_shipped_sample():
    images = load_images("fashion-mnist")
    assert (len(images.train), len(images.test), *described(images)) == (10_000, 2_000, (1, 28, 28), 10)
    assert images.train.tensors[1][:5].tolist() == [9, 0, 0, 3, 0]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_classifies_grey_and_colour_images(name):
    assert workload(name, "fashion-mnist").model()(torch.rand(2, 1, 28, 28)).shape == (2, 10)
    assert MODELS[name]((3, 32, 32), 7)(torch.rand(2, 3, 32, 32)).shape == (2, 7)


def test_a_flat_folder_holds_out_a_sixth_and_ignores_litter(tmp_path):
    write(tmp_path)
    (tmp_path / "cat" / "._0.png").write_text("left by a file manager")
    (tmp_path / "cat" / "notes.txt").write_text("not an image")
    (tmp_path / "empty").mkdir()
    images = load_images(str(tmp_path))
    assert (len(images.train), len(images.test), *described(images)) == (10, 2, (3, 32, 32), 2)
    pixels, labels = images.train.tensors
    assert torch.equal(pixels.mean((1, 2, 3)), 2.0 * labels - 1)


def test_a_test_folder_is_used_with_the_training_labels(tmp_path):
    write(tmp_path / "train")
    write(tmp_path / "val", ["dog"], 3)
    train, test = list_folder(str(tmp_path))
    assert (len(train), [label for _, label in test]) == (12, [1, 1, 1])


def test_bad_folders_name_their_cause(tmp_path):
    with pytest.raises(BadInput, match="nor a folder"):
        list_folder(str(tmp_path / "absent"))
    with pytest.raises(BadInput, match="at least two class folders"):
        list_folder(str(tmp_path))
    write(tmp_path)
    (tmp_path / "dog" / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(BadInput, match=r"cut\.jpg cannot be read"):
        load_images(str(tmp_path))


@pytest.mark.skipif(not CIFAR_FOLDERS.exists(), reason="the CIFAR-10 folders are not beside this checkout")
def test_real_class_folders(tmp_path):
    with tarfile.open(CIFAR_FOLDERS) as archive:
        archive.extractall(tmp_path, filter="data")
    images = load_images(str(tmp_path))
    assert (len(images.train), len(images.test), *described(images)) == (5000, 1000, (3, 32, 32), 10)


def test_cifar10_is_read_through_torchvision(tmp_path, monkeypatch):
    (folder := tmp_path / CIFAR10.base_folder).mkdir()
    red = np.repeat(np.array([[255, 0, 0]] * 10, np.uint8), 1024, axis=1)
    for name, _ in CIFAR10.train_list + CIFAR10.test_list:
        (folder / name).write_bytes(pickle.dumps({"data": red, "labels": list(range(10))}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setattr(paths, "DOWNLOADS", tmp_path)
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    images = load_images("cifar10")
    assert (len(images.train), described(images)[1]) == (50, 10)
    assert images.test.tensors[0].mean((0, 2, 3)).tolist() == [1, -1, -1]


def test_cifar10_without_a_network_says_what_to_do(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(paths, "DOWNLOADS", tmp_path)
    monkeypatch.setattr(cifar, "download_and_extract_archive", offline)
    with pytest.raises(BadInput, match=r"no route.*fashion-mnist"):
        load_images("cifar10")


def test_a_region_shows_the_object_of_its_label():
    regions, (images, labels) = (
        open_study("batch-lr")._namespace["Regions"](load_images("fashion-mnist").train),
        load_images("fashion-mnist").train.tensors,
    )
    means = torch.stack([images[labels == label].mean(0).flatten() for label in range(10)])
    crops, targets = torch.utils.data.default_collate([regions[index] for index in range(200)])
    nearest = torch.cdist(torch.nn.functional.interpolate(crops[:, :1], 28).flatten(1), means).argmin(1)
    assert (nearest == targets).float().mean() > 0.4
