"""Decides what kind of log a source is, reads it and fits it."""

import dataclasses
from typing import Any, NamedTuple

from cbs_jax.analysis.budget_results import FinalLoss
from cbs_jax.analysis.final_loss import fit_final_losses
from cbs_jax.analysis.fit import Fit
from cbs_jax.analysis.fitting import check_settings, fit_observations
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.question import Question
from cbs_jax.logs.curves import read_curves
from cbs_jax.logs.final_losses import holds_final_losses, read_final_losses
from cbs_jax.logs.last_losses import read_last_losses
from cbs_jax.logs.layouts import is_wide
from cbs_jax.logs.options import Options
from cbs_jax.logs.sources import load_table
from cbs_jax.logs.steps import read_steps
from cbs_jax.logs.table import Table
from cbs_jax.text import counted


class Logs(NamedTuple):
    """The runs in a source, and how it was read. Those of fixed budgets are `final_losses`."""

    observations: list[Observation]
    notes: list[str]
    higher_is_better: bool = False
    final_losses: tuple[FinalLoss, ...] = ()


def read_logs(source: Any, last_loss: bool = False, **given: Any) -> Logs:
    """Reads a table of steps or of final losses, or curves, with the keywords of `Options`.

    With `last_loss`, curves are read as runs of a fixed budget.
    """
    options = Options(**given)
    table = load_table(source, options)
    if last_loss or holds_final_losses(table, options):
        ended = tuple((read_last_losses if last_loss else read_final_losses)(table, options))
        return Logs([], table.account(), final_losses=ended)
    runs, rising = read_observations(table, options)
    sizes, reached = {run.batch_size for run in runs}, sum(run.reached for run in runs)
    found = (
        f"Found {counted(len(runs), 'run')} at {counted(len(sizes), 'batch size')} from "
        f"{min(sizes)} to {max(sizes)}, and {reached:,} reached the target."
    )
    return Logs(runs, [*table.account(), found], rising)


def read_observations(table: Table, options: Options) -> tuple[list[Observation], bool]:
    """The runs of a table of steps or of curves, and whether their metric rises."""
    # A tool's runs are curves, whatever their metrics are called.
    are_curves = (table.find("metric") and table.find("loss")) or table.is_of_curves
    has_loss = are_curves or options.loss_column or table.find("loss") or is_wide(table, options)
    if options.target is not None and has_loss and not table.find("stopping_rule"):
        return read_curves(table, options, options.target)
    if are_curves:
        raise table.error(
            "these are curves, so give --target, the loss that a run has to reach, or if they "
            "trained on equal data, --last-loss"
        )
    return read_steps(table, options), False


def fit_logs(
    source: Any, question: Question, target: float | None, reference_batch: int, **given: Any
) -> Fit:
    """Reads a source as `read_logs` does, and answers the question from its runs."""
    check_settings(target, reference_batch)
    runs, notes, rising, final_losses = read_logs(source, target=target, **given)
    if final_losses:
        return fit_final_losses(final_losses, question, notes)
    if any(run.curve for run in runs):
        question = dataclasses.replace(question, goal=f"the target of {target:g}")
    return fit_observations(
        runs,
        question,
        target=target,
        higher_is_better=rising,
        reference_batch=reference_batch,
        notes=notes,
    )
