"""The exported settings, run by the trainers themselves."""

import pytest

import cbs_jax as cbs

pytestmark = pytest.mark.slow


@pytest.fixture
def plan():
    """Its few updates take more than one epoch."""
    table = [
        {"batch_size": size, "steps": round(2 + 120 / size), "learning_rate": 0.01}
        for size in (2, 4, 8, 16, 32, 64)
    ]
    found = cbs.plan(table, device_counts=1, microbatch_size=4)
    assert found.decisions[0].setup.accumulation > 1
    return found


def test_transformers_trains_the_planned_batch(plan, tmp_path, monkeypatch):
    from transformers import Trainer, TrainerCallback

    from tests.integrations.with_transformers import Model, texts

    monkeypatch.chdir(tmp_path)
    setup, namespace, model, updates = plan.decisions[0].setup, {}, Model(), []
    exec(plan.export("transformers"), namespace)

    class Counter(TrainerCallback):
        def on_optimizer_step(self, *_, optimizer, **__):
            updates.append((sum(x[0] for x in model.seen), optimizer.param_groups[0]["lr"]))

    data = texts(5 * setup.batch_size + 1, seed=0)
    Trainer(model, namespace["args"], train_dataset=data, callbacks=[Counter()]).train()
    seen, rates = zip(*updates, strict=True)
    assert seen == tuple(range(setup.batch_size, setup.examples + 1, setup.batch_size))
    assert max(rates) == setup.learning_rate


def test_lightning_trains_the_planned_batch(plan, tmp_path, monkeypatch):
    import lightning
    import torch

    monkeypatch.chdir(tmp_path)
    setup, namespace, batches, updates = plan.decisions[0].setup, {}, [], []
    exec(plan.export("lightning"), namespace)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            batches.append(len(batch))
            return self.layer(batch).square().mean()

        def on_before_optimizer_step(self, optimizer):
            updates.append(sum(batches))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), namespace["learning_rate"])

    data = torch.ones(5 * setup.batch_size + 1, 1)
    loader = torch.utils.data.DataLoader(data, **namespace["loader_settings"])
    lightning.Trainer(**namespace["trainer_settings"], accelerator="cpu").fit(Module(), loader)
    assert updates == list(range(setup.batch_size, setup.examples + 1, setup.batch_size))
