"""Takes what identifies a person or a machine out of free text that goes into a report or a result file."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
SHORTEST_SECRET = 6  # shorter values, such as "1" or "true", are switches
FOLDERS = re.compile(r"(?<![\w:/.…])(?:[A-Za-z]:|~)?(?:[/\\][^\s/\\\"']+)+[/\\](?=[^\s/\\])")
URL_LOGIN = re.compile(r"(?<=://)[^\s/@]+@")


def scrub(text: str) -> str:
    """Cut paths down to their last part, and hide the user name, the host name and secrets of the environment."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    with suppress(RuntimeError):
        if len((home := Path.home()).parts) > 1:  # first, because a home path may hold spaces
            text = re.sub(rf"{re.escape(str(home))}(?![\w-])", "~", text)
    text = FOLDERS.sub("…/", URL_LOGIN.sub("", text))
    host = socket.gethostname()
    names = {host: "<host>", host.split(".")[0]: "<host>"}
    with suppress(KeyError, OSError):
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        if name:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text)
    return text


def scrub_path(text: str) -> str:
    """For a value that may be one whole path, whose folders' names can then hold spaces and quotes."""
    *folders, last = re.split(r"[/\\]", text.rstrip("/\\"))
    return scrub(f"…/{last}") if folders else text
