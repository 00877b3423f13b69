"""NCCL's settings as a rank has them."""

import os
import re
from contextlib import suppress
from pathlib import Path


def settings() -> dict[str, tuple[str, str]]:
    """Each one's value, and the name of the file that sets it, or "" for the environment. The first to set it wins."""
    found = {name: (value, "") for name, value in os.environ.items() if name.startswith("NCCL_")}
    for file in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with suppress(OSError, RuntimeError):
            text = Path(file).expanduser().read_text(errors="replace")
            for name, value in re.findall(r"(?m)^(NCCL_\w+)=(.*)", text):
                found.setdefault(name, (value.strip(), Path(file).name))
    return found
