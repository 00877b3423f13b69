"""Where the files that come with scalelab are: beside the library in a checkout, and inside it once installed."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]

_PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (_PACKAGE / "shipped").is_dir()  # pyproject.toml puts that folder into the wheel
ROOT = _PACKAGE / "shipped" if _INSTALLED else _PACKAGE.parents[1]
NOTEBOOKS = ROOT / "notebooks"
FASHION_MNIST = ROOT / "data" / "fashion-mnist" / "sample.npz"
REFERENCE = ROOT / "results" / "reference"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111  It never raises
DOWNLOADS = _CACHE / "scalelab" if _INSTALLED else ROOT / "data" / "downloads"


def located(given: PathLike) -> Path:
    """The path. Unless there is such a folder, "reference" is that of the shipped GPU results."""
    first, _, rest = os.fspath(given).replace(os.sep, "/").partition("/")
    return REFERENCE / rest.lstrip("/") if first == "reference" and not Path(first).is_dir() else Path(given)
