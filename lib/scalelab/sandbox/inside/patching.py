"""Replaces functions of other modules, without importing any that the script does not."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import util
from types import ModuleType
from typing import Any

Around = Callable[..., Any]  # called with the original function, then with its arguments


def wrap(owner: Any, name: str, around: Around) -> Any:
    """Send calls of a module's function or a class's method through `around`. Returns the original."""
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    # A partial does not turn into a method when a class keeps it, and neither does the built-in that it replaces.
    replacement = method if isinstance(owner, type) else functools.partial(around, original)
    if isinstance(owner, ModuleType):  # it is pickled by name, as the original is
        vars(replacement)["__reduce_ex__"] = lambda _: (pkgutil.resolve_name, (f"{owner.__name__}:{name}",))
    setattr(owner, name, functools.update_wrapper(replacement, original, updated=()))
    return original


@contextmanager
def wrapped(owner: Any, name: str, around: Around) -> Iterator[None]:
    original = vars(owner)[name]  # as it is stored: getattr unwraps a method of a class written in C++
    wrap(owner, name, around)
    try:
        yield
    finally:
        setattr(owner, name, original)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of our code. Unlike torch.compiler.disable, this imports dynamo only when called."""
    return sys.modules["torch"]._disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))  # type: ignore[no-any-return]


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], Any]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        actions = self.waiting.pop(name, None)
        if not actions:
            return None
        try:
            spec = util.find_spec(name)
        finally:
            self.waiting[name] = actions  # this may only be a check that the module exists
        if spec and spec.loader:

            def execute(original: Callable[[ModuleType], None], module: ModuleType) -> None:
                original(module)
                for action in actions if module.__name__ == name else []:
                    action(module)

            wrap(spec.loader, "exec_module", execute)
        return spec


_finder = _Finder()


def after_import(name: str, action: Callable[[Any], Any]) -> None:
    """Call `action` with a module as soon as the script has imported it."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap_on_import(module: str, function: str, around: Around) -> None:
    """Such as ("h5py", "File.__init__"). A function that this version of the module lacks is passed over."""
    *owners, name = function.split(".")

    def patch(imported: Any) -> None:
        owner = functools.reduce(lambda at, part: getattr(at, part, None), owners, imported)
        if hasattr(owner, name):
            wrap(owner, name, around)

    after_import(module, patch)
