"""General views, papermill and HTML."""

from importlib.util import find_spec

from scalelab.errors import RunFailed


class NoJupyter(RunFailed):
    pass


def needs_jupyter(otherwise: str = "") -> None:
    """A cluster node may have been given only what measuring needs."""
    missing = " ".join(name for name in ("papermill", "nbconvert", "ipykernel") if not find_spec(name))
    if missing:
        raise NoJupyter(f"A page needs packages that are missing: pip install {missing}.{otherwise}")
