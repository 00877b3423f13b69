"""Takes what identifies a person or a machine out of free text that goes into a report or a result file."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

SECRET = "<secret>"
SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
SHORTEST_SECRET = 6  # shorter values, such as "1" or "true", are switches
FOLDERS = re.compile(r"(?<![\w:/.…<])(?:[A-Za-z]:|~)?(?:[/\\][^\s/\\\"']+)+[/\\](?=[^\s/\\])")
HOMES = re.compile(r"(?<![\w.])/(?:home|Users)/[^/\s]+")
URL = re.compile(
    r"""\b(?P<scheme>\w{1,20}://)(?:[^\s"?]*?:[^\s"?]*@|[^\s/"?]*@)?(?P<host>[\w.\[\]-]*(?::\d+\b(?!@))?)(?P<rest>[^\s'"]*)"""
)
# The name of an argument or a variable that holds a secret, but not max_tokens, or a tokenizer's pad_token.
_NAME = (
    r"(?i:(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)token|secret|passw(?:or)?d|pwd|credentials?|auth(?:orization)?|cookie"
    r"|(?:api|access|private|secret|wandb|license|account)[_-]?key(?:_id)?)"
)
SECRET_PART = re.compile(rf"(?i)(?<![a-z])(?:{_NAME}|pass(?:phrase)?|keys?)(?![a-z])")
NAMED_SECRET = re.compile(
    rf"""((?:{_NAME}|_KEY|--key)['"]?\s*[=:]\s*|--[\w-]*(?:{_NAME}|key)['",\s]+)"""
    r"""(?!None\b|<secret>|--|[\d.]{1,5}\b)(['"]?)(?:Bearer |Basic )?[^\s'",)&]+"""
)
KNOWN_SECRET = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|(?:sk-|gh[pos]_|github_pat_|glpat-|xox[bp]-)[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b)"
)


def without(secrets: list[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, SECRET)
    return text


def environments_secrets() -> list[str]:
    return [value for name, value in os.environ.items() if SECRET_NAME.search(name)]


def hide_secrets(text: str) -> str:
    """Hide the environment's secrets and the home folder. This is all that is done to a notebook's own code."""
    text = without(environments_secrets(), text)
    text = KNOWN_SECRET.sub(SECRET, text)
    with suppress(RuntimeError):
        home = Path.home()
        if len(home.parts) > 1:
            text = re.sub(rf"(?<![\w.]){re.escape(str(home))}(?![\w-])", "~", text)
    return text


def only_hosts(text: str) -> str:
    """A URL's login, path and query can each be a secret, as in a webhook or a signed link."""
    return URL.sub(lambda url: url["scheme"] + url["host"] + "/…" * (len(url["rest"]) > 1), text)


def hide_named(text: str, homes: bool = True) -> str:
    """Also hide what the text itself calls a secret, as in HF_TOKEN=… or --api-key …, most of a URL, and any home."""
    text = NAMED_SECRET.sub(rf"\1\2{SECRET}", KNOWN_SECRET.sub(SECRET, only_hosts(text)))
    return HOMES.sub("~", hide_secrets(text)) if homes else text


def holds_secret(name: str, value: str) -> bool:
    is_named = re.search(rf"(?:{_NAME}|(?i:key))$", name) or (name.isupper() and SECRET_NAME.search(name))
    return bool(is_named or (SECRET_PART.search(name) and not re.fullmatch(r"[\d.]{1,5}|(?i:true|false)", value)))


def scrub(text: str) -> str:
    """Also cut paths down to their last part, and hide the user name and the host name."""
    text = FOLDERS.sub("…/", hide_named(text))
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
            return SECRET
        text = os.fspath(value)
        path = Path(text)  # taken whole, since its folders' names can hold spaces
        return scrub(f"…/{path.name}") if path.is_absolute() or text.startswith("~") else only_hosts(hide_secrets(text))
    if isinstance(value, list | tuple | range):
        flags = [item if isinstance(item, str) and item.startswith("--") else "" for item in value]
        return [shareable(item, flag) for item, flag in zip(value, ["", *flags], strict=False)]
    if isinstance(value, dict):
        return {str(key): shareable(item, str(key)) for key, item in value.items()}
    if value is None or isinstance(value, int | float):
        return value
    if type(value).__module__ == "torch" and not hasattr(value, "shape"):  # a dtype or a device
        return str(value)
    few_numbers = getattr(value, "ndim", None) in (0, 1) and len(value.reshape(-1)) <= 100
    return value.tolist() if few_numbers else getattr(value, "__name__", type(value).__name__)
