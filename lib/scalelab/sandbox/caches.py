"""Compilers write their caches natively, past the layer. So a command's launches share a private copy of each."""

import getpass
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

MOST_ENTRIES = 100_000  # a variable may name a whole scratch disk
INDUCTOR, TRITON, EXTENSIONS = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"
STARTED_EMPTY = ("CUDA_CACHE_PATH", "PYTORCH_KERNEL_CACHE_PATH", "MIOPEN_CUSTOM_CACHE_DIR", "MIOPEN_USER_DB_PATH")
USUAL_EXTENSIONS = "torch_extensions"  # it has another layout than the variable's folder


def inductor_name() -> str:
    """Of its folder under TMPDIR, where it keeps compiled headers whatever its variable says."""
    with suppress(KeyError, OSError):
        return "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return f"torchinductor_uid_{os.getuid()}"


def make_copies(folder: Path, environment: Mapping[str, str]) -> None:
    home = Path(environment.get("HOME") or Path.home())
    temporary = Path(environment.get("TMPDIR") or tempfile.gettempdir())
    caches = {
        INDUCTOR: temporary / inductor_name(),
        ".triton": Path(environment.get("TRITON_HOME") or home, ".triton"),
        USUAL_EXTENSIONS: Path(environment.get("XDG_CACHE_HOME") or home / ".cache", USUAL_EXTENSIONS),
    }
    caches |= {name: Path(environment[name]) for name in (INDUCTOR, TRITON, EXTENSIONS) if environment.get(name)}
    for name in (*caches, *STARTED_EMPTY):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, cache in caches.items():
        # Only ninja changes a file in place, so for the others a link will do.
        copy = shutil.copy2 if name in (EXTENSIONS, USUAL_EXTENSIONS) else os.symlink
        with suppress(OSError):
            if not folder.is_relative_to(cache) and not any(islice(cache.rglob("*"), MOST_ENTRIES, None)):
                shutil.copytree(cache.absolute(), folder / name, True, copy_function=copy, dirs_exist_ok=True)


def variables(folder: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What leads a Python to the copies. torch sets some of these itself, for the processes that compile."""
    names = [INDUCTOR, *STARTED_EMPTY, *(name for name in (TRITON, EXTENSIONS) if name in environment)]
    elsewhere = [name for name in names if not environment.get(name, "").startswith(folder)]
    return {name: f"{folder}/{name}" for name in elsewhere} | {"TRITON_HOME": folder}
