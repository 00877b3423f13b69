"""What the script's process holds, and a note on the moment at which it asks for more than there is."""

import atexit
import gc
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from scalelab.harness.connection import tell
from scalelab.harness.inside import knobs, source
from scalelab.harness.inside.tensors import tensors
from scalelab.harness.messages import Held, Memory, Shortage
from scalelab.harness.setup import Place
from scalelab.sandbox.inside.patching import wrap

if TYPE_CHECKING:
    from scalelab.harness.inside.probe import Probe

HOST = torch.device("cpu")
HOST_SHORTAGE = re.compile(r"can't allocate memory: you tried to allocate (\d+) bytes")
reset_peak = torch.cuda.reset_peak_memory_stats  # torch's own, which forgets the peak
_peaks: dict[int, tuple[int, int]] = {}  # by GPU, from before the script has reset them


def report(device: torch.device) -> Memory:
    if device.type != "cuda":
        with suppress(OSError):  # getrusage would count the process that has started this one
            kib = dict(re.findall(r"Vm(HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text()))
            peak, now = (1024 * int(kib.get(name, 0)) for name in ("HWM", "RSS"))
            return Memory(max(peak, now), max(peak, now), now)
        return Memory(0, 0)
    allocated, reserved = _peaks.get(device.index, (0, 0))
    allocated = max(allocated, torch.cuda.max_memory_allocated(device))
    reserved = max(reserved, torch.cuda.max_memory_reserved(device))
    _peaks[device.index] = allocated, reserved
    capacity = torch.cuda.get_device_properties(device).total_memory
    allowed = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(device)
    return Memory(allocated, reserved, torch.cuda.memory_allocated(device), int(capacity * allowed))


def _bytes(held: Iterable[Any], device: torch.device) -> int:
    """A storage counts once, however many views it has."""
    parts = [getattr(each, "_local_tensor", each) for each in held if torch.is_tensor(each)]
    dense = [each._values() if each.is_sparse else each for each in parts if each.device == device]
    storages = {}
    for each in dense:
        with suppress(RuntimeError, ValueError):  # a lazy or a quantized weight has no storage of its own
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    return sum(storages.values())


def held(device: torch.device) -> Held:
    """Of all modules and optimizers, also those of a frozen model, or of one that has not run yet."""
    owners = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module | torch.optim.Optimizer)]
    weights, buffers, states = (
        [value for owner in owners for value in vars(owner).get(name, {}).values() if value is not None]
        for name in ("_parameters", "_buffers", "state")
    )
    gradients = [weight.grad for weight in weights if weight.is_leaf]
    moments = [each for state in states for each in tensors(state)]
    return Held(*(_bytes(each, device) for each in (weights + buffers, gradients, moments)))


def attach(probe: "Probe") -> None:
    def keep_peak(original: Any, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_initialized():
            report(torch.device("cuda", torch.cuda.current_device()))
        original(*args, **kwargs)

    def on_gpu(index: int, wanted_bytes: int, *_: int) -> None:
        _tell(probe, torch.device("cuda", index), wanted_bytes, source.innermost_place(), source.own_frames())

    def on_host() -> None:
        for wanted in HOST_SHORTAGE.findall(str(getattr(sys, "last_value", ""))):
            frames = [frame for frame, _ in traceback.walk_tb(sys.last_traceback) if source.own_file(frame)][::-1]
            lines = [(source.own_file(frame), line) for frame, line in traceback.walk_tb(sys.last_traceback)]
            _tell(probe, HOST, int(wanted), next((each for each in lines[::-1] if each[0]), None), frames)

    def cut(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if loader.batch_size:
            loader.batch_sampler.batch_size = vars(loader)["batch_size"] = min(loader.batch_size, most_rows)

    wrap(torch.cuda, "reset_peak_memory_stats", keep_peak)
    atexit.register(on_host)
    if hasattr(torch._C, "_cuda_attach_out_of_memory_observer"):
        torch.cuda._lazy_call(partial(torch._C._cuda_attach_out_of_memory_observer, on_gpu))
    most_rows = probe.assignment.request.most_rows
    if most_rows:
        wrap(torch.utils.data.DataLoader, "__init__", cut)


def _tell(probe: "Probe", device: torch.device, wanted_bytes: int, place: Place | None, frames: list[Any]) -> None:
    with suppress(Exception):  # the script must get its own error
        memory = report(device)
        scattered_bytes = others_bytes = 0
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            scattered_bytes = torch.cuda.memory_reserved(device) - memory.now_bytes
            others_bytes = (total - free - torch.cuda.memory_reserved(device)) * (free < wanted_bytes)
        batches = probe.watch.batches
        busiest = sorted(batches.values(), key=len)[-1:] if probe.watch.main_source() else list(batches.values())[-1:]
        rows = max((batch.shape[0] for each in busiest for batch in each), default=0)
        knob = knobs.report({"batch": rows or None}, frames).get("batch")
        rows = knob.value if knob else rows
        spare = scattered_bytes, others_bytes
        script = Path(sys.argv[0]).name
        note = Shortage(wanted_bytes, memory, held(device), *spare, probe.loaders.passes, rows, knob, place, script)
        tell(probe.assignment.address, note)
