"""Prepares a process of the script: guards its files at once, and attaches the probe when it imports torch."""

import faulthandler
import json
import os
import sys
from pathlib import Path
from typing import Any

from scalelab.diagnose.inside import guards
from scalelab.diagnose.inside.overlay import Overlay
from scalelab.diagnose.inside.patching import after_import, wrap
from scalelab.diagnose.wire import SETTINGS, SHOW_STACK

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def install() -> None:
    if SETTINGS not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS])
    folder = Path(settings["folder"])
    (overlay := Overlay(settings["folder"], settings["writable"])).install()
    guards.install(overlay)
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
