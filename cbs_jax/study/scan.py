"""A scan: every batch size and seed."""

from collections.abc import Sequence
from typing import Any

from cbs_jax.core.objective import FixedData
from cbs_jax.core.options import Options
from cbs_jax.core.ramp import Ramp
from cbs_jax.study.budget_search import BudgetSearch
from cbs_jax.study.driver import Driver
from cbs_jax.study.kind import Demands, Study
from cbs_jax.study.requests import Strategy, middle, to_the_end, together
from cbs_jax.study.rounds import Rounds
from cbs_jax.study.tuning import RateTuner, Series


class Scan(Study):
    kind = "scan"

    def check(self) -> None:
        if self.options.ramps or not self.demands().is_grid:
            self.refuse_twins()

    def demands(self) -> Demands:
        options = self.options
        if options.dry_run:
            return Demands(is_grid=True, tuned_seeds=0)
        is_tuned = options.lr_scaling == "tuned"
        is_grid = not (is_tuned or options.fixed_examples)
        return Demands(is_grid, tuned_seeds=len(options.seeds) if is_tuned else 0)

    def strategy(self, driver: Driver) -> Strategy[Any]:
        sizes, ramps, seeds = self.options.batch_sizes, self.options.ramps, self.options.seeds
        if self.demands().is_grid:
            every: list[int | Ramp] = [*sizes, *ramps]
            return to_the_end(
                x.spec(b, seed) for x in driver.series for seed in seeds for b in every
            )
        strategies = [scan_of(series, sizes, self.options) for series in driver.series if sizes]
        strategies += [_one_ramp(x, ramp, seeds) for ramp in ramps for x in driver.series]
        return together(strategies)


def scan_of(series: Series, sizes: Sequence[int], options: Options) -> Strategy[None]:
    """Trains these sizes with every seed, each at its best rate if that is tuned."""
    arguments = series, sizes, options.seeds, options.overhead
    if options.queue and series.grid:
        return Rounds(*arguments).scan()
    if isinstance(series.objective, FixedData):
        return BudgetSearch(*arguments).scan()
    return together([every_size(series, sizes, seed) for seed in options.seeds])


def every_size(series: Series, sizes: Sequence[int], seed: int) -> Strategy[None]:
    """Tunes outwards from the middle size, so that each starts at a neighbour's best rate."""

    def outwards(path: Sequence[int], near: RateTuner | None) -> Strategy[None]:
        for size in path:
            tuner = RateTuner(series, series.spec(size, seed), near)
            yield from tuner.advance()
            near = tuner if tuner.best.reached else near

    centre = sizes.index(middle(sizes))
    first = RateTuner(series, series.spec(sizes[centre], seed))
    yield from first.advance()
    paths = sizes[:centre][::-1], sizes[centre + 1 :]
    yield from together([outwards(path, first if first.best.reached else None) for path in paths])


def _one_ramp(series: Series, ramp: Ramp, seeds: Sequence[int]) -> Strategy[None]:
    """To a target each seed's rates race. On a budget the first seed finds the rate for all."""
    tuners = [RateTuner(series, series.spec(ramp, seed)) for seed in seeds]
    if not isinstance(series.objective, FixedData):
        return (yield from together([tuner.advance() for tuner in tuners]))
    if series.grid:
        yield from tuners[0].finish()
    rate = tuners[0].best.learning_rate
    yield from to_the_end(tuner.spec._replace(learning_rate=rate) for tuner in tuners)


STUDY = Scan
