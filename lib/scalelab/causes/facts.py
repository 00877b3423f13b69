"""What a diagnosis has seen of the script, beside its samples. docs/results.md says how it is stored."""

from pydantic import BaseModel

from scalelab.results.format import Experiment


class Facts(BaseModel):
    """Of the largest count. The numbers are an experiment's `facts`, and the texts its `notes`."""

    surveyed_step_s: float
    ranks: int
    batch_known: bool = False
    machines: int = 1
    one_machine: bool = True
    passes_per_step: int = 1
    syncs_per_step: int = 1
    grad_bytes: float = 0
    cores_per_rank: float = 1
    replicas_per_card: int = 0
    forced_sockets: bool = False  # by us, so that ranks can share a GPU
    data_parallel: bool = False
    model_cards: int = 0  # that one worker's model is spread over
    streams: bool = False
    uneven: bool = False  # its batches differ in shape
    epoch_steps: float = 0
    checkpoint_s: float = 0
    checkpoint_steps: float = 0
    unfinished_checkpoint_s: float = 0
    evaluation_s: float = 0
    uneven_steps: int = 0  # these three are a BatchSizes
    larger_was_late: int = 0
    size_ratio: float = 1
    baseline_input_share: float | None = None  # by its lines, where there is no loader
    asks_for_rank: bool = False
    transport_hung: bool = False
    repeated_rounds: int = 0
    restarts: int = 0
    needed_s: float = 0  # the budget, if it was too small

    repetition: str = ""
    sharding: str = ""
    backend: str = ""
    trainer: str = ""
    socket_switches: str = ""
    network_switches: str = ""
    debug_variables: str = ""
    rehearsed_links: str = ""
    trains_apart: str = ""
    streams_differ: str = ""
    busy_programs: str = ""
    blocked_write: str = ""
    blocked_connection: str = ""
    workers: str = ""  # a sentence on a count that was not reached
    # Clauses that say why:
    no_loader: str = ""
    no_lines: str = ""
    apart: str = ""  # the counts ran one after the other
    unfinished: str = ""

    @classmethod
    def of(cls, experiment: Experiment) -> "Facts":
        notes = {topic.replace("-", "_"): text for topic, text in experiment.notes.items()}
        return cls.model_validate(experiment.facts | notes)

    def add_to(self, experiment: Experiment) -> None:
        for name, value in self.model_dump(exclude_unset=True, exclude_none=True).items():
            if not isinstance(value, str):
                experiment.facts[name] = float(value)
            elif value:
                experiment.notes[name.replace("_", "-")] = value
