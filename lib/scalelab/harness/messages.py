"""All that passes between the coordinator and the script's processes. It needs only Python 3.10's own library."""

import signal
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, Literal, NamedTuple, TypeVar

from scalelab.harness.setup import Knob, Place, Setup
from scalelab.links.link import FREE, Fabric, Group, Kind

# Makes a hung script print where it is. Not SIGUSR1 or 2: under Slurm, trainers take those as the cue to requeue.
SHOW_STACK = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else None
IDLE_S = 8
Answer = TypeVar("Answer")
LineKey = tuple[tuple[Place, ...], str, str]  # a stack, a kind and a part, as in results.format.LineCost
Moments = dict[str, tuple[int, list[float], list[float]]]  # the count, means and variances of each tensor's head


class Seeded(NamedTuple):
    """Asks for first steps that can be compared between launches, from the source as it is or patched."""

    sources: dict[str, bytes]  # by real path
    steps: int
    passes_per_step: int
    epoch_steps: int = 0  # after which the first epoch is ended; 0 leaves it whole
    nudge: int = 0  # if not 0, it seeds the dropout, and an error in the first weights as large as bfloat16's
    seed: int = 0  # of all else
    calm: bool = False  # those steps go without dropout
    inspects: bool = False  # it reports its Setup


class Rehearsed(NamedTuple):
    """Asks for one process that stands for rank 0 of many."""

    gpus: int = 0  # or 0 for the command's own count
    gpus_per_node: int = 0  # likewise
    cores: int = 0  # that it may use, or 0 for all
    fabric: Fabric = FREE  # of the blocks that name none
    idle_s: float = IDLE_S  # after which a script that does nothing is taken to wait for another rank


class Request(NamedTuple):
    """How to start the script."""

    copies: int = 0  # of the command, started as torchrun would; or 0 for the command as it is
    limit: int | None = None  # of the GPUs that it sees, of nn.DataParallel's replicas, and of its launcher's ranks
    shares_gpus: int = 0  # this many, among more ranks
    launcher: bool = False  # the command has one of its own, whose count is to be lowered
    slurm: bool = False  # the script needs Slurm's variables
    threads: int = 0  # in each rank, if not the script's own
    unset: tuple[str, ...] = ()  # variables that the command does not inherit
    variables: dict[str, str | None] = {}  # noqa: RUF012  These hold even if the command sets them. None removes one
    arguments: tuple[str, ...] = ()  # added to the command
    most_rows: int = 0  # in a DataLoader's batch, if not the script's own
    seeded: Seeded | None = None
    rehearsed: Rehearsed | None = None


AS_GIVEN = Request()


class Address(NamedTuple):
    """Where the coordinator listens, and for which launch."""

    host: str
    port: int
    token: str
    launch: int


class Assignment(NamedTuple):
    """What each of the script's processes is told."""

    request: Request
    address: Address
    node: int
    gpus: int
    one_machine: bool
    parent: int  # the process that has started the command


class Note(Enum):
    """What any process may report, also before the first step."""

    LAUNCHED = "the command's own launcher has started it as a rank"
    ASKS_FOR_RANK = "it reads its rank from the environment"
    MORE_RANKS_THAN_GPUS = "its local rank names no GPU"
    OWN_WORLD_SIZE = "it wants another world size than it was started with"
    COMPILES = "it calls torch.compile"
    GOT_ARGUMENTS = "the added arguments have reached it"
    RAISED = "it has ended with an exception"
    REFUSED = "that exception is its own decision, and no lack of memory or of a lock"


class Joins(NamedTuple):
    """A note that it has called init_process_group."""

    rank: int
    world_size: int


class StandsFor(NamedTuple):
    """A note on the job that it rehearses."""

    gpus: int
    gpus_per_node: int


class Refusal(NamedTuple):
    """A note that it does what one rank cannot stand for."""

    what: str  # a clause, whose subject is the script
    place: Place | None


class Memory(NamedTuple):
    """Of a GPU, or on a CPU the process's resident size."""

    peak_bytes: int
    reserved_bytes: int  # at the peak of that
    now_bytes: int = 0
    capacity_bytes: int = 0  # of a GPU


class Held(NamedTuple):
    """The bytes that stay from step to step."""

    weights: int
    gradients: int
    optimizer: int


class Shortage(NamedTuple):
    """A note that it has asked for more memory than there is. It may yet recover."""

    wanted_bytes: int
    memory: Memory
    held: Held
    scattered_bytes: int  # that torch has reserved and does not use
    others_bytes: int  # of its GPU, outside torch
    passes: int
    rows: int  # in a batch, if that is known
    knob: Knob | None  # that sets those
    place: Place | None
    script: str


Told = Note | Joins | StandsFor | Refusal | Shortage


class RankInfo(NamedTuple):
    """A rank's first message, after its first backward pass."""

    node: int
    rank: int
    world_size: int
    backend: str
    device: str
    gpus: list[str]  # their UUIDs
    data_parallel: bool
    ddp: bool
    threads: int
    cpus: list[int]
    nccl: dict[str, tuple[str, str]]  # each setting's value, and the file that sets it, or "" for the environment
    script: str


class LoaderChange(NamedTuple):
    workers: int = 0  # persistent ones
    shard: bool = False  # with a DistributedSampler
    trim: bool = False  # pads each batch to its longest row
    batches: tuple[tuple[int, ...], ...] = ()  # these indices, in place of the sampler's


class Switches(NamedTuple):
    """What a block does differently from the script."""

    replay: bool = False
    loader: LoaderChange | None = None
    threads: int = 0
    sync_every: int = 0  # backward passes
    without: str = ""  # "gc", "empty_cache" or "anomaly"
    all_reduce: Literal["", "marked", "shrunk", "dropped", "nccl"] = ""
    alone: bool = False  # one rank computes at a time
    shards: int = 0  # of nn.DataParallel's run, without replicas
    timeline: bool = False
    lines: bool = False
    looks_at: Literal["", "tensors", "modules", "kernels"] = ""
    fabric: Fabric | None = None  # of a rehearsal
    counts_calls: bool = False


AS_IT_IS = Switches()


class Block(NamedTuple):
    """The order to run on, for so many backward passes."""

    passes: int
    untimed: int = 0
    switches: Switches = AS_IT_IS
    goes_on: bool = False  # the next one follows at once, so loader workers do not rest
    full: bool = False  # they resume with a full queue
    round: int | None = None
    lone_rank: int | None = None


class Traced(NamedTuple):
    costs: list[tuple[int, LineKey, float, float, float]]  # the pass, the line, its seconds, events and sleep
    elements: list[int]  # in the model's input, by backward pass
    collective_bytes: int


class Counted(NamedTuple):
    """What the operations of a block came to."""

    flops: dict[str, int]  # by precision
    recomputed_flops: int  # by checkpointing, beyond those
    elements: int  # in the model's first input
    most_bytes: int  # that its tensors held at once, without the gradients
    holders: dict[tuple[Place | None, str], int]  # of those, by line and module
    held: Held
    attention: str


class Kernels(NamedTuple):
    busy_s: float
    launched: int
    syncs: dict[tuple[Place | None, str], int]  # by the user's line, and the function that waits


class Growth(NamedTuple):
    """What is still held of all that a block made."""

    kept_bytes: float
    on_host: bool
    place: Place | None


class Call(NamedTuple):
    """Of a rehearsed collective."""

    kind: Kind
    group: Group
    bytes: int
    place: Place | None


@dataclass
class BlockReport:
    spans: list[tuple[str, float]] = field(default_factory=list)  # phases and their seconds
    skip_reasons: list[str] = field(default_factory=list)  # clauses that say why its switches do not suit the script
    saved: list[int] = field(default_factory=list)  # the timed passes that wrote a checkpoint
    updates: list[list[int]] = field(default_factory=list)  # while it is watched, as in Watched
    traced: Traced | None = None
    counted: Counted | None = None
    kernels: Kernels | None = None
    modules_s: dict[str, float] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    loaders_are_ahead: bool = False
    batches_in_epoch: int | None = None  # of a stream that has run out


class Signal(Enum):
    """What is said during a block."""

    EVALUATING = "the rank is alive"
    TURN = "the lone rank needs the others for a collective"
    GO = "they may catch up"


class Saving(NamedTuple):
    passes: int


class Tokens(NamedTuple):
    """Of a batch."""

    real: int
    padded: int  # with the padding
    trimmed: int  # if it were padded to its longest row


class Batch(NamedTuple):
    passes: int  # the backward passes that had ended
    shape: list[int]  # of the model's first input; of a loader's batch, only its rows
    fingerprints: list[int]
    tokens: Tokens | None = None


class LoaderInfo(NamedTuple):
    batches: list[Batch]
    indices: list[list[int]]
    steerable: bool
    streams: bool
    workers: int
    persistent: bool
    batch_size: int | None
    samples: int | None
    length: int | None
    drawn: int | None  # by its sampler in an epoch
    draws_at_random: bool
    first_wait_s: float
    mask_key: str | int | None = None  # of the attention mask in its batches


class Watched(NamedTuple):
    """A rank's first steps."""

    passes: int
    updates: list[list[int]]  # for each optimizer, the backward passes after which it stepped
    synced: list[int]  # those that DDP all-reduced
    inputs: list[Batch]
    loader: LoaderInfo | None
    sharding: str
    under_hf_trainer: bool
    model_gpus: int
    grad_bytes: int
    weight_moves: list[float]  # of the sums of some tensors


class Waste(NamedTuple):
    calls: dict[str, int]  # since it was last asked
    anomaly: bool
    variables: list[str]


class Hardware(NamedTuple):
    gpus: list[tuple[str, int, int]]  # each one's name, bytes and multiprocessors
    python: str
    torch: str
    free_share: float  # of its GPU's memory


class Recorded(NamedTuple):
    """What a seeded launch computed in its first steps."""

    losses: list[float]
    moves: list[list[float]]  # of a sample of each weight tensor
    draws_from: set[str]  # the global generators that loading a batch uses
    repeats_draws: bool  # its loader workers do
    warmup_s: float  # those steps, without the epoch's end among them
    compiling_s: float
    was_cut: bool  # its first epoch
    crossed: bool  # the steps lie on both sides of an epoch's end
    epoch_end_s: float
    calmed: bool = False  # it had dropout to go without


@dataclass(frozen=True)
class Question(Generic[Answer]):
    """What the ranks can be asked between blocks."""

    name: str


class Reply(NamedTuple):
    value: object


WATCHED: Question[Watched] = Question("watched")
DATASET: Question[tuple[list[int], list[int]]] = Question("dataset")
EPOCH: Question[tuple[int, Moments] | None] = Question("epoch")
EPOCH_START_S: Question[float] = Question("epoch_start_s")
HARDWARE: Question[Hardware] = Question("hardware")
MEMORY: Question[Memory] = Question("memory")
GROWTH: Question[Growth | None] = Question("growth")
LENGTHS: Question[dict[int, int]] = Question("lengths")
KNOBS: Question[dict[str, Knob]] = Question("knobs")
REPLICAS: Question[int] = Question("replicas")
PLACES: Question[dict[str, Place]] = Question("places")
WASTE: Question[Waste] = Question("waste")
REST: Question[None] = Question("rest")
PASSES_PER_STEP: Question[None] = Question("passes_per_step")  # tells a seeded launch that did not know
RECORDED: Question[Recorded] = Question("recorded")
SETUP: Question[Setup] = Question("setup")
