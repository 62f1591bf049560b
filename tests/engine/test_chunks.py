"""The size of a check's chunks, which under BatchNorm decides the loss."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import cbs_jax as cbs
from cbs_jax.engine.evaluation import normalised_batch_size
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.models.resnet import ResNet
from cbs_jax.problem.problem import model_of
from tests.problems import images, regression, regression_data

SCAN = {"batch_sizes": [600], "target": 0.01, "statistics": False, "timing": False}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(4)(x.reshape(len(x), -1) / 255)
        return nn.Dense(3)(nn.BatchNorm(use_running_average=not train)(x))


def with_nnx(layer):
    return lambda rngs: nnx.Sequential(
        lambda x: x.reshape(len(x), -1) / 255, nnx.Linear(16, 3, rngs=rngs), layer(3, rngs=rngs)
    )


def normalised_error(params, batch, xp=jnp):
    hidden = batch[0] * params[0]
    hidden = (hidden - hidden.mean(0)) / xp.sqrt(hidden.var(0) + 1e-5)
    return xp.mean((hidden @ params[1] - batch[1]) ** 2)


def normalised(n=600):
    x, y = regression_data(n, noise=0.05)
    return cbs.Problem(
        init=lambda key: jnp.ones((2, 5)), loss=normalised_error, data=(x, y - y.mean())
    )


def chunk_of(problem, eval_examples=None, microbatch_size=None):
    model, variables = model_of(problem), parameter_shapes(problem)
    return normalised_batch_size(model, variables, problem.data, eval_examples, microbatch_size)


@pytest.mark.parametrize(
    ("model", "options", "chunk"),
    [
        (Linen(), {}, 2500),
        (Linen(), {"running_averages": True}, None),
        (with_nnx(nnx.BatchNorm), {}, 2500),
        (with_nnx(nnx.LayerNorm), {}, None),
        (ResNet(3, widths=(16,), blocks=1), {}, 2500),
        (ResNet(3, widths=(16,), blocks=1, norm="group"), {}, None),
        (ResNet(3, widths=(16,), blocks=1, norm="ghost"), {}, None),
        (cbs.make_model("cnn", num_classes=3), {}, None),
    ],
)
def test_only_a_model_that_normalises_by_its_batch_has_large_chunks(model, options, chunk):
    assert chunk_of(cbs.Problem.from_flax(model, data=images(5000, 4), **options)) == chunk


@pytest.mark.parametrize(
    ("n", "eval_examples", "microbatch_size", "chunk"),
    [
        (50_000, None, None, 2500),
        (50_021, None, None, 2048),
        (600, None, None, 600),
        (100, None, None, None),
        (50_000, 1000, None, 1000),
        (50_000, None, 500, 500),
        (50_000, None, 32, None),
    ],
)
def test_the_size_of_a_large_chunk(n, eval_examples, microbatch_size, chunk):
    assert chunk_of(normalised(n), eval_examples, microbatch_size) == chunk
    assert chunk_of(regression(n, opaque=True), eval_examples, microbatch_size) is None


def test_a_normalised_loss_is_that_of_the_whole_set():
    problem = normalised()
    (run,) = cbs.scan(problem, "sgd(lr=0.1)", max_steps=60, **SCAN).runs
    options = {"key": jax.random.key(0), "target": 0.01, "max_steps": 60}
    alone = cbs.steps_to_target(problem, cbs.sgd(0.1), 600, **options)
    whole = normalised_error(np.asarray(alone.params), problem.data, np)
    assert (run.status, run.steps) == ("reached", alone.steps)
    assert run.final_loss == pytest.approx(whole, rel=1e-3)


def test_a_study_that_began_with_small_chunks_opens_but_cannot_grow(tmp_path, no_page):
    problem, file = normalised(), tmp_path / "settings.json"
    cbs.scan(problem, "sgd(lr=0.1)", max_steps=30, eval_chunk=120, out=tmp_path, **SCAN)
    settings = json.loads(file.read_text())
    settings["format"], settings["options"]["eval_chunk"] = 1, None
    file.write_text(json.dumps(settings))

    with pytest.raises(cbs.InputError, match="small batches.*cannot grow"):
        cbs.scan(problem, "sgd(lr=0.1)", max_steps=60, out=tmp_path, **SCAN)
    assert [run.steps for run in cbs.load(tmp_path).runs] == [30]
