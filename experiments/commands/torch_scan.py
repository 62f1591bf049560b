"""The default scan in PyTorch, with the data in tensors and fused optimizers."""

import numpy as np
import torch
from torch import nn

from experiments.commands import runs


def main() -> None:
    pixels, labels = runs.load()
    x, y = torch.from_numpy(pixels), torch.from_numpy(labels).long()
    torch.set_flush_denormal(True)

    def start(name: str) -> runs.Trainer:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 10))
        for layer in model[::2]:
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
            nn.init.zeros_(layer.bias)
        rate, decay = runs.RATES[name], 0.9 * (name == "momentum")
        optimizer = (
            torch.optim.Adam(model.parameters(), rate, fused=True)
            if name == "adam"
            else torch.optim.SGD(model.parameters(), rate * (1 - decay), decay, fused=True)
        )

        def losses(indices: np.ndarray, reduction: str) -> torch.Tensor:
            rows = torch.from_numpy(indices)
            logits = model(x.index_select(0, rows))
            return nn.functional.cross_entropy(logits, y.index_select(0, rows), reduction=reduction)

        def step(indices: np.ndarray) -> None:
            optimizer.zero_grad()
            losses(indices, "mean").backward()
            optimizer.step()

        def evaluate(indices: np.ndarray) -> np.ndarray:
            with torch.inference_mode():
                return np.asarray(losses(indices, "none"))

        return step, evaluate

    runs.train_all(start, len(y))


if __name__ == "__main__":
    main()
