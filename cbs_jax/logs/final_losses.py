"""A table with a row for each run of a fixed budget, and its final loss."""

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
from cbs_jax.logs.layouts import read_durations
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.settings import read_lengths, run_numbers
from cbs_jax.logs.sizes import whole_sizes
from cbs_jax.logs.steps import read_runs, read_statuses, speaks_of_a_target, wide_columns
from cbs_jax.logs.sweeps import sweeps_on_budgets
from cbs_jax.logs.table import Table

# In a ragged sweep, some budgets may have had only one size.
_MOST = 0.75
# A count of tokens may leave out padding, and so be smaller by up to this factor.
_PADDING = 4
# A column that may say how long a run was, as warmup_steps does not.
_LENGTH = re.compile(r"(?i)(?!.*(warm|accum|eval|log|save)).*(step|iter|update)")


def holds_final_losses(table: Table, options: ReadingOptions) -> bool:
    """Whether the rows are runs of different sizes on the same amounts of data.

    A table of steps to a target may list final losses too, but its sizes took unequal data.
    """
    loss = table.own(options.loss_column) or table.find("loss")
    if not loss and options.target is None and table.axis() and not table.is_of_curves:
        loss = _only_score(table)
    batch, final = table.find("batch size"), table.find("final loss")
    if options.steps_column or not (batch and (loss or final)):
        return False
    if budget_column(table) == "fixed_examples":  # A study's own.
        return True
    if (loss and options.target is not None) or speaks_of_a_target(table):
        return False
    keys = [table.find("learning rate"), table.find("parameters")]
    keys += names.having(table.names, "tuned setting")
    if not final and table.axis() and run_numbers(table, options, *keys).max() + 1 < len(table):
        return False  # A run has several rows, as a curve does.
    if table.find("steps") or budget_column(table):
        return has_equal_data(table, options)
    if epochs := table.find("epochs"):
        return bool(table.text(epochs).nunique() == 1)
    # Nothing says how long the runs were, so nothing may hint that they differed.
    if wide_columns(table) or any(map(_LENGTH.match, table.names)):
        return False
    named = {loss, batch, table.find("learning rate"), *map(table.own, options.by)}
    is_stated = final or options.loss_column or options.last_loss
    return bool(is_stated) or all(names.is_known(x) or x in named for x in table.names)


def has_equal_data(table: Table, options: ReadingOptions) -> bool:
    """Whether different sizes share their budgets, by the steps or else by a column of data."""
    sizes, budget = whole_sizes(table, options), budget_column(table)
    # A column of examples could be the data set's size, so any steps must bear it out.
    if not (steps := table.find("steps")):
        return budget is not None and _shared(_budgets(table, budget, sizes), sizes) >= _MOST
    with contextlib.suppress(InputError):  # The reader of steps knows bounds, or names the fault.
        totals = _evened(sizes * table.numbers(steps, counts=True), sizes)
        rows = np.isfinite(totals) & read_statuses(table)[0]
        return any(rows) and _shared(totals[rows], sizes[rows]) >= (_MOST if budget else 1)
    return False


def read_final_losses(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps of the rows that have ended, of a table that `holds_final_losses`."""
    column = table.named(options.loss_column) if options.loss_column else _final_column(table)
    is_loss = names.is_loss(column) or column == "value"
    if (rises := options.higher_is_better) is None and (is_loss or names.is_score(column)):
        rises = not is_loss
    if options.target is not None or options.smooth or rises is None:
        raise table.error(
            f"these runs had a fixed budget, and are judged by {quoted(column)} at its end, with "
            "no target or smoothing. Unless it is a loss, give --higher-is-better or "
            "--lower-is-better. If the table has steps to a target, name them with --steps-column"
        )
    factors = _shortenings(table)  # First, or the column would pass for a setting that was swept.
    runs, (finished, diverged) = read_runs(table, options), read_statuses(table)
    losses = table.numbers(column, "final loss")
    if rises:
        losses = np.round(ceiling_of(losses, column, table) - losses, 12)
    elif (losses > 0).any() and losses[losses > 0].min() > np.median(losses[losses > 0]) / 10:
        # No other run came near 0. Trainer logs that for NaN, and scripts write -1 or -999.
        losses[(losses <= 0) & (losses % 1 == 0)] = np.nan
    if lost := np.count_nonzero(finished & np.isnan(losses)):
        table.notes.append(f"There is no finite loss in {lost:,} rows, which count as diverged.")
    if left := np.count_nonzero(~finished & ~diverged):
        table.notes.append(f"{left:,} rows have not ended, and are left out.")
    losses = np.where(diverged | np.isnan(losses), np.inf, losses)
    steps = np.full(len(table), np.nan)
    if name := table.find("steps"):
        steps = options.updates_per_step * table.numbers(name, "steps", counts=True)
    lengths = read_lengths(table, options)
    _check_units(table, runs.batch_sizes, np.where(finished, steps, np.nan), lengths)
    examples, tokens = _read_budgets(table, runs.batch_sizes, steps, lengths)

    in_budget = examples / np.nan_to_num(factors, nan=1) // runs.batch_sizes
    seconds = read_durations(table, np.where(np.isnan(steps), in_budget, steps))

    def run(row: int) -> Run:
        has_loss = bool(np.isfinite(losses[row]))
        taken = _whole(steps[row]) or (seconds[row] and _whole(in_budget[row])) or 0
        return runs.run(
            row,
            status=Status.COMPLETED if has_loss else Status.DIVERGED,
            final_loss=float(losses[row]) if has_loss else None,
            max_steps=taken,
            steps=taken,
            seconds=seconds[row],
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


def _shortenings(table: Table) -> Floats:
    if "shortened_by" not in table.names:
        return np.full(len(table), np.nan)
    factors = table.numbers("shortened_by", "shortening")
    table.require(~(factors <= 1), "shortened_by", "give a factor above 1, or leave it empty")
    return factors


def ceiling_of(scores: Floats, metric: str, table: Table) -> float:
    """The number, such as 1 or 100, from which a score is subtracted to make it a loss."""
    top = 10.0 ** math.ceil(math.log10(np.fmax.reduce(scores, initial=1)))
    table.notes.append(f"A run's final loss is {top:g} minus its {quoted(metric)}.")
    return top


def _final_column(table: Table) -> str:
    """A held-out loss is preferred, even to a training loss that is called final."""
    final = table.find("final loss")
    is_held_out = final and names.rank(final, "final loss") == 0
    held_out = None if is_held_out else table.choose("held-out loss", "--loss-column")
    column = held_out or table.choose("final loss", "--loss-column")
    return column or table.find("loss") or _only_score(table) or ""


def _only_score(table: Table) -> str | None:
    scores = list(filter(names.is_score, table.names))
    return scores[0] if len(scores) == 1 else None


def _check_units(table: Table, sizes: Floats, steps: Floats, lengths: Floats) -> None:
    """Raises if a column of budgets is far from what the batches and steps come to."""
    name = budget_column(table)
    if name is None or name == "fixed_examples":
        return
    unit = lengths if is_in_tokens(name) else 1
    batches = table.counts(name, "budget") / sizes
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
        table.require(np.isfinite(table.counts(name, "budget")), name, "give its budget")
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
    return (budgets := _evened(sizes * steps, sizes)), budgets * lengths


def _whole(value: float) -> int | None:
    return None if math.isnan(value) else round(value)


def budget_column(table: Table) -> str | None:
    """The column of each run's tokens or examples, if there is one with values."""
    filled = (x for x in names.having(table.names, "budget") if table.text(x).ne("").any())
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
        return _evened(totals, totals / np.maximum(table.numbers(steps, counts=True), 1))
    length = is_in_tokens(budget) and table.find("tokens an example")
    return _evened(totals, sizes * (table.numbers(length, counts=True) if length else 1))


def _evened(totals: Floats, batches: Floats) -> Floats:
    """`totals`, where those within one of the `batches`, or 1%, of a larger one take its value."""
    top, slack = math.inf, 0.0
    for row in np.argsort(-totals):
        if not top - totals[row] < max(slack, batches[row]):
            top, slack = totals[row], max(totals[row] / 100, batches[row])
        totals[row] = top
    return totals


def is_in_tokens(budget: str) -> bool:
    return names.simplified(budget).endswith("tokens")
