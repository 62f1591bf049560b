"""An ordinary PyTorch training script. It prints the callbacks' lines itself."""

import argparse
import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from cbs_jax import load_data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--lr", type=float, default=0.003)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--eval-every", type=int, default=10)
args = parser.parse_args()

torch.manual_seed(args.seed)
images, labels = load_data("mnist5k").train
x, y = torch.tensor(images).flatten(1) / 255, torch.tensor(labels).long()
loader = DataLoader(TensorDataset(x, y), args.batch_size, shuffle=True)
model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), args.lr)

last_step = args.epochs * len(loader)
run = {"global_batch_size": min(args.batch_size, len(x)), "learning_rate": args.lr}
run |= {"parameters": sum(weights.numel() for weights in model.parameters())}
run |= {"max_steps": last_step, "seed": args.seed}
step = examples = 0
for _ in range(args.epochs):
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        step += 1
        examples += len(inputs)
        if step % args.eval_every == 0 or step == last_step:
            with torch.no_grad():
                loss = nn.functional.cross_entropy(model(x), y).item()
            print(json.dumps({"step": step, "loss": loss, "examples": examples, **run}), flush=True)
