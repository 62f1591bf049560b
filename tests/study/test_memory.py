import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.models.resnet import ResNet
from tests.problems import images, regression_data, squared_errors

OPTIONS = {"target": 0.0, "max_steps": 6, "timing": False, "statistics": False}


def wide(form):
    """Its activations, 4 KiB an example, dwarf its weights."""

    def losses(w, batch):
        return (jnp.tanh(batch[0] @ w).mean(1) - batch[1]) ** 2

    loss = losses if form == "example_loss" else lambda w, batch: losses(w, batch).mean()
    return cbs.Problem(
        init=lambda key: jax.random.normal(key, (5, 1024)),
        data=regression_data(1000),
        **{form: loss},
    )


def losses(result):
    return [run.final_loss for run in result.runs]


@pytest.mark.slow
def test_lanes_go_first_and_then_gradients_are_accumulated_exactly():
    def scan(**options):
        result = cbs.scan(
            wide("example_loss"),
            "sgd(lr=10)",
            batch_sizes=[300, 999],
            layout="fused",
            **OPTIONS,
            **options,
        )
        plan = result.settings["plan"]
        assert plan["memory"] <= plan["memory_limit"]
        return (
            losses(result),
            plan["memory"],
            [(g["lanes"], g["width"]["pieces"]) for g in plan["groups"]],
        )

    expected, needed, groups = scan()
    assert groups == [(2, 1)]
    fewer, _, groups = scan(memory=needed - 1)
    assert groups == [(1, 1), (1, 1)]
    accumulated, _, groups = scan(memory=needed // 10)
    assert min(pieces for _, pieces in groups) > 1
    assert fewer == pytest.approx(expected, rel=1e-5) == accumulated


@pytest.mark.slow
def test_ghost_batch_norm_can_be_accumulated():
    model = ResNet(3, widths=(16,), blocks=1, norm="ghost", ghost_size=4)
    problem = cbs.Problem.from_flax(model, data=images(n=100))
    options = OPTIONS | {"batch_sizes": [98], "eval_examples": 8}
    whole = cbs.scan(problem, "sgd", **options)
    cut = cbs.scan(problem, "sgd", memory=whole.settings["plan"]["memory"] // 2, **options)
    assert "accumulated" in cut.settings["plan"]["summary"]
    assert losses(cut) == pytest.approx(losses(whole), rel=1e-4)
    assert ResNet().microbatch_multiple == 0


def test_a_batch_that_cannot_fit_is_named_before_training(tmp_path):
    with pytest.raises(
        cbs.InputError, match=r"batch size 1000 needs .* up to about \d+.*microbatch_size"
    ):
        cbs.scan(wide("loss"), "sgd", batch_sizes=[8, 1000], memory=2**21, out=tmp_path, **OPTIONS)
    assert not (tmp_path / "settings.json").exists()


@pytest.mark.parametrize("layout", ["auto", "fused"])
def test_data_larger_than_the_device_is_fed_from_a_mapped_file(tmp_path, layout):
    x, y = regression_data(50_000)
    np.save(tmp_path / "x.npy", x.astype(float))
    data = np.load(tmp_path / "x.npy", mmap_mode="r"), y
    problem = cbs.Problem(init=lambda key: jnp.zeros(5), example_loss=squared_errors, data=data)
    resident, fed = (
        cbs.scan(
            problem,
            "sgd",
            batch_sizes=[8, 20],
            eval_examples=500,
            layout=layout,
            memory=memory,
            **OPTIONS,
        )
        for memory in (None, 500_000)
    )
    assert "fed from the host" in fed.settings["plan"]["summary"]
    assert fed.settings["plan"]["memory"] < x.nbytes < resident.settings["plan"]["memory"]
    assert [run.steps for run in fed.runs] == [6, 6]
    assert losses(fed) == pytest.approx(losses(resident), rel=1e-6)
