"""Prepares a process of the script: guards it at once, and attaches the probe when it imports torch."""

import faulthandler
import json
import os
import subprocess
from importlib import import_module
from pathlib import Path
from typing import Any

from scalelab.diagnose.inside import commands, connections, guards, places, takeover
from scalelab.diagnose.inside.overlay import Overlay
from scalelab.diagnose.inside.patching import after_import, wrap
from scalelab.diagnose.wire import SETTINGS, SHOW_STACK, with_boot
from scalelab.sandbox.hosts import Host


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
    given = json.loads(Path(settings["plugin"]).read_bytes()) if settings["plugin"] else None
    if plugin := given and import_module(given["module"]):  # first, since it may start this Python anew
        plugin.install(settings, given)
    (layer := Overlay(settings["folder"], settings["writable"])).install()
    guards.install(layer, settings["folder"], settings["compiled"])
    commands.install(layer)
    connections.install(settings["folder"], [Host(*each) for each in settings["hosts"]], settings["judged"])
    _stay_in_children(os.environ[SETTINGS])
    takeover.install(settings)
    places.install()
    faulthandler.enable()
    if SHOW_STACK:
        faulthandler.register(SHOW_STACK, all_threads=False)

    def attach(_: Any) -> None:
        from scalelab.diagnose.inside.probe import Probe

        probe = Probe(settings)
        if plugin:
            plugin.attach(probe, given)
        probe.attach()

    after_import("torch", attach)
