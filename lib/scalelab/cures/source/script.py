"""The user's script as a cure sees it: what the diagnosis measured, how it trains, and where in its source."""

import ast
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import libcst as cst

from scalelab.causes.breakdown import Breakdown
from scalelab.causes.utilisation import launching_s
from scalelab.cures.remedy import Remedy
from scalelab.cures.source import edits
from scalelab.cures.source.edits import Call, Edit, File, NoEdit, Statements
from scalelab.cures.source.flow import Flow
from scalelab.cures.source.sources import Sources, named
from scalelab.harness.setup import Place, Setup
from scalelab.harness.training import Training

Change = Edit | str | int  # text is an argument for the command, and a number the backward passes in a step
MAKERS = r"\w*(Loader|Parallel|DDP|AdamW?|SGD|Adagrad|Trainer|Arguments)"
IDLE_SHARE = 0.15  # of a step
MOST_MEMORY_SHARE = 0.4  # CUDA graphs keep their memory beside an evaluation's, and twice the batch takes twice as much


class Step(NamedTuple):
    """The statements of one block from the forward pass to the backward pass."""

    file: File
    statements: Statements
    model: str  # what it is called there, if it has a name


@dataclass
class Script:
    breakdown: Breakdown
    diagnosed: Training  # with its lines
    original: Training  # from fixed seeds
    setups: list[Setup]  # each rank's
    now: Training  # with the cures that have been kept so far
    exact: bool = False  # only cures that keep the arithmetic are wanted
    draws_from: set[str] = field(default_factory=set)  # the global generators that loading a batch uses
    kept: set[str] = field(default_factory=set)  # the ids of those cures
    regrouped: list[int] = field(default_factory=list)  # the backward passes in a step that have been tried
    lacked_memory: bool = False  # the last of those did
    _files: dict[Path, File] = field(default_factory=dict)

    @property
    def setup(self) -> Setup:
        return self.setups[0]

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.setup.files, self.setup.stacks.get("backward", []))

    @cached_property
    def model(self) -> Flow:
        return Flow(self.sources, self.setup.model.names)

    @cached_property
    def idle_share(self) -> float:
        """Of the diagnosed step, in which the GPU waited for Python's launches."""
        return launching_s(self.breakdown) / self.breakdown.step_s

    @property
    def idles_with_room(self) -> bool:
        """The GPU waits for Python, and has the memory for a change that makes fewer launches."""
        has_room = self.now.memory.peak_bytes < MOST_MEMORY_SHARE * self.capacity_bytes
        return self.idle_share > IDLE_SHARE and not self.now.compiles and has_room

    def mentions(self, pattern: str, sentence: str, later: bool = False) -> str:
        """The sentence, if the source has such a name anywhere, or in what can run once training has begun."""
        return self.sources.about(named(pattern, self.sources.later if later else self.sources.nodes), sentence)

    def serves_others(self, topic: str, what: str) -> str:
        """What to check, if the line that made a setting may also make it for something that was not seen."""
        if topic not in self.places:
            return ""
        line = self.sources.at(self.places[topic])
        makers = named(MAKERS, ast.walk(line), ast.Call)
        said = f"Check that it suits every {what} made at {self.sources.where(line)}, which also runs for {{}}."
        return self.sources.about(self.sources.other_ways(makers[-1] if makers else line), said)

    def on_own_gpu(self) -> str:
        if all(each.on_current_device for each in self.setups):
            return ""
        return "Call torch.cuda.set_device() with the model's GPU first, or every rank uses GPU 0 for this."

    @property
    def on_gpu(self) -> bool:
        return self.original.launch.on_gpu

    @property
    def capacity_bytes(self) -> float:
        """On a CPU, the ranks of two versions share it."""
        return self.breakdown.usage.capacity_bytes / (1 if self.on_gpu else 2 * len(self.setups))

    @property
    def trainer(self) -> str:
        return self.setup.trainer

    @property
    def places(self) -> dict[str, Place]:
        return self.diagnosed.places

    def seconds(self, *kinds: str) -> float:
        """Of a step, in lines of these kinds."""
        return sum(line.seconds for line in self.diagnosed.lines if line.kind in kinds)

    def saved_s(self, remedy: Remedy) -> float:
        """In the diagnosis, if it still applies. If it was not measured there, it is worth a try."""
        return max(remedy.saved_s(self.breakdown), 0.04 * self.breakdown.step_s) if remedy.switches(self.now) else 0

    def file(self, path: str) -> File:
        real = Path(path).resolve()
        if real not in self._files:
            self._files[real] = File(path)
        return self._files[real]

    def calls_at(self, place: Place, callee: str = "") -> list[Call]:
        return self.file(place[0]).calls(callee, place[1])

    def calls(self, topic: str, callee: str = "") -> list[Call]:
        """On the line that made a setting, those whose name fits a pattern."""
        return self.calls_at(self.places[topic], callee) if topic in self.places else []

    def is_typed(self, flag: str) -> bool:
        return f"--{flag}" in " ".join(self.original.launch.cluster.program.typed)

    def written(self, callee: str, forward: bool = False) -> list[Call]:
        """The calls with such a name in the files that have been imported, or in what a forward pass can reach."""
        sources = self.sources
        nodes = sources.forward() if forward else sources.nodes
        if forward and self.setup.stacks.get("forward"):
            nodes += ast.walk(sources.at(self.setup.stacks["forward"][-1]))
        imported = {Path(file).resolve() for file in self.setup.files}
        places = [(sources.path_of(each), each.lineno) for each in named(callee, nodes, ast.Call)]
        calls = (
            each for place in places if Path(place[0]) in imported for each in self.calls_at(place, f"^({callee})$")
        )
        return list(dict.fromkeys(calls))

    def call(self, topic: str, callee: str) -> Call:
        for innermost in self.calls(topic, callee)[-1:]:
            return innermost
        raise NoEdit(f"A library makes the {topic.replace('ddp', 'DDP wrapper')}, and no line of yours sets it.")

    def stack(self, event: str) -> list[tuple[File, int]]:
        """The user's lines that led to the first "forward", "backward" or "update", the outermost first."""
        stack = self.setup.stacks.get(event)
        if not stack:
            raise NoEdit(f"No line of yours was seen to start the {event}{' pass' * (event != 'update')}.")
        return [(self.file(path), line) for path, line in stack]

    def step(self) -> Step:
        pairs = list(zip(self.stack("forward"), self.stack("backward"), strict=False))
        depth = next((at for at, (one, other) in enumerate(pairs) if one != other), len(pairs) - 1)
        (file, start), (other, end) = pairs[depth]
        for first in file.statements_at(start) if file is other and start <= end else []:
            siblings = file.siblings(first)
            for last in (each for each in file.statements_at(end) if each in siblings):
                return Step(file, siblings[siblings.index(first) : siblings.index(last) + 1], self.setup.names[depth])
        raise NoEdit("The forward and the backward pass are not in one function.")

    def before_loop(self, code: str) -> Edit:
        """A call on the model, which `code` has as {}, in the outermost function that has a name for it."""
        for (file, line), name in zip(self.stack("forward"), self.setup.names, strict=True):
            statements = file.statements_at(line)
            loops = [each for each in statements if isinstance(each, cst.For | cst.While)]
            target = (loops or statements[:1])[-1]
            if name and name.rpartition(".")[2] not in edits.assigned(target):
                return edits.insert_before(file, target, code.format(name))
        raise NoEdit("No variable holds the model before the training loop.")

    def after_imports(self, code: str) -> Edit:
        """A setting for the whole process. Spawned workers run that line too."""
        file, line = self.stack("backward")[0]
        body = [each for each in file.module.body if edits.is_import(each) and file.line(each) < line]
        if not body:
            raise NoEdit(f"{file.path.name} has no imports to put a setting below.")
        return edits.insert_after(file, body[-1], code, "import torch", apart=True)

    def trainer_argument(self, name: str, value: Any) -> list[Change]:
        """In the call that makes the trainer's settings, or on the command line where that is what it reads."""
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if self.calls("trainer", "parse_args|^parse$|CLI$|^cli_main$"):
            return [f"--{'trainer.' * (self.trainer == 'lightning')}{name}={text}"]
        for file, call in self.calls("trainer", "^instantiate$"):
            return [f"++{file.code(call.args[0].value).partition('.')[2]}.{name}={text}"]
        made = self.call("trainer", "Trainer$|Arguments$|Args$|Config$")
        return [made.set_keyword(name, f'"{value}"' if isinstance(value, str) else repr(value))]
