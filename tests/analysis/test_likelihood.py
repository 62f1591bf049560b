"""The likelihood and its intervals, against SciPy on the runs themselves."""

import numpy as np
import pytest
from scipy import optimize, stats

from cbs_jax.analysis.forms import NOISE_FLOOR
from tests.made_up import answer_of, took

SIZES = np.repeat(2.0 ** np.arange(2, 12), 3)


def noisy_steps(seed):
    return 1000 * (1 + 100 / SIZES) * np.random.default_rng(seed).lognormal(0, 0.15, SIZES.size)


@pytest.mark.parametrize("seed", range(4))
def test_the_censored_fit_is_the_maximum_likelihood(seed):
    steps = noisy_steps(seed)
    budget = np.minimum(13_000, 1.1e6 / SIZES)
    reached, taken = steps <= budget, np.minimum(steps, budget)

    def cost(logs):
        s_min, e_min, noise = np.exp(logs)
        law = stats.norm(np.log(s_min + e_min / SIZES), noise)
        return -np.where(reached, law.logpdf(np.log(taken)), law.logsf(np.log(taken))).sum()

    expected = np.exp(optimize.minimize(cost, np.log([1000, 1e5, 0.15])).x[:2])
    group = answer_of(map(took, SIZES, taken, np.where(reached, "reached", "exhausted")))
    assert list(group.forms[1].parameters.values()) == pytest.approx(expected, rel=1e-3)


def test_the_interval_of_b_crit_inverts_the_f_test():
    steps = noisy_steps(0)
    group = answer_of(map(took, SIZES, steps))

    def variance(b_crit):
        return np.var(np.log(steps / (1 + b_crit / SIZES))) + NOISE_FLOOR**2

    freedom = SIZES.size - 2
    for end in group.b_crit.interval:
        statistic = freedom * (variance(end) / variance(group.b_crit.value) - 1)
        assert stats.f.cdf(statistic, 1, freedom) == pytest.approx(0.9, abs=0.005)
