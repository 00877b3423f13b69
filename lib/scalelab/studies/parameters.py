"""A study's parameters: which variables they are, what they may hold, and whether they have changed."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, create_model

from scalelab.links.named import Links, fabric_of
from scalelab.report.display import show_caution
from scalelab.report.notebooks import ALWAYS, HEADING, assignments
from scalelab.results.arguments import (
    Ascending,
    Count,
    Counts,
    Listed,
    Number,
    Repeats,
    Seconds,
    Sweep,
    Text,
    WorkerCounts,
    absolute,
    refuse_unknown,
    validated,
)
from scalelab.results.format import Result
from scalelab.results.privacy import shareable
from scalelab.studies.digests import plain
from scalelab.studies.verdicts import shipped_name

PROFILES = {"smoke": (2, 0.01), "quick": (16, 0.05), "full": (32, 0.05)}  # rounds and block_s
PAPERMILLS = "# Parameters\n"  # how the cell begins that papermill adds
PLAIN = (str, int, float, list, tuple, os.PathLike, type(None))
COMMON = {
    "profile": Literal["smoke", "quick", "full"],
    "device": Annotated[Literal["auto", "cpu", "cuda"], BeforeValidator(lambda name: str(name).removesuffix(":0"))],
    "rounds": Repeats,
    "block_s": Seconds,
    "timeout_s": Seconds,
}


def _images(data: Any) -> Any:
    from scalelab.workloads.images import checked

    return checked(os.fspath(data)) if isinstance(data, str | os.PathLike) else data


def _model(model: Any) -> Any:
    from scalelab.workloads import models, vision

    if not callable(model) and model not in list(models.MODELS):
        raise ValueError(f"the models are {', '.join(models.MODELS)}")
    if model in vision.MODELS:
        vision.require("It")
    return model


def _link(link: Any) -> Any:
    fabric_of(TypeAdapter(Links).validate_python(link), 2)
    return link


Even = Annotated[Count, Field(multiple_of=2)]
Rate = Annotated[float, Number, Field(ge=1, le=100_000)]
# A shipped study's parameter has the kind of its default, unless it is listed here.
BY_DEFAULT = {bool: bool, int: Count, float: Seconds, list: Counts}
SHIPPED = {
    **dict.fromkeys(("model", "sweep_model", "crop_model"), Annotated[Any, AfterValidator(_model)]),
    **dict.fromkeys(("seeds", "models", "pair_batch"), Repeats),
    **dict.fromkeys(("batches", "sweep_batches", "op_batches", "message_kib"), Sweep),
    "data": Annotated[Any, AfterValidator(_images)],
    "workers": WorkerCounts,
    "gpus": Repeats,
    "link": Annotated[Any, AfterValidator(_link)],
    "links": Annotated[list[Annotated[Any, AfterValidator(_link)]], Listed, Field(min_length=1)],
    "target_loss": Annotated[float, Number] | None,
    "max_steps": Annotated[Count, Field(ge=30)],
    "target_accuracy": Annotated[float, Number, Field(gt=0, lt=1)] | None,
    "link_mbit_s": Annotated[list[Rate], Listed, Ascending, Field(min_length=1)] | None,
    "clips": Even,
    "split_pairs": Annotated[list[Even], Listed, Ascending, Field(min_length=1)],
    "side": Annotated[Count, Field(ge=128, multiple_of=8)],
    "raft": Literal["large", "small"],
    "weights": Annotated[Text, AfterValidator(lambda text: text if text.isalpha() else absolute(text))],
    "frames_folder": Annotated[Text, AfterValidator(absolute)] | None,
}


def resolve(given: dict[str, Any], defaults: dict[str, Any], result: Result, live: bool) -> dict[str, Any]:
    """Every parameter's value. A live result records them, and a stored one supplies them."""
    rounds, block_s = PROFILES.get(result.profile, PROFILES["quick"])
    common = {"device": "auto", "rounds": rounds, "block_s": block_s, "timeout_s": 300}
    values = given | common | defaults
    given = {name: value for name, value in given.items() if value is not None}
    values |= given | {"profile": result.profile}
    if not live:
        for name, then in result.parameters.items():  # a path or an object was not stored whole, so the given one stays
            kept = name in given and (shareable(given[name], name) == then or re.search("…/|<secret>", str(then)))
            values[name] = given[name] if kept else then
        return values
    kinds: dict[str, Any] = COMMON
    if shipped_name(result.study) and defaults:
        from scalelab.workloads import vision

        kinds = {name: SHIPPED.get(name) or BY_DEFAULT.get(type(each), Any) for name, each in defaults.items()} | kinds
        # Without torchvision, the largest of our own models stands in for one of its models.
        values |= {n: "cnn" for n in defaults.keys() - given if defaults[n] in vision.MODELS and vision.lacking(n)}
    values = checked(values, kinds, result.study)
    result.parameters = shareable({name: value for name, value in values.items() if name != "profile"})
    return values


def checked(values: Mapping[str, Any], kinds: Mapping[str, Any], study: str) -> dict[str, Any]:
    fields: dict[str, Any] = {name: (kinds[name], ...) for name in kinds if name in values}
    model = create_model("Parameters", __config__={"allow_inf_nan": False, "protected_namespaces": ()}, **fields)
    return {**values, **dict(validated(model, values, study))}


def names_in(namespace: Mapping[str, Any]) -> list[str]:
    """What the cells headed "# Parameters" have set. Without such a cell, every variable that holds a plain value."""
    simple = [name for name, value in namespace.items() if isinstance(value, PLAIN) and value != [] and name[0] != "_"]
    headed = [name for cell in filter(HEADING.match, namespace.get("In", [])) for name in assignments(cell)]
    names = [*headed, *(name for name in simple if name in ALWAYS or not headed)]
    return [name for name in dict.fromkeys(names) if name in namespace and name not in ("In", "study")]


def latest_names(namespace: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """What the parameters cell set when it last ran, and what papermill's cell set after it."""
    *_, before, last = [PAPERMILLS, PAPERMILLS, *filter(HEADING.match, namespace.get("In", []))]
    if last.startswith(PAPERMILLS) and not before.startswith(PAPERMILLS):
        return list(assignments(before)), list(assignments(last))
    return list(assignments(last)), []


def check_spelling(namespace: Mapping[str, Any], known: list[str], study: str) -> None:
    """Where a study lists its parameters, one that papermill adds must be among them. The reader may add their own."""
    own, injected = latest_names(namespace)
    refuse_unknown(injected, known + own, study)
    for name in own:
        close = difflib.get_close_matches(name, known, cutoff=0.85)
        if close and name not in known:
            show_caution(f"{name} is not a parameter of {study}. Did you mean {close[0]}?")


def watch(namespace: dict[str, Any], filled: Mapping[str, Any]) -> Callable[[], list[str]]:
    """Put `filled` into the namespace. Returns a function that names the parameters which have changed since."""
    given = {name: plain(namespace.get(name)) for name in [*names_in(namespace), *filled, *ALWAYS]}
    namespace.update(filled)
    used = {name: plain(namespace.get(name)) for name in given}

    def changed() -> list[str]:
        # A parameters cell that is run again as it was takes the defaults out.
        namespace.update({name: filled[name] for name in filled if plain(namespace.get(name)) == given[name]})
        return [name for name in given if plain(namespace.get(name)) != used[name]]

    return changed
