"""An epoch is 38 examples: four updates of 2 × 4, and one of 6."""

import math
import statistics
import time

import pytest

from cbs_jax.logs.reports import Report, fields_in

pytestmark = pytest.mark.slow


@pytest.fixture
def hf():
    from tests.integrations import with_transformers

    return with_transformers


@pytest.fixture
def callback():
    from cbs_jax.integrations.transformers import BatchSizeCallback

    return BatchSizeCallback


def by_steps(steps):
    return {"eval_strategy": "steps", "eval_steps": steps}


def test_the_fields_are_what_trained(hf, callback, lines_in, tmp_path, capsys):
    trainer = hf.make(tmp_path, callback(), warmup_steps=6, **by_steps(5))
    trainer.train()
    last_loss = hf.loss_on(trainer.model)
    trainer.evaluate(hf.texts(4, seed=2))
    trainer.predict(hf.HELD_OUT)

    lines = lines_in(tmp_path)
    assert [line["step"] for line in lines] == [5, 10, 11]
    assert list(filter(None, map(fields_in, capsys.readouterr().out.splitlines()))) == lines
    assert lines[-1]["loss"] == pytest.approx(last_loss)
    for line in lines:
        examples, tokens, _ = map(sum, zip(*trainer.model.seen[: 2 * line["step"]], strict=True))
        assert set(line) == set(Report._fields)
        assert Report(**line)._replace(step=0, loss=0, seconds_per_step=None) == Report(
            *(0, 0, True, 8, 4, 2, 1, 0.05, 90, examples, tokens),
            max_steps=11,
            seed=7,
            optimizer="AdamW",
        )


def test_the_time_of_a_step_leaves_out_evaluations(hf, callback, lines_in, tmp_path):
    trainer = hf.make(
        tmp_path, callback(), max_steps=4, per_device_eval_batch_size=16, **by_steps(1)
    )
    trainer.model.register_forward_pre_hook(lambda x, _: time.sleep(0.02 if x.training else 0.4))
    trainer.train()
    first, *_, last = lines_in(tmp_path)
    assert "seconds_per_step" not in first
    assert 0.04 <= last["seconds_per_step"] < 0.4


@pytest.mark.parametrize("strategy", ["no", "epoch"])
def test_its_own_evaluations_change_nothing(hf, callback, lines_in, tmp_path, strategy):
    import torch
    from transformers import EarlyStoppingCallback

    def train(*callbacks):
        settings = {"eval_strategy": strategy, "max_steps": 23}
        if strategy == "epoch":
            callbacks += (EarlyStoppingCallback(3, early_stopping_threshold=100),)
            settings |= {"metric_for_best_model": "loss", "save_strategy": "epoch"}
            settings |= {"load_best_model_at_end": True}
        trainer = hf.make(tmp_path / str(len(callbacks)), *callbacks, **settings)
        trainer.train()
        weights = [x.tolist() for x in trainer.model.parameters()]
        logged = [(x["step"], x.get("eval_loss")) for x in trainer.state.log_history]
        return trainer.state.global_step, weights, logged, trainer.model.training, torch.rand(())

    without = train()
    assert train(callback()) == without
    steps = [line["step"] for line in lines_in(tmp_path)]
    assert (steps[0], steps[-1]) == (2, without[0])
    assert steps == sorted(set(steps))
    assert len(steps) >= 10


def test_the_last_loss_is_not_the_best_models(hf, callback, lines_in, tmp_path):
    best = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 4}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    trainer = hf.make(tmp_path / "best", callback(), **by_steps(4), **best, **worst)
    trainer.train()
    plain = hf.make(tmp_path / "plain", **by_steps(4))
    plain.train()
    last_loss = hf.loss_on(plain.model)
    assert trainer.evaluate()["eval_loss"] > last_loss + 0.01
    assert lines_in(tmp_path)[-1]["loss"] == pytest.approx(last_loss)


@pytest.mark.parametrize(("metric", "name"), [(None, "first"), ("second_loss", "second")])
def test_one_of_several_sets_is_reported(hf, callback, lines_in, tmp_path, metric, name):
    sets = {x: hf.texts(4, seed) for seed, x in enumerate(["train", "first", "second"])}
    given = {"eval_dataset": sets}
    trainer = hf.make(tmp_path, callback(metric=metric), given=given, **by_steps(5))
    trainer.train()
    lines = lines_in(tmp_path)
    assert [line["step"] for line in lines] == [5, 10, 11]
    assert lines[-1]["loss"] == pytest.approx(hf.loss_on(trainer.model, sets[name]))


def test_a_wrong_metric_is_named(hf, callback, lines_in, tmp_path, caplog):
    hf.make(tmp_path, callback(metric="los")).train()
    assert lines_in(tmp_path) == []
    assert "found no eval_los in" in caplog.text
    with pytest.raises(ValueError, match="at least 1"):
        callback(every=0)


def test_without_held_out_data_it_is_the_mean_training_loss(hf, callback, lines_in, tmp_path):
    trainer = hf.make(tmp_path, callback(every=4), given={"eval_dataset": None})
    trainer.train()
    losses = [loss for *_, loss in trainer.model.seen]
    means = [statistics.mean(losses[start : start + 8]) for start in (0, 8, 16)]
    assert [line["loss"] for line in lines_in(tmp_path)] == pytest.approx(means)


def test_a_nan_is_reported_at_once(hf, callback, lines_in, tmp_path):
    trainer = hf.make(tmp_path, callback(), **by_steps(10))
    trainer.model.spoil = lambda microbatch, loss: loss * (math.nan if microbatch == 5 else 1)
    trainer.train()
    first = lines_in(tmp_path)[0]
    assert (first["step"], math.isnan(first["loss"])) == (3, True)


@pytest.mark.parametrize(("bad", "diverges"), [(range(5, 9), False), (range(1, 23), True)])
def test_skipped_steps_are_no_divergence_unless_they_go_on(
    hf, callback, lines_in, tmp_path, bad, diverges
):
    import torch

    trainer = hf.make(tmp_path, callback(), max_grad_norm=0, **by_steps(11))
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # As fp16 has on a GPU.
    trainer.model.spoil = lambda microbatch, loss: loss * (math.inf if microbatch in bad else 1)
    trainer.train()
    assert trainer.accelerator.scaler.get_scale() < 2**16
    assert any(math.isnan(line["loss"]) for line in lines_in(tmp_path)) == diverges


@pytest.mark.parametrize("had_callback", [True, False])
def test_a_resumed_run_counts_on(hf, callback, lines_in, tmp_path, had_callback):
    settings = {"save_strategy": "steps", "save_steps": 7, **by_steps(3)}
    hf.make(tmp_path / "whole", callback(), **settings).train()
    hf.make(tmp_path / "run", *[callback()][:had_callback], **settings).train()
    settings["restore_callback_states_from_checkpoint"] = True
    hf.make(tmp_path / "run", callback(), **settings).train(str(tmp_path / "run/checkpoint-7"))

    assert len(list(tmp_path.glob("run/*.jsonl"))) == 1 + had_callback
    unknown = {"seconds_per_step"} | (set() if had_callback else {"examples", "tokens"})
    resumed = lines_in(tmp_path / "run")[4 * had_callback :]
    for line, whole in zip(resumed, lines_in(tmp_path / "whole")[2:], strict=True):
        line.pop("seconds_per_step")
        expected = {name: value for name, value in whole.items() if name not in unknown}
        assert line == expected | {"loss": pytest.approx(whole["loss"], rel=0.01)}


def test_the_size_is_the_one_that_fitted_in_memory(hf, callback, lines_in, tmp_path):
    def run_out(microbatch, loss):
        if trainer.model.seen[-1][0] > 5:
            raise RuntimeError("CUDA out of memory.")
        return loss

    trainer = hf.make(
        tmp_path, callback(), per_device_train_batch_size=8, auto_find_batch_size=True
    )
    trainer.model.spoil = run_out
    trainer.train()
    trained = [examples for examples, *_ in trainer.model.seen if examples <= 5]
    last = lines_in(tmp_path)[-1]
    assert (last["global_batch_size"], last["examples"]) == (2 * trained[0], sum(trained))


def test_rows_are_not_taken_for_examples_when_they_are_packed(hf, callback, lines_in, tmp_path):
    import torch

    def pack(examples):
        return {name: torch.cat([x[name] for x in examples])[None] for name in examples[0]}

    trainer = hf.make(tmp_path, callback(), given={"data_collator": pack})
    trainer.train()
    last = lines_in(tmp_path)[-1]
    assert (last["global_batch_size"], "examples" in last) == (8, False)
    assert last["tokens"] == sum(tokens for _, tokens, _ in trainer.model.seen)


def test_a_stream_has_its_size(hf, callback, lines_in, tmp_path):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(hf.texts(38, seed=0))

    trainer = hf.make(tmp_path, callback(every=1), given={"train_dataset": Stream()})
    trainer.train()
    lines = lines_in(tmp_path)
    assert [line["global_batch_size"] for line in lines] == [8] * 11
    assert lines[-1]["examples"] == sum(examples for examples, *_ in trainer.model.seen)


@pytest.mark.parametrize("obstacle", ["no folder", "full disk"])
def test_training_goes_on_when_nothing_can_be_written(
    hf, callback, tmp_path, monkeypatch, capsys, caplog, obstacle
):
    from pathlib import Path

    def open_on_full_disk(path, *arguments, opener=Path.open, **options):
        if path.suffix == ".jsonl":
            raise OSError(28, "No space left on device")
        return opener(path, *arguments, **options)

    def replace_folder(microbatch, loss):
        if microbatch == 1:
            (tmp_path / "run").rmdir()
            (tmp_path / "run").touch()
        elif microbatch == 21:  # Trainer itself lists the folder at its end.
            (tmp_path / "run").unlink()
        return loss

    trainer = hf.make(tmp_path / "run", callback(), **by_steps(5))
    if obstacle == "full disk":
        monkeypatch.setattr(Path, "open", open_on_full_disk)
    else:
        trainer.model.spoil = replace_folder
    trainer.train()
    printed = filter(None, map(fields_in, capsys.readouterr().out.splitlines()))
    assert [line["step"] for line in printed] == [5, 10, 11]
    assert caplog.text.count("cannot write to") == 1
