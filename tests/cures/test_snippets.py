"""The functions that a patch copies into the user's file."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from scalelab.harness.snippets.pad_to_longest import pad_to_longest
from scalelab.harness.snippets.use_cuda_graphs import use_cuda_graphs


@pytest.mark.parametrize(("masks", "longest"), [([[1, 0, 0, 0], [1, 1, 0, 0]], 2), ([[0, 0, 1, 1], [0, 1, 1, 1]], 4)])
def test_only_the_last_columns_of_padding_go(masks, longest):
    rows = [{"ids": torch.arange(4), "mask": torch.tensor(mask), "label": 1, "text": "a"} for mask in masks]
    batch = pad_to_longest(default_collate, "mask", rows)
    assert batch["ids"].tolist() == [list(range(longest))] * 2 and batch["label"].shape == (2,)
    ids, mask = pad_to_longest(default_collate, 1, [(row["ids"], row["mask"]) for row in rows])
    assert ids.shape == mask.shape == (2, longest)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
        self.unused = nn.Linear(1, 1)

    def forward(self, x, target=None):
        logits = self.body(x)
        return {"logits": logits, "best": logits.argmax(1), "loss": nn.functional.cross_entropy(logits, target)}


def test_a_copy_of_a_graphed_model_runs_on_its_own_weights(tmp_path):
    model = nn.Linear(2, 1)
    use_cuda_graphs(model)
    torch.save(model, tmp_path / "whole.pt")
    copies = copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)
    before = model(torch.ones(2)).item()
    model.bias.data += 1
    assert [each(torch.ones(2)).item() for each in copies] == [before] * 2 != [model(torch.ones(2)).item()] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("half", [False, True])
def test_graphs_train_the_same_with_micro_batches_a_short_batch_and_an_evaluation(half):
    def train(model):
        torch.manual_seed(0)
        loader = DataLoader(data, 16, num_workers=2, pin_memory=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        outputs = []
        for _ in range(2):
            for number, (x, y) in enumerate(loader):
                with torch.autocast("cuda", torch.bfloat16, enabled=half):
                    outputs.append(model.train()(x.cuda(), target=y.cuda()))
                outputs[-1]["loss"].backward()
                if number % 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=number % 4 == 1)
            outputs.append(model.eval()(x.cuda(), target=y.cuda()))
        return outputs, model.state_dict()

    data = TensorDataset(torch.randn(200, 8), torch.randint(3, (200,)))
    eager = Net().cuda()
    graphed = copy.deepcopy(eager)
    calls = []
    graphed.body.register_forward_hook(lambda *_: calls.append(1))
    use_cuda_graphs(graphed)
    torch.testing.assert_close(train(graphed), train(eager))
    assert len(calls) == 4 + 2 * 2  # to record; and each epoch's short batch and evaluation
