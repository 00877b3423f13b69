"""What the running script shows of itself. The coordinator reads these records too."""

from dataclasses import dataclass, field
from typing import NamedTuple

Place = tuple[str, int]  # an absolute path and a line


class Knob(NamedTuple):
    """Where the user sets a number: on the command line, or in a configuration."""

    name: str  # a flag, or a key with dots
    value: int
    place: Place | None = None  # that defines the flag

    @property
    def is_flag(self) -> bool:
        return self.name.startswith("-")


@dataclass
class Names:
    """What the script's source may call an object, such as its data set, or the parts of that."""

    variables: list[tuple[Place, str]] = field(default_factory=list)  # each with a line of its function; 0 if global
    parameters: set[str] = field(default_factory=set)  # as which a trainer gives it to callbacks
    attributes: set[str] = field(default_factory=set)  # under which other objects hold it
    classes: set[str] = field(default_factory=set)  # the user's, in which it is `self`
    parts: set[str] = field(default_factory=set)  # its attributes that can be changed or called
    values: set[str] = field(default_factory=set)  # its other attributes
    functions: set[str] = field(default_factory=set)  # its own code


@dataclass
class Loading:
    """All that a worker of the training loader gets a copy of."""

    names: Names
    reads: set[str]  # the global and enclosed variables of its code
    samplers: set[str]  # the user's classes
    pins: bool
    streams: bool
    unknown: str  # the class of an object that is not known to survive being copied
    seeds: str  # a function that seeds a generator, or asks which worker runs it
    changed: bool  # since the first step
    first_seed: int  # torch's, when the first loader was opened


@dataclass
class Model:
    names: Names
    hooked: bool
    changed: bool  # since the first step
    foreign: str  # a class of it from a library other than torch and torchvision


@dataclass
class Ddp:
    calls_it: bool
    needless_search: bool
    bucket_views: bool
    bucket_mb: float
    hooked: bool


@dataclass
class Setup:
    files: list[str]  # the user's, that have been imported
    stacks: dict[str, list[Place]]  # the user's lines at each event of the first step, the outermost first
    names: list[str]  # of the model, in each frame of the forward pass
    model: Model
    optimizer_names: Names
    loading: Loading | None = None
    ddp: Ddp | None = None
    lists: set[str] = field(default_factory=set)  # the variables that hold a list or a tuple in the first step
    trainer: str = ""  # "transformers" or "lightning"
    callback: str = ""  # one of the trainer's, from a library, that may change the model
    data_parallel_gpus: int = 0
    visible_gpus: int = 0
    on_current_device: bool = True  # a script that never calls set_device leaves that at GPU 0
    leaves_garbage: bool = False  # only the garbage collector frees some of a step's tensors
    float32: bool = True
    has_bfloat16: bool = False
    could_tf32: bool = False
    convolves: bool = False
    channels_last: bool = False
    cudnn_is_set: bool = False
    optimizer: str = ""
    batch_size: int = 0  # of the training loader, or as the Trainer was given it
    drops_last: bool = False
    sample_labels: bool = False  # a batch has one for each sample, and not for each token
    uneven_loss: bool = False  # it may be a mean over tokens, whose count differs from one micro-batch to the next
    batch_norm: bool = False
    experts: bool = False
    trainer_checkpoints: bool = False  # activations
    eager_config: bool = False  # a Hugging Face model's asks for eager attention
    caps_attention: bool = False
    fused: bool | None = False  # None if the optimizer could be, and the script has not said
