"""For a script that runs out of memory: starts it again with smaller batches, to find the largest that fits."""

from typing import Any

from scalelab.causes.breakdown import EXPERIMENT, STUDY
from scalelab.causes.facts import Facts
from scalelab.harness import survey, warmup
from scalelab.harness.budget import OutOfTime
from scalelab.harness.failures import RanOut, ScriptFailed
from scalelab.harness.launch import Launch
from scalelab.harness.messages import Block, Shortage
from scalelab.harness.progress import say
from scalelab.harness.shown import add_source
from scalelab.harness.training import Training
from scalelab.results.format import Experiment, OutOfMemory, Point, Result, Usage, new_result
from scalelab.timing.machine import describe_machine

STEADY_PASSES = 4  # a script that has made these does not lack room for its usual batch
READING_S = 3


def _fitting(launch: Launch) -> Training:
    """Its first steps and its largest batch."""
    try:
        launch.start()
        training = warmup.first_look(launch)
        if training.is_uneven:
            survey.read_lengths(training, READING_S)
        survey.count(training)
        launch.run(Block(3 * training.passes_per_step), 3 * training.step_s)
        survey.note_growth(training)
        survey.largest_batch(training)
        return training
    finally:
        launch.stop()


def _with_rows(launch: Launch, shortage: Shortage, rows: int) -> Launch:
    """By the user's own flag, where there is one."""
    knob = shortage.knob
    if rows == shortage.rows:
        return launch.varied()
    if knob and knob.is_flag:
        return launch.varied(arguments=(f"{knob.name}={rows}",), most_rows=rows)
    return launch.varied(most_rows=rows)


def _search(launch: Launch, shortage: Shortage, outcome: OutOfMemory) -> Training | None:
    """The batch as it is if that ran for a while, and then halves of it, until one fits."""
    halves = [shortage.rows >> shift for shift in range(1, shortage.rows.bit_length())]
    for rows in [shortage.rows] * (shortage.passes >= STEADY_PASSES) + halves:
        say(f"It ran out of memory: starting it again{f' with a batch of {rows}' * bool(rows)}")
        try:
            training = _fitting(_with_rows(launch, shortage, rows))
            outcome.fitting_rows = rows
            outcome.fitting_peak_bytes = training.usage.peak_bytes
            return training
        except RanOut as failure:
            if rows < shortage.rows and failure.shortage.rows != rows:  # the batch is not what was changed
                break
            outcome.failing_rows = rows
        except ScriptFailed:  # as when the kernel kills it, or BatchNorm gets one sample
            pass
        except OutOfTime:
            break
    return None


def investigate(launch: Launch, shortage: Shortage, parameters: dict[str, Any]) -> Result:
    """A diagnosis with no timings."""
    memory = shortage.memory
    outcome = OutOfMemory.model_validate(shortage, from_attributes=True)
    fitting = _search(launch, shortage, outcome)
    usage = fitting.usage if fitting else Usage()
    usage.out_of_memory = outcome
    usage.on_gpu = bool(memory.capacity_bytes)
    usage.peak_bytes = memory.now_bytes
    usage.capacity_bytes = memory.capacity_bytes
    usage.weights_bytes, usage.gradients_bytes, usage.optimizer_bytes = shortage.held
    usage.activations_bytes = memory.now_bytes * usage.on_gpu  # on a host they cannot be told from the libraries
    usage.knobs = {"batch": shortage.knob.name} if shortage.knob else {}
    point = Point(
        name="as is",
        workload="script",
        strategy="script",
        workers=1,
        worker_kind="gpus" if usage.on_gpu else "cores",
        global_batch=max(1, shortage.rows),
        status="out-of-memory",
    )
    experiment = Experiment(points=[point])
    Facts(surveyed_step_s=0, ranks=1).add_to(experiment)
    places = (fitting.places if fitting else {}) | ({"out-of-memory": shortage.place} if shortage.place else {})
    add_source(experiment, [], places, usage)
    machine = describe_machine("auto" if usage.on_gpu else "cpu")
    result = new_result(
        STUDY, "custom", {"script": launch.cluster.program.bare or shortage.script} | parameters, machine
    )
    result.experiments[EXPERIMENT] = experiment
    return result
