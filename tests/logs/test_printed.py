"""What Trainer and Megatron print."""

import pytest

from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import STEPS, crossings, loss_at, notes, write


def bar(step, total):
    return f"\r {100 * step // total}%|##   | {step}/{total} [00:05<02:25,  4.00it/s]"


def test_version_5_quotes_its_numbers(tmp_path):
    for size in STEPS:
        rows = ({"loss": loss_at(size, k), "epoch": k * size / 25600} for k in range(50, 2001, 50))
        lines = [str({name: f"{x:.5g}" for name, x in row.items()}) for row in rows]
        summary = str({"train_runtime": "9", "train_loss": "0.1", "epoch": "99"})
        write(tmp_path / f"bs{size}.log", "Loading, please wait", *lines, summary)
    assert crossings(tmp_path, 2, examples_per_epoch=25600) == STEPS


@pytest.mark.parametrize("lag", [0, 7, 20])
def test_the_progress_bar_has_the_steps_that_rounded_epochs_lack(tmp_path, lag):
    for size in STEPS:
        lines = []
        for step in range(20, 2001, 20):
            row = {"loss": round(loss_at(size, step), 4), "epoch": round(step * size / 1e6, 2)}
            # In a fast run the bar is behind until the line has it drawn again.
            lines += [bar(step - lag, 2000), f"\r   \r{row}", bar(step, 2000)]
            lines += [bar(3, 9), bar(9, 9)] * (step % 500 == 0)
        write(tmp_path / f"bars/bs{size}.out", *lines)
        write(tmp_path / f"bare/bs{size}.out", *(line for line in lines if "%|" not in line))
    assert crossings(tmp_path / "bars", 2) == STEPS
    with pytest.raises(InputError, match="epochs are rounded"):
        crossings(tmp_path / "bare/bs32.out", 2, examples_per_epoch=10**6)


def megatron(file, size_at, steps=range(20, 2001, 20), nan_from=10**9, gap=0):
    lines = []
    for step in steps:
        size = size_at(step)
        loss = f" lm loss: {loss_at(size, step) - gap:.6E} |" * (step < nan_from)
        lines.append(
            f" [2025-01-01 00:00:25] iteration {step:8d}/    2000 | consumed samples: "
            f"{step * size:12d} | elapsed time per iteration (ms): 99.9 | learning rate: 3.0E-04 | "
            f"global batch size: {size:5d} |{loss} loss scale: 1.0 | number of nan iterations: 0 |"
        )
        held_out = f"lm loss value: {loss_at(size, step):.6E} | lm loss PPL: 7.0 |"
        lines += [f" validation loss at iteration {step} | {held_out}"] * (gap and step % 100 == 0)
    write(file, "training ...", *lines)


@pytest.mark.parametrize("gap", [0, 0.1])
def test_megatron_has_its_size_on_each_line_and_a_ramp_is_left_out(tmp_path, gap):
    for size in STEPS:
        megatron(
            tmp_path / f"slurm-{size}.out", lambda step, b=size: b, range(20, 401, 20), gap=gap
        )
        later = range(320, 2001, 20)
        megatron(tmp_path / f"slurm-9{size}.out", lambda step, b=size: b, later, gap=gap)
    megatron(tmp_path / "ramp.out", lambda step: min(step * 8, 512), gap=gap)
    assert crossings(tmp_path, 2) == STEPS
    assert "changes from 160 to 512" in notes(tmp_path, 2)


def test_megatron_prints_no_loss_for_nan(tmp_path):
    megatron(tmp_path / "run.log", lambda step: 32, nan_from=500)
    assert read_logs(tmp_path / "run.log", target=2).runs[0].status == "diverged"
