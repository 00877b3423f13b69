"""What the sandbox tells each Python of a command, and how it gets into them."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from scalelab.sandbox.hosts import Host

VARIABLE = "SCALELAB_SANDBOX"  # names the file that holds the settings
BOOT = Path(__file__).parent / "boot"


class Settings(NamedTuple):
    folder: str
    writable: list[str]
    compiled: str  # the folder of the compilers' caches
    hosts: list[Host]
    judged: bool
    hub_variable: str  # of Hugging Face's, which holds even if the command sets it
    plugin: str  # a module, whose install() gets the payload
    payload: Any


def with_boot(python_path: str) -> str:
    """A PYTHONPATH under which Python prepares each new process."""
    return os.pathsep.join(dict.fromkeys(filter(None, [str(BOOT), *python_path.split(os.pathsep)])))
