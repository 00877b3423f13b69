"""Takes what identifies a person or a machine out of free text that goes into a report or a result file."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
SHORTEST_SECRET = 6  # shorter values, such as "1" or "true", are switches
FOLDERS = re.compile(r"(?<![\w:/.…])(?:[A-Za-z]:|~)?(?:[/\\][^\s/\\\"']+)+[/\\](?=[^\s/\\])")
URL_LOGIN = re.compile(r"(?<=://)[^\s/@]+@")


def hide_secrets(text: str) -> str:
    """Hide the environment's secrets and the home folder. This is all that is done to the user's own code."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    with suppress(RuntimeError):
        if len((home := Path.home()).parts) > 1:
            text = re.sub(rf"(?<![\w.]){re.escape(str(home))}(?![\w-])", "~", text)
    return text


def scrub(text: str) -> str:
    """Also cut paths down to their last part, and hide the user name and the host name."""
    text = FOLDERS.sub("…/", URL_LOGIN.sub("", hide_secrets(text)))
    host = socket.gethostname()
    names = {host: "<host>", host.split(".")[0]: "<host>"}
    with suppress(KeyError, OSError):
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        if name:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text


def shareable(value: Any, name: str = "") -> Any:
    """A parameter as a result keeps it: JSON without secrets, a path's last part, and an object's name."""
    if isinstance(value, str | os.PathLike):
        if re.search("(token|secret|password|api_?key)$", name, re.IGNORECASE):
            return "<secret>"
        path = Path(text := os.fspath(value))  # taken whole, since its folders' names can hold spaces
        return scrub(f"…/{path.name}") if path.is_absolute() or text.startswith("~") else hide_secrets(text)
    if isinstance(value, list | tuple | range):
        return [shareable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): shareable(item, str(key)) for key, item in value.items()}
    if value is None or isinstance(value, int | float):
        return value
    if type(value).__module__ == "torch" and not hasattr(value, "shape"):  # a dtype or a device
        return str(value)
    few_numbers = getattr(value, "ndim", None) in (0, 1) and len(value.reshape(-1)) <= 100
    return value.tolist() if few_numbers else getattr(value, "__name__", type(value).__name__)
