"""Figures, papermill and HTML."""

from importlib.util import find_spec

from scalelab.errors import RunFailed


class NoJupyter(RunFailed):
    pass


def needs_jupyter() -> None:
    """Pages need packages that a training environment need not have."""
    if missing := [name for name in ("papermill", "nbconvert", "ipykernel", "jinja2") if not find_spec(name)]:
        raise NoJupyter(f"A page needs {', '.join(missing)}: install scalelab's `report` extra.")
