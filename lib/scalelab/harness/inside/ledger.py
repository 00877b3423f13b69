"""Sees each of torch's operations in a few passes, and counts its FLOPs and the memory that it takes."""

import weakref
from collections import Counter
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

from scalelab.harness.inside import source
from scalelab.harness.inside.modules import Modules
from scalelab.harness.inside.tensors import uses_tf32
from scalelab.harness.setup import Place

aten = torch.ops.aten
# torch's own formulas. It has those for attention only on a GPU.
FORMULAS: dict[Any, Any] = flop_counter.flop_registry | {
    aten._scaled_dot_product_flash_attention_for_cpu: flop_counter.sdpa_flop,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_counter.sdpa_backward_flop,
}
RECURRENT = ("rnn", "lstm", "gru")  # torch has no formula for these, so any total would be wrong


class Made(NamedTuple):
    """A storage that is alive."""

    reference: Any
    size: int
    on_host: bool
    stack: tuple[Place, ...]
    module: str


@cache
def _allocates(operation: Any) -> bool:
    return operation is aten.lift_fresh.default or not any(each.alias_info for each in operation._schema.returns)


def _precision(operation: Any, tensor: torch.Tensor) -> str:
    if tensor.dtype != torch.float32 or not tensor.is_cuda:
        return str(tensor.dtype).removeprefix("torch.")
    cudnn = torch.backends.cudnn
    backend: Any = getattr(cudnn, "conv", cudnn) if "conv" in str(operation) else torch.backends.cuda.matmul
    return "tf32" if uses_tf32(backend) else "float32"


def _as_counted(packet: Any, args: Any) -> Any:
    """Older formulas refuse grouped-query attention, which costs what it would with as many keys as queries."""
    if "scaled_dot_product" not in packet.__name__:
        return args
    heads = args[0].shape[1]
    return [(len(each), heads, *each.shape[2:]) if getattr(each, "ndim", 0) == 4 else each for each in args]


class Ledger(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, modules: Modules, device: torch.device, weights: list[Any]) -> None:
        super().__init__()
        self.modules = modules
        self.on_host = device.type == "cpu"
        self.weight_sizes = {weight.numel() for weight in weights}
        self.flops: Counter[str] = Counter()
        self.recomputed_flops = 0
        self.misses_flops = False
        self.attention = ""
        self.alive: dict[int, Made] = {}
        self.holding: Counter[tuple[Place | None, str]] = Counter()
        self.holders = self.holding.copy()  # at the peak
        self.now_bytes = self.most_bytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):  # it comes back with this rank's part
            return NotImplemented
        output = operation(*args, **kwargs or {})
        if not hasattr(operation, "_overloadpacket"):  # such as flex attention
            self.misses_flops = True
            return output
        in_backward = source.in_backward()
        self._count(operation, args, kwargs or {}, output, in_backward)
        if _allocates(operation):
            for each in output if isinstance(output, tuple | list) else [output]:
                is_dense = type(each) is torch.Tensor and each.layout == torch.strided and not each.is_meta
                if is_dense and not (in_backward and each.numel() in self.weight_sizes):  # that is a gradient
                    self._track(each)
        return output

    def _count(self, operation: Any, args: Any, kwargs: Any, output: Any, in_backward: bool) -> None:
        packet = operation._overloadpacket
        self.misses_flops |= any(word in packet.__name__ for word in RECURRENT)
        if packet is aten._softmax and output.dim() > 2 and output.shape[-1] == output.shape[-2]:
            self.attention = "eager"
        elif "cudnn_attention" in packet.__name__:
            self.attention = "cudnn"
        if packet in FORMULAS:
            try:
                flops = FORMULAS[packet](*_as_counted(packet, args), **kwargs, out_val=output)
            except Exception:  # it would be raised in the script
                self.misses_flops = True
                return
            if in_backward and torch.is_grad_enabled():
                self.recomputed_flops += flops
            else:
                self.flops[_precision(operation, args[packet is aten.addmm])] += flops

    def _track(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self.alive:
            reference = weakref.ref(storage, partial(self._free, storage._cdata))
            stack = tuple(source.own_places())
            made = Made(reference, storage.nbytes(), tensor.is_cpu, stack, self.modules.running[-1])
            self.alive[storage._cdata] = made
            self._book(made, 1)

    def _free(self, key: int, _: Any) -> None:
        self._book(self.alive.pop(key), -1)

    def _book(self, made: Made, sign: int) -> None:
        if made.on_host == self.on_host:
            self.holding[next(iter(made.stack), None), made.module] += sign * made.size
            self.now_bytes += sign * made.size
            if self.now_bytes > self.most_bytes:
                self.most_bytes = self.now_bytes
                self.holders = self.holding.copy()
