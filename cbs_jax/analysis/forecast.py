"""K(b) from one pilot run: the tight version of the paper's curve, with the loss in place of VI.

Near the end of a run the loss is a falling term, which plays C1/K, plus what the gradients' noise
keeps it up by, which plays C2/b. That *excess* is α·tr(H⁻¹Σ)/(4b) on a quadratic in equilibrium. A
real loss feels only a share of it, which is uncertain, and which branches measure.
"""

import abc
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from cbs_jax.analysis.posterior import KNEE_REACH
from cbs_jax.core.curves import CONFIDENCE, CostCurves, Estimate
from cbs_jax.core.run import Floats, Run, Status

# Priors, as a median and a spread of the logarithm. `experiments/suite` has their source.
FELT_SHARE = 0.55, 0.7
TAIL_POWER = 0.7, 0.8
ADAPTATION = 0.5, 0.2
# How far a branch's log steps, and the logarithm of an answer, stray from the model.
BRANCH_NOISE, MISFIT = 0.15, 0.3
# The same two for a run whose rate is tuned. That misfit has the tails of Student's t.
TUNED_NOISE, TUNED_MISFIT = 0.1, 0.6
# The mean and spread of log q, the sharpness of a tuned curve's knee.
TUNED_SHARPNESS = 0.35, 0.25
# In shares of the pilot: a branch starts before it could finish, and may take longer if noisier.
SMALLER_WINDOW, LARGER_WINDOW = (1 / 2, 3.0), (1 / 8, 1.2)
_DRAWS, _POINTS = 4000, 120


@dataclasses.dataclass(frozen=True)
class Pilot:
    """A run that has just reached its target."""

    batch_size: int
    steps: int
    slope: float  # How much the loss falls for a unit of log steps.
    excess: float
    # Whether H grows with the noise, and the size below which noise dominates it.
    adaptive: bool
    noise_scale: float
    # More spread for the felt share, where the optimizer hides its rule.
    vagueness: float = 0.0

    def speed(self, batch_size: ArrayLike, power: ArrayLike = ADAPTATION[0]) -> Floats:
        """Progress a step, against the pilot's. Noise inflates H, and so shortens the steps."""
        size, scale = np.asarray(batch_size, float), self.noise_scale
        ratio = (1 + scale / self.batch_size) / (1 + scale / size)
        return np.asarray(ratio ** (self.adaptive * np.asarray(power)))

    def window(self, batch_size: int) -> tuple[float, float]:
        """In the pilot's steps: the latest start of a branch, and when it is given up."""
        start, end = LARGER_WINDOW if batch_size > self.batch_size else SMALLER_WINDOW
        return start * self.steps, end * self.steps


class Branch(NamedTuple):
    """The pilot, taken up at step `start` with another batch size for `steps` more."""

    batch_size: int
    start: int
    steps: int
    reached: bool


class Forecast(abc.ABC):
    """Many plausible curves K(b), each with a weight and a factor by which its answers are off."""

    _weights: Floats
    _misfit: Floats
    _largest_run: int
    _misfit_spread = MISFIT

    @abc.abstractmethod
    def _steps(self, sizes: ArrayLike) -> Floats:
        """A row for each curve. Below its pole a curve is infinite."""

    def steps(self, sizes: Sequence[int]) -> dict[int, Estimate]:
        """K at each size, with a run's own noise; None where the target looks out of reach."""
        noisy = self._steps(sizes) * self._misfit ** (BRANCH_NOISE / self._misfit_spread)
        return {b: _count(self._quantiles(x)) for b, x in zip(sizes, noisy.T, strict=True)}

    def curves(self, sizes: Sequence[int]) -> CostCurves:
        """The cost curves between the smallest and the largest of `sizes`."""
        grid = np.geomspace(min(sizes), max(sizes), _POINTS)
        picks = np.searchsorted(self._weights.cumsum(), (np.arange(_DRAWS) + 0.5) / _DRAWS)
        # Below a pole no number of steps is enough, and a smaller size is further from it still.
        out_of_reach = 2.0**31 * grid[-1] ** 2 / grid
        examples = np.minimum(grid * self._steps(grid)[picks], out_of_reach)
        return CostCurves(sizes=grid, draws=np.log(examples), stretch=self._misfit[picks, 0])

    def critical(self, sizes: Sequence[int]) -> Estimate:
        """`b_crit`: the least examples over the least steps."""
        grid = np.geomspace(min(sizes), max(*sizes, self._largest_run), _POINTS)
        steps = self._steps(grid)
        return _ratio(self._quantiles((grid * steps).min(1) / steps.min(1) * self._misfit[:, 0]))

    def _quantiles(self, values: Floats) -> Floats:
        """Over the curves: the median of `values`, and the ends of their interval."""
        levels = [0.5, (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
        return np.quantile(values, levels, weights=self._weights, method="inverted_cdf")


class BranchForecast(Forecast):
    """Many plausible curves K(b), weighted by how well they explain the branches."""

    def __init__(self, pilot: Pilot, branches: Sequence[Branch] = ()) -> None:
        self._pilot, self._tried = pilot, {branch.batch_size for branch in branches}
        self._largest_run = pilot.batch_size
        normal = np.random.default_rng(0).standard_normal((5, _DRAWS, 1))
        share = FELT_SHARE[0], FELT_SHARE[1] + pilot.vagueness
        self._share, self._tail, self._power, self._misfit = (
            median * np.exp(spread * draws)
            for (median, spread), draws in zip(
                (share, TAIL_POWER, ADAPTATION, (1, MISFIT)), normal[:4], strict=True
            )
        )
        # Less noise may lower the excess in proportion (1), or go on helping for longer (0).
        self._bend = special.ndtr(normal[4])
        weights = np.prod([np.ones(_DRAWS), *map(self._likelihood, branches)], axis=0)
        self._weights = weights / weights.sum()

    def _steps(self, sizes: ArrayLike) -> Floats:
        return self._progress(sizes) / self._pilot.speed(sizes, self._power)

    def scan_cost(self, sizes: Sequence[int]) -> float:
        """The examples that a scan of `sizes` would take, but for any that look out of reach."""
        return sum(size * (x.value or 0) for size, x in self.steps(sizes).items())

    def next_branch(self, sizes: Sequence[int], overhead: float) -> int | None:
        """The size whose branch is hardest to predict, if any would tell much."""
        pilot = self._pilot
        _, highest = self.curves(sizes).largest_efficient(overhead).interval or (0, 0)
        # Above the answer, a branch would cost many examples and tell little.
        affordable = {size for size in sizes if size <= max(pilot.batch_size, 2 * (highest or 0))}

        def spread(size: int) -> float:
            seen = np.log(np.clip(self._progress(size)[:, 0], *pilot.window(size)))
            return math.sqrt(np.cov(seen, aweights=self._weights, ddof=0))

        best = max(sorted(affordable - self._tried), key=spread, default=None)
        return best if best and spread(best) > BRANCH_NOISE else None

    def _progress(self, sizes: ArrayLike) -> Floats:
        """How many of the pilot's steps it takes the falling term to make room for the excess."""
        pilot = self._pilot
        noise = pilot.speed(sizes, self._power) * pilot.batch_size / np.asarray(sizes)
        noisier = special.boxcox(noise, np.where(noise < 1, self._bend, 1))
        room = 1 - self._tail * self._share * pilot.excess * noisier / pilot.slope
        with np.errstate(divide="ignore", over="ignore"):
            return np.asarray(pilot.steps * np.maximum(room, 0) ** (-1 / self._tail))

    def _likelihood(self, branch: Branch) -> Floats:
        """Student's t with 4 degrees of freedom, since luck can end a branch early."""
        made = branch.start + branch.steps * self._pilot.speed(branch.batch_size)
        expected = np.clip(self._progress(branch.batch_size)[:, 0], branch.start, 100 * made)
        miss = np.log(expected / made) / BRANCH_NOISE
        return np.asarray((1 + miss**2 / 4) ** -2.5 if branch.reached else special.stdtr(4, miss))


class TunedForecast(Forecast):
    """With the rate tuned at each size, small batches scale perfectly up to a knee B.

    K is proportional to (1 + (B / b)^q)^(1/q), which is McCandlish et al.'s curve at q = 1.
    """

    _misfit_spread = TUNED_MISFIT

    def __init__(self, runs: Sequence[Run]) -> None:
        """`runs` has the best rate's run at each of a few sizes, and some reached the target."""
        runs = [
            run for run in runs if run.steps and not (run.diverged or run.status == Status.FAILED)
        ]
        sizes, steps = np.array([(run.batch_size, run.steps) for run in runs], float).T
        reached, rng = np.array([run.reached for run in runs]), np.random.default_rng(0)
        span = math.log(sizes.min()) - KNEE_REACH, math.log(sizes.max()) + KNEE_REACH
        self._knees = np.exp(np.linspace(*span, _DRAWS))[:, None]
        self._sharpness = rng.lognormal(*TUNED_SHARPNESS, (_DRAWS, 1))
        self._misfit = np.exp(TUNED_MISFIT * rng.standard_t(4, (_DRAWS, 1)).clip(-10, 10))
        self._scales, self._largest_run = np.ones((_DRAWS, 1)), int(sizes.max())
        misses = np.log(steps / self._steps(sizes))
        self._scales = np.exp(misses[:, reached].mean(1, keepdims=True))
        errors = (misses - np.log(self._scales)) / TUNED_NOISE
        likelihoods = np.where(reached, -(errors**2) / 2, special.log_ndtr(-errors))
        self._weights = special.softmax(likelihoods.sum(1))

    def _steps(self, sizes: ArrayLike) -> Floats:
        powers = (self._knees / np.asarray(sizes)) ** self._sharpness
        return np.asarray(self._scales * (1 + powers) ** (1 / self._sharpness))


def _ratio(quantiles: Floats) -> Estimate:
    value, low, high = map(float, quantiles)
    return Estimate(value, (low, high))


def _count(quantiles: Iterable[float]) -> Estimate:
    value, low, high = (math.ceil(steps) if steps < 2**31 else None for steps in quantiles)
    return Estimate(value, (low, high) if low else None)
