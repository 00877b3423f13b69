from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten


def use_cuda_graphs(model: Any) -> None:
    """Replays the model's forward and backward pass as CUDA graphs, for training batches shaped like the first.

    Any other call runs as before, as it does once weights have moved or been frozen.
    The model's Python code runs only while the graphs are recorded.
    """
    if type(model.forward).__name__ == "Forward":
        return
    eager = model.forward
    modules = list(model.modules())
    parameters = list(model.parameters())
    weights = [weight for weight in parameters if weight.requires_grad]
    graphs: dict[str, Any] = {}

    def record(inputs: list[Any], layout: Any) -> None:
        inputs = [each.clone() if torch.is_tensor(each) else each for each in inputs]
        args, kwargs = tree_unflatten(inputs, layout)
        autocast = torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled(), False)

        def forward() -> None:
            with autocast:
                graphs["outputs"], graphs["layout"] = tree_flatten(eager(*args, **kwargs))
            graphs["trained"] = [each for each in graphs["outputs"] if getattr(each, "requires_grad", False)]

        def backward() -> None:
            graphs["seeds"] = [torch.empty_like(each) for each in graphs["trained"]]
            with torch.autocast("cuda", enabled=False):
                graphs["grads"] = torch.autograd.grad(graphs["trained"], weights, graphs["seeds"], allow_unused=True)
            graphs["trained"] = [each.requires_grad if torch.is_tensor(each) else None for each in graphs["outputs"]]
            graphs["outputs"] = [each.detach() if torch.is_tensor(each) else each for each in graphs["outputs"]]

        buffers = [buffer.clone() for buffer in model.buffers()]
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.random.fork_rng([stream.device]), torch.cuda.stream(stream):
            for _ in range(3):
                forward()
                backward()
        torch.cuda.synchronize()
        for buffer, before in zip(model.buffers(), buffers, strict=True):  # such as BatchNorm's statistics
            buffer.copy_(before)
        pool = torch.cuda.graph_pool_handle()
        for run in (forward, backward):
            graphs[run.__name__] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[run.__name__], pool, stream, capture_error_mode="thread_local"):
                run()
        # The graphs read whatever the modules hold now, such as a cached mask, even once that has been replaced.
        graphs.update(inputs=inputs, held=[(dict(vars(each)), list(each.buffers(False))) for each in modules])

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *_: Any) -> Any:
            graphs["forward"].replay()
            graphs["in use"] = True
            outputs = [each.clone() if torch.is_tensor(each) else each for each in graphs["outputs"]]
            pairs = zip(outputs, graphs["trained"], strict=True)
            context.mark_non_differentiable(*(each for each, trained in pairs if trained is False))
            return tuple(outputs)

        @staticmethod
        def backward(_: Any, *grads: Any) -> Any:
            given = [grad for grad, trained in zip(grads, graphs["trained"], strict=True) if trained]
            torch._foreach_copy_(graphs["seeds"], given)
            graphs["backward"].replay()
            graphs["in use"] = False
            copies = iter(torch._foreach_mul([each for each in graphs["grads"] if each is not None], 1))
            return tuple(None if each is None else next(copies) for each in graphs["grads"])

    class Forward:
        def __reduce__(self) -> Any:  # a copy of the model, or a saved one, gets the plain forward()
            return getattr, (model, "forward")

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            inputs, layout = tree_flatten((args, kwargs))
            suits = all(each.is_cuda and not each.requires_grad for each in inputs if torch.is_tensor(each))
            if not (suits and model.training and torch.is_grad_enabled()) or graphs.get("in use"):
                return eager(*args, **kwargs)
            shapes = [(each.shape, each.dtype) if torch.is_tensor(each) else each for each in inputs]
            state = [(each.data_ptr(), each.requires_grad) for each in parameters], [each.training for each in modules]
            kind = shapes, layout, state, torch.is_autocast_enabled()
            if not graphs:
                record(inputs, layout)
                graphs["kind"] = kind
            if kind != graphs["kind"]:
                return eager(*args, **kwargs)
            for recorded, given in zip(graphs["inputs"], inputs, strict=True):
                if torch.is_tensor(given):
                    recorded.copy_(given)
            return tree_unflatten(Replay.apply(*weights), graphs["layout"])

    model.forward = Forward()
