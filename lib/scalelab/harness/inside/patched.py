"""Runs patched source in place of the user's files, under the same names."""

import io
import linecache
import os
import sys
from importlib import machinery, util
from typing import Any

from scalelab.sandbox.inside.patching import wrap

_sources: dict[str, bytes] = {}  # by real path


def _patched(path: Any) -> bytes | None:
    path = os.fsdecode(path)
    source = _sources.get(os.path.realpath(path))
    if source is not None:  # inspect, and so TorchScript, reads it there
        linecache.cache[path] = (len(source), None, util.decode_source(source).splitlines(True), path)
    return source


def install(sources: dict[str, bytes]) -> None:
    _sources.update(sources)
    if not sources:
        return

    def get_code(original: Any, loader: Any, name: str) -> Any:
        path = loader.get_filename(name)
        source = _patched(path)
        return original(loader, name) if source is None else loader.source_to_code(source, path)

    def open_code(original: Any, path: str) -> Any:  # a spawned worker reads the script with it
        source = _patched(path)
        return original(path) if source is None else io.BytesIO(source)

    wrap(machinery.SourceFileLoader, "get_code", get_code)
    wrap(io, "open_code", open_code)
    if os.path.realpath(sys.argv[0]) in _sources:  # Python opens the script in C, so it is started anew
        flags = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(
            sys.executable, [sys.executable, *flags, "-c", f"__import__('sys').modules[{__name__!r}].run()", *sys.argv]
        )


def run() -> None:
    """What `python SCRIPT ARGS` does, from `python -c CODE SCRIPT ARGS`."""
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])  # noqa: PTH100  Links stay
    main = vars(sys.modules["__main__"])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))  # noqa: PTH120
    main.update(__file__=path, __cached__=None, __loader__=machinery.SourceFileLoader("__main__", path))
    exec(compile(_patched(path) or b"", path, "exec", dont_inherit=True), main)
