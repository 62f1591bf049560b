"""A Lightning run whose gradients show its batches."""

import lightning
import torch
from torch.utils.data import DataLoader

from cbs_jax.integrations.lightning import BatchSizeCallback


class Module(lightning.LightningModule):
    """The gradient of its one weight is the mean of the batch."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.sizes = torch.nn.Parameter(torch.zeros(())), [], []

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight * batch.mean()

    def validation_step(self, batch):
        return self.weight * batch.mean()

    def on_before_optimizer_step(self, optimizer):
        self.sizes.append(len(self.seen) - sum(self.sizes))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=14)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(folder, ramp, *callbacks, checkpoint=None, **settings):
    module, data = Module(), DataLoader(torch.arange(38.0), 2)
    trainer = lightning.Trainer(
        default_root_dir=folder,
        callbacks=[BatchSizeCallback(ramp=ramp), *callbacks],
        **{"accumulate_grad_batches": 4, "max_steps": 14, "logger": False} | settings,
    )
    trainer.fit(module, data, data, ckpt_path=checkpoint)
    return trainer, module
