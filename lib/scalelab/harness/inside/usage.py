"""Looks at what the script's steps use, in blocks that are not timed."""

import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from scalelab.harness.inside import memory, source
from scalelab.harness.inside.modules import Modules
from scalelab.harness.inside.tensors import tensors
from scalelab.harness.messages import Counted, Growth, Kernels
from scalelab.harness.setup import Place
from scalelab.sandbox.inside.patching import wrapped

if TYPE_CHECKING:
    from scalelab.harness.inside.probe import Probe


class _Graph:
    """Lives as long as the autograd graph that holds it."""

    def __init__(self) -> None:
        self.stack = source.own_places()


class UsageWatch:
    def __init__(self, probe: "Probe") -> None:
        self.probe = probe
        self._alive: dict[int, Any] = {}
        self._graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self._counted_passes = self._passes_then = self._resident_then = 0

    def look(self, what: str, undo: ExitStack) -> None:
        undo.callback(self.probe.at_pass_end.clear)
        try:
            undo.enter_context(getattr(self, f"_{what}")())
        except Exception as error:  # an older torch, or a profiler of the script's own
            self.probe.report.skip_reasons.append(f"torch refused with {type(error).__name__}")

    def _followed(self, stream: Any, undo: ExitStack) -> Modules:
        modules = Modules(self.probe.watch.models.values(), stream, undo)
        self.probe.at_pass_end.append(partial(modules.turn_to, ""))
        return modules

    @contextmanager
    def _modules(self) -> Iterator[None]:
        with ExitStack() as undo:
            modules = self._followed(self.probe.clock.stream, undo)
            yield
        self.probe.report.modules_s = modules.seconds()

    @contextmanager
    def _tensors(self) -> Iterator[None]:
        from scalelab.harness.inside.ledger import Ledger

        probe = self.probe
        held = memory.held(probe.device)
        memory.report(probe.device)  # keeps the peak so far, since these passes are not the script's usual ones
        with ExitStack() as undo:
            if probe.compiles:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            modules = self._followed(None, undo)
            probe.at_pass_end.append(self._mark_graph)
            ledger = undo.enter_context(Ledger(modules, probe.device, probe.watch.weights()))
            yield
        if probe.device.type == "cuda":
            memory.reset_peak(probe.device)
        self._alive = ledger.alive
        self._counted_passes = probe.block.passes
        self._passes_then = probe.loaders.passes
        self._resident_then = memory.report(memory.HOST).now_bytes
        flops = {} if ledger.misses_flops else dict(ledger.flops)
        sizes = modules.elements, ledger.most_bytes, dict(ledger.holders), held
        probe.report.counted = Counted(flops, ledger.recomputed_flops, *sizes, ledger.attention)

    def _mark_graph(self, loss: Any) -> None:
        if getattr(loss, "grad_fn", None):
            self._graphs.add(loss.grad_fn.metadata.setdefault("kept", _Graph()))

    def growth(self) -> Growth | None:
        """For each pass. What the counted passes made should long have gone, but for the batches that we keep."""
        if not self._counted_passes:
            return None
        kept = [batch for each in self.probe.loaders.sources.values() for batch in [*each.kept, *each._served]]
        ours = {tensor.untyped_storage()._cdata for tensor in tensors(kept)}
        sizes: Counter[tuple[bool, tuple[Place, ...]]] = Counter()
        for key, made in list(self._alive.items()):
            sizes[made.on_host, made.stack] += made.size * (key not in ours)
        grown = []
        for (on_host, stack), _ in sizes.most_common(1):
            kept_bytes = sum(size for (where, _), size in sizes.items() if where == on_host)
            grown.append(Growth(kept_bytes / self._counted_passes, on_host, source.keeper(stack)))
        for graph in list(self._graphs)[:1]:  # its nodes are no tensors
            resident = memory.report(memory.HOST).now_bytes - self._resident_then
            passes = max(1, self.probe.loaders.passes - self._passes_then)
            grown.append(Growth(resident / passes, True, source.keeper(graph.stack)))
        return max(grown, key=lambda each: each.kept_bytes, default=None)

    @contextmanager
    def _kernels(self) -> Iterator[None]:
        """torch's profiler slows every later launch, so this comes last."""
        syncs: Counter[tuple[Place | None, str]] = Counter()

        def warned(message: Any, *_: Any) -> None:
            caller = next(frame for frame in source.running() if "warnings" not in source.module_of(frame))
            if "called a synchronizing" in str(message) and not source.module_of(caller).startswith("scalelab"):
                syncs[source.innermost_place(), caller.f_code.co_name] += 1

        def synchronize(original: Any, *args: Any, **kwargs: Any) -> None:
            if not source.module_of(source.running()[0]).startswith("scalelab"):
                syncs[source.innermost_place(), "synchronize"] += 1
            torch.cuda.set_sync_debug_mode(0)
            original(*args, **kwargs)
            torch.cuda.set_sync_debug_mode(1)

        if torch.autograd._profiler_enabled():
            raise RuntimeError
        profiler: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        with profiler, warnings.catch_warnings(), wrapped(torch.cuda, "synchronize", synchronize):
            warnings.simplefilter("always")
            warnings.showwarning = warned  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode(1)
            yield
            torch.cuda.set_sync_debug_mode(0)
        events = profiler.profiler.kineto_results.events()
        on_gpu = [each for each in events if each.device_type().name == "CUDA" and not each.is_user_annotation()]
        busy_ns = until_ns = 0
        for start_ns, end_ns in sorted(
            (each.start_ns(), each.end_ns()) for each in on_gpu if "nccl" not in each.name()
        ):
            busy_ns += max(0, end_ns - max(start_ns, until_ns))
            until_ns = max(until_ns, end_ns)
        self.probe.report.kernels = Kernels(busy_ns / 1e9, len(on_gpu), dict(syncs))
