"""Hugging Face's conventions: rows and batches are dicts, which a model takes as keywords and answers with its loss."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from scalelab.errors import BadInput
from scalelab.workloads.batches import Batch

LABELS = ("label", "label_ids")  # the Trainer's other names for "labels"


def _stacked(name: str, values: list[Any]) -> Tensor:
    tensors = [torch.as_tensor(value) for value in values]
    if len({tensor.shape for tensor in tensors}) > 1:
        raise BadInput(
            f"The rows' {name!r} differ in length. Pad them, or give a collator that does, "
            "as in workload(model, data, collate=DataCollatorWithPadding(tokenizer))."
        )
    return torch.stack(tensors).to(torch.float32 if tensors[0].dtype == torch.float64 else tensors[0].dtype)


def _is_text(value: Any) -> bool:
    return isinstance(value, str | None) or (isinstance(value, list) and any(isinstance(each, str) for each in value))


def collated(collate: Any, columns: set[str] | None, rows: list[Any]) -> Batch:
    """The whole dict as the input, and its labels as the targets. Text beside tokens is left out, as by the Trainer."""
    if columns:
        rows = [{name: value for name, value in row.items() if name in columns} for row in rows]
    if isinstance(rows[0], Mapping) and (collate is None or "input_ids" in rows[0]):
        rows = [{name: value for name, value in row.items() if not _is_text(value)} for row in rows]
    batch = collate(rows) if collate else {name: _stacked(name, [row[name] for row in rows]) for name in rows[0]}
    batch = {"labels" if name in LABELS else name: value for name, value in batch.items()}
    if not any(torch.is_tensor(value) for name, value in batch.items() if name != "labels"):
        raise BadInput("The rows hold no numbers to train on. Tokenize their text, or give a collator that does.")
    return batch, batch.get("labels", torch.empty(len(rows), 0))


class Keywords(nn.Module):
    """Calls a model with those entries of a dict that its forward names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        inner = model.get_base_model() if hasattr(model, "peft_config") else model  # type: ignore[operator]
        self.names = set(inspect.signature(inner.forward).parameters)

    def forward(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping):
            return self.model(inputs)
        if self.names & inputs.keys():
            return self.model(**{name: value for name, value in inputs.items() if name in self.names})
        features = [value for name, value in inputs.items() if name != "labels"]
        return self.model(features[0] if len(features) == 1 else inputs)


def scores(outputs: Any) -> Any:
    return outputs.get("logits") if isinstance(outputs, Mapping) else outputs


def default_loss(outputs: Any, targets: Any) -> Tensor:
    """The model's own, where it returns one, and else cross-entropy."""
    if isinstance(outputs, Mapping) and "loss" in outputs:
        return outputs["loss"].mean()  # nn.DataParallel gathers one for each replica
    if not targets.numel():
        raise BadInput(
            "The model returned no loss, and the rows have no labels. Add a column “labels”, or give a collator "
            "that makes them, such as DataCollatorForLanguageModeling."
        )
    return nn.functional.cross_entropy(scores(outputs), targets)
