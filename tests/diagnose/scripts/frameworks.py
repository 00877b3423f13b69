"""The same small job under Lightning, Accelerate or the Hugging Face Trainer, each saving checkpoints as it goes."""

import os
import sys

import torch
from helpers import summarise
from torch import nn
from torch.utils.data import DataLoader

framework, folder = sys.argv[1:]
torch.manual_seed(0)
data = [{"x": row, "labels": row.sum()} for row in torch.randn(640, 8)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x)[:, 0] - labels).square().mean()}


if framework == "lightning":
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch)["loss"], sync_dist=True)
            summarise(self)  # hook
            return loss

        def validation_step(self, batch):
            self.log("held_out", self.model(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    devices = int(os.environ.get("WORLD_SIZE", 1))
    trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=10_000, default_root_dir=folder)
    loader = DataLoader(data, 8)  # loader
    trainer.fit(Task(), loader, DataLoader(data[:64], 32))
elif framework == "accelerate":
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Model()
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), DataLoader(data, 4, shuffle=True)  # loader
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    while True:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
                summarise(model)  # hook
        accelerator.save_state(folder)
else:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Summaries(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            summarise(model)  # hook

    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 10**6}
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        save_steps=25,  # checkpoint
        save_total_limit=1,
        dataloader_num_workers=0,  # loader
        **options,
    )
    Trainer(Model(), arguments, train_dataset=data, callbacks=[Summaries()]).train()
