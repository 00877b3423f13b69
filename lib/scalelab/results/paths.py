"""Where the files that come with scalelab are: beside the library in a checkout, and inside it once installed."""

import os
from pathlib import Path

from scalelab.errors import BadInput

PathLike = str | os.PathLike[str]
STUDIES = ("batch-lr", "threads-processes", "raft-split", "interconnect", "gpu-sharing")  # those that ship

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (_PACKAGE / "shipped").is_dir()  # pyproject.toml puts that folder into the wheel
ROOT = _PACKAGE / "shipped" if _INSTALLED else _PACKAGE.parents[1]
NOTEBOOKS = ROOT / "notebooks"
FASHION_MNIST = ROOT / "data" / "fashion-mnist" / "sample.npz"
REFERENCE = ROOT / "results" / "reference"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111  It never raises
DOWNLOADS = _CACHE / "scalelab" if _INSTALLED else ROOT / "data" / "downloads"


def expanded(given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise BadInput(f"{given!r} is not a path.")
    return Path(os.path.expanduser(given))  # noqa: PTH111


def located(given: PathLike) -> Path:
    """The path. Unless the user has their own, "reference" is the shipped GPU results and "examples" the examples."""
    path = expanded(given)
    first, _, rest = os.fspath(given).replace(os.sep, "/").partition("/")
    if first == "reference" and not Path(first).is_dir():
        return REFERENCE / rest.lstrip("/")
    example = ROOT / "data" / path
    return example if first == "examples" and os.path.lexists(example) and not os.path.lexists(path) else path
