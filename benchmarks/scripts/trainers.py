"""A GPT-2 with random weights and random tokens, under the Hugging Face Trainer or under Lightning."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

on_gpu = torch.cuda.is_available()
size = {} if on_gpu else {"n_layer": 2, "n_embd": 96, "vocab_size": 1000}
model = GPT2LMHeadModel(config := GPT2Config(**size))
batch = 16 if on_gpu else 2
data = [{"input_ids": row, "labels": row} for row in torch.randint(config.vocab_size, (50_000, 512 if on_gpu else 64))]

if sys.argv[1] == "lightning":
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    trainer = lightning.Trainer(precision="bf16-mixed" if on_gpu else 32, max_epochs=100, enable_checkpointing=False)
    trainer.fit(Task(), torch.utils.data.DataLoader(data, batch))
else:
    from transformers import Trainer, TrainingArguments

    options = {"per_device_train_batch_size": batch, "num_train_epochs": 100, "save_strategy": "no"}
    Trainer(model, TrainingArguments("out", bf16=on_gpu, use_cpu=not on_gpu, **options), train_dataset=data).train()
