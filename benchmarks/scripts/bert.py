"""BERT-base in float32 under the Hugging Face Trainer, with random weights and random tokens."""

import sys

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

size = {} if torch.cuda.is_available() else {"num_hidden_layers": 2, "hidden_size": 96, "vocab_size": 1000}
model = BertForSequenceClassification(config := BertConfig(**size))
tokens = torch.randint(config.vocab_size, (20_000, 128))
data = [{"input_ids": row, "labels": int(row[0] % 2)} for row in tokens]
arguments = TrainingArguments(
    output_dir=sys.argv[1],
    per_device_train_batch_size=64 if torch.cuda.is_available() else 4,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
)
Trainer(model, arguments, train_dataset=data).train()
