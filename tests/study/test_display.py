import numpy as np
import pytest

from cbs_jax.core.run import Run
from cbs_jax.study.display import Display
from cbs_jax.trainers.protocol import Progress


@pytest.mark.parametrize(
    ("last_row", "shown"),
    [((0.5, 0.6, 0.7), "0.5"), ((np.nan, 0.6, 0.7), "0.6"), ((np.nan, np.nan, 0.7), "0.7")],
)
def test_a_run_that_waits_for_an_epoch_still_shows_a_loss(last_row, shown, capsys):
    names = "value", "epoch_mean", "batch_loss"
    run = Run(
        run_id="a", optimizer="sgd", learning_rate=0.1, hyperparameters={}, batch_size=8, seed=0,
        stopping_rule="both", steps=5, max_steps=9,
        curve={name: np.array([2, x]) for name, x in zip(names, last_row, strict=True)},
    )  # fmt: skip
    Display(0.1, "loss").show(Progress([run], None))
    assert f"loss {shown}, target 0.1" in capsys.readouterr().err


@pytest.mark.parametrize(("count", "shown"), [(1, "1 of 1 run done"), (2, "2 of 2 runs done")])
def test_a_count_agrees_with_its_noun(count, shown, capsys):
    run = Run(
        run_id="a", optimizer="sgd", learning_rate=0.1, hyperparameters={}, batch_size=8, seed=0,
        stopping_rule="full", status="reached", max_steps=9,
    )  # fmt: skip
    Display(0.1, "loss").show(Progress([run] * count, None))
    assert shown in capsys.readouterr().err
