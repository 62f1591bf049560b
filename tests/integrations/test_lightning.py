"""An epoch is 38 examples: four updates of 2 × 4, and one of 6."""

import math
import statistics

import pytest

from cbs_jax.logs.reports import Report, fields_in

pytestmark = pytest.mark.slow


@pytest.fixture
def pl(monkeypatch):
    from tests.integrations import with_lightning

    for name in "PL_GLOBAL_SEED", "PL_SEED_WORKERS":  # Seeding sets these, which are then undone.
        monkeypatch.setenv(name, "0")
    return with_lightning


@pytest.fixture
def callback():
    from cbs_jax.integrations.lightning import BatchSizeCallback

    return BatchSizeCallback


def by_batches(batches):
    return {"val_check_interval": batches, "check_val_every_n_epoch": None}


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_the_fields_are_what_trained(pl, callback, lines_in, tmp_path, capsys, monkeypatch, name):
    import importlib

    monkeypatch.setenv("FORCE_COLOR", "1")  # Rich's bar then takes over standard output.
    monkeypatch.setattr("rich._console", None)
    package = importlib.import_module(name)
    kind = type("Model", (pl.Steps, package.LightningModule), {})
    logger = package.loggers.CSVLogger(tmp_path)
    trainer, model = pl.fit(
        tmp_path, callback(), kind=kind, package=package, logger=logger, **by_batches(5)
    )
    trainer.validate(model, pl.DataLoader(pl.TRAIN, 4), verbose=False)

    lines = lines_in(tmp_path / "lightning_logs/version_0")
    assert [line["step"] for line in lines] == [2, 5, 7, 10, 11]
    assert list(filter(None, map(fields_in, capsys.readouterr().out.splitlines()))) == lines
    assert lines[-1]["loss"] == pytest.approx(pl.loss_on(model))
    for line in lines:
        examples = sum(count for count, _ in model.seen[: 2 * line["step"]])
        assert line.pop("seconds_per_step") > 0
        assert Report(**line)._replace(step=0, loss=0) == Report(
            *(0, 0, True, 8, 4, 2, 1, 0.05, 11, examples), max_steps=11, seed=7, optimizer="SGD"
        )


def test_its_own_validations_change_nothing(pl, callback, lines_in, tmp_path):
    import torch
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Patient(pl.Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05)
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
            watching = {"monitor": "val_loss", "interval": "step", "strict": False}
            return [optimizer], [{"scheduler": schedule, **watching}]

    def train(*callbacks):
        folder = tmp_path / str(len(callbacks))
        shared = torch.Generator().manual_seed(0)
        given = {
            "train_dataloaders": pl.DataLoader(pl.TRAIN, 4, shuffle=True, generator=shared),
            "val_dataloaders": pl.DataLoader(pl.HELD_OUT, 4, generator=shared),
        }
        callbacks += (
            EarlyStopping("val_loss", min_delta=100, check_on_train_epoch_end=False),
            ModelCheckpoint(folder, monitor="val_loss", save_on_train_epoch_end=False),
        )
        settings = {"kind": Patient, "given": given, "max_steps": 50, "enable_checkpointing": True}
        trainer, model = pl.fit(folder, *callbacks, **settings)
        weights = [x.tolist() for x in model.parameters()]
        saved = [x.name for x in folder.glob("*.ckpt")]
        return trainer.global_step, weights, saved, trainer.callback_metrics, torch.rand(())

    without = train()
    assert train(callback()) == without
    steps = [line["step"] for line in lines_in(tmp_path)]
    assert (steps[0], steps[-1]) == (2, without[0])
    assert steps == sorted(set(steps))
    assert len(steps) >= 10


def test_averaged_weights_are_validated_as_the_script_would(pl, callback, lines_in, tmp_path):
    from lightning.pytorch.callbacks import WeightAveraging

    given = {"train_dataloaders": pl.DataLoader(pl.TRAIN, 4)}
    pl.fit(tmp_path / "own", callback(every=1), WeightAveraging(), given=given, **by_batches(100))
    pl.fit(tmp_path / "script", callback(), WeightAveraging(), given=given, **by_batches(2))
    own, script = ([x["loss"] for x in lines_in(tmp_path / name)] for name in ("own", "script"))
    assert own == pytest.approx(script, rel=0.01)


@pytest.mark.parametrize("way", ["returned", "named", "two loaders", "data module"])
def test_the_loss_is_found(pl, callback, lines_in, tmp_path, way):
    class Returning(pl.Model):
        def validation_step(self, batch):
            return self.loss(batch)

    class Named(pl.Model):
        def validation_step(self, batch):
            self.log_dict({"error": self.loss(batch), "val_loss": 100.0})

    module = pl.lightning.LightningDataModule.from_datasets(pl.TRAIN, pl.HELD_OUT, batch_size=4)
    loaders = [pl.DataLoader(pl.HELD_OUT, 4), pl.DataLoader(pl.TRAIN, 4)]
    settings = {
        "returned": {"kind": Returning},
        "named": {"kind": Named},
        "two loaders": {"given": {"val_dataloaders": loaders}},
        "data module": {"given": {"train_dataloaders": module, "val_dataloaders": None}},
    }
    metric = "error" if way == "named" else None
    _, model = pl.fit(tmp_path, callback(metric=metric), **settings[way])
    last = lines_in(tmp_path)[-1]
    assert (last["step"], last["global_batch_size"]) == (11, 8)
    assert last["loss"] == pytest.approx(pl.loss_on(model))


def test_a_script_that_validates_by_the_clock_keeps_to_that(pl, callback, lines_in, tmp_path):
    pl.fit(tmp_path, callback(), **by_batches({"hours": 1}))
    assert [line["step"] for line in lines_in(tmp_path)] == [11]


def test_a_wrong_metric_is_named(pl, callback, lines_in, tmp_path, caplog):
    pl.fit(tmp_path, callback(metric="loss"), **by_batches(4))  # Only training logs that.
    assert lines_in(tmp_path) == []
    assert "found no loss in ['val_loss', 'val_penalty_loss']" in caplog.text


def test_without_held_out_data_it_is_the_mean_training_loss(pl, callback, lines_in, tmp_path):
    _, model = pl.fit(tmp_path, callback(every=4), given={"val_dataloaders": None})
    losses = [loss for _, loss in model.seen]
    means = [statistics.mean(losses[start : start + 8]) for start in (0, 8, 16)]
    assert [line["loss"] for line in lines_in(tmp_path)] == pytest.approx(means)


def test_a_nan_is_reported_at_once(pl, callback, lines_in, tmp_path):
    def spoil(microbatch, loss):
        return loss * (math.nan if microbatch == 5 else 1)

    pl.fit(tmp_path, callback(), spoil=spoil, **by_batches(20))
    first = lines_in(tmp_path)[0]
    assert (first["step"], math.isnan(first["loss"])) == (3, True)


@pytest.mark.parametrize(
    ("sizes", "expected"), [([3] * 12, 6), (range(1, 9), None), ([5], 5)], ids=str
)
def test_a_batch_sampler_has_a_size_if_it_keeps_to_one(
    pl, callback, lines_in, tmp_path, sizes, expected
):
    loader = pl.DataLoader(pl.TRAIN, batch_sampler=[list(range(size)) for size in sizes])
    _, model = pl.fit(tmp_path, callback(), given={"train_dataloaders": loader})
    lines = lines_in(tmp_path)
    assert {line.get("global_batch_size") for line in lines} == {expected}
    assert lines[-1]["examples"] == sum(count for count, _ in model.seen)


@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_resumed_run_counts_on(pl, callback, lines_in, tmp_path, optimizers):
    import torch

    class TwoOptimizers(pl.Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch))
            if batch_idx % 2:
                for optimizer in self.optimizers():
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(x.parameters(), 0.05) for x in (self.first, self.second)]

    settings = {"max_steps": -1, **by_batches(10)}
    if optimizers == 2:
        settings |= {"kind": TwoOptimizers, "accumulate_grad_batches": 1}
    trainer, _ = pl.fit(tmp_path, callback(), max_epochs=1, **settings)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    pl.fit(
        tmp_path, callback(), max_epochs=3, given={"ckpt_path": tmp_path / "saved.ckpt"}, **settings
    )

    assert len(list(tmp_path.glob("*.jsonl"))) == 2
    names = "step", "examples", "global_batch_size", "accumulation", "learning_rate"
    found = [tuple(line[name] for name in names) for line in lines_in(tmp_path)]
    assert found == [(5 * epochs, 38 * epochs, 8, 2, 0.05) for epochs in (1, 2, 3)]
