"""Both callbacks follow a ramp in real runs, as the optimizer itself sees them."""

import dataclasses

import numpy as np
import pytest

import cbs_jax as cbs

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
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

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


def fit(folder, *callbacks, ramp=RAMP, **settings):
    from tests.integrations import ramped_lightning

    return ramped_lightning.fit(folder, ramp, *callbacks, **settings)


def test_lightning_has_the_planned_batches_and_rates(tmp_path, updates):
    trainer, module = fit(tmp_path)
    rates, gradients, _ = zip(*updates, strict=True)
    assert module.sizes == SIZES
    assert rates == pytest.approx(RATES)
    means = [np.mean(batch) for batch in np.split(np.array(module.seen), SEEN[1:])]
    assert list(map(float, gradients)) == pytest.approx(means)
    assert (trainer.max_steps, trainer.accumulate_grad_batches) == (14, 4)


@pytest.mark.parametrize("step", [5, 11, 18])
def test_lightning_resumes_in_its_stage(tmp_path, updates, step):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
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
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from cbs_jax.integrations.transformers import BatchSizeCallback
    from tests.integrations import with_transformers

    callback, sizes = BatchSizeCallback(ramp=ramp), []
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
    lines = lines_in(tmp_path)
    assert (lines[0]["global_batch_size"], lines[-1]["examples"]) == (2, 106)


def test_a_ramp_of_one_stage_is_the_scripts_run_at_that_size(tmp_path, updates):
    plain = {"lr_scheduler_type": "constant", "max_steps": 4}
    train(tmp_path, ramp=None, **plain)
    train(tmp_path, ramp="0:8", **plain | {"max_steps": 16, "gradient_accumulation_steps": 1})
    assert len(updates) == 8
    np.testing.assert_allclose(updates[7][2], updates[3][2], rtol=1e-6)


@pytest.mark.parametrize("step", [5, 11, 18])
def test_transformers_resumes_exactly(tmp_path, updates, step):
    train(tmp_path, save_strategy="steps", save_steps=1)
    whole = updates[step:]
    updates.clear()
    _, sizes = train(tmp_path, checkpoint=str(tmp_path / f"checkpoint-{step}"))
    assert sizes == SIZES[step:]
    assert [rate for rate, *_ in updates] == pytest.approx(RATES[step:])
    np.testing.assert_array_equal(updates[-1][2], whole[-1][2])


def test_transformers_keeps_a_scripts_epochs(tmp_path):
    assert train(tmp_path, max_steps=-1, num_train_epochs=2)[1] == SIZES[:18]


@pytest.mark.parametrize("run", [train, fit])
def test_a_ramp_that_cannot_be_followed_is_refused(tmp_path, run):
    with pytest.raises(ValueError, match="batch of 7.*no multiple of the 2"):
        run(tmp_path, ramp={0: 2, 10: 7})
    cbs.Ramp({0: 2}, learning_rate=0.1).save(tmp_path / "ramp.json")
    with pytest.raises(ValueError, match="learning rate 0.1, not 0.05"):
        run(tmp_path, ramp=tmp_path / "ramp.json")


def test_the_exports_follow_the_plans_ramp(tmp_path, monkeypatch):
    from tests.integrations import ramped_lightning, with_transformers
    from tests.planning import test_ramps as planning

    monkeypatch.chdir(tmp_path)
    short = {"ramp": RAMP, "microbatch_size": 1, "examples": 106}
    planned, found = dataclasses.replace(planning.PLANNED, **short), {}
    exec(planning.exported("transformers", ramp=planned), found)
    args = dataclasses.replace(found["args"], per_device_train_batch_size=2)  # One device, not two.
    model, data = with_transformers.Model(), with_transformers.texts(38, seed=0)
    trainer = with_transformers.Trainer(
        model, args, train_dataset=data, callbacks=found["callbacks"]
    )
    assert (trainer.train().global_step, 2 * len(model.seen)) == (len(SIZES), 106)

    exec(planning.exported("lightning", ramp=planned), found)
    settings = found["trainer_settings"] | {"devices": 1}
    module, data = ramped_lightning.Module(), ramped_lightning.DataLoader(np.arange(38.0), 2)
    ramped_lightning.lightning.Trainer(**settings).fit(module, data)
    assert module.sizes == SIZES


def test_a_checkpoint_of_another_ramp_or_of_none_is_refused(tmp_path):
    train(tmp_path / "plain", ramp=None, save_strategy="steps", save_steps=5)
    with pytest.raises(ValueError, match="had no ramp"):
        train(tmp_path, checkpoint=str(tmp_path / "plain/checkpoint-5"))
    fit(tmp_path, max_steps=5)[0].save_checkpoint(tmp_path / "ramped.ckpt")
    with pytest.raises(ValueError, match="had the ramp 0:2x0.5/"):
        fit(tmp_path, ramp=None, max_steps=30, checkpoint=tmp_path / "ramped.ckpt")


def test_the_schedule_ends_with_the_data_though_the_scripts_epochs_end_short(tmp_path, updates):
    train(tmp_path, ramp="0:2", max_steps=-1, num_train_epochs=2, gradient_accumulation_steps=9)
    assert updates[-1][0] == pytest.approx(0.05 / 6)


def test_the_factor_is_taken_off_at_the_end(tmp_path):
    trainer, _ = train(tmp_path, lr_scheduler_type="constant")
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.05)
