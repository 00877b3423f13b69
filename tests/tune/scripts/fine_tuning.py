"""A small language model under the Trainer, with checkpointing, tiny micro-batches, eager attention and padding."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

WIDTH = 96
torch.manual_seed(0)


def row(length):
    ids = torch.randint(1, 200, (WIDTH,)) * (mask := (torch.arange(WIDTH) < length).long())
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
config = LlamaConfig(vocab_size=200, attention_dropout=0.1, attn_implementation="eager", **sizes)
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    gradient_checkpointing=True,
    max_steps=100_000,
    save_strategy="no",
    use_cpu="cpu" in sys.argv,
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=[row(4 + n % 36) for n in range(800)])
trainer.train()
