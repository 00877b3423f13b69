"""Follows which of the model's larger modules is running, in the forward and in the backward pass."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch.utils._pytree import tree_leaves

from scalelab.harness.inside.tensors import arrays
from scalelab.timing.clock import Clock

LARGER = re.compile(r"(?:(?:^|\.)[^.\d][^.]*)*(?:(?:^|\.)\d+(?:\.[^.]+)?)?")  # down to the parts of a numbered layer


class Modules:
    """An operation counts with the innermost module. In the backward pass, those between two count with the later."""

    def __init__(self, models: Iterable[Any], stream: Any, undo: ExitStack) -> None:
        self.clock = Clock(stream)
        self.running = [""]
        self.elements = 0  # in the models' first inputs
        for model in models:
            for path, module in model.named_modules():
                if LARGER.fullmatch(path):
                    short = re.sub(r"\d+", "*", re.sub(r"^.*?([^.]+\.\d)", r"\1", path))
                    name = f"{short} ({type(module).__name__})" if short.strip("*") else type(module).__name__
                    with suppress(RuntimeError):  # TorchScript takes no hooks
                        enter = partial(self._enter, name)
                        undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                        undo.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def _enter(self, name: str, _: Any, *given: Any) -> None:
        if self.running == [""]:
            self.elements += next((math.prod(each.shape) for each in arrays(given)), 0)
        self.clock.mark(self.running[-1])
        self.running.append(name)

    def _leave(self, _: Any, __: Any, output: Any) -> None:
        name = self.running.pop() if len(self.running) > 1 else ""
        self.clock.mark(name)
        for node in filter(None, (getattr(each, "grad_fn", None) for each in tree_leaves(output))):
            if node.metadata.setdefault("module", name) is name:
                node.register_prehook(partial(self.turn_to, name))

    def turn_to(self, name: str, _: Any) -> None:
        self.clock.mark(self.running[-1])
        self.running[-1] = name

    def seconds(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for name, seconds in self.clock.spans():
            totals[name] += seconds
        self.clock.marks.clear()
        return {name: seconds for name, seconds in totals.items() if name}
