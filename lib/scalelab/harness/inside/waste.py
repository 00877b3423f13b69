"""Calls and debugging switches that cost time and change no result. An experiment can leave each of them out."""

import gc
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from scalelab.harness.inside import places
from scalelab.harness.messages import Waste
from scalelab.sandbox.inside.patching import wrap

SLOW_VALUES = {"CUDA_LAUNCH_BLOCKING": "1", "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}


class WasteWatch:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self._left_out = ""
        self._detects = False

    def attach(self) -> None:
        wrap(gc, "collect", partial(self._call, "gc", 0))
        wrap(torch.cuda, "empty_cache", partial(self._call, "empty_cache", None))
        self._set_anomaly = wrap(torch, "set_anomaly_enabled", self._anomaly)

    def _call(self, name: str, instead: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not places.is_scripts_call():
            return original(*args, **kwargs)
        self.calls[name] += 1
        places.note(name)
        return instead if self._left_out == name else original(*args, **kwargs)

    def _anomaly(self, original: Any, mode: bool, *args: Any, **kwargs: Any) -> None:
        if places.is_scripts_call():
            self._detects = mode
            if mode:
                places.note("anomaly")
        original(mode and self._left_out != "anomaly", *args, **kwargs)

    @contextmanager
    def without(self, name: str) -> Iterator[None]:
        self._left_out = name
        checks_nan = torch.is_anomaly_check_nan_enabled()
        self._set_anomaly(self._detects and name != "anomaly", checks_nan)
        yield
        self._left_out = ""
        self._set_anomaly(self._detects, checks_nan)

    def report(self) -> Waste:
        """The calls since the last report. It is asked at the end of a backward pass."""
        calls = dict(self.calls)
        self.calls.clear()
        variables = [f"{name}={slow}" for name, slow in SLOW_VALUES.items() if os.getenv(name, "").upper() == slow]
        return Waste(calls, self._detects, variables)
