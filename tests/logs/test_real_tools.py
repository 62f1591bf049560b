"""Logs that the tools themselves wrote. The loss is set by the count of updates, so it is known."""

import math

import pytest

import cbs_jax as cbs
from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import crossings, notes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")

EXAMPLES, EPOCHS = 96, 4
# The loss is 1 after so many updates. An epoch has 24, 12 and 6.
STEPS = {4: 48, 8: 28, 16: 18}


class Counter(torch.nn.Module):
    """SGD at a rate of 1 adds 1 to its weight in each update."""

    def __init__(self, size, nan_from=math.inf):
        super().__init__()
        self.updates = torch.nn.Parameter(torch.zeros(()))
        self.needed, self.nan_from = STEPS.get(size, 99), nan_from

    def forward(self, x, labels=None):
        done = round(self.updates.item()) if self.updates.isfinite() else math.inf
        value = (self.needed - 0.01) / max(done + self.training, 1)
        loss = value + self.updates.detach() - self.updates
        return {"loss": loss * math.nan if done >= self.nan_from else loss}


def train_with_trainer(folder, size, *, nan_from=math.inf, resume=None, **arguments):
    transformers = pytest.importorskip("transformers")
    data, model = [{"x": 0.0, "labels": 0.0}] * EXAMPLES, Counter(size, nan_from)
    given = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": size // 4,
        "num_train_epochs": EPOCHS,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "optim": "sgd",
        "learning_rate": 1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "use_cpu": True,
        "report_to": "none",
    }
    options = transformers.TrainingArguments(str(folder), **given | arguments)
    trainer = transformers.Trainer(model, options, train_dataset=data, eval_dataset=data[:4])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_state()


def test_trainer_with_accumulation_and_a_run_that_diverges(tmp_path):
    for size in STEPS:
        train_with_trainer(tmp_path / f"job{size}", size)
    train_with_trainer(tmp_path / "job32", 32, nan_from=4)
    for _ in "with training_args.bin", "without it":
        for options in {}, {"loss_column": "loss"}:
            runs = read_logs(tmp_path, target=1, **options).runs
            found = {run.batch_size: run.steps for run in runs if run.reached}
            assert found == pytest.approx(STEPS, abs=2 if options else 0)
            assert [run.batch_size for run in runs if run.diverged] == [32]
        (answer,) = cbs.fit(tmp_path, last_loss=True).groups
        assert answer.fixed_examples == EXAMPLES * EPOCHS
        losses = [point.final_loss for point in answer.points]
        assert losses[:3] == pytest.approx([48 / 96, 28 / 48, 18 / 24], rel=0.01)
        for file in tmp_path.rglob("training_args.bin"):
            file.unlink()


def test_trainer_resumed_at_its_own_size_and_at_another(tmp_path):
    for name, later in ("same", 4), ("larger", 16):
        train_with_trainer(tmp_path / name, 4, num_train_epochs=1)
        train_with_trainer(tmp_path / name, later, resume=True, num_train_epochs=8)
    assert crossings(tmp_path) == {4: 48}
    assert "'larger' changes on the way" in notes(tmp_path)


def test_what_trainer_prints_and_its_events(tmp_path, capfd):
    (tmp_path / "printed").mkdir()
    for size in STEPS:
        folder = tmp_path / f"events/bs{size}"
        train_with_trainer(folder, size, report_to="tensorboard", save_strategy="no")
        (folder / "trainer_state.json").unlink()
        (tmp_path / f"printed/bs{size}.log").write_text(capfd.readouterr().out)
    assert crossings(tmp_path / "events") == STEPS
    assert crossings(tmp_path / "printed", examples_per_epoch=EXAMPLES) == STEPS


def train_with_lightning(folder, logger, size, *, epochs=EPOCHS, checkpoint=None, **saved):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"batch_size": 4} | saved)
            self.counter = Counter(size)

        def training_step(self, batch):
            self.log("train_loss", loss := self.counter(batch)["loss"])
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.counter(batch)["loss"], batch_size=4)

        def test_step(self, batch):
            self.log("test_loss", 9.0, batch_size=4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    trainer = lightning.Trainer(
        logger=getattr(lightning.loggers, logger)(folder),
        max_epochs=epochs,
        accumulate_grad_batches=size // 4,
        log_every_n_steps=2,
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data, held_out = (torch.utils.data.DataLoader(range(x), 4) for x in (EXAMPLES, 4))
    trainer.fit(module := Module(), data, held_out, ckpt_path=checkpoint)
    trainer.test(module, held_out, verbose=False)
    return trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize("logger", ["CSVLogger", "TensorBoardLogger"])
def test_lightning_with_accumulation_and_resuming(tmp_path, logger):
    for size in STEPS:
        known = {"accumulate_grad_batches": size // 4}
        first = train_with_lightning(tmp_path / "known", logger, size, epochs=1, **known)
        train_with_lightning(tmp_path / "known", logger, size, checkpoint=first, **known)
        train_with_lightning(tmp_path / "hidden", logger, size)
    assert crossings(tmp_path / "known") == STEPS
    assert crossings(tmp_path / "known", loss_column="train_loss") == STEPS
    (answer,) = cbs.fit(tmp_path / "known", last_loss=True).groups
    assert answer.fixed_examples == EXAMPLES * EPOCHS
    with pytest.raises(InputError, match=f"--examples-per-epoch {EXAMPLES} "):
        crossings(tmp_path / "hidden")
    assert crossings(tmp_path / "hidden", examples_per_epoch=EXAMPLES) == STEPS


@pytest.mark.parametrize("store", ["sqlite:///{}/mlflow.db", "file://{}/mlruns"])
def test_mlflow(tmp_path, monkeypatch, store):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    client = mlflow.MlflowClient(store.format(tmp_path))
    experiment = client.create_experiment("sizes")
    for size, ending in (4, None), (8, None), (16, None), (32, math.nan), (64, math.inf), (4, 0.1):
        run = client.create_run(experiment).info.run_id
        client.log_param(run, "batch_size", size)
        losses = {k: ending if ending and k > 5 else STEPS.get(size, 99) / k for k in range(1, 60)}
        metrics = [mlflow.entities.Metric("loss", x, 17 * 10**11 + k, k) for k, x in losses.items()]
        client.log_batch(run, metrics)
    client.delete_run(run)
    assert crossings(tmp_path) == STEPS
    assert {x.batch_size for x in read_logs(tmp_path, target=1).runs if x.diverged} == {32, 64}
