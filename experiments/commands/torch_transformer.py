"""The built-in transformer in eager PyTorch, with fused attention and a fused optimizer.

Its arguments are a file of text, and a JSON list with each run's batch size, steps and rate.
"""

import json
import sys
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import cbs_jax as cbs

WIDTH, DEPTH, HEADS, CONTEXT, VOCABULARY, EVAL_BATCH = 64, 2, 2, 64, 256, 128


def make_model() -> Any:
    def normed(features: int) -> Any:
        return nn.Sequential(nn.RMSNorm(WIDTH, eps=1e-6), dense(WIDTH, features))

    def dense(inputs: int, features: int) -> Any:
        layer = nn.Linear(inputs, features, bias=False)
        nn.init.normal_(layer.weight, std=inputs**-0.5)
        return layer

    def block() -> Any:
        wide = nn.Sequential(normed(4 * WIDTH), nn.GELU("tanh"), dense(4 * WIDTH, WIDTH))
        return nn.ModuleList([normed(3 * WIDTH), dense(WIDTH, WIDTH), wide])

    tables = [nn.Embedding(rows, WIDTH) for rows in (VOCABULARY, CONTEXT)]
    for embedding in tables:
        nn.init.normal_(embedding.weight, std=0.02)
    return nn.ModuleList(
        [*tables, nn.ModuleList(block() for _ in range(DEPTH)), normed(VOCABULARY)]
    )


def loss(model: Any, tokens: Any, labels: Any) -> Any:
    embed, positions, blocks, output = model
    x = embed(tokens) + positions.weight
    for project, mix, wide in blocks:
        heads = project(x).view(len(x), CONTEXT, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + mix(attended.transpose(1, 2).flatten(2))
        x = x + wide(x)
    return functional.cross_entropy(output(x).flatten(0, 1), labels.flatten())


def final_loss(train: list[Any], test: list[Any], size: int, steps: int, rate: float) -> float:
    torch.manual_seed(0)
    model, n = make_model(), len(train[0])
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    order = torch.cat([torch.randperm(n) for _ in range(size * steps // n + 1)])
    for rows in order.split(size)[:steps]:
        optimizer.zero_grad()
        loss(model, *(x[rows] for x in train)).backward()
        optimizer.step()
        schedule.step()
    with torch.inference_mode():
        batches = zip(*(x.split(EVAL_BATCH) for x in test), strict=True)
        return float(sum(loss(model, x, y) * len(x) for x, y in batches) / len(test[0]))


def main() -> None:
    torch.set_flush_denormal(True)
    text = cbs.load_text(sys.argv[1], context=CONTEXT)
    train, test = (
        [torch.from_numpy(np.array(x, np.int64)) for x in part or ()]
        for part in (text.train, text.test)
    )
    runs = [{"final_loss": final_loss(train, test, *run)} for run in json.loads(sys.argv[2])]
    print(json.dumps({"runs": runs}))


if __name__ == "__main__":
    main()
