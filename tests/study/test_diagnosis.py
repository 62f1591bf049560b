"""NaNs that are not the learning rate's fault, and the caller's settings of JAX."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from tests.problems import regression_data, squared_errors

OPTIONS = {"batch_sizes": [8], "target": 0.02, "timing": False, "statistics": False}


def scan(loss=squared_errors, data=None, optimizer="sgd", eval_data=None, **options):
    parts = {"example_loss": loss, "data": data or regression_data(), "eval_data": eval_data}
    return cbs.scan(
        cbs.Problem(init=lambda key: jnp.zeros(5), **parts), optimizer, **OPTIONS | options
    )


def spoilt(value, dtype=np.float32):
    x, y = regression_data()
    y = y.astype(dtype)
    y[[17, 150]] = value
    return x, y


@pytest.mark.parametrize("data", [spoilt(np.nan), spoilt(np.inf), spoilt(1e300, float)])
def test_a_value_that_is_not_finite_is_named_before_training(data, tmp_path):
    with pytest.raises(cbs.InputError, match=r"data\[1\] has a NaN .* in 2 .* number 17"):
        scan(data=data, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_so_is_one_in_the_validation_data():
    with pytest.raises(cbs.InputError, match=r"eval_data\[1\] has a NaN"):
        scan(eval_data=spoilt(np.nan), stopping_rule="validation")


def test_a_nan_that_the_loss_masks_is_welcome_unless_it_reaches_the_gradient():
    def masked(w, batch):
        return squared_errors(w, (batch[0], jnp.nan_to_num(batch[1]))) * ~jnp.isnan(batch[1])

    assert scan(masked, spoilt(np.nan)).runs[0].status == "reached"
    with pytest.raises(cbs.InputError, match="its gradient is not finite"):
        scan(lambda w, batch: jnp.nan_to_num(squared_errors(w, batch)), spoilt(np.nan))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda w, batch: batch[0] @ w + jnp.log(batch[1]), "examples 0 to 99 of data"),
        (lambda w, batch: jnp.sqrt((batch[0] @ w) ** 2) + 1, "the gradient of the loss"),
    ],
)
def test_a_loss_that_was_never_finite_is_not_blamed_on_the_rate(loss, message):
    with pytest.raises(cbs.InputError, match=f"{message} .* the learning rate is not the cause"):
        scan(loss)


@pytest.mark.slow
def test_debug_nans_points_at_the_line_of_the_loss():
    def fails_later(w, batch):
        return squared_errors(w, batch) + 0 * jnp.log(1.5 - w.max())

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log") as caught:
        scan(fails_later)
    assert "fails_later" in "".join(traceback.format_exception(caught.value))


def test_the_callers_checks_hold_for_the_loss_and_raise_no_false_alarm():
    seen = set()

    def watching(w, batch):
        seen.add((jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value, setting.value))
        return squared_errors(w, batch)

    setting = jax.make_user_context("unset")
    strict = jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")
    with strict[0], strict[1], setting("set"), jax.debug_nans(True):
        (run,) = scan(watching, optimizer="adam(lr=0.1)", statistics=True, timing=True).runs
    assert (run.status, seen) == ("reached", {("raise", "strict", "set")})


def test_the_built_in_models_promote_no_ranks():
    model, x = cbs.make_model("resnet8"), np.zeros((2, 8, 8, 1))
    with jax.numpy_rank_promotion("raise"):
        for train in False, True:
            logits, _ = jax.eval_shape(
                lambda train=train: model.init_with_output(jax.random.key(0), x, train)
            )
            assert logits.shape == (2, 10)
