"""From curves on equal data to the final loss of each run."""

import collections

import numpy as np

from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs import names
from cbs_jax.logs.curves import read_logged
from cbs_jax.logs.final_losses import evened, read_lengths
from cbs_jax.logs.groups import sweeps_on_budgets
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

# A last loss is noise if so many values before it go up and down by this share of it.
_LAST, _JITTER = 8, 0.05


def read_last_losses(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps, with each run's last value as its loss at the end of a fixed budget."""
    if options.target is not None:
        raise table.error("give --target or --last-loss, and not both")
    metric, runs, series, rising, *_ = read_logged(table, options)
    name, sizes = names.quoted(metric), runs.batch_sizes.astype(int).tolist()
    if rising or not all(own.values.size for own in series):
        raise table.error(f"--last-loss needs a loss that falls, in each run, and {name} is none")
    values = [own.smoothed(options.smooth) if options.smooth else own.values for own in series]
    if noisy := sorted({size for size, x in zip(sizes, values, strict=True) if _ends_noisily(x)}):
        raise table.error(
            f"{name} is too noisy at b = {', '.join(map(str, noisy))} for its last value to judge "
            "a run; name a steadier loss with --loss-column, or give --smooth 0.9"
        )
    steps = np.array([own.counts[-1] for own in series])
    budgets = evened(runs.batch_sizes * steps, runs.batch_sizes).round().astype(int).tolist()
    sharing = collections.Counter(budget for budget, _ in set(zip(budgets, sizes, strict=True)))
    for size, budget in zip(sizes, budgets, strict=True):
        if sharing[budget] == 1:
            raise table.error(
                f"a run at b = {size} ends after {budget:,} examples, and none of another size "
                "does; leave it out, or judge the runs at a --target"
            )
    table.notes.append(f"A run is judged by its last value of {name}.")

    def run(row: int) -> Run:
        loss, taken = float(values[row][-1]), round(steps[row])
        return runs.run(row, status=Status.COMPLETED, final_loss=loss, steps=taken, max_steps=taken)

    lengths = [options.tokens_per_example] * len(series)
    if "tokens_per_example" in runs.table.names:
        lengths = [int(x) or None for x in np.nan_to_num(read_lengths(runs.table, options))]
    return sweeps_on_budgets(
        (runs.groups[row], FixedData(budget, length and length * budget), length, run(row))
        for row, (budget, length) in enumerate(zip(budgets, lengths, strict=True))
    )


def _ends_noisily(values: Floats) -> bool:
    changes = np.diff(values[-_LAST:])
    is_uneven = np.count_nonzero(changes > 0) > 1 < np.count_nonzero(changes < 0)
    return bool(is_uneven and np.median(np.abs(changes)) > _JITTER * abs(values[-1]))
