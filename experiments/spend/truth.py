"""A full sweep of the large run, and the data that any setting needs beside the best one.

It is read with plain NumPy, so it shares no model with what it judges.
"""

import math

import numpy as np

from experiments.spend.training import Runs, Setting

SEEDS, FIRST_SIZE = (1000, 1001), 32
# The best setting is trained again on its data divided by each of these, to price a loss in data.
SHORTER = 1.35, 2.0, 4.0


class Truth:
    """Sizes and rates double. It tries neighbours until the best and the limit are bracketed."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self.rates = runs, dict[int, float]()
        self._tune(FIRST_SIZE, 2 * runs.workload.rate)
        for factor in 2, 0.5:
            while self.best == (max if factor > 1 else min)(self.rates) and self.best > 1:
                self._tune(int(self.best * factor), self.rates[self.best])
        while self.extra(max(self.rates)) < 0.5:
            self._tune(2 * max(self.rates), self.rates[max(self.rates)])

    @property
    def best(self) -> int:
        return min(self.rates, key=self.loss)

    @property
    def limit(self) -> float:
        """The size that needs 20% more data than the best, between those that were run."""
        sizes = sorted(size for size in self.rates if size >= self.best)
        extras = np.maximum.accumulate([self.extra(size) for size in sizes])
        return math.exp(np.interp(math.log(1.2), np.log1p(extras), np.log(sizes)))

    def loss(self, size: int, rate: float | None = None, shorter: float = 1.0) -> float:
        """The mean over the seeds; by default at the size's best rate."""
        settings = (self._setting(size, rate or self.rates[size], x, shorter) for x in SEEDS)
        return float(np.mean([self._runs.loss(setting) for setting in settings]))

    def extra(self, size: int) -> float:
        return self.priced(self.loss(size) - self.loss(self.best))

    def extra_at(self, size: int, rate: float) -> float:
        """The share of further data that a setting needs, by one run beside the best setting's."""
        own, best = (
            self._runs.loss(self._setting(*setting, SEEDS[0]))
            for setting in ((size, rate), (self.best, self.rates[self.best]))
        )
        return self.priced(own - best)

    def priced(self, rise: float) -> float:
        """The best setting loses that much on its data over 1 + this; at most 3."""
        rises = [self.loss(self.best, shorter=x) - self.loss(self.best) for x in SHORTER]
        return math.expm1(np.interp(rise, [0, *rises], np.log([1, *SHORTER])))

    def _tune(self, size: int, rate: float) -> None:
        def loss(rate: float) -> float:
            return self._runs.loss(self._setting(size, rate, SEEDS[0]))

        while (best := min(rate, rate / 2, 2 * rate, key=loss)) != rate:
            rate = best
        self.rates[size] = rate

    def _setting(self, size: int, rate: float, seed: int, shorter: float = 1.0) -> Setting:
        workload = self._runs.workload
        steps = int(workload.examples / shorter) // size
        return Setting(workload.widths[-1], size, steps, float(f"{rate:.6g}"), seed)
