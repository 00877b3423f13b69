"""Puts the probe into a process that has imported torch, and gives it its answers."""

import atexit
import platform
import subprocess
import sys
from functools import partial
from typing import Any

import torch

from scalelab.harness import messages
from scalelab.harness.connection import tell
from scalelab.harness.inside import data_checks, inspector, knobs, meeting, memory, places, recorder
from scalelab.harness.inside.probe import Probe
from scalelab.harness.messages import Address, Assignment, Hardware, Note

# As a lack of memory or a lock can show, also through a launcher. Any other error is the script's own decision.
MAY_BE_CROWDING = (RuntimeError, OSError, MemoryError, subprocess.SubprocessError)


def _note_error(address: Address) -> None:
    """A pipe in a shell script hides the exit status."""
    error: Any = getattr(sys, "last_value", None)
    if error:
        tell(address, Note.RAISED)
        if not isinstance(error, MAY_BE_CROWDING) and not type(error).__module__.startswith("torch."):
            tell(address, Note.REFUSED)


def _hardware(probe: Probe) -> Hardware:
    on_gpu = probe.device.type == "cuda"
    free, total = torch.cuda.mem_get_info(probe.device) if on_gpu else (1, 1)
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if on_gpu else 0))
    described = [(gpu.name, gpu.total_memory, gpu.multi_processor_count) for gpu in gpus]
    return Hardware(described, platform.python_version(), str(torch.__version__), free / total)


def attach(assignment: Assignment, folder: str) -> Probe:
    probe = Probe(assignment)
    probe.answers = {
        messages.WATCHED: probe.watch.report,
        messages.DATASET: partial(data_checks.fingerprints_of_dataset, probe.watch),
        messages.EPOCH: partial(data_checks.read_epoch, probe.watch),
        messages.EPOCH_START_S: probe.loaders.epoch_start_s,
        messages.HARDWARE: partial(_hardware, probe),
        messages.MEMORY: lambda: memory.report(probe.device),
        messages.GROWTH: probe.usage.growth,
        messages.LENGTHS: partial(data_checks.lengths, probe.watch),
        messages.KNOBS: knobs.report,
        messages.PLACES: places.report,
        messages.WASTE: probe.waste.report,
        messages.REST: probe.loaders.rest,
    }
    seeded = assignment.request.seeded
    if seeded:
        probe.answers[messages.RECORDED] = recorder.Recorder(probe, seeded, folder).report
        probe.answers[messages.PASSES_PER_STEP] = recorder.passes_per_step.append
        inspector.install()
        if seeded.inspects:
            probe.answers[messages.SETUP] = inspector.Inspector(probe).report
    if assignment.request.rehearsed:
        from scalelab.harness.inside.rehearser import Rehearser

        Rehearser(probe, assignment.request.rehearsed).attach()
    if torch.distributed.is_available() and assignment.one_machine:
        meeting.install(assignment, folder)
    atexit.register(_note_error, assignment.address)
    memory.attach(probe)
    probe.attach()
    return probe
