"""The user's command, as they would type it."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from scalelab.answers import harmless
from scalelab.errors import BadInput
from scalelab.harness.setup import Place
from scalelab.results.paths import located
from scalelab.sandbox.inside.stand_ins import NO_SRUN, UNDER_SLURM

SHELLS = ("bash", "sh", "dash", "zsh")
SHELL_SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm")
OUT_OF_REACH = ("ssh", "sudo", "tmux", "screen", "ray", "sbatch", "qsub", "bsub", "pdsh", "docker", "podman", "kubectl")


@dataclass
class Program:
    typed: list[str]
    words: list[str]  # what is started
    variables: dict[str, str | None] = field(default_factory=dict)  # None removes one
    bare: str = ""  # the script's name, if it came without a Python, and so says nothing of its workers

    @property
    def environment(self) -> dict[str, str]:
        return {name: value for name, value in (os.environ | self.variables).items() if value is not None}

    def plus(self, arguments: Sequence[str]) -> "Program":
        """With these at the end of the command, also where that is the text of a shell's -c."""
        in_shell = Path(self.words[0]).name in SHELLS and re.fullmatch("-[a-z]*c", "".join(self.words[-2:-1]))

        def longer(words: list[str]) -> list[str]:
            return (
                [*words[:-1], f"{words[-1]} {shlex.join(arguments)}"]
                if in_shell and arguments
                else [*words, *arguments]
            )

        return replace(self, typed=longer(self.typed), words=longer(self.words))

    def shown(self) -> str:
        """Without secrets or folders, for a page."""
        return harmless.command(self.typed).shown


def understand(first: str, rest: list[str], module: bool) -> Program:
    if module:
        if not all(part.isidentifier() for part in first.split(".")):
            raise BadInput(f"{first!r} is not a module's name, such as package.train.")
        return Program(["-m", first, *rest], [sys.executable, "-m", first, *rest], bare=first)
    typed = [first, *rest] if rest or os.path.lexists(located(first)) else _split(first)
    words = list(typed)
    variables: dict[str, str | None] = {}
    while words:
        setting = re.fullmatch(r"(?s)([A-Za-z_]\w*)=(.*)", words[0])
        if setting:
            if os.path.isfile(words[0]) and words[0].endswith(".py"):  # noqa: PTH113  Path raises on a long name
                break
            variables[setting[1]] = setting[2]
        elif words[0] in ("-u", "--unset") and words[1:]:
            variables[words.pop(1)] = None
        elif words[0].startswith("-"):
            raise BadInput(f"scalelab cannot follow {words[0]} here. Give only VAR=value or -u VAR before the command.")
        elif words[0] not in ("env", "/usr/bin/env"):
            break
        words.pop(0)
    if not words:
        raise BadInput("The command is missing. Give it as you run it, such as: torchrun --nproc-per-node 2 train.py")
    program = Program(typed, words, variables)
    _find(program)
    return program


def _split(line: str) -> list[str]:
    """A whole command in one piece of text."""
    try:
        words = shlex.split(line.replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(f"The command cannot be read: {error}.") from None
    if len(words) > 1 and re.search(r"[|&;<>$`*~]", line):
        return ["bash", "-c", line]
    starts = words and ("=" in words[0] or shutil.which(words[0]) or located(words[0]).is_file())
    return words if starts or " -" in line else [line]  # a script that does not exist, with a space in its path


def _find(program: Program) -> None:
    first = program.words[0]
    path = located(first)
    installed = shutil.which(first, path=program.environment.get("PATH"))
    if path.name == "srun":
        raise BadInput(NO_SRUN)
    if path.name in OUT_OF_REACH:
        raise BadInput(
            f"This command starts the training where scalelab can neither guard nor end it. Run scalelab there, on "
            f"the command that {path.name} starts."
        )
    if not path.is_file():
        if installed:
            return
        raise BadInput(
            f"{first} is a folder, not a script."
            if path.is_dir()
            else f"There is no script {first}, and no such command."
        )
    if path.suffix in (".ipynb", ".yaml", ".yml"):
        raise BadInput(f"{first} is not a Python script: give the command that trains, with its arguments.")
    with path.open("rb") as file:
        runs = os.access(path, os.X_OK) and file.read(4).startswith((b"#!", b"\x7fELF", b"\xcf\xfa"))
    program.words[0] = str(path.absolute())
    if path.suffix in SHELL_SCRIPTS and not runs:
        program.words.insert(0, "bash")
    elif path.suffix == ".py" or not runs:
        program.words.insert(0, sys.executable)
        program.bare = path.name


def refuse_slurm_tasks() -> None:
    """Each of srun's tasks would diagnose on its own, beside the others."""
    tasks, task = (os.environ.get(name, "0") for name in ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"))
    if (task != "0" or tasks not in ("0", "1")) and not {"TORCHELASTIC_RUN_ID", "SLURM_PTY_PORT"} & set(os.environ):
        raise BadInput(f"srun has started several copies of scalelab, with no torchrun to join them. {UNDER_SLURM}")


def shown_path(file: str | Path) -> str:
    """Relative to the folder that the command ran in, unless that would spell out the user's home."""
    if not file:  # no line of the user's was running
        return ""
    path = Path(file).resolve()
    home = Path.home().resolve()
    if path.is_relative_to(home) and not Path.cwd().is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    return Path(os.path.relpath(path)).as_posix() if path.drive == Path.cwd().drive else path.name


def shown_place(place: Place) -> Place:
    return shown_path(place[0]), place[1]
