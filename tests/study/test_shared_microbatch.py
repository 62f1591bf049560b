"""A CPU accumulates large batches unasked, where that changes only the rounding."""

import jax
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled import microbatch
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.placement import Rows
from cbs_jax.trainers.compiled.plan import make_plan
from cbs_jax.trainers.compiled.program import LoopProgram

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(100, 12, 12, 1), dtype=np.uint8), RNG.integers(10, size=100)
TOKENS = tuple(RNG.integers(16, size=(2, 100, 32)))


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(microbatch, "cores", lambda: 2)


def built_in(name, data=IMAGES, **shape):
    return cbs.Problem.from_flax(cbs.make_model(name, **shape), data=data)


def chosen_for(problem):
    options = make_options(100, optimizers="sgd", batch_sizes=[64], target=0)
    return microbatch.shared_microbatch(make_design(problem, options))


def scan(sizes):
    problem = built_in("transformer", TOKENS, num_classes=16, width=32, depth=1)
    options = {"fixed_examples": 512, "timing": False, "statistics": False}
    result = cbs.scan(problem, "sgd(lr=0.1)", batch_sizes=sizes, **options)
    losses = {
        run.batch_size: run.curve["batch_loss"] for run in result.runs if not run.shortened_by
    }
    return losses, {tuple(group["width"].values()) for group in result.settings["plan"]["groups"]}


def test_large_sizes_share_one_gradient_and_train_as_if_whole(monkeypatch):
    shared, widths = scan([4, 16, 32, 63])
    assert widths == {(4, False, 1, 0), (64, True, 4, 0)}

    monkeypatch.setattr("cbs_jax.trainers.compiled.memory.shared_microbatch", lambda design: None)
    whole, widths = scan([4, 16, 32, 63])
    assert len(widths) == 4
    for size, losses in whole.items():
        np.testing.assert_allclose(shared[size], losses, rtol=1e-4)


def test_batchnorm_sees_whole_batches_and_whole_ghosts():
    assert chosen_for(built_in("resnet8")) is None
    assert chosen_for(built_in("resnet8", norm="ghost", ghost_size=24)) == 24


def test_a_loss_that_may_compare_its_examples_is_not_accumulated():
    model = cbs.make_model("mlp")
    assert chosen_for(cbs.Problem.from_flax(model, data=IMAGES, loss=lambda z, _: z.var())) is None


def test_a_model_that_draws_random_numbers_is_not_accumulated():
    eqx = pytest.importorskip("equinox")

    def problem(*middle):
        def make(key):
            layers = [eqx.nn.Lambda(jax.numpy.ravel), *middle, eqx.nn.Linear(144, 10, key=key)]
            return eqx.nn.Sequential(layers)

        return cbs.Problem.from_equinox(make, data=(IMAGES[0] / 255, IMAGES[1]))

    assert chosen_for(problem())
    assert chosen_for(problem(eqx.nn.Dropout(0.5))) is None


def test_studies_with_other_budgets_and_large_sizes_share_a_program():
    """So a ladder compiles each model once."""

    def program(sizes, budget):
        problem = built_in("transformer", TOKENS, num_classes=16, width=32, depth=1)
        given = {"optimizers": "adam", "batch_sizes": sizes, "fixed_examples": budget}
        design = make_design(problem, make_options(100, statistics=False, **given))
        (shape,) = make_plan(sizes, paddable=True, short_batches=False, shared_microbatch=16).shapes
        program = LoopProgram(design.task, shape, Rows(jax.devices()), design.data)
        return program.trace().lower().as_text()

    assert program([4, 16, 32], 500) == program([4, 16, 32, 64], 2000)
