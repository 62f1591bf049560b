"""An ordinary Hugging Face script, on made-up text. Its one line for cbs_jax is the callback."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from cbs_jax.integrations.transformers import BatchSizeCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=32, help="for one device")
parser.add_argument("--accumulation", type=int, default=1)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs")
args = parser.parse_args()

set_seed(0)
jumps = torch.randint(1, 4, (20_000, 8))  # Each token is one to three more than the last.
tokens = (torch.randint(64, (20_000, 1)) + jumps.cumsum(1)) % 64
texts = [{"input_ids": row, "labels": row} for row in tokens]

set_seed(args.seed)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2))
settings = TrainingArguments(
    args.out,
    per_device_train_batch_size=args.batch_size,
    gradient_accumulation_steps=args.accumulation,
    per_device_eval_batch_size=256,
    learning_rate=args.lr,
    lr_scheduler_type="constant",
    max_steps=args.steps,
    seed=args.seed,
    use_cpu=True,
)
data = {"train_dataset": texts[512:], "eval_dataset": texts[:512]}
Trainer(model, settings, **data, callbacks=[BatchSizeCallback()]).train()
