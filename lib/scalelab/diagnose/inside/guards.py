"""Keeps spoilt weights from getting past the overlay: through native code, a shell, an upload or a tracker."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

from scalelab.diagnose.inside.overlay import Overlay
from scalelab.diagnose.inside.patching import Around, after_import, wrap

# Functions that open a path themselves, as (module, function, the path's position, the path's keyword).
NATIVE_WRITERS = [
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f"),
    ("torch.jit._script", "RecursiveScriptModule._save_for_lite_interpreter", 1, "f"),
    ("torch.export.pt2_archive._package", "PT2ArchiveWriter.__init__", 1, "archive_path_or_buffer"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
]
NATIVE_READERS = [
    ("torch", "load", 0, "f"),
    ("torch.jit", "load", 0, "f"),
    ("safetensors", "safe_open", 0, "filename"),
]
FILE_COMMAND = re.compile(
    r"""(?:^|[;&|(`\n]|\b(?:sudo|xargs|then|do|nohup)\s|\s-(?:exec|l?c)\s)[\s'"]*(?:\S*/)?"""
    r"(?:rm|rmdir|unlink|mv|cp|ln|dd|tee|truncate|zip|gzip|bzip2|xz|zstd|tar\s+(?:-?[a-z]*c[a-z]*|--create)"
    r"|rsync|scp|rclone|gsutil|azcopy|aws\s+s3|gcloud\s+storage|git\s+(?:push|commit)"
    r"|sbatch|scancel|scontrol\s+requeue|qsub|(?:(?:ba|z)?sh\s+)?[\w./-]+\.sh)(?![\w.-])"
    r"|\s-delete\b"
)
REDIRECTION = re.compile(r">(?!>|\s*(?:&|/dev/))")
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
SKIPPED = "scalelab skipped a command that changes files: "


def _guard(module: str, function: str, around: Around) -> None:
    def patch(imported: Any) -> None:
        *owners, name = function.split(".")
        if hasattr(owner := reduce(lambda at, part: getattr(at, part, None), owners, imported), name):
            wrap(owner, name, around)

    after_import(module, patch)


def _redirect(move: Callable[[Any], Any], position: int, keyword: str, original: Any, *args: Any, **kw: Any) -> Any:
    if len(args) > position:
        args = (*args[:position], move(args[position]), *args[position + 1 :])
    elif keyword in kw:
        kw[keyword] = move(kw[keyword])
    return original(*args, **kw)


def _harmless(note: Path, command: Any) -> Any:
    """The command, or one that does nothing if it would move, delete or upload files."""
    in_parts = not isinstance(command, str | bytes | os.PathLike)
    text = " ".join(map(os.fsdecode, command)) if in_parts else os.fsdecode(command)
    in_shell = not in_parts or re.match(r"(?:\S*/)?(?:ba|z)?sh\s", text)
    if not (FILE_COMMAND.search(text) or (in_shell and REDIRECTION.search(text))):
        return command
    print(SKIPPED + text, file=sys.stderr)
    note.touch()
    return ["true"] if in_parts else "true"


def _refuse(what: str) -> None:
    raise PermissionError(f"scalelab refused {what}: a diagnosis spoils the weights. Switch uploads off for it.")


def _s3(original: Any, client: Any, operation: str, *args: Any, **kwargs: Any) -> Any:
    if re.match("(Put|Delete|Copy)Object|CreateMultipartUpload", operation):
        _refuse(f"{operation} on S3")
    return original(client, operation, *args, **kwargs)


def _remote_file(original: Any, system: Any, path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
    if set(mode) & set("wax+") and not getattr(system, "local_file", "file" in system.protocol):
        _refuse(f"to write {path}")
    return original(system, path, mode, *args, **kwargs)


def install(overlay: Overlay, folder: Path) -> None:
    harmless = partial(_harmless, folder / "skips-commands.note")

    def hdf5(original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        name = overlay.for_reading(name) if mode == "r" else overlay.for_writing(name, keep=mode != "w")
        return original(file, name, mode, *args, **kwargs)

    for move, functions in ((overlay.for_writing, NATIVE_WRITERS), (overlay.for_reading, NATIVE_READERS)):
        for module, function, position, keyword in functions:
            _guard(module, function, partial(_redirect, move, position, keyword))
    _guard("h5py", "File.__init__", hdf5)
    wrap(os, "system", partial(_redirect, harmless, 0, "command"))
    wrap(subprocess.Popen, "__init__", partial(_redirect, harmless, 1, "args"))

    _guard("botocore.client", "BaseClient._make_api_call", _s3)
    _guard("aiobotocore.client", "AioBaseClient._make_api_call", _s3)
    _guard("fsspec.spec", "AbstractFileSystem.open", _remote_file)
    _guard("huggingface_hub.hf_api", "HfApi.create_commit", lambda *_, **__: _refuse("a push to the Hugging Face Hub"))

    os.environ.update(TRACKERS_OFF, MLFLOW_TRACKING_URI=(store := f"sqlite:///{overlay.temporary}/mlflow.db"))
    # An argument in the script would otherwise win over the environment.
    _guard("wandb", "init", lambda original, *args, **kwargs: original(*args, **kwargs | {"mode": "disabled"}))
    _guard("mlflow", "set_tracking_uri", lambda original, *_, **__: original(store))
    _guard("mlflow.tracking.client", "MlflowClient.__init__", partial(_redirect, lambda _: store, 1, "tracking_uri"))
