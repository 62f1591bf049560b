"""One model of a run's cost over its batch size and its rate, which says what rate to try next.

The cost is the log of the examples that the run's result took. It is a curve in the size, plus a
penalty for missing the best rate. That rate grows as a power of the size until it levels off, near
where the curve turns up (McCandlish et al. 2018). So every run says something about every size.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.core.objective import Objective, Target
from cbs_jax.core.run import Floats, Run, Status, grouped

# The standard deviations of a run's cost: its luck, and the model's error as a share of how much
# worse it is than the best. Then that of a size's cost about the curve, if it is known or not.
_LUCK, _MISFIT, _OF_A_SIZE, _OF_AN_UNKNOWN_SIZE = 0.06, 0.3, 0.12, 2.0
# A size whose cost is this far above the least needs no better rate, unless that brings it nearer.
_TOO_COSTLY = 0.7
# Early in a race the highest rates lead, so one with this share of a winner's examples is ignored.
_TOO_EARLY = 0.25
# A run that is behind in a race is placed among these shares of its leader's steps.
_SHARES = np.geomspace(1 / 32, 1, 21)
_PARTICLES, _MOVES = 600, 3


class RateGuess(NamedTuple):
    """What is expected of the best rate at one size, with the standard deviation of its log."""

    batch_size: int
    rate: float
    spread: float = 2.0


class _Unknowns(NamedTuple):
    """Standard normal numbers, each a column with a row for every surface."""

    knee: Floats
    sharpness: Floats
    lower_knee: Floats
    power: Floats
    rate_knee: Floats
    sine: Floats
    cosine: Floats
    rate: Floats
    slope: Floats
    bend: Floats
    price: Floats
    cliff: Floats

    @classmethod
    def of(cls, rows: Floats) -> "_Unknowns":
        return cls(*rows.T[..., None])


class _Seen(NamedTuple):
    """One run. Its `score` is a cost to a target, and a loss on a fixed budget."""

    size: float
    rate: float
    score: float
    shortened_by: float = 1.0
    size_spread: float = _OF_A_SIZE


class Landscape:
    """Equally likely surfaces, drawn so that they explain some runs of one optimizer."""

    def __init__(self, runs: Iterable[Run], objective: Objective, guess: RateGuess) -> None:
        self._guess, self._is_target = guess, isinstance(objective, Target)
        known = [run for run in runs if run.steps or run.status.has_ended]
        known = [run for run in known if run.status != Status.FAILED]
        seen = list(_races(known, objective) if self._is_target else _losses(known, objective))
        self._diverged = np.log([x[:2] for x in seen if x.score == math.inf]).reshape(-1, 2)
        finite = np.reshape([x for x in seen if x.score < math.inf], (-1, len(_Seen._fields)))
        sizes, rates, self._scores, shortened_by, spreads = finite.T
        self._sizes, self._rates, self._shortened = np.log([sizes, rates, shortened_by])
        self._members = (sizes[:, None] == np.unique(sizes)).astype(float)
        self._size_spreads = (self._members * spreads[:, None]).max(axis=0, initial=0)
        self._least = self._scores[spreads == _OF_A_SIZE].min(initial=math.inf)
        self._draws = _posterior(self._log_likelihood)

    def best_rate(self, size: int) -> float:
        return math.exp(np.median(self._best_rates(self._draws, np.log([size]))))

    def gains(self, size: int, rates: Sequence[float]) -> Floats:
        """For each rate, the cost that a run at this size is expected to save, where it matters."""
        z, log_size = self._draws, math.log(size)
        tried = (self._sizes == log_size) & (self._shortened == 0)
        penalties = self._penalties(z, np.full(len(rates), log_size), np.log(rates))
        if not tried.any():  # They have diverged, or are still too early to judge.
            return np.asarray(np.exp(-penalties).mean(axis=0) * (log_size in self._diverged[:, 0]))
        own = self._penalties(z, self._sizes[tried], self._rates[tried]).min(axis=1, keepdims=True)
        excess = (self._scores[tried].min() - self._least) / self._prices(z)
        needless = np.maximum(excess - _TOO_COSTLY, 0)
        return np.asarray(np.maximum(own - penalties - needless, 0).mean(axis=0))

    def _knees(self, z: _Unknowns) -> Floats:
        return np.asarray(math.log(self._guess.batch_size) + 1.5 + 2 * z.knee)

    def _curve(self, z: _Unknowns, sizes: Floats) -> Floats:
        """Sizes above a knee waste examples. On a fixed budget, very small ones do too."""
        sharpness, beyond = np.exp(0.25 + 0.3 * z.sharpness), sizes - self._knees(z)
        below = -beyond - (6 if self._is_target else 3.5) + 1.5 * z.lower_knee
        return np.asarray(
            np.logaddexp(0, sharpness * beyond) / sharpness + np.logaddexp(0, below) / 2
        )

    def _best_rates(self, z: _Unknowns, sizes: Floats) -> Floats:
        power, knee = 0.7 + 0.2 * z.power, self._knees(z) + 0.8 * z.rate_knee

        def shape(sizes: Floats) -> Floats:
            waves = z.sine * np.sin(sizes) + z.cosine * np.cos(sizes)
            return np.asarray(0.25 * waves - power * np.logaddexp(0, knee - sizes))

        size, rate, spread = self._guess
        return math.log(rate) + spread * z.rate + shape(sizes) - shape(np.log([size]))

    def _penalties(self, z: _Unknowns, sizes: Floats, rates: Floats) -> Floats:
        """Far below the best rate the cost rises in a line, and above it ever more steeply."""
        slope = (0.85 if self._is_target else 0.5) * np.exp(0.3 * z.slope)
        bend, miss = 1.3 * np.exp(0.5 * z.bend), rates - self._best_rates(z, sizes)
        steep = np.minimum(bend * miss, 2.5)
        return np.asarray(slope * (np.expm1(steep) - steep) / bend)

    def _prices(self, z: _Unknowns) -> Floats:
        """What a unit of cost adds to a score."""
        if self._is_target:
            return np.ones((len(z.knee), 1))
        gaps = self._scores - self._scores.min()
        usual = 2 * np.median(gaps[gaps > 0]) if gaps.any() else 1
        return np.asarray(usual * np.exp(1.5 * z.price))

    def _log_likelihood(self, z: _Unknowns) -> Floats:
        found = np.zeros(len(z.knee))
        if self._diverged.size:
            sizes, rates = self._diverged.T
            beyond = rates - self._best_rates(z, sizes) - np.exp(0.5 * z.cliff)
            found += np.log(0.01 + special.expit(3 * beyond)).sum(axis=1)
        if len(self._scores) < 2:
            return found
        prices = self._prices(z)
        costs = (self._scores - self._scores.min()) / prices
        penalties = self._penalties(z, self._sizes, self._rates)
        misses = costs - penalties - self._curve(z, self._sizes) - self._shortened
        weights = 1 / (_LUCK**2 + _MISFIT**2 * np.maximum(costs, penalties) ** 2)
        # The level of each size, and then that of all, are integrated out.
        totals = weights @ self._members
        means = (weights * misses) @ self._members / totals
        within = (weights * (misses - means @ self._members.T) ** 2 - np.log(weights)).sum(axis=1)
        shares = 1 / (1 / totals + self._size_spreads**2)
        level = (shares * means).sum(axis=1, keepdims=True) / shares.sum(axis=1, keepdims=True)
        between = (shares * (means - level) ** 2 + np.log(totals / shares)).sum(axis=1)
        stretch = (len(self._scores) - 1) * np.log(prices[:, 0])
        return np.asarray(found - (within + between + np.log(shares.sum(axis=1))) / 2 - stretch)


def _losses(runs: Iterable[Run], objective: Objective) -> Iterator[_Seen]:
    for run in filter(objective.counts, runs):
        rate, shortened_by = run.learning_rate or 0, run.shortened_by or 1
        yield _Seen(run.batch_size, rate, objective.score(run), shortened_by)


def _races(runs: Sequence[Run], target: Objective) -> Iterator[_Seen]:
    """A run that fell short is as far along as its leader was at the same loss."""
    least = min((run.batch_size * run.steps for run in runs if run.reached), default=math.inf)
    for size, own in grouped(runs, lambda run: run.batch_size).items():
        leader = min(own, key=lambda run: (target.score(run), target.gap(run)))
        progress, spread, short = size * leader.steps / least, _OF_A_SIZE, 0.0
        if least < math.inf and progress < _TOO_EARLY and not leader.diverged:
            continue
        if not leader.reached:
            spread, short = (2 * _OF_A_SIZE, _MISFIT) if progress > 1 else (_OF_AN_UNKNOWN_SIZE, 0)
        gaps = np.minimum.accumulate([target.gap(leader, share) for share in _SHARES])
        for run in own:
            behind = 0.0
            if not (run.reached or run is leader):
                is_known = np.isfinite(gaps[-1] + target.gap(run))
                behind = np.interp(-target.gap(run), -gaps.clip(max=1e9), -np.log(_SHARES))
                behind = max(behind, _LUCK) if is_known else _MISFIT
            cost = math.inf if run.diverged else math.log(size * run.steps) + behind
            cost += short
            yield _Seen(size, run.learning_rate or 0, cost, size_spread=spread)


def _posterior(log_likelihood: Callable[[_Unknowns], Floats]) -> _Unknowns:
    """Draws by sequential Monte Carlo, from a standard normal prior (Del Moral et al. 2006)."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal((_PARTICLES, len(_Unknowns._fields)))
    fits, power = log_likelihood(_Unknowns.of(z)), 0.0
    while power < 1:
        # The likelihood comes in by steps, each of which keeps about half of the draws.
        step = 1 - power
        while np.sum((weights := special.softmax(step * fits)) ** 2) > 2.5 / _PARTICLES:
            step /= 2
        power = 1.0 if step == 1 - power else power + step
        picks = np.searchsorted(weights.cumsum(), (np.arange(_PARTICLES) + 0.5) / _PARTICLES)
        z, fits = z[picks], fits[picks]
        for _ in range(_MOVES):
            moved = z + 0.35 * (rng.permutation(z) - rng.permutation(z))
            moved_fits = log_likelihood(_Unknowns.of(moved))
            odds = power * (moved_fits - fits) - (moved**2 - z**2).sum(axis=1) / 2
            is_taken = np.log(rng.uniform(size=_PARTICLES)) < odds
            z, fits = np.where(is_taken[:, None], moved, z), np.where(is_taken, moved_fits, fits)
    return _Unknowns.of(z)
