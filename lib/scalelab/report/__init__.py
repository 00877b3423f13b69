"""General views, papermill and HTML."""

from importlib.util import find_spec

from scalelab.errors import RunFailed


class NoJupyter(RunFailed):
    pass


def needs_jupyter(otherwise: str = "") -> None:
    """A cluster node may have been given only what measuring needs."""
    if missing := [name for name in ("papermill", "nbconvert", "ipykernel", "jinja2") if not find_spec(name)]:
        raise NoJupyter(f"A page needs packages that are missing: pip install {' '.join(missing)}.{otherwise}")
