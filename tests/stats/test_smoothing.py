import numpy as np
import pytest

from cbs_jax.stats.summary import mean_and_error, ratio


def test_standard_errors_match_the_scatter_despite_a_trend():
    rng, weights = np.random.default_rng(0), 1.2 ** np.arange(25)
    trend = np.linspace(3, 1, 25)
    means, errors = np.transpose(
        [mean_and_error(trend + rng.normal(size=25), weights) for _ in range(2000)]
    )
    assert means.mean() == pytest.approx(np.average(trend, weights=weights), abs=0.03)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(means.std(), rel=0.05)


def test_nothing_is_divided_by_a_signal_that_may_be_zero():
    np.testing.assert_array_equal(ratio(6.0, np.array([3.0, 1.0, -1.0]), 1.0), [2, np.nan, np.nan])
