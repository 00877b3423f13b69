"""The reader's own models, rows and losses, in this process."""

from functools import partial

import pytest
import torch
from torch import nn

from scalelab import BadInput, Setting, workload
from scalelab.timing import training
from scalelab.timing.runner import Runner, explained
from scalelab.workloads.batches import as_tensors
from tests.helpers import CPU

X = torch.randn(240, 6, generator=torch.Generator().manual_seed(0))
CLASSES = (X[:, 0] > 0).long()
TOKENS = [{"input_ids": [(n + at) % 11 for at in range(8)]} for n in range(60)]
LABELLED = [row | {"labels": row["input_ids"], "text": "words", "idx": n} for n, row in enumerate(TOKENS)]


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=16, n_layer=1, n_head=2, n_positions=8))


def step(net):
    setting = Setting("one", net, batch=4).on(CPU)
    with explained(setting):
        (runner := Runner(setting)).run(1)
    return runner


def test_a_hugging_face_model_trains_on_its_own_loss():
    net = workload(model := gpt().eval(), LABELLED)
    inputs, targets = as_tensors(net.data(), net.collate)
    own = model(input_ids=inputs["input_ids"], labels=targets).loss
    assert step(net).job.loss(net.model()(inputs), targets) == own and net.has_dicts


@pytest.mark.parametrize(
    "given",
    [
        lambda: workload(
            gpt,
            TOKENS,
            collate=lambda rows: {k: torch.tensor([r["input_ids"] for r in rows]) for k in ("input_ids", "labels")},
        ),
        lambda: workload(gpt, [({"input_ids": torch.arange(8)}, 1)] * 9, loss=lambda out, _: out.logits.mean()),
        lambda: workload(
            nn.Linear(6, 2), [{"pixels": x.double().numpy(), "label": int(y)} for x, y in zip(X, CLASSES, strict=True)]
        ),
        lambda: workload(
            nn.Linear(1, 2),
            ["some", "text"],
            collate=lambda rows: {"x": torch.ones(len(rows), 1), "label": torch.zeros(len(rows)).long()},
        ),
    ],
)
def test_the_usual_forms_of_dicts_train(given):
    assert step(given()).job.optimizer.state


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: workload(gpt, TOKENS), "returned no loss, and the rows have no labels"),
        (lambda: workload(gpt, [{"input_ids": [1] * n} for n in (2, 3)]), "'input_ids' differ in length"),
        (lambda: workload(gpt, [{"text": "a", "label": 1}]), "Tokenize their text"),
        (lambda: workload(gpt, {"train": TOKENS, "test": TOKENS}), "not a dict of train, test"),
        (lambda: workload(nn.Linear(6, 2), list(X)), "must be a pair"),
        (lambda: workload(nn.Linear(6, 2), [(X[0], 1), (X[0, :3], 1)]), "can be stacked into a batch"),
        (lambda: workload(nn.Linear(5, 2), (X, CLASSES)), r"must take a batch of the data, here float32 \[4, 6\]"),
        (lambda: workload(nn.Linear(6, 1), (X, X[:, :2])), "Give a loss: the default"),
        (lambda: workload(nn.Linear(6, 6), (X, X), loss=lambda a, b: a - b), "into one number"),
        (lambda: workload(nn.Linear(6, 2), (X, CLASSES), optimizer=lambda: None), "optimizer must be a function"),
        (lambda: workload(lambda: nn.Linear(6), (X, CLASSES)), "a function that builds one"),
        (lambda: workload("cnn", LABELLED), "needs pairs of an image and a class"),
    ],
)
def test_a_wrong_model_data_or_loss_gets_one_line(given, message):
    with pytest.raises(BadInput, match=message) as raised:
        step(given())
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("model", [gpt, gpt()])
def test_columns_that_the_model_does_not_take_are_left_out_where_they_cannot_be_collated(model):
    ragged = [row | {"ner_tags": [0] * (n % 59), "image": object()} for n, row in enumerate(LABELLED)]
    for rows, columns in [(ragged, set()), (LABELLED, {"idx"})]:
        net = workload(model, rows)
        assert set(as_tensors(net.data(), net.collate)[0]) == {"input_ids", "labels", *columns}
        assert step(net).job.optimizer.state


def test_a_packed_batch_trains_whole_and_is_never_split():
    def pack(rows):
        return dict.fromkeys(("input_ids", "labels"), torch.tensor([[n for row in rows for n in row["input_ids"][:2]]]))

    net = workload(gpt, TOKENS, collate=pack)
    assert step(net).job.optimizer.state
    with pytest.raises(BadInput, match=r"shape \[1, 8\] cannot be split in 2"):
        Runner(Setting("halves", net, batch=4, micro_batches=2).on(CPU)).run(1)
    with pytest.raises(BadInput, match="does not pack"):
        training.pilot(Setting("one", net, batch=4, max_steps=30).on(CPU), 0)


def test_an_accuracy_that_guessing_reaches_is_no_target():
    def target(classes):
        one = Setting("one", workload(partial(nn.Linear, 6, 2), (X, classes)), batch=8, max_steps=60, loader_workers=0)
        return training.pilot(one.on(CPU), 0)[1]

    assert target(CLASSES)["target_accuracy"] > 0.8
    assert list(target((torch.arange(240) % 10 == 0).long())) == ["target_loss"]  # one class is nine tenths


def test_a_strategys_own_failure_is_not_blamed_on_the_workload():
    setting = Setting("one", workload(nn.Linear(6, 2), (X, CLASSES)), lambda job: 1 / 0).on(CPU)
    with pytest.raises(ZeroDivisionError), explained(setting):
        Runner(setting)


@pytest.mark.parametrize(
    "given",
    [
        lambda: workload(partial(nn.Linear, 6, 1), (X, 500 * X[:, :1]), loss=nn.MSELoss()),
        lambda: workload(gpt, LABELLED, optimizer=partial(torch.optim.AdamW, lr=0.002)),
    ],
)
def test_a_model_that_is_no_classifier_trains_to_a_loss_that_the_pilot_sets(given):
    one = Setting("one", given(), batch=8, max_steps=30, loader_workers=0)
    lr, target = training.pilot(one.on(CPU), 0)
    run = training.train(one.vary(lr=lr, max_steps=200, noise_scale=True, **target).on(CPU), 1)
    assert run.reached and run.loss <= target["target_loss"] and run.accuracy is None and 3 < run.steps < 200
    assert not training.train(one.vary(lr=lr, target_loss=-1).on(CPU), 1).reached
    with pytest.raises(BadInput, match="give target_loss"):
        training.train(one.vary(target_accuracy=0.9).on(CPU), 1)
