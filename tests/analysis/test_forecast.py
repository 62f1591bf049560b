import numpy as np
import pytest

from cbs_jax.analysis.forecast import FELT_SHARE, Branch, BranchForecast, Pilot, TunedForecast
from cbs_jax.analysis.pilots import slope_of
from cbs_jax.core.answer import NoAnswer
from tests.made_up import took

SIZES = [2**power for power in range(12)]


def largest_efficient(forecast):
    return forecast.curves(SIZES).largest_efficient(0.2)


def papers_curve(pole):
    """K = 1000·b/(b − pole), and the pilot at b = 256 of a loss that feels the usual share."""

    def steps(size):
        return 1000 * size / (size - pole)

    excess = pole / (256 - pole) / FELT_SHARE[0]
    return steps, Pilot(256, round(steps(256)), 1.0, excess, adaptive=False, noise_scale=100)


@pytest.mark.parametrize("pole", [1.5, 6, 25])
def test_the_answers_follow_the_papers_curve(pole):
    steps, pilot = papers_curve(pole)
    forecast = BranchForecast(pilot)
    b_star, recommended = forecast.curves(SIZES).cheapest(), largest_efficient(forecast)
    # N = b²/(b − pole) is least at twice the pole, and 20% more at 3.38 times.
    assert b_star.value == pytest.approx(2 * pole, rel=0.3)
    assert recommended.value == pytest.approx(3.38 * pole, rel=0.3)
    assert forecast.steps([512])[512].value == pytest.approx(steps(512), rel=0.05)
    assert forecast.steps([1])[1].interval is None or forecast.steps([1])[1].interval[1] is None


@pytest.mark.parametrize("truth", [2.5, 20])
def test_branches_correct_a_wrong_excess_and_narrow_the_interval(truth):
    (steps, _), (_, pilot) = papers_curve(truth), papers_curve(7)
    branches = []
    while len(branches) < 3 and (size := BranchForecast(pilot, branches).next_branch(SIZES, 0.2)):
        start, end = map(int, pilot.window(size))
        reached = size > truth and steps(size) < end
        branches.append(Branch(size, start, int(steps(size) if reached else end) - start, reached))
    before, after = (largest_efficient(BranchForecast(pilot, x)) for x in ([], branches))
    assert not before.value / 2 < 3.38 * truth < 2 * before.value
    assert after.value / 1.6 < 3.38 * truth < 1.6 * after.value
    assert np.ptp(np.log(after.interval)) < np.ptp(np.log(before.interval))


@pytest.mark.parametrize("knee", [100, 300, 1000])
def test_two_tuned_sizes_find_the_knee_between_them(knee):
    def steps(size):
        return 100 * (1 + (knee / size) ** 1.4) ** (1 / 1.4)

    forecast = TunedForecast([took(b, steps(b)) for b in (64, 1024)])
    assert forecast.steps([256])[256].value == pytest.approx(steps(256), rel=0.05)
    limit = largest_efficient(forecast)
    # N is 20% over its least where (b / knee)^q is 1.2^q − 1.
    assert limit.value == pytest.approx(knee * (1.2**1.4 - 1) ** (1 / 1.4), rel=0.15)


def test_the_slope_is_found_under_noise_and_refused_on_a_plateau():
    steps, noise = np.arange(1.0, 601), 0.02 * np.random.default_rng(0).normal(size=600)
    assert slope_of(steps, 2 + 0.3 * 600 / steps + noise) == pytest.approx(0.3, rel=0.02)
    with pytest.raises(NoAnswer, match="loss not falling"):
        slope_of(steps, 2 + noise)
