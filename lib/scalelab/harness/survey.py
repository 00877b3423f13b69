"""Runs the blocks that are not timed, and fills in what a training uses: memory, FLOPs, the GPU's time and tokens."""

import math
import random
from collections import Counter
from contextlib import suppress
from statistics import fmean

from scalelab.harness.messages import GROWTH, KNOBS, LENGTHS, MEMORY, Block, BlockReport, LoaderChange, Memory, Switches
from scalelab.harness.training import Training
from scalelab.harness.trial import Unsuited, run
from scalelab.links.link import FREE
from scalelab.results.format import Share

LOOK_S = 0.4  # of untouched passes, for each kind of look
MOST_STEPS = 8
MOST_SHARES = 12
SAMPLING_S = 0.5
MOST_BATCHES = 128
NOTICEABLE_PADDING = 0.15
LEAST_GROWTH_BYTES = 2**15  # in a step. That is 30 GiB in a million


def _passes(training: Training, most_steps: int) -> int:
    """Whole steps, unless a step is a long row of micro-batches."""
    steps = LOOK_S / training.step_s
    if steps < 1 and training.passes_per_step > 2:
        return max(2, math.ceil(steps * training.passes_per_step))
    return training.passes_per_step * min(most_steps, math.ceil(steps))


def _look(training: Training, what: str, passes: int) -> BlockReport:
    """The first rank's report."""
    switches = Switches(looks_at=what)  # type: ignore[arg-type]
    return training.launch.run(Block(passes, switches=switches), 30 * training.step_s)[0]


def count(training: Training) -> None:
    """It comes before the rounds, so that what is still alive after them is known to be kept."""
    launch = training.launch
    usage = training.usage
    usage.on_gpu = launch.on_gpu
    count_tokens(training)
    rows = training.loader.batch_size if training.loader else None
    values = {"workers": training.loader_workers, "batch": rows, "accumulation": training.passes_per_step}
    training.knobs = launch.ask(KNOBS, values, usual_s=training.step_s)[0]
    usage.knobs = {topic: knob.name for topic, knob in training.knobs.items()}
    training.places |= {topic: knob.place for topic, knob in training.knobs.items() if knob.place}
    note_memory(training)
    if len(launch.first.gpus) > 1:  # nn.DataParallel's threads would not be seen
        return
    passes = _passes(training, 2)
    counted = _look(training, "tensors", passes).counted
    if counted:
        usage.weights_bytes, usage.gradients_bytes, usage.optimizer_bytes = counted.held
        usage.activations_bytes = counted.most_bytes
        holders = Counter(counted.holders).most_common(MOST_SHARES)
        usage.holders = [Share(amount=size, place=place, name=name) for (place, name), size in holders if size]
        per_step = training.passes_per_step / passes
        if training.is_uneven and counted.elements:
            per_step = (
                training.per_step(math.prod(batch.shape) for batch in training.ranks[0].inputs) / counted.elements
            )
        usage.flops = {precision: per_step * flops for precision, flops in counted.flops.items()}
        usage.recomputed_flops = per_step * counted.recomputed_flops
        usage.attention = counted.attention
    if not training.compiles:
        more = _passes(training, MOST_STEPS)
        passes += more
        seconds = Counter(_look(training, "modules", more).modules_s)
        usage.modules = [Share(amount=s / seconds.total(), name=name) for name, s in seconds.most_common(MOST_SHARES)]
    behind = -passes % training.passes_per_step
    if behind:  # so that blocks end where steps do
        launch.run(Block(behind), training.step_s)
    if (usage.padding_share or 0) - usage.trimmed_share > NOTICEABLE_PADDING and not training.is_slow:
        read_lengths(training, SAMPLING_S)


def count_tokens(training: Training) -> None:
    usage = training.usage
    counts = [batch.tokens for batch in training.ranks[0].inputs if batch.tokens]
    if counts:
        real, padded, trimmed = map(training.per_step, zip(*counts, strict=True))
        has_own_samples = training.ranks[0].sharding != "tensor parallelism"
        usage.tokens = real * (len(training.ranks) if has_own_samples else 1) * training.replicas
        usage.padding_share = 1 - real / padded
        usage.trimmed_share = 1 - trimmed / padded


def note_memory(training: Training) -> Memory:
    """Of the rank that needs most."""
    memory = max(training.launch.ask(MEMORY, usual_s=training.step_s))
    training.memory = memory
    training.usage.peak_bytes = max(training.usage.peak_bytes, memory.peak_bytes)
    training.usage.capacity_bytes = memory.capacity_bytes
    return memory


def note_growth(training: Training) -> None:
    grown = filter(None, training.launch.ask(GROWTH, usual_s=training.step_s))
    for kept_bytes, on_host, place in sorted(grown, key=lambda each: each.kept_bytes)[-1:]:
        growth_bytes = kept_bytes * training.passes_per_step
        training.usage.growth_bytes = growth_bytes * (growth_bytes >= LEAST_GROWTH_BYTES)
        training.usage.grows_on_host = on_host
        if place and training.usage.growth_bytes:
            training.places["growth"] = place


def time_kernels(training: Training) -> None:
    """No block is timed after this one."""
    usage = training.usage
    steps = min(MOST_STEPS, math.ceil(LOOK_S / training.step_s))
    switches = Switches(replay=bool(training.loader), fabric=FREE if training.launch.request.rehearsed else None)
    with suppress(Unsuited):
        if training.is_uneven and training.loader and not training.is_slow:  # one round replays the same batches
            usage.kernels_step_s = fmean(
                each.total_s for each in training.split(run(training, switches, 0, steps, -1))[0]
            )
        kernels = run(training, switches._replace(looks_at="kernels"), 0, steps, -1, slower=5)[0].kernels
        if kernels:
            usage.kernels = kernels.launched / steps
            usage.kernels_s = kernels.busy_s / steps
            syncs = Counter(kernels.syncs).most_common(MOST_SHARES)
            usage.syncs = [Share(amount=calls / steps, place=place, name=name) for (place, name), calls in syncs]


def read_lengths(training: Training, seconds: float) -> bool:
    """Returns whether those of all samples are known."""
    loader = training.loader
    samples = loader.samples if loader else None
    if samples and not training.lengths:
        training.lengths.update(training.launch.ask(LENGTHS, seconds, usual_s=seconds)[0])
    return len(training.lengths) == samples


def _rows(training: Training) -> int:
    return max(batch.shape[0] for batch in training.loader.batches) if training.loader else 0


def by_length(training: Training) -> LoaderChange | None:
    """Batches of samples that are about as long, in a random order."""
    rows = _rows(training)
    lengths = training.lengths
    indices = sorted(list(lengths)[: MOST_BATCHES * rows], key=lengths.__getitem__)
    batches = list(zip(*[iter(indices)] * rows, strict=False))
    random.Random(0).shuffle(batches)
    return LoaderChange(trim=True, batches=tuple(batches)) if len(batches) >= 8 else None


def doubled(training: Training) -> LoaderChange | None:
    """Batches of twice as many samples."""
    loader = training.loader
    rows = 2 * _rows(training)
    if not loader or not loader.samples or loader.samples < 8 * rows:
        return None
    draws = random.Random(0)
    return LoaderChange(batches=tuple(tuple(draws.sample(range(loader.samples), rows)) for _ in range(MOST_BATCHES)))


def largest_batch(training: Training) -> Memory:
    """The memory after steps on the longest samples that have been read. The script may fail."""
    lengths = training.lengths
    longest = tuple(sorted(lengths, key=lengths.__getitem__, reverse=True)[: _rows(training)])
    if longest:
        with suppress(Unsuited):
            run(training, Switches(loader=LoaderChange(batches=(longest,))), 0, 2, slower=5)
    return note_memory(training)
