"""Both callbacks follow a ramp in real runs, as the optimizer itself sees them."""

import lightning
import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import cbs_jax as cbs
from cbs_jax.integrations import lightning as for_lightning
from cbs_jax.integrations import transformers as for_transformers
from tests.integrations import with_transformers

pytestmark = pytest.mark.slow

# Its stages begin where no multiple of their accumulation does, and span the ends of epochs.
RAMP = cbs.Ramp({0: (2, 0.5), 22: 6, 58: (16, 2)})
SIZES = [2] * 11 + [6] * 6 + [16] * 3
FACTORS = [0.5] * 11 + [1] * 6 + [2] * 3
SEEN = np.cumsum([0, *SIZES[:-1]])
# The scripts ask for 14 updates of 8 examples, with a linear decay.
RATES = 0.05 * (1 - SEEN // 8 / 14) * FACTORS


@pytest.fixture
def updates():
    """For each step of any optimizer: its rate, its gradient and the weights after it."""
    found = []

    def note(optimizer, *_):
        weights = [x for group in optimizer.param_groups for x in group["params"]]
        flat = (
            torch.cat([x.detach().ravel() for x in own])
            for own in ([x.grad for x in weights], weights)
        )
        found.append((optimizer.param_groups[0]["lr"], *flat))

    hook = register_optimizer_step_post_hook(note)
    yield found
    hook.remove()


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


def fit(folder, *callbacks, ramp=RAMP, checkpoint=None, **settings):
    module, data = Module(), DataLoader(torch.arange(38.0), 2)
    trainer = lightning.Trainer(
        default_root_dir=folder,
        callbacks=[for_lightning.BatchSizeCallback(ramp=ramp), *callbacks],
        **{"accumulate_grad_batches": 4, "max_steps": 14, "logger": False} | settings,
    )
    trainer.fit(module, data, data, ckpt_path=checkpoint)
    return trainer, module


def test_lightning_has_the_planned_batches_and_rates(tmp_path, updates):
    trainer, module = fit(tmp_path)
    rates, gradients, _ = zip(*updates, strict=True)
    assert module.sizes == SIZES
    assert rates == pytest.approx(RATES)
    means = [np.mean(batch) for batch in np.split(np.array(module.seen), SEEN[1:])]
    assert torch.cat(gradients).tolist() == pytest.approx(means)
    assert (trainer.max_steps, trainer.accumulate_grad_batches) == (14, 4)


@pytest.mark.parametrize("step", [5, 11, 18])
def test_lightning_resumes_in_its_stage(tmp_path, updates, step):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    fit(tmp_path, saving)
    updates.clear()
    _, module = fit(tmp_path / "again", checkpoint=tmp_path / f"step={step}.ckpt")
    assert module.sizes == SIZES[step:]
    assert [rate for rate, *_ in updates] == pytest.approx(RATES[step:])


def test_lightning_keeps_a_scripts_epochs(tmp_path):
    _, module = fit(tmp_path, max_steps=-1, max_epochs=2)
    assert module.sizes == SIZES[:18]


def train(folder, ramp=RAMP, checkpoint=None, **settings):
    """The trainer, and the examples of each update."""
    callback, sizes = for_transformers.BatchSizeCallback(ramp=ramp), []
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 14}
    trainer = with_transformers.make(folder, callback, **usual | settings)

    def count(*_):
        sizes.append(sum(x[0] for x in trainer.model.seen) - sum(sizes))

    hook = register_optimizer_step_post_hook(count)
    try:
        trainer.train(checkpoint)
    finally:
        hook.remove()
    return trainer, sizes


def test_transformers_has_the_planned_batches_and_rates(tmp_path, updates, lines_in):
    trainer, sizes = train(tmp_path, eval_strategy="epoch", logging_steps=1)
    assert sizes == SIZES
    assert [rate for rate, *_ in updates] == pytest.approx(RATES)
    history = trainer.state.log_history
    assert [x["learning_rate"] for x in history if "loss" in x] == pytest.approx(RATES)
    assert [x["step"] for x in history if "eval_loss" in x] == [14, 19, 20]
    assert (trainer.args.gradient_accumulation_steps, trainer.state.epoch) == (4, 106 / 38)
    assert lines_in(tmp_path)[-1]["examples"] == 106


def test_a_ramp_of_one_stage_is_the_scripts_run_at_that_size(tmp_path, updates):
    plain = {"lr_scheduler_type": "constant", "max_steps": 4}
    train(tmp_path, ramp=None, **plain)
    train(tmp_path, ramp="0:8", **plain | {"max_steps": 16, "gradient_accumulation_steps": 1})
    assert len(updates) == 8
    torch.testing.assert_close(updates[7][2], updates[3][2])


@pytest.mark.parametrize("step", [5, 11, 18])
def test_transformers_resumes_exactly(tmp_path, updates, step):
    script = {"max_steps": 56, "gradient_accumulation_steps": 1}
    train(tmp_path, save_strategy="steps", save_steps=1, **script)
    whole = updates[step:]
    updates.clear()
    _, sizes = train(tmp_path, checkpoint=str(tmp_path / f"checkpoint-{step}"), **script)
    assert sizes == SIZES[step:]
    torch.testing.assert_close(updates, whole)


def test_transformers_keeps_a_scripts_epochs(tmp_path):
    assert train(tmp_path, max_steps=-1, num_train_epochs=2)[1] == SIZES[:18]


@pytest.mark.parametrize("run", [train, fit])
def test_a_ramp_that_cannot_be_followed_is_refused(tmp_path, run):
    with pytest.raises(ValueError, match="batch of 7.*no multiple of the 2"):
        run(tmp_path, ramp={0: 2, 10: 7})
    cbs.Ramp({0: 2}, learning_rate=0.1).save(tmp_path / "ramp.json")
    with pytest.raises(ValueError, match="learning rate 0.1, not 0.05"):
        run(tmp_path, ramp=tmp_path / "ramp.json")
