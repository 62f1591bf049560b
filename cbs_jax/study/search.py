"""A search: only the runs that decide the answer."""

from cbs_jax.core.objective import FixedData
from cbs_jax.core.options import Options
from cbs_jax.study.budget_search import BudgetSearch
from cbs_jax.study.driver import Driver
from cbs_jax.study.kind import Study
from cbs_jax.study.requests import Strategy, together
from cbs_jax.study.rounds import Rounds
from cbs_jax.study.target_search import TargetSearch
from cbs_jax.study.tuning import Series


class Search(Study):
    kind = "search"
    tunes_rate = True
    seeds = 3

    @staticmethod
    def usual_seeds(options: Options) -> tuple[int, ...]:
        # On a tuned budget, each further seed would add a third to the runs.
        is_dear = options.fixed_examples and options.lr_scaling == "tuned" and not options.queue
        return options.seeds[:1] if is_dear else options.seeds

    def strategy(self, driver: Driver) -> Strategy[None]:
        return together([search_of(series, self.options) for series in driver.series])


def search_of(series: Series, options: Options) -> Strategy[None]:
    arguments = series, options.batch_sizes, options.seeds, options.overhead
    if options.queue:
        return Rounds(*arguments).search()
    kind = BudgetSearch if isinstance(series.objective, FixedData) else TargetSearch
    return kind(*arguments).search()


STUDY = Search
