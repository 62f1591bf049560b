"""An ordinary Lightning script, on made-up data. Its one line for cbs_jax is the callback."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from cbs_jax.integrations.lightning import BatchSizeCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", default="runs")
args = parser.parse_args()


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), args.lr)


torch.manual_seed(0)
x = torch.randn(20_000, 64) / torch.arange(1, 65).sqrt()
y = x.sum(1, keepdim=True) + 0.1 * torch.randn(20_000, 1)
train = DataLoader(TensorDataset(x[512:], y[512:]), args.batch_size, shuffle=True)
held_out = DataLoader(TensorDataset(x[:512], y[:512]), 512)

lightning.seed_everything(args.seed)
trainer = lightning.Trainer(
    max_steps=args.steps, devices=1, default_root_dir=args.out, callbacks=[BatchSizeCallback()]
)
trainer.fit(Regression(), train, held_out)
