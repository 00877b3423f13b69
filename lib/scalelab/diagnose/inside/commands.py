"""The programs that a script starts. They really run, unless they act elsewhere or nothing would stop their writes."""

import os
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from scalelab.diagnose.inside.guards import redirect
from scalelab.diagnose.inside.layer import Layer, is_path, kind
from scalelab.diagnose.inside.patching import wrap

_START = (
    r"""(?:^|[;&|(`\n]|\b(?:sudo|xargs|then|do|nohup|nice|time|exec|env)\s|\s-(?:exec|l?c)\s|\w=\S*\s|timeout\s\S+\s)"""
)
_START += r"""[\s'"]*(?:\S*/)?"""
_WORDS, _END = r"(?:\s+[^\s;&|]+)*?\s+", r"(?![\w.-])"
_TO_REMOTE = rf"""{_WORDS}['"]?[\w.@-]+:[^\s;&|]*(?=\s*(?:$|[;&|\n)]|\d?>|--\w|-\w))"""
_REMOVES = rf"{_WORDS}(?:rm|rb|mv|del|delete|remove|purge|move|moveto)"
_COPIES = rf"{_WORDS}(?:cp|sync|rsync|copy|copyto|put|rcat|pipe)"
# For each program, the arguments with which it uploads, submits a job or starts one out of our reach.
ELSEWHERE = {
    **dict.fromkeys(("sbatch", "srun", "scancel", "qsub", "bsub", "pdsh"), ""),
    **dict.fromkeys(("scp", "rsync"), _TO_REMOTE),
    **dict.fromkeys(
        ("aws", "gsutil", "gcloud", "azcopy", "rclone", "s3cmd", "s5cmd"), f"(?:{_REMOVES}|{_COPIES}{_TO_REMOTE})"
    ),
    **dict.fromkeys(("mpirun", "mpiexec"), f"{_WORDS}(?:-H|--?hosts?|--?hostfile|--?machinefile)"),
    **dict.fromkeys(("docker", "podman", "kubectl"), f"{_WORDS}(?:run|exec|push|apply|create|delete)"),
    "scontrol": f"{_WORDS}(?:requeue|update)",
    "git": r"(?:\s+-[cC]\s+\S+)*\s+push",
    "curl": f"{_WORDS}(?:-T|--upload-file)",
    "ssh": r"\s[^\n]*(?:python[\d.]*|torchrun|accelerate|deepspeed|sbatch|\.sh|\b(?:rm|mv|cp))",
}
_ELSEWHERE = f"{_START}(?:{'|'.join(name + arguments for name, arguments in ELSEWHERE.items())}){_END}"
# Only where the kernel does not guard the files. No such list is complete.
_TO_OUTPUT = r"(?!\s+(?:-\S+\s+)*(?:-[a-z]*[ctl][a-z]*|--stdout)\b|(?:\s+-\S+)*\s*(?:$|[;&|)]))"
_CHANGES_FILES = (
    rf"{_START}(?:rm|rmdir|unlink|mv|cp|ln|dd|tee|truncate|zip|unzip|(?:gzip|gunzip|bzip2|xz|zstd){_TO_OUTPUT}"
    rf"|tar(?:\s+-C\s+\S+)?\s+(?:-?[a-z]*[cx][a-z]*|--create|--extract)|sed{_WORDS}-i|rsync|scp|rclone|azcopy"
    rf"|git(?:\s+-C\s+\S+)?\s+commit|(?:(?:ba|z)?sh\s+)?[\w./-]+\.sh){_END}|\s-delete\b"
)
LONGEST_PATH = 400
SKIPPED = "scalelab skipped a command, because it would change files or act elsewhere: "


def acts_elsewhere(text: str) -> bool:
    return bool(re.search(_ELSEWHERE, text))


def changes_files(text: str, in_shell: bool) -> bool:
    unquoted = text if re.search(r"\bsh\b|bash|zsh", text) else re.sub(r"'[^']*'", "", text)
    return bool(re.search(_CHANGES_FILES, text) or (in_shell and re.search(r">(?!>|\s*(?:&|/dev/))", unquoted)))


def skip(folder: str, text: str) -> str:
    """Record a command as skipped. Returns what stands for its output, so that no script reads an empty one."""
    print(SKIPPED + text, file=sys.stderr)
    found = re.search(_ELSEWHERE, text) or re.search(_CHANGES_FILES, text)
    program = re.search(r"\w[\w.+-]*(?=\s|$)", re.sub(f"^{_START}", "", found[0]) if found else text)
    Path(folder, f"skips-{program[0] if program else 'sh'}.note").touch()
    return SKIPPED + text


def install(layer: Layer, folder: str, confined: bool) -> None:
    def as_written(word: Any) -> Any:
        """Another program does not see the layer, and so is told where a new file is."""
        if not is_path(word) or len(name := os.fsdecode(word)) > LONGEST_PATH:
            return word
        is_meant = os.path.isfile(name) or (os.sep in name and os.path.isdir(name))
        return layer.for_reading(word) if is_meant and layer.find(name).copied else word

    def checked(command: Any) -> Any:
        in_parts = not is_path(command)
        words = list(command) if in_parts else [command]
        text = " ".join(map(os.fsdecode, words))
        in_shell = not in_parts or bool(re.match(r"(?:\S*/)?(?:ba|z)?sh\s", text))
        if acts_elsewhere(text) or (not confined and changes_files(text, in_shell)):
            instead = ["echo", skip(folder, text)]
            return instead if in_parts else shlex.join(instead)
        return [as_written(word) for word in words] if in_parts else command

    def popen(original: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("cwd") is not None:
            kwargs["cwd"] = layer.for_reading(kwargs["cwd"])
        redirect(checked, 1, "args", original, *args, **kwargs)

    def failed(original: Any, failure: Any, *args: Any, **kwargs: Any) -> None:
        """What a program says of a blocked write is needed to name the path, and the script may have captured it."""
        original(failure, *args, **kwargs)
        if "Permission denied" in (said := os.fsdecode(failure.stderr or failure.output or "")):
            print(said[-1000:], file=sys.stderr)
        elif (here := layer.find(os.curdir)).copied and not kind(here.own):
            print(f"scalelab: '{here.name}' does not exist outside the script's copy of your files", file=sys.stderr)

    wrap(os, "system", partial(redirect, checked, 0, "command"))
    wrap(subprocess.Popen, "__init__", popen)
    wrap(subprocess.CalledProcessError, "__init__", failed)
