"""train_many gives what separate training loops give."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler

import scalelab

RATES, SEEDS, STEPS, BATCH = [0.01, 0.03, 0.002], [7, 8, 9], 27, 16
GPU = pytest.mark.gpu
METHODS = [
    ("cpu", "vmap"),
    ("cpu", "in turn"),
    *[pytest.param("cuda", method, marks=GPU) for method in ("vmap in a graph", "graphs on streams", "vmap")],
]
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


def data():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(100, 1, 6, 6, generator=generator).double(), torch.randint(4, (100,), generator=generator)


def network(*more):
    layers = nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), *more, nn.Linear(48, 4)
    return nn.Sequential(*layers).double()


def by_the_book(build, seed, optimizer, loss=nn.functional.cross_entropy):
    torch.manual_seed(seed)
    model, (inputs, targets), generator, losses = build(), data(), torch.Generator().manual_seed(seed), []
    optimizer = optimizer(model.parameters())
    order = torch.cat([torch.randperm(100, generator=generator) for _ in range(STEPS)])
    for indices in order.split(BATCH)[:STEPS]:
        optimizer.zero_grad()
        (value := loss(model(inputs[indices]), targets[indices])).backward()
        optimizer.step()
        losses.append(value.detach())
    return model.state_dict(), torch.stack(losses)


def train(build=network, **options):
    return scalelab.train_many(build, data(), **{"steps": STEPS, "lr": RATES, "seeds": SEEDS, "batch": BATCH} | options)


def assert_matches(trained, build, optimizer=torch.optim.SGD, loss=nn.functional.cross_entropy, **options):
    for model, losses, seed, lr in zip(trained.models, trained.losses, SEEDS, RATES, strict=True):
        expected = by_the_book(build, seed, lambda weights, lr=lr: optimizer(weights, lr=lr, **options), loss)
        # A capturable Adam counts its steps in float32.
        torch.testing.assert_close((model.state_dict(), losses), expected, rtol=1e-4, atol=2e-5, check_device=False)


@pytest.mark.parametrize(("device", "method"), METHODS)
@pytest.mark.parametrize(
    ("name", "optimizer", "options"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}),
        ("adam", torch.optim.Adam, {"weight_decay": 0.01}),
    ],
)
def test_it_matches_separate_trainings_with_batchnorm(device, method, name, optimizer, options):
    trained = train(device=device, method=method, optimizer=name, **options)
    assert (trained.method, trained.note) == (method, "")
    assert_matches(trained, network, optimizer, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_frozen_and_tied_weights_and_a_loss_of_ones_own(device):
    def build():
        model = network(shared := nn.Linear(48, 48), nn.Tanh(), shared)
        model[0].requires_grad_(False)
        return model

    def loss(scores, labels):
        return (scores.sum(1) - labels).abs().mean()

    assert_matches(train(build, device=device, loss=loss), build, loss=loss)


def test_a_transformer_layer_is_stacked():
    def build():
        return network(nn.Unflatten(1, (6, 8)), nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), nn.Flatten())

    trained = train(build, device="cpu")
    assert trained.method == "vmap"
    assert_matches(trained, build)


class Branching(nn.Module):
    def forward(self, features):
        return features * 2 if features.mean().item() > 0.4 else features


class Counting(nn.Module):
    calls = 0

    def forward(self, features):
        self.calls += 1
        return features / self.calls


class Idling(nn.Module):
    """A stack needs a gradient for every weight, but a graph does not."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(1, 1)

    def forward(self, features):
        return features


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("layer", "on_gpu"), [(Branching, "in turn"), (Counting, "in turn"), (Idling, "graphs on streams")]
)
def test_a_model_that_cannot_be_stacked_falls_back_and_says_so(device, layer, on_gpu):
    with pytest.warns(UserWarning, match="Fell back to"):
        trained = train(lambda: network(layer()), device=device)
    assert trained.method == (on_gpu if device == "cuda" else "in turn") and trained.method in trained.note
    assert_matches(trained, lambda: network(layer()))


@GPU
def test_a_model_that_cannot_be_captured_is_still_stacked():
    class Uploading(nn.Module):
        def forward(self, features):
            return features + torch.arange(48).to(features.device) / 48

    with pytest.warns(UserWarning, match="waits for the GPU"):
        trained = train(lambda: network(Uploading()), device="cuda")
    assert trained.method == "vmap"
    assert_matches(trained, lambda: network(Uploading()))


class Fourier(nn.Module):
    """Its tensor is neither a weight nor a buffer, so a stack would use the first copy's for all."""

    def __init__(self):
        super().__init__()
        self.basis = torch.randn(48).double()

    def forward(self, features):
        return features * self.basis


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.rand(()).item()

    def forward(self, features):
        return features * self.scale if self.training else features


class Padded(nn.Embedding):
    def __init__(self):
        super().__init__(3, 48, padding_idx=0)

    def forward(self, features):
        return features + super().forward(torch.zeros(len(features), dtype=torch.long))


class Tallying(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = {"calls": 0}

    def forward(self, features):
        self.tally["calls"] += 1
        return features / self.tally["calls"]


def pruned():
    (layer := nn.Linear(48, 48)).weight.register_hook(lambda gradient: gradient.tril())
    return layer


@pytest.mark.parametrize("layer", [Fourier, Scaled, Padded, Tallying, pruned])
def test_what_a_stack_would_silently_get_wrong_is_not_stacked(layer):
    with pytest.warns(UserWarning, match="Fell back to “in turn”"):
        assert_matches(train(lambda: network(layer()), device="cpu"), lambda: network(layer()))


@GPU
def test_random_numbers_from_the_cpu_are_not_frozen_into_a_graph():
    class LayerDrop(nn.Module):
        def forward(self, features):
            return features if torch.rand(()) > 0.5 else -features

    with pytest.warns(UserWarning, match="on the CPU"):
        assert train(lambda: network(LayerDrop()), device="cuda").method == "in turn"


def test_lazy_weights_follow_their_seed_and_a_frozen_batchnorm_stays_frozen():
    def lazy():
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(4, dtype=torch.double))

    first, second = train(lazy, lr=0.1, seeds=[3, 3], device="cpu").losses
    torch.testing.assert_close(first, second)
    (model := network())[1].eval()
    assert not train(model).models[1][1].running_mean.any()


def test_a_loaders_held_out_samples_are_not_trained_on_and_numpy_is_read():
    inputs, targets = (part.numpy() for part in data())
    assert scalelab.train_many(network().float(), (inputs, targets), steps=2, lr=0.1).losses.isfinite().all()
    inputs[50:] = float("nan")
    loader = DataLoader(list(zip(inputs, targets, strict=True)), sampler=SubsetRandomSampler(range(50)))
    assert scalelab.train_many(network, loader, steps=10, lr=0.1).losses.isfinite().all()


def test_pythons_random_numbers_are_not_shared_between_copies():
    class Jittering(nn.Module):
        def forward(self, features):
            return features + random.random()

    with pytest.warns(UserWarning, match="random numbers"):
        assert train(lambda: network(Jittering())).method == "in turn"


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_differs_by_copy_and_by_step(device):
    inputs, targets = (part[:1] for part in data())
    trained = scalelab.train_many(network(nn.Dropout()), (inputs, targets), steps=32, lr=0, seeds=[1, 2], device=device)
    assert "vmap" in trained.method
    assert trained.losses.unique().numel() == 64


def test_the_given_module_and_the_global_seed_are_left_alone_and_the_copies_are_ordinary():
    before, state = copy.deepcopy((model := network()).state_dict()), torch.get_rng_state()
    first, second = train(model, lr=[0, 0.1], seeds=None, device="cpu").models
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(first[0].weight, model[0].weight) and not torch.equal(second[0].weight, model[0].weight)
    assert all(
        w.is_leaf and w.is_contiguous() and w.untyped_storage().nbytes() == w.nbytes for w in second.parameters()
    )


def test_it_learns_real_images():
    trained = scalelab.train_many(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), "fashion-mnist", steps=100, lr=[0, 0.05]
    )
    still, learning = trained.losses[:, -20:].mean(1)
    assert learning < 1 < 2 < still


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [1, 2]}, "3 learning rates but 2 seeds"),
        ({"lr": -1}, "lr` cannot be"),
        ({"steps": 0}, "steps` cannot be"),
        ({"optimizer": "lion"}, "'sgd' or 'adam'"),
        ({"optimizer": "adam", "momentum": 0.9}, "sgd only"),
        ({"device": "cuda:99"}, "device cannot be"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"build": lambda shared=nn.Linear(48, 48): network(shared)}, "share trainable"),  # noqa: B008
        ({"build": network(pruned())}, "lose the hooks"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(scalelab.BadInput, match=message):
        train(**options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("conv", "rnn"), [("ieee", "ieee"), ("tf32", "ieee")])
def test_the_newer_tf32_switches_are_left_as_they_were(device, conv, rnn):
    cudnn = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn
    try:
        assert train(device=device).method.startswith("vmap")
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (conv, rnn)
    finally:
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before
