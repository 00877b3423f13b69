"""Says in one line which part of a workload is wrong, and what is expected of it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from scalelab.errors import BadInput
from scalelab.workloads.batches import Fetcher, map_tensors
from scalelab.workloads.keywords import default_loss

if TYPE_CHECKING:
    from scalelab.workloads.recipe import Workload

MODEL = "model must be a module, or a function that builds one without arguments"
DATA = "data must hold (input, target) pairs or dicts that can be stacked into a batch"


@contextmanager
def expecting(what: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if "-packages" not in each.filename and "/scalelab/" not in each.filename]
        place = f" (in {own[-1].name}, line {own[-1].lineno})" if own else ""
        said = " ".join(str(error).split())[:200]
        raise BadInput(f"{what}. It raised {type(error).__name__}: {said}{place}") from None


def _shapes(value: Any) -> str:
    shapes = map_tensors(lambda tensor: f"{tensor.dtype} {list(tensor.shape)}", value)  # type: ignore[arg-type, return-value]
    return str(shapes).replace("'", "").replace("torch.", "")[:200]


def blame(workload: "Workload", batch: int, device: torch.device) -> None:
    """Take one plain step. Returns only if that works."""
    data = workload.data()
    if data is None:
        return
    with expecting(MODEL):
        model = workload.model().to(device)
    with expecting("optimizer must be a function of the weights, as in partial(torch.optim.AdamW, lr=1e-4)"):
        if workload.optimizer:
            workload.optimizer(list(model.parameters())).zero_grad()
    with expecting(DATA):
        loaded = Fetcher(data, workload.collate)[torch.arange(batch) % len(data)]
        inputs, targets = map_tensors(lambda tensor: tensor.to(device), loaded)
    with expecting(f"The model must take a batch of the data, here {_shapes(inputs)}"):
        outputs = model(inputs)
    loss = "loss" if workload.loss else "Give a loss: the default, cross-entropy,"
    with expecting(f"{loss} must turn the output {_shapes(outputs)} and the target {_shapes(targets)} into one number"):
        value = (workload.loss or default_loss)(outputs, targets)
        if value.requires_grad or workload.loss:
            value.backward()
