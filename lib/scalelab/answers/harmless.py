"""Of the user's command, source and logs, a page shows what is known to be harmless. No list of secrets is complete."""

import os
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from scalelab.results import privacy
from scalelab.results.privacy import SECRET

HIDDEN = "…"
LONGEST_VALUE, MOST_DIGITS, LONGEST_QUOTED, NAME_WITHIN = 40, 9, 24, 80
# Each may end in a number, as in bf16 and resnet50.
WORDS = """
    true false none null yes no on off auto default all max min mean sum avg first last best random fixed plain
    cpu cuda gpu mps xpu meta device nccl gloo mpi env tcp static localhost lo eth ib socket info warn debug detail
    rank world size local node nodes ddp dp fsdp deepspeed zero stage spawn fork forkserver full shard hybrid sim
    fp bf tf float bfloat int uint half double mixed amp high highest medium channels contiguous
    inductor eager sdpa flash attention reduce overhead autotune cudagraphs compile fused sync
    train training val valid validation test eval fit predict run launch main step steps epoch epochs batch
    loss acc accuracy top lr weight weights bias grad norm model optimizer scheduler state dict params
    input inputs ids mask label labels target targets logits image images text data dataset pixel values length longest
    adam adamw sgd adafactor lion lamb muon rmsprop cosine linear constant relu gelu torch pt np hf utf r w a b rb wb
    resnet resnext vit vgg convnext efficientnet mobilenet unet bert roberta distilbert gpt llama mistral qwen t v
    tiny mini small base large xl cased uncased mnist cifar imagenet coco wikitext cd export exec tee enabled disabled
"""
KNOWN = frozenset(WORDS.split())
FLAG = re.compile(r"--[a-z](?:[a-z0-9_.-]|[A-Z][a-z]{2}){0,50}|-[a-zA-Z]{1,3}")
SETTING = re.compile(r"(?:NCCL|CUDA|CUBLAS|TORCH|PYTORCH|GLOO|OMP|MKL|MASTER|SLURM|TOKENIZERS)_[A-Z0-9_]+")
ASSIGNMENT = re.compile(r"(?s)([+~-]{0,2}[A-Za-z_][\w./@-]*=)([^=].*)")
STORAGE = re.compile(r"(?:s3|gs|hf|file|tcp|env)://[^?@]*")
SOURCE_FILE = re.compile(r"[^=:?]*\.(?:py|sh|ya?ml|json|toml)")
# A comment, or a string with its quotes. One that is not closed runs to the end.
LITERAL = re.compile(r"""[ \t]*#[^\n]*|('''|\"\"\")((?:\\.|.)*?)(\1|\Z)|(['"])((?:\\.|[^\n])*?)(\4|$)""", re.S | re.M)
BEFORE_KEY = {"]": re.compile(r"[\w\])]\[$"), ":": re.compile(r"(?:^|[{,])\s*$")}  # by what follows it
QUOTED = re.compile(r"""(?<!\w)(['"])(.*?)\1(?!\w)""")
ARGUMENT = re.compile(r"""((?<![\w-])--[a-z][\w.-]*[ =]|\b(?:[A-Z][A-Z0-9_]*|[a-z_]+\.[\w.]+)=)(?!-)([^\s'"]+)""")
RANDOM = re.compile(
    r"(?<![^\W_])(?!0x)(?=[^\W_]*\d)(?:(?=[^\W_]*[a-z])(?=[^\W_]*[A-Z])[^\W_]{12,}|[^\W_]{16,})"
    r"|(?<!GPU-)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
CAMEL_CASE = re.compile(r"(?:[a-z0-9]{0,6}|[A-Z]{1,4}\d?[A-Z]{0,2})(?:[A-Z][a-z]{2,}\d?|\dd)+[A-Z]{0,3}")
NAMES_CODE = re.compile(r"(?:(?:Attribute|Key|Type)Error:|attribute|named|argument|host=) ?$")  # what follows it
URL_PATH = re.compile(r"(?<=url: )/\S+")  # as requests words a failure


def is_harmless(value: str) -> bool:
    """Made of short numbers and the words of training, or the name of a flag or of one of torch's variables."""
    if FLAG.fullmatch(value) or SETTING.fullmatch(value):
        return True
    parts = re.findall(r"[^\W_]+", value.lower())
    is_known = all(part.rstrip("0123456789") in KNOWN or re.fullmatch(r"\d+[a-z]{0,2}", part) for part in parts)
    return is_known and len(value) <= LONGEST_VALUE and sum(map(str.isdigit, value)) <= MOST_DIGITS


def _without_random_letters(text: str) -> str:
    return RANDOM.sub(lambda found: found[0] if CAMEL_CASE.fullmatch(found[0]) else HIDDEN, text)


def _has_random_letters(text: str) -> bool:
    return _without_random_letters(text) != text


def _shown(value: str) -> str:
    if is_harmless(value) or value in (SECRET, HIDDEN):
        return value
    return privacy.only_hosts(url[0]) if (url := privacy.URL.fullmatch(value)) else HIDDEN


def source_lines(source: str) -> list[str]:
    """A Python file's code, line for line, without comments or unknown strings. A string can span lines."""

    def literal(found: re.Match[str]) -> str:
        quote, text = found[1] or found[4], found[2] or found[5] or ""
        if not quote:
            return ""
        before = source[max(0, found.start() - NAME_WITHIN) : found.start()].rpartition("\n")[2]
        after = source[found.end() : found.end() + 1]
        is_key = after in BEFORE_KEY and BEFORE_KEY[after].search(before)
        if is_key and text.isidentifier() and not _has_random_letters(text):
            return found[0]
        is_named = privacy.holds_secret(before, text) and not FLAG.fullmatch(text)
        return quote + (HIDDEN if is_named else _shown(text)) + "\n" * text.count("\n") + quote

    return privacy.hide_secrets(LITERAL.sub(literal, source)).split("\n")


class Command(NamedTuple):
    shown: str  # to read, and not to run
    hidden: list[str]  # the values that it leaves out
    secrets: list[str]  # those of them that are named or shaped like one


def command(words: list[str]) -> Command:
    shown, hidden, secrets = list[str](), list[str](), list[str]()
    for before, word in zip(["", *words], words, strict=False):
        if re.fullmatch(r"-[a-z]*c", before) and len(parts := _shell_words(word)) > 1:  # as in bash -c
            inner = command(parts)
            shown.append(shlex.quote(inner.shown))
            hidden += inner.hidden
            secrets += inner.secrets
            continue
        name, value = "", word
        if (assignment := ASSIGNMENT.fullmatch(word)) and not _has_random_letters(assignment[1]):
            name, value = assignment.groups()
        is_value = before.startswith("-") and "=" not in before and not word.startswith("--")
        if is_value and privacy.holds_secret(before, word):
            name, value, seen = "", word, SECRET
        elif privacy.holds_secret(name.removesuffix("="), value):
            seen = SECRET
        else:
            is_module = before == "-m" and not any(each.endswith(".py") for each in shown)
            seen = _argument(value, is_program=(is_module or not before) and not name)
        shown.append(name + seen)
        if seen in (SECRET, HIDDEN) or "://" in value:
            hidden.append(value.rstrip(";&|)"))
            secrets += hidden[-1:] * (seen == SECRET or _looks_secret(value))
    return Command(" ".join(shown), hidden, secrets)


def _looks_secret(value: str) -> bool:
    if STORAGE.fullmatch(value):
        return False
    return _has_random_letters(value) or privacy.hide_named(value, homes=False) != value


def _argument(value: str, is_program: bool) -> str:
    is_file = SOURCE_FILE.fullmatch(value) or os.path.lexists(os.path.expanduser(value))  # noqa: PTH111
    if not is_program and not is_file and not shutil.which(value):
        return shlex.quote(seen) if " " in (seen := _shown(value)) else seen
    name = privacy.scrub(f"…/{Path(value).name}" if value.startswith(("/", "~")) else value) if "/" in value else value
    return shlex.quote(name) if " " in name else name


def _shell_words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()


def to_run(words: list[str]) -> str:
    """For the user's own terminal: whole, but for its secrets."""
    secrets = [*command(words).secrets, *privacy.environments_secrets()]
    return shlex.join(privacy.without(secrets, word) for word in words)


def log_line(text: str) -> str:
    """A line of a log or of an error keeps its words. Arguments, strings and random letters may be secrets."""

    def string(found: re.Match[str]) -> str:
        before, text = found.string[: found.start()], found[2]
        if NAMES_CODE.search(before) and re.fullmatch(r"[\w.-]+", text):
            return found[0]
        is_key = found.string[found.end() :].startswith(":")
        is_value = before.rstrip().endswith(("=", ":", "[", "',")) and not is_key
        return found[1] + _shown(text) + found[1] if is_value or len(text) > LONGEST_QUOTED else found[0]

    def argument(found: re.Match[str]) -> str:
        return found[0] if SETTING.match(found[1]) else found[1] + _shown(found[2])

    text = URL_PATH.sub(HIDDEN, privacy.hide_named(text))
    return _without_random_letters(ARGUMENT.sub(argument, QUOTED.sub(string, text)))


def printable(text: str, most: int = 200) -> str:
    """Safe for a terminal and for sharing, on one line, and not too long."""
    text = " ".join("".join(char if char.isprintable() else " " for char in text[: 20 * most]).split())
    text = log_line(text)
    return text if len(text) <= most else text[: most - 1] + "…"
