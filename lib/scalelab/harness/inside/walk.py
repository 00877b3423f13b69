"""Walks through all that a loader's worker gets a copy of: the data set, its code, and what that code reads."""

import dis
import inspect
import random
import re
import sys
import zlib
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from scalelab.harness.inside.source import is_users
from scalelab.harness.setup import Names

MOST_ITEMS = 256  # of a container or an array are looked at
ENTRIES = {"__getitem__", "__getitems__", "__getattr__", "__iter__", "__len__", "__call__", "forward", "transform"}
VALUES = str | bytes | int | float | range | None
# Classes with no generator, file position or connection of their own. The attributes of the second kind are walked.
WHOLE = re.compile(
    r"pandas\.|PIL\.|pathlib\.|re\.|enum\.|logging\.|omegaconf\.|numpy\.(generic|dtype|ufunc|_Array)"
    r"|torch\.(dtype|device)|tokenizers\.|transformers\.\w*(tokenization_utils_base|image_processing)"
    r"|datasets\.arrow_dataset\."
)
MADE_OF_PARTS = re.compile(
    r"builtins\.(object|dict|list|tuple|set|frozenset)$|collections\.(Ordered|User|default|abc)|abc\.|typing\."
    r"|argparse\.|types\.SimpleNamespace|torch\.(utils\.data\.dataset|nn)\.|torchvision\.|torchaudio\.transforms"
    r"|timm\.data\.(transforms|auto_augment)|transformers\.(data\.data_collator|trainer_utils)"
)
SEEDING = re.compile(r"(manual_|set_)?seed(_everything|_all)?$|set_(rng_)?state$|get_worker_info$")


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _names_in(code: CodeType, operation: str = "") -> set[str]:
    """All that it mentions, or those of one kind of instruction."""
    steps = [each for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    names = {each.argval for each in steps if each.opname.startswith(operation)}
    return names.union(*(_names_in(each, operation) for each in code.co_consts if isinstance(each, CodeType)))


class Walk:
    def __init__(self, roots: list[Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.state: list[Any] = []  # two walks agree in it if nothing has changed between them
        self.names = Names(attributes={"dataset", "data_source", "train_dataset", "collate_fn"})
        self.reads: set[str] = set()
        self.unknown = ""
        self.seeds = ""
        self._mentioned = set(ENTRIES)
        self._members: list[tuple[str, Any]] = []  # of classes and modules; each counts once some code mentions it
        waiting = list(roots)
        while waiting:
            try:
                parts = [part for each in waiting for part in self._visit(each)]
            except Exception:  # the script's own objects may object to being looked at
                self.unknown = "contents"
                return
            reached = {at for at, (name, _) in enumerate(self._members) if name in self._mentioned}
            waiting = parts + self._attributes([self._members.pop(at) for at in sorted(reached, reverse=True)])

    def _attributes(self, items: Any) -> list[Any]:
        for name, value in items:
            is_value = isinstance(value, VALUES) and value is not None  # a worker may fill that with a container
            (self.names.values if is_value else self.names.parts).add(name)
        return [value for _, value in items]

    def _visit(self, value: Any) -> list[Any]:
        """Notes an object, and returns its parts."""
        if isinstance(value, VALUES):
            self.state.append(hash(repr(value) if isinstance(value, float) else value))
            return []
        if id(value) in self.objects or value is random._inst or value is np.random.mtrand._rand:  # type: ignore[attr-defined]
            return []  # torch seeds those two in each worker
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if inspect.isroutine(value):
            owners = [getattr(value, name, None) for name in ("__self__", "__func__", "__wrapped__")]
            return owners + (self._function(value) if isinstance(value, FunctionType) and is_users(value) else [])
        if isinstance(value, type | ModuleType) and not is_users(value):
            return []
        self.objects[id(value)] = value
        if isinstance(value, type | ModuleType):
            self._members += vars(value).items()
            self.names.classes.add(value.__name__)
            if isinstance(value, ModuleType):
                self.reads |= self._mentioned & vars(value).keys()
            return []
        if isinstance(value, torch.Tensor):
            if value.requires_grad or not value.is_cpu:
                self.unknown = "tensor that is trained or on a GPU"
            self.state.append((id(value), value.is_inference() or value._version))
            return []
        if isinstance(value, np.ndarray):
            self.state.append(zlib.crc32(value.flat[:: 1 + value.size // MOST_ITEMS].tobytes()))
            return []
        return self._instance(value)

    def _instance(self, value: Any) -> list[Any]:
        kinds = type(value).__mro__
        own = [kind for kind in kinds if is_users(kind)]
        foreign = [_full_name(kind) for kind in kinds if kind not in own]
        attributes = getattr(value, "__dict__", {})
        if any(map(WHOLE.match, foreign)):
            return [*own, attributes.get("_format_kwargs")]  # where a Hugging Face data set keeps its transform
        if not all(map(MADE_OF_PARTS.match, foreign)):
            self.unknown = foreign[0]
            return []
        parts = own + self._attributes(attributes.items())
        if isinstance(value, dict | list | tuple | set | frozenset):
            self.state.append(len(value))
            parts += islice(value.values() if isinstance(value, dict) else value, MOST_ITEMS)
        return parts

    def _function(self, function: FunctionType) -> list[Any]:
        self.objects[id(function)] = function
        names = _names_in(function.__code__)
        self._mentioned |= names
        self.names.functions.add(function.__name__)
        seeding = set(filter(SEEDING.match, names)) - ({"manual_seed"} if "Generator" in names else set())
        if seeding and ("initial_seed" not in names or function.__name__ in ENTRIES):  # torch's recipe is right
            self.seeds = function.__name__
        if names & {"environ", "getenv"}:
            self.names.attributes.add("environ")
        variables = sorted(_names_in(function.__code__, "LOAD_GLOBAL"))
        read = {name: function.__globals__.get(name) for name in variables}
        read |= inspect.getclosurevars(function).nonlocals
        self.reads |= read.keys()
        modules = map(sys.modules.get, sorted(_names_in(function.__code__, "IMPORT_NAME")))
        return [*read.values(), *modules, *(function.__defaults__ or ())]
