"""Prepares a process of the script: guards its files at once, and attaches the probe when it imports torch."""

import faulthandler
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from scalelab.diagnose.inside import guards
from scalelab.diagnose.inside.overlay import Overlay
from scalelab.diagnose.inside.patching import after_import, wrap
from scalelab.diagnose.wire import SETTINGS, SHOW_STACK, with_boot

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def _stay_in_children(settings: str) -> None:
    """A script that sets PYTHONPATH, or a whole environment, would start workers that nothing guards."""

    def put(original: Any, name: Any, value: Any) -> None:
        original(name, with_boot(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

    def unset(original: Any, name: Any) -> None:
        os.putenv(name, "") if os.fsdecode(name) == "PYTHONPATH" else original(name)

    def popen(original: Any, *args: Any, env: Any = None, **kwargs: Any) -> None:
        if env is not None:
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
            kwargs["env"] = env | {SETTINGS: settings, "PYTHONPATH": with_boot(env.get("PYTHONPATH", ""))}
        original(*args, **kwargs)

    wrap(os, "putenv", put)
    wrap(os, "unsetenv", unset)
    wrap(subprocess.Popen, "__init__", popen)


def install() -> None:
    if SETTINGS not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS])
    folder = Path(settings["folder"])
    (overlay := Overlay(settings["folder"], settings["writable"])).install()
    guards.install(overlay, folder)
    _stay_in_children(os.environ[SETTINGS])
    faulthandler.enable()
    if SHOW_STACK:
        faulthandler.register(SHOW_STACK, all_threads=False)

    def notice(original: Any, environment: Any, name: str) -> Any:
        """A script that asks for its rank may join others, even if it trains alone when it is the only one."""
        if name in RANK_VARIABLES:
            frame: Any = sys._getframe(2)
            while frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
                frame = frame.f_back
            if frame.f_code.co_name != "<genexpr>" and not frame.f_globals.get("__name__", "").startswith("torch."):
                (folder / "asks-for-rank.note").touch()
                type(os.environ).__getitem__ = original  # type: ignore[method-assign]
        return original(environment, name)

    def attach(_: Any) -> None:
        from scalelab.diagnose.inside.probe import Probe

        Probe(settings).attach()

    if settings["ranks"] == 1:
        wrap(type(os.environ), "__getitem__", notice)
    after_import("torch", attach)
