"""A study's parameters: which variables they are, what they may hold, and whether they have changed."""

import ast
import difflib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, create_model

from scalelab.errors import BadInput
from scalelab.report import display
from scalelab.report.notebooks import HEADING, assignments
from scalelab.results import arguments as types
from scalelab.studies.inputs import describe

PROFILES = {
    "smoke": (2, 0.01),
    "quick": (16, 0.05),
    "full": (32, 0.05),
}  # rounds and block_s, unless a study has its own
COMMON = {
    "profile": Literal["smoke", "quick", "full"],
    "device": Literal["auto", "cpu", "cuda"],
    "rounds": types.Repeats,
    "block_s": types.Seconds,
    "timeout_s": types.Seconds,
}


def _images(data: Any) -> str:
    from scalelab.workloads.images import checked

    if not isinstance(data, str | os.PathLike):
        raise ValueError("it is a name or a folder. For your own data set, set mine = workload(model, data)")
    return checked(os.fspath(data))


def _model(model: Any) -> Any:
    from scalelab.workloads import models, vision

    if not callable(model) and model not in list(models.MODELS):
        raise ValueError(f"the models are {', '.join(models.MODELS)}")
    if model in vision.MODELS:
        vision.require("It")
    return model


def installed(default: Any) -> Any:
    """Without torchvision, the largest of our own models stands in for one of its models."""
    from scalelab.workloads import vision

    return "cnn" if isinstance(default, str) and default in vision.MODELS and vision.lacking("") else default


def _weights(weights: str) -> str:
    if weights not in ("random", "pretrained") and not os.path.isfile(weights := types.absolute(weights)):  # noqa: PTH113
        raise ValueError('it should be "random", "pretrained" or a state-dict file')
    return weights


Even = Annotated[types.Count, Field(multiple_of=2)]
Rate = Annotated[float, types.Number, Field(ge=1, le=100_000)]
_SHIPPED_BY_TYPE: list[tuple[Any, str]] = [
    (Annotated[Any, AfterValidator(_images)], "data"),
    (Annotated[Any, AfterValidator(_model)], "model sweep_model crop_model"),
    (types.Count, "batch crop_batch large_batch worker_batch global_batch width large_width"),
    (types.Count, "warmup_steps call_steps pairs iterations"),
    (types.Repeats, "seeds models pair_batch"),
    (types.Counts, "loader_workers model_counts"),
    (types.Sweep, "batches sweep_batches op_batches message_kib"),
    (types.WorkerCounts, "workers"),
    (types.Seconds, "time_limit_s"),
    (bool, "emulate"),
    (Annotated[types.Count, Field(ge=30)], "max_steps"),
    (Annotated[float, types.Number, Field(gt=0, lt=1)] | None, "target_accuracy"),
    (Annotated[list[Rate], types.Listed, types.Ascending, Field(min_length=1)] | None, "link_mbit_s"),
    (Even, "clips"),
    (Annotated[list[Even], types.Listed, types.Ascending, Field(min_length=1)], "split_pairs"),
    (Annotated[types.Count, Field(ge=128, multiple_of=8)], "side"),
    (Literal["large", "small"], "raft"),
    (Annotated[types.Text, AfterValidator(_weights)], "weights"),
    (Annotated[types.Text, AfterValidator(types.absolute)] | None, "frames_folder"),
]
SHIPPED = {name: kind for kind, names in _SHIPPED_BY_TYPE for name in names.split()}


def checked(values: Mapping[str, Any], kinds: Mapping[str, Any], study: str) -> dict[str, Any]:
    fields: dict[str, Any] = {name: (kinds[name], ...) for name in values if name in kinds}
    config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    return dict(values) | dict(types.validated(create_model("Parameters", __config__=config, **fields), values, study))


def names_in(namespace: Mapping[str, Any]) -> list[str]:
    """What the cells headed "# Parameters" have set. Without such a cell, every variable that holds a plain value."""
    if not (cells := [cell for cell in namespace.get("In", []) if HEADING.match(cell)]):
        plain = (str, int, float, list, tuple, os.PathLike, type(None))
        return [
            name for name, value in namespace.items() if isinstance(value, plain) and name[0] != "_" and name != "In"
        ]
    return list({name: 0 for cell in cells for name, _ in assignments(cell) if name in namespace})


def check_spelling(namespace: Mapping[str, Any], known: list[str], study: str) -> None:
    """Where a study lists its parameters, one that papermill adds must be among them. The reader may add their own."""
    cells = [cell for cell in namespace.get("In", []) if HEADING.match(cell)]
    injected = len(cells) > 1 and cells[-1].startswith("# Parameters\n") and not cells[-2].startswith("# Parameters\n")
    own = [name for name, _ in assignments(cells[-1 - injected])] if cells else []
    if injected:
        types.refuse_unknown([name for name, _ in assignments(cells[-1])], [*known, *own], study)
    for name in (name for name in own if name not in known):
        for close in difflib.get_close_matches(name, known, n=1, cutoff=0.85):
            display.show_caution(f"{name} is not a parameter of {study}. Did you mean {close}?")


def watch(namespace: dict[str, Any], filled: Mapping[str, Any]) -> Callable[[], None]:
    """Put `filled` into the namespace. Returns a function that refuses any later change to a parameter."""
    given = {name: describe(namespace.get(name)) for name in [*names_in(namespace), *filled]}
    namespace.update(filled)
    used = {name: describe(namespace.get(name)) for name in given}

    def check() -> None:
        headed = any(map(HEADING.match, namespace.get("In", [])))
        for name in {*given, *(names_in(namespace) if headed else [])}:
            if (now := describe(namespace.get(name))) == given.get(name) and name in filled:
                namespace[name] = filled[name]  # the parameters cell was run again as it was
            elif now != used.get(name, describe(None)):
                raise BadInput(f"{name} changed after the study's cell ran. Run that cell again, and those below it.")

    return check


def typed(name: str, text: str, default: Any) -> Any:
    """What -p gives, as the kind of value that the notebook has there."""
    if isinstance(default, str):
        return text
    value: Any = {"true": True, "false": False, "none": None, "null": None}.get(text.strip().lower(), text)
    with suppress(ValueError, SyntaxError):
        value = ast.literal_eval(text.strip())
    if isinstance(default, list | tuple) and value is not None and not isinstance(value, list | tuple):
        items = text.strip("[]() ").split("," if "," in text or isinstance([*default, ""][0], str) else None)
        value = [typed(name, item.strip(), [*default, None][0]) for item in items if item.strip()]
    if isinstance(default, int | float) and not isinstance(value, int | float | None):
        raise BadInput(
            f"{name} cannot be {text!r}: it is {'true or false' if isinstance(default, bool) else 'a number'}."
        )
    return list(value) if isinstance(value, tuple) else value
