"""The parameters that the studies share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

from scalelab.errors import BadInput
from scalelab.results.arguments import Repeats, Seconds, Text, absolute
from scalelab.results.format import Machine
from scalelab.timing.machine import worker_kind
from scalelab.timing.rounds import TIMEOUT_S
from scalelab.workloads import images, vision
from scalelab.workloads.models import MODELS


def _known_model(name: str) -> str:
    if name not in MODELS:
        raise ValueError(f"the models are {', '.join(MODELS)}")
    if name in vision.MODELS:
        vision.require("It")
    return name


def _usable_images(data: str) -> str:
    if data == "cifar10":
        vision.require("It")
    if data in images.NAMED:
        return data
    images.list_folder(data)
    return absolute(data)


ModelName = Annotated[str, AfterValidator(_known_model)]


class Common(BaseModel):
    """What every study takes. Each study's `defaults` fills in what has no value here."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    device: Literal["auto", "cpu", "cuda"] = "auto"
    data: Annotated[Text, AfterValidator(_usable_images)] = "fashion-mnist"
    rounds: Repeats
    block_s: Seconds
    timeout_s: Seconds = TIMEOUT_S

    def check_against(self, machine: Machine) -> None:
        """Refuse values that do not go together, or that this machine cannot run."""


def check_split(name: str, batch: int, workers: list[int], machine: Machine) -> None:
    worker_kind(machine, workers[-1])
    for count in workers:
        if batch % count:
            raise BadInput(f"{name} is {batch}, which cannot be split evenly over {count} workers.")
