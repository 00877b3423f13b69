"""Lets the kernel keep a script from the user's files, with Landlock."""

import getpass
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import py_landlock as landlock
from py_landlock import AccessFs
from py_landlock.abi import get_supported_fs, get_supported_scope
from py_landlock.prctl import set_no_new_privs

ON_FILES = AccessFs.WRITE_FILE | AccessFs.TRUNCATE
NO_WRITES = AccessFs.EXECUTE | AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.IOCTL_DEV
CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def missing() -> str:
    """Why there is no Landlock, or nothing."""
    try:
        landlock.get_abi_version()
    except landlock.LandlockError as error:
        return str(error)
    return ""


def confined(allowed: list[str], start: Callable[[], None]) -> None:
    """Call `start` in a thread of its own, whose children can write only beneath `allowed`, /dev and /proc.

    From Linux 6.12 they also signal only each other, so that a script's `pkill python` spares the user's real jobs.
    """

    def restricted() -> None:
        writes = get_supported_fs(version := landlock.get_abi_version()) & ~NO_WRITES
        signals = get_supported_scope(version) & landlock.Scope.SIGNAL
        rules = landlock.create_ruleset(landlock.RulesetAttr(writes, 0, signals))
        try:
            for path in filter(os.path.exists, [*allowed, "/dev", "/proc"]):
                rights, opened = writes if Path(path).is_dir() else writes & ON_FILES, os.open(path, os.O_PATH)
                try:
                    landlock.add_rule(rules, landlock.PathBeneathAttr(rights, opened))
                finally:
                    os.close(opened)
            set_no_new_privs()
            landlock.restrict_self(rules, None)
        finally:
            os.close(rules)
        start()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(restricted).result()


@contextmanager
def caches(environment: Mapping[str, str]) -> Iterator[list[str]]:
    """Downloads and compiled kernels go where they always do: native code reads them, and they take long to make."""

    def folder(variable: str, default: Path) -> Path:
        return Path(environment.get(variable) or default).absolute()

    # Only the folders that the libraries make for themselves: HF_HOME and the like may be a whole scratch disk.
    cache = folder("XDG_CACHE_HOME", (home := folder("HOME", Path.home())) / ".cache")
    hugging_face = ("hub", "datasets", "modules", "xet", "metrics", "evaluate")
    found = [folder("HF_HOME", cache / "huggingface") / name for name in hugging_face]
    found += [folder("TORCH_HOME", cache / "torch") / "hub", cache / "torch" / "kernels", cache / "miopen"]
    found += [folder("TRITON_HOME", home) / ".triton", folder("CUDA_CACHE_PATH", home / ".nv")]
    found += [folder("TORCH_EXTENSIONS_DIR", cache / "torch_extensions")]
    found += [folder(name, cache) for name in CACHE_VARIABLES if environment.get(name)]
    with suppress(KeyError, OSError):
        found.append(folder("TMPDIR", Path(tempfile.gettempdir())) / f"torchinductor_{getpass.getuser()}")
    found = [path for path in found if not Path.cwd().is_relative_to(path)]
    made = sorted({each for path in found for each in (path, *path.parents) if not os.path.lexists(each)})
    for path in made:  # a rule needs its folder to exist
        with suppress(OSError):
            path.mkdir()
    try:
        yield [str(path) for path in found]
    finally:
        for path in reversed(made):
            with suppress(OSError):  # it has been filled
                path.rmdir()
