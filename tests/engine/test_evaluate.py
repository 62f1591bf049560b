import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbs_jax.engine.evaluation import measure
from cbs_jax.engine.timetable import GRID


def measured(values, target, *, opaque=False, examples=None, accuracy=False, turn=0, **more):
    def score(x):
        return (x.mean(), None) if opaque else (x, x)

    return measure(
        score,
        jnp.asarray(values, jnp.float32),
        examples=examples or len(values),
        target=target,
        by_accuracy=accuracy,
        turn=turn,
        complete=False,
        **more,
    )


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("n", [1, 50, 1000, 1009])
def test_a_pass_is_the_exact_mean(n, opaque):
    values = np.random.default_rng(n).exponential(size=n)
    found = measured(values, values.mean() * 1.001, opaque=opaque)
    assert (found.passed, found.examples, found.error) == (True, n, 0)
    assert found.loss == pytest.approx(values.mean(), rel=1e-5)
    assert not measured(values, values.mean() * 0.999, opaque=opaque).passed


@pytest.mark.parametrize("opaque", [False, True])
def test_a_loss_far_above_the_target_costs_a_few_chunks(opaque):
    found = measured(np.random.default_rng(0).exponential(size=50_000), 0.1, opaque=opaque)
    assert found.examples < 1000
    assert abs(found.loss - 1) < 0.3


@pytest.mark.parametrize("opaque", [False, True])
def test_screening_rarely_misses_a_sorted_heavy_tailed_loss_that_just_passes(opaque):
    values = np.sort(np.random.default_rng(0).lognormal(0, 2, size=(300, 5000)))
    values /= values.mean(1, keepdims=True)
    passed = jax.vmap(lambda v, t: measured(v, 1.001, opaque=opaque, turn=t).passed)
    assert passed(values, jnp.arange(300)).mean() >= 0.98


def test_the_evaluation_sample_is_fixed_and_spans_sorted_data():
    first, second = (measured(np.arange(10_000), 1e6, examples=500, turn=turn) for turn in (0, 1))
    assert first.examples == 500
    assert first.loss == pytest.approx(float(second.loss), rel=1e-5)
    assert first.loss == pytest.approx(5000, rel=0.1)


def test_an_accuracy_that_equals_its_target_passes():
    assert measured(np.arange(1000) < 950, 0.95, accuracy=True).passed
    assert not measured(np.arange(1000) < 949, 0.95, accuracy=True).passed


def test_grid_points_are_adjacent_or_within_three_percent():
    gaps = np.diff(GRID)
    assert GRID[0] == 1
    assert ((gaps == 1) | ((gaps > 0) & (gaps <= 0.03 * GRID[:-1]))).all()


@pytest.mark.parametrize("opaque", [False, True])
def test_chunks_at_once_stop_where_chunks_in_turn_would(opaque):
    values, targets = np.random.default_rng(0).exponential(size=3011), np.linspace(0.6, 1.1, 40)
    in_turn, at_once = (
        jax.vmap(lambda target, n=n: measured(values, target, opaque=opaque, turn=3, at_once=n))(
            targets
        )
        for n in (1, 5)
    )
    assert len(set(in_turn.examples.tolist())) > 5
    np.testing.assert_array_equal(at_once.examples, in_turn.examples)
    for name in "loss", "error":
        np.testing.assert_allclose(getattr(at_once, name), getattr(in_turn, name), rtol=1e-4)
