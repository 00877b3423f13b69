"""The reader's own model and data."""

import copy
import statistics
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import scalelab
from scalelab.results.points import pick

QUICKLY = {"rounds": 2, "workers": [1, 2], "batch": 4, "device": "cpu"}
TENSORS = torch.randn(10, 3), torch.arange(10) % 2


@pytest.mark.slow
def test_a_local_model_with_its_own_batches_loss_and_optimizer(pool, tmp_path, monkeypatch):
    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def forward(self, inputs):
            return self.layer(inputs["x"]).squeeze(1)

    def collate(rows):
        return {"x": torch.stack(rows)}, torch.stack(rows).sum(1)

    before = copy.deepcopy((model := Regressor()).state_dict())
    loader = DataLoader(list(TENSORS[0]), collate_fn=collate)
    compared = scalelab.compare_strategies(model, loader, loss=nn.MSELoss(), optimizer=torch.optim.Adam, **QUICKLY)

    table = compared.table.set_index("name")
    assert table.global_batch.to_dict() == {"single": 4, "loop": 8, "threads": 8, "dataparallel": 8, "ddp": 8}
    assert table.status["dataparallel"] == "skipped"
    one, ddp = (pick(compared.result.experiments["strategies"], name).samples for name in ("single", "ddp"))
    by_round = [2 * (a.elapsed_s / a.steps) / (b.elapsed_s / b.steps) for a, b in zip(one, ddp, strict=True)]
    assert table.speedup["ddp"] == pytest.approx(statistics.geometric_mean(by_round))
    margin = (max(by_round) / min(by_round)) ** (12.7062 / 2)  # Student's t for two rounds
    assert table.speedup_high["ddp"] / table.speedup_low["ddp"] == pytest.approx(margin**2, rel=1e-3)
    with monkeypatch.context() as notebook:
        notebook.setattr("scalelab.report.display.shell", shell := Mock())
        compared._ipython_display_()
    overview, *figures = (call.args[0] for call in shell().display_pub.publish.call_args_list)
    assert "<table" in overview["text/html"] and ["image/png" in each for each in figures] == [True, True]
    assert "without a GPU" in repr(compared)
    torch.testing.assert_close(model.state_dict(), before)
    compared.save(tmp_path / "mine.json")
    assert scalelab.load_result(tmp_path / "mine.json").experiments["strategies"].points[0].workload == "Regressor"
    page = compared.report(tmp_path / "page").read_text("utf-8")
    assert page.count("<img") == 2 and "“ddp”" in page


def test_strong_scaling_of_a_built_in_model(pool):
    table = scalelab.compare_strategies("mlp", scaling="strong", strategies=["threads"], **QUICKLY).table
    assert list(zip(table.name, table.global_batch, strict=True)) == [("single", 4), ("threads", 4)]


def test_an_error_in_the_model_comes_back_in_one_line(pool):
    with pytest.raises(scalelab.BadInput, match=r"must take a batch of the data.*shapes cannot be multiplied"):
        scalelab.compare_strategies(lambda: nn.Linear(5, 2), TENSORS, **QUICKLY)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (3, TENSORS, {}, "must be a module"),
        ("mpl", TENSORS, {}, "Did you mean mlp"),
        (nn.Linear(3, 2), iter([]), {}, "have a length"),
        (nn.Linear(3, 2), (TENSORS[0], TENSORS[1][:3]), {}, "10 inputs but 3 targets"),
        (nn.Linear(3, 2), TENSORS, {"strategies": ["fsdp"]}, "strategies` cannot be"),
        (nn.Linear(3, 2), TENSORS, {"scaling": "strong", "batch": 5}, "split evenly"),
    ],
)
def test_bad_arguments(model, data, options, message):
    with pytest.raises(scalelab.BadInput, match=message):
        scalelab.compare_strategies(model, data, **QUICKLY | options)
