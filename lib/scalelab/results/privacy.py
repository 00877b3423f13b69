"""Takes what identifies a person or a machine out of free text that goes into a report or a result file."""

import getpass
import os
import re
import shlex
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
SHORTEST_SECRET = 6  # shorter values, such as "1" or "true", are switches
FOLDERS = re.compile(r"(?<![\w:/.…])(?:[A-Za-z]:|~)?(?:[/\\][^\s/\\\"']+)+[/\\](?=[^\s/\\])")
HOMES = re.compile(r"(?<![\w.])/(?:home|Users)/[^/\s]+")
URL_LOGIN = re.compile(r"(?<=://)[^\s/@]+@")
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
AFTER_SECRET_WORD = re.compile(rf"""((?:{_NAME}|(?i:key|pass|login))['"]?\]?(?:: \w+)?\s*[=:,(])(.*)""")
QUOTED = re.compile(rf"""(?<![\['"])(['"]{{3}}|['"])(?![ ,)])[^'"]{{{SHORTEST_SECRET},}}\1""")
RANDOM_WORD = re.compile(r"(?=[A-Za-z0-9]*\d)[A-Za-z0-9]{32,}")


def without(secrets: list[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    return text


def hide_secrets(text: str) -> str:
    """Hide the environment's secrets and the home folder. This is all that is done to the user's own code."""
    text = without([value for name, value in os.environ.items() if SECRET_NAME.search(name)], text)
    text = KNOWN_SECRET.sub("<secret>", text)
    with suppress(RuntimeError):
        if len((home := Path.home()).parts) > 1:
            text = re.sub(rf"(?<![\w.]){re.escape(str(home))}(?![\w-])", "~", text)
    return text


def hide_named(text: str) -> str:
    """Also hide what the text itself calls a secret, as in HF_TOKEN=… or --api-key …, a URL's login and any home."""
    return NAMED_SECRET.sub(r"\1\2<secret>", URL_LOGIN.sub("", HOMES.sub("~", hide_secrets(text))))


def code_line(text: str) -> str:
    """A line of a diagnosed script, or of a docstring in it. `token = batch[0]` is code, and stays."""
    text = AFTER_SECRET_WORD.sub(lambda found: found[1] + QUOTED.sub(r"\1<secret>\1", found[2]), text[:300])
    text = re.sub(r"""(['"#]).*?(?:\1|$)|\b[A-Z_]+=\S+|--\S+[ =]\S+""", lambda found: hide_named(found[0]), text)
    text = re.sub(r"(?<=https://)(hooks\.|discord)[^\s'\"]+", "<secret>", RANDOM_WORD.sub("<secret>", text))
    text = URL_LOGIN.sub("", HOMES.sub("~", hide_secrets(text)))
    with suppress(KeyError, OSError):
        text = re.sub(rf"(?<=/){re.escape(getpass.getuser())}(?=/)", "<user>", text)
    return text


def _holds_secret(name: str, value: str) -> bool:
    is_named = re.search(rf"(?:{_NAME}|(?i:key))$", name) or (name.isupper() and SECRET_NAME.search(name))
    return bool(is_named or (SECRET_PART.search(name) and not re.fullmatch(r"[\d.]{1,5}|(?i:true|false)", value)))


def _shell_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()


def command_line(words: list[str]) -> str:
    """To read, and not to run."""
    return " ".join(word if re.fullmatch(r"\S+", word) else shlex.quote(word) for word in words)


def to_run(words: list[str]) -> str:
    """With its paths whole, and still no secrets."""
    secrets = [*masked(words)[1], *(value for name, value in os.environ.items() if SECRET_NAME.search(name))]
    return URL_LOGIN.sub("<secret>@", KNOWN_SECRET.sub("<secret>", without(secrets, shlex.join(words))))


def masked(words: list[str]) -> tuple[list[str], list[str]]:
    """A command's words as a page may show them, and the secrets that were among them."""
    shown, secrets = list[str](), list[str]()
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if re.fullmatch(r"-[\w.-]+", before) and _holds_secret(before, word) and not word.startswith("--"):
            name, equals, value, secret = "", "", word, True
        elif re.fullmatch(r"-[a-z]*c", before) and len(parts := _shell_words(word)) > 1:  # as in bash -c
            inner = masked(parts)
            shown, secrets = [*shown, command_line(inner[0])], secrets + inner[1]
            continue
        elif equals and re.fullmatch(r"[^\s/]+", name):
            secret = _holds_secret(name, value)
        else:
            name, equals, value, secret = "", "", word, False
        secrets += [value.rstrip(";&|)")] if secret else RANDOM_WORD.findall(value)
        value = f"…/{Path(value).name}" if value.startswith(("/", "~")) else RANDOM_WORD.sub("<secret>", value)
        value = hide_named(value)
        shown.append(name + equals + ("<secret>" if secret else scrub(value) if "/" in value else value))
    return shown, secrets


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
            return "<secret>"
        path = Path(text := os.fspath(value))  # taken whole, since its folders' names can hold spaces
        return scrub(f"…/{path.name}") if path.is_absolute() or text.startswith("~") else hide_secrets(text)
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
