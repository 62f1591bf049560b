"""A table with a row for each run of a fixed budget, and its final loss."""

import collections
import contextlib
import math
import re

import numpy as np
import pandas as pd

from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError
from cbs_jax.logs import names
from cbs_jax.logs.curves import read_logged
from cbs_jax.logs.finished import speaks_of_a_target
from cbs_jax.logs.groups import sweeps_on_budgets
from cbs_jax.logs.layouts import run_numbers
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.settings import read_counts
from cbs_jax.logs.steps import read_runs, read_statuses, wide_columns
from cbs_jax.logs.table import Table

# In a ragged sweep, some budgets may have had only one size.
_MOST = 0.75
# A count of tokens may leave out padding, and so be smaller by up to this factor.
_PADDING = 4
# A last loss is noise if so many values before it go up and down by this share of it.
_LAST, _JITTER = 8, 0.05


def holds_final_losses(table: Table, options: ReadingOptions) -> bool:
    """Whether the rows are runs of different sizes on the same amounts of data.

    A table of steps to a target may list final losses too, but its sizes took unequal data.
    """
    batch = table.find("batch size", table.own(options.batch_column))
    loss = table.own(options.loss_column) or table.find("loss")
    if options.steps_column or not (batch and (loss or table.find("final loss"))):
        return False
    budget, steps, epochs = budget_column(table), table.find("steps"), table.find("epochs")
    if budget == "fixed_examples":  # A scan's own.
        return True
    if (loss and options.target is not None) or speaks_of_a_target(table):
        return False
    keys = table.find("learning rate", table.own(options.lr_column)), table.find("parameters")
    if not table.find("final loss") and run_numbers(table, options, *keys).max() + 1 < len(table):
        return False
    sizes = table.numbers(batch, counts=True)
    if not steps:
        if budget:
            return _shared(_budgets(table, budget, sizes), sizes) >= _MOST
        if epochs:
            return bool(table.text(epochs).nunique() == 1)
        # Nothing says how long the runs were, so nothing may hint that they differed.
        named = {loss, *map(table.own, (options.batch_column, options.lr_column, *options.by))}
        others = [x for x in table.names if not (names.is_known(x) or x in named)]
        has_count = wide_columns(table) or re.search(
            "step|iter|update", " ".join(table.names).lower()
        )
        return not has_count and bool(table.find("final loss") or not others)
    with contextlib.suppress(InputError):  # The reader of steps knows bounds, or names the fault.
        # A column of examples could be the data set's size, so the steps must bear it out.
        totals = evened(sizes * table.numbers(steps, counts=True), sizes)
        if (rows := np.isfinite(totals) & read_statuses(table)[0]).any():
            return _shared(totals[rows], sizes[rows]) >= (_MOST if budget else 1)
    return False


def read_final_losses(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps of the rows that have ended, of a table that `holds_final_losses`."""
    column = (
        table.find("final loss", options.loss_column, "--loss-column") or table.find("loss") or ""
    )
    is_loss = names.is_loss(column) or column == "value" or options.higher_is_better is False
    if options.target is not None or options.smooth or options.higher_is_better or not is_loss:
        raise table.error(
            f"these runs had a fixed budget, and are judged by {quoted(column)} at its end, with "
            "no target or smoothing. It must fall, which --lower-is-better confirms. If the "
            "table has steps to a target, name them with --steps-column"
        )
    runs, (finished, diverged) = read_runs(table, options), read_statuses(table)
    losses = table.numbers(column, "final loss")
    if lost := np.count_nonzero(finished & np.isnan(losses)):
        table.notes.append(f"There is no finite loss in {lost:,} rows, which count as diverged.")
    if left := np.count_nonzero(~finished & ~diverged):
        table.notes.append(f"{left:,} rows have not ended, and are left out.")
    losses = np.where(diverged | np.isnan(losses), np.inf, losses)
    steps = factors = np.full(len(table), np.nan)
    if name := table.find("steps"):
        steps = options.updates_per_step * table.numbers(name, "steps", counts=True)
    if "shortened_by" in table.names:
        factors = table.numbers("shortened_by", "shortening")
        table.require(~(factors <= 1), "shortened_by", "give a factor above 1, or leave it empty")
    lengths = read_lengths(table, options)
    _check_units(table, runs.batch_sizes, np.where(finished, steps, np.nan), lengths)
    examples, tokens = _read_budgets(table, runs.batch_sizes, steps, lengths)

    def run(row: int) -> Run:
        has_loss = bool(np.isfinite(losses[row]))
        return runs.run(
            row,
            status=Status.COMPLETED if has_loss else Status.DIVERGED,
            final_loss=float(losses[row]) if has_loss else None,
            max_steps=_whole(steps[row]) or 0,
            steps=_whole(steps[row]) or 0,
            shortened_by=None if math.isnan(factors[row]) else float(factors[row]),
        )

    def budget(row: int) -> FixedData:
        return FixedData(_whole(examples[row]), _whole(tokens[row]))

    ended = np.flatnonzero(finished | diverged).tolist()
    if not ended:
        raise table.error("no run has ended; add the finished ones")
    sweeps = sweeps_on_budgets(
        (runs.groups[x], budget(x), _whole(lengths[x]), run(x)) for x in ended
    )
    for sweep in sweeps:
        setups = {(x.batch_size, x.learning_rate, x.seed, x.shortened_by) for x in sweep.runs}
        if len(setups) < len(sweep.runs):
            raise table.error(
                "some rows have the same size, rate, budget and seed; group by what differs with "
                "--by, or add a seed column if they are repeats"
            )
    return sweeps


def read_lengths(table: Table, options: ReadingOptions) -> Floats:
    """The tokens in an example of each row, from a column or else the option; NaN if unknown."""
    given = np.full(len(table), options.tokens_per_example or np.nan)
    if not (name := table.find("tokens an example")):
        return given
    lengths = read_counts(table, name, "tokens an example")
    table.require(~(np.abs(lengths - given) > 0), name, "drop --tokens-per-example, which differs")
    return np.where(np.isnan(lengths), given, lengths)


def _check_units(table: Table, sizes: Floats, steps: Floats, lengths: Floats) -> None:
    """Raises if a column of budgets is far from what the batches and steps come to."""
    if (name := budget_column(table)) in (None, "fixed_examples"):
        return
    assert name
    unit = lengths if is_in_tokens(name) else 1
    batches = read_counts(table, name, "budget") / sizes
    cure = "give batch sizes in examples, and no count in millions"
    table.require(
        ~(batches / np.nan_to_num(unit, nan=1) < 1), name, f"that is under a batch; {cure}"
    )
    is_far = np.abs(np.log(np.maximum(steps, 1) * unit / batches)) > math.log(_PADDING)
    if is_far.mean() > 0.5:
        table.require(~is_far, name, f"that is far from the steps times the batch; {cure}")


def _read_budgets(
    table: Table, sizes: Floats, steps: Floats, lengths: Floats
) -> tuple[Floats, Floats]:
    """Each row's budget in examples and in tokens, NaN where unknown."""
    if name := budget_column(table):
        table.require(np.isfinite(read_counts(table, name, "budget")), name, "give its budget")
        budgets = _budgets(table, name, sizes)
        return (budgets // lengths, budgets) if is_in_tokens(name) else (budgets, budgets * lengths)
    if not (name := table.find("steps")):
        table.notes.append(
            "There is no column of tokens or examples, so all runs share one budget."
        )
        return steps, steps
    table.notes.append(
        f"The batch size times {quoted(name)} is alike across sizes, so these are fixed budgets. "
        "If they are steps to a target, say so with --steps-column."
    )
    table.require(np.isfinite(steps), name, "give every row its steps, or add a column of tokens")
    return (budgets := evened(sizes * steps, sizes)), budgets * lengths


def _whole(value: float) -> int | None:
    return None if math.isnan(value) else round(value)


def budget_column(table: Table) -> str | None:
    """The column of each run's tokens or examples, if there is one with values."""
    filled = (
        x for x in table.names if names.rank(x, "budget") is not None and table.text(x).ne("").any()
    )
    return next(iter(names.best(filled, "budget")), None)


def _shared(budgets: Floats, sizes: Floats) -> float:
    """The share of the rows whose budget another batch size has too."""
    return float((pd.Series(sizes).groupby(budgets).transform("nunique") > 1).mean())


def _budgets(table: Table, budget: str, sizes: Floats) -> Floats:
    """A column of tokens or examples, evened out, since trainers log what whole batches came to."""
    totals = table.numbers(budget, counts=True)
    if budget == "fixed_examples":
        return totals
    if steps := table.find("steps"):
        return evened(totals, totals / np.maximum(table.numbers(steps, counts=True), 1))
    length = is_in_tokens(budget) and table.find("tokens an example")
    return evened(totals, sizes * (table.numbers(length, counts=True) if length else 1))


def evened(totals: Floats, batches: Floats) -> Floats:
    """`totals`, where those within one of the `batches`, or 1%, of a larger one take its value."""
    top, slack = math.inf, 0.0
    for row in np.argsort(-totals):
        if not top - totals[row] < max(slack, batches[row]):
            top, slack = totals[row], max(totals[row] / 100, batches[row])
        totals[row] = top
    return totals


def is_in_tokens(budget: str) -> bool:
    return names.simplified(budget).endswith("tokens")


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
