"""A small Lightning module, which keeps its own record of what it trained on."""

import random

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset


def pairs(count, seed):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sum(1, keepdim=True))


TRAIN, HELD_OUT = pairs(38, seed=0), pairs(10, seed=1)


class Steps:
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 2), torch.nn.Linear(2, 1)
        self.seen = []  # The examples and loss of each micro-batch.
        self.spoil = lambda microbatch, loss: loss

    def loss(self, batch):
        # Validating draws from every generator, and training depends on every one.
        noise = torch.rand(()) + random.random() + np.random.random()
        x, y = batch
        hidden = self.first(x) + (0.01 * noise if self.training else 0)
        return torch.nn.functional.mse_loss(self.second(hidden), y)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.seen.append((len(batch[0]), loss.item()))
        self.log("loss", loss)
        return self.spoil(len(self.seen), loss)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))
        self.log("val_penalty_loss", 100.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Model(Steps, lightning.LightningModule):
    pass


def loss_on(model, data=HELD_OUT):
    with torch.no_grad():
        return model.eval().loss(data.tensors).item()


def fit(folder, *callbacks, kind=Model, given=(), package=lightning, spoil=None, **settings):
    package.seed_everything(7)
    model = kind()
    model.spoil = spoil or model.spoil
    usual = {
        "accelerator": "cpu",
        "accumulate_grad_batches": 2,
        "max_steps": 11,
        "logger": False,
        "enable_checkpointing": False,
        "enable_model_summary": False,
    }
    trainer = package.Trainer(default_root_dir=folder, callbacks=[*callbacks], **usual | settings)
    data = {
        "train_dataloaders": DataLoader(TRAIN, 4, shuffle=True),
        "val_dataloaders": DataLoader(HELD_OUT, 4),
    }
    trainer.fit(model, **data | dict(given))
    return trainer, model
