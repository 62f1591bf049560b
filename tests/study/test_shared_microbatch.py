"""A CPU accumulates large batches unasked, where that changes only the rounding."""

import jax
import msgspec
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled import microbatch
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.memory import MemoryPlanner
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


def scan(sizes, **options):
    problem = built_in("transformer", TOKENS, num_classes=16, width=32, depth=1)
    options = {"fixed_examples": 512, "timing": False, "statistics": False} | options
    return cbs.scan(problem, "sgd(lr=0.1)", batch_sizes=sizes, **options)


def widths(result):
    groups = result.settings["plan"]["groups"]
    return sorted({(group["width"]["size"], group["width"]["pieces"]) for group in groups})


def test_large_sizes_are_accumulated_and_train_as_if_whole():
    shared = scan([4, 16, 32, 63], timing=True)
    whole = scan([4, 16, 32, 63], microbatch_size=63)
    assert widths(shared) == [(4, 1), (16, 1), (32, 2), (64, 4)]
    assert widths(whole) == [(4, 1), (16, 1), (32, 1), (63, 1)]
    for ours, theirs in zip(shared.runs, whole.runs, strict=True):
        np.testing.assert_allclose(ours.curve["batch_loss"], theirs.curve["batch_loss"], rtol=1e-4)
    # A plan takes the largest micro-batch of these runs for the most that fits.
    assert all(run.microbatch_size == run.batch_size for run in shared.groups[0].sweep.runs)


def test_a_folder_keeps_its_microbatch_on_more_cores(tmp_path, monkeypatch, no_page):
    assert widths(scan([32], out=tmp_path)) == [(32, 2)]
    monkeypatch.setattr(microbatch, "cores", lambda: 8)
    assert widths(scan([32], out=tmp_path, seeds=2)) == [(32, 2)]
    assert widths(scan([32])) == [(32, 1)]


def test_a_model_that_fits_only_without_a_second_gradient_is_taken_whole():
    problem = built_in("mlp", (IMAGES[0][:, :4, :4], IMAGES[1]), hidden=[1024, 1024])
    options = make_options(100, optimizers="sgd", batch_sizes=[16], target=0, statistics=False)
    design = make_design(problem, msgspec.structs.replace(options, eval_chunk=4))

    def planned(limit, microbatch):
        planner = MemoryPlanner(design, limit, shared_microbatch=microbatch)
        (shape,) = planner.plan().shapes
        return shape.widths[0].pieces, planner.program(shape).bytes_needed

    _, whole = planned(2**40, None)
    assert planned(2**40, 8)[1] > whole
    assert planned(whole, 8) == (1, whole)


@pytest.mark.parametrize(
    ("matrix", "is_accumulated"),
    [(lambda w: w, True), (lambda w: w @ w.T, False), (jax.numpy.linalg.cholesky, False)],
)
def test_work_on_the_weights_alone_is_not_repeated_for_each_microbatch(matrix, is_accumulated):
    problem = cbs.Problem(
        init=lambda key: jax.numpy.eye(32),
        example_loss=lambda w, x: (x @ matrix(w)).sum(1),
        data=TOKENS[0] / 16,
    )
    assert bool(chosen_for(problem)) == is_accumulated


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
