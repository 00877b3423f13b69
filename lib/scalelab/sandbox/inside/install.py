"""Prepares a Python of the command, before it runs anything of the user's."""

import os
import pickle
import subprocess
from importlib import import_module
from pathlib import Path
from typing import Any

from scalelab.sandbox.inside import commands, connections, native
from scalelab.sandbox.inside.overlay import Overlay
from scalelab.sandbox.inside.patching import wrap
from scalelab.sandbox.inside.settings import VARIABLE, Settings, with_boot


def _stay_in_children(settings_file: str) -> None:
    """A script that sets PYTHONPATH, or a whole environment, would start workers that nothing guards."""

    def put(original: Any, name: Any, value: Any) -> None:
        original(name, with_boot(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

    def unset(original: Any, name: Any) -> None:
        os.putenv(name, "") if os.fsdecode(name) == "PYTHONPATH" else original(name)

    def popen(original: Any, *args: Any, env: Any = None, **kwargs: Any) -> None:
        if env is not None:
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
            env |= {VARIABLE: settings_file, "PYTHONPATH": with_boot(env.get("PYTHONPATH", ""))}
        original(*args, env=env, **kwargs)

    wrap(os, "putenv", put)
    wrap(os, "unsetenv", unset)
    wrap(subprocess.Popen, "__init__", popen)


def install(settings_file: str) -> None:
    settings: Settings = pickle.loads(Path(settings_file).read_bytes())
    os.environ[settings.hub_variable] = "1"
    layer = Overlay(settings.folder, settings.writable)
    layer.install()
    native.install(layer, settings.folder, settings.compiled)
    commands.install(layer)
    connections.install(settings.folder, settings.hosts, settings.judged)
    _stay_in_children(settings_file)
    if settings.plugin:
        import_module(settings.plugin).install(settings.payload, settings.folder)
