"""Sends the files of well-known native code to the layer, and switches off trackers, which need a server."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from scalelab.sandbox import caches
from scalelab.sandbox.inside.layer import Layer
from scalelab.sandbox.inside.patching import after_import, wrap_on_import

# Functions that open a path themselves, as (module, function, the path's position, the path's keyword).
NATIVE_WRITERS = [
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("torch", "_C.ScriptModule.save", 1, "filename"),
    ("torch", "_C.ScriptModule._save_for_mobile", 1, "filename"),
    ("torch", "_C.ScriptFunction.save", 1, "filename"),
    ("torch", "_C.PyTorchFileWriter.__init__", 1, "file_name"),
    ("torch.profiler.profiler", "_KinetoProfile.export_chrome_trace", 1, "path"),
    ("torchvision.io.image", "write_file", 0, "filename"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("cv2", "imwrite", 0, "filename"),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where"),
]
DATABASES = [("sqlite3.dbapi2", "connect", 0, "database")]
NATIVE_READERS = [
    ("torch", "load", 0, "f"),
    ("torch.jit", "load", 0, "f"),
    ("torch", "_C.PyTorchFileReader.__init__", 1, "file_name"),
    ("torchvision.io.image", "read_file", 0, "path"),
    ("safetensors", "safe_open", 0, "filename"),
    ("tokenizers", "Tokenizer.from_file", 0, "path"),
    ("cv2", "imread", 0, "filename"),
    ("pyarrow", "memory_map", 0, "path"),
    ("pyarrow.parquet.core", "ParquetFile.__init__", 1, "source"),
    ("pyarrow.parquet.core", "read_table", 0, "source"),
]
NO_FILE = re.compile(r":memory:|file:|\w+://")
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}


def redirect(move: Callable[[Any], Any], position: int, keyword: str, original: Any, *args: Any, **kw: Any) -> Any:
    if len(args) > position:
        args = (*args[:position], move(args[position]), *args[position + 1 :])
    elif keyword in kw:
        kw[keyword] = move(kw[keyword])
    return original(*args, **kw)


def install(layer: Layer, folder: str, compiled: str) -> None:
    def local(move: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda path: path if isinstance(path, str) and NO_FILE.match(path) else move(path)

    def hdf5(original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        name = layer.for_reading(name) if mode == "r" else layer.for_writing(name, keep=mode != "w")
        return original(file, name, mode, *args, **kwargs)

    def arrow(module: Any) -> None:
        """pandas opens a Parquet file with this class, whose methods cannot be replaced."""

        class OSFile(module.OSFile):  # type: ignore[misc]
            def __new__(cls, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
                path = layer.for_reading(path) if mode in ("r", "rb") else layer.for_writing(path, keep="a" in mode)
                return super().__new__(cls, path, mode, *args, **kwargs)

        module.OSFile = OSFile

    def lmdb(original: Any, *args: Any, **kwargs: Any) -> Any:
        """Even a reader would write to the lock file."""
        return original(*args, **kwargs | ({"lock": False} if kwargs.get("readonly") else {}))

    def database(path: Any) -> Any:
        """One that is too large to copy is a data set, and is opened where it is."""
        try:
            return layer.for_writing(path, keep=True)
        except PermissionError:
            return layer.for_reading(path)

    for move, functions in (
        (local(layer.for_writing), NATIVE_WRITERS),
        (local(database), DATABASES),
        (local(layer.for_reading), NATIVE_READERS),
    ):
        for module, function, position, keyword in functions:
            wrap_on_import(module, function, partial(redirect, move, position, keyword))
    wrap_on_import("h5py", "File.__init__", hdf5)
    wrap_on_import("lmdb", "open", lmdb)
    after_import("pyarrow", arrow)
    os.environ.update(caches.variables(compiled, os.environ))
    wrap_on_import(
        "torch.utils.cpp_extension", "get_default_build_root", lambda _: f"{compiled}/{caches.USUAL_EXTENSIONS}"
    )

    store = f"sqlite:///{folder}/mlflow.db"
    os.environ.update(TRACKERS_OFF, MLFLOW_TRACKING_URI=store)
    # An argument in the script would otherwise win over the environment.
    wrap_on_import("wandb", "init", lambda original, *args, **kwargs: original(*args, **kwargs | {"mode": "disabled"}))
    wrap_on_import("mlflow", "set_tracking_uri", lambda original, *_, **__: original(store))
    wrap_on_import(
        "mlflow.tracking.client", "MlflowClient.__init__", partial(redirect, lambda _: store, 1, "tracking_uri")
    )
