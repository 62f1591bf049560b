"""A small model for `Trainer`, which keeps its own record of what it trained on."""

import random

import numpy as np
import torch
from transformers import Trainer, TrainingArguments, set_seed

LENGTH = 6


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(10, 4)
        self.head = torch.nn.Linear(4, 10)
        self.seen = []  # The examples, tokens and loss of each micro-batch.
        self.spoil = lambda microbatch, loss: loss

    def forward(self, input_ids, attention_mask, labels):
        # Evaluating draws from every generator, and training depends on every one.
        noise = torch.rand(()) + random.random() + np.random.random()
        hidden = self.embedding(input_ids) + (0.01 * noise if self.training else 0)
        logits = self.head(hidden)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        if self.training:
            self.seen.append((input_ids.numel() // LENGTH, int(attention_mask.sum()), loss.item()))
            loss = self.spoil(len(self.seen), loss)
        return {"loss": loss}


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(10, (count, LENGTH), generator=generator)
    return [{"input_ids": x, "attention_mask": (x > 1).long(), "labels": 9 - x} for x in rows]


HELD_OUT = texts(16, seed=1)


def loss_on(model, data=HELD_OUT):
    with torch.no_grad():
        return model.eval()(**torch.utils.data.default_collate(data))["loss"].item()


def make(folder, *callbacks, given=(), kind=Trainer, **settings):
    set_seed(0)
    usual = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "max_steps": 11,
        "save_strategy": "no",
        "seed": 7,
        "use_cpu": True,
        "report_to": [],
    }
    arguments = TrainingArguments(str(folder), **usual | settings)
    data = {"train_dataset": texts(38, seed=0), "eval_dataset": HELD_OUT} | dict(given)
    return kind(Model(), arguments, callbacks=list(callbacks), **data)
