"""Gives every launch the same random numbers from its start. Once torch is imported, the recorder goes on with that."""

import os
import random
import sys
import zlib
from itertools import count
from typing import Any

from scalelab.sandbox.inside.patching import after_import, wrap

over: list[bool] = []  # has an entry once the first steps are over
_salt: list[int] = []


def seed_for(*key: Any) -> int:
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    rank = distributed.get_rank() if distributed and joined else os.getenv("RANK")
    return zlib.crc32(repr((rank, _salt, key)).encode())


def install(salt: int) -> None:
    _salt.append(salt)
    generators = count()

    def new_generator(original: Any, seed: Any = None) -> Any:
        return original(seed_for(next(generators)) if seed is None and not over else seed)

    def seed_numpy(module: Any) -> None:
        module.seed(seed_for())
        wrap(module, "default_rng", new_generator)

    random.seed(seed_for())
    after_import("numpy.random", seed_numpy)
