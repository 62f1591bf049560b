"""Decides what kind of log a source is, and reads it."""

from typing import Any

from cbs_jax.core.evidence import Evidence
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs import callback
from cbs_jax.logs.final_losses import holds_final_losses, read_final_losses
from cbs_jax.logs.formats import study
from cbs_jax.logs.layouts import is_wide
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.outcomes import read_crossings, read_last_losses
from cbs_jax.logs.sources import load_table
from cbs_jax.logs.steps import read_steps
from cbs_jax.logs.table import Table
from cbs_jax.text import counted


def read_logs(source: Any, **given: Any) -> Evidence:
    """Reads curves, or a table of steps or of final losses, with `ReadingOptions` as keywords."""
    options = ReadingOptions(**given)
    if reported := callback.read(source, options):
        return reported
    table = load_table(source, options)
    if options.last_loss or holds_final_losses(table, options):
        return Evidence.of_sweeps(read_budgets(table, options), table.account())
    sweeps = read_targets(table, options)
    runs = [run for sweep in sweeps for run in sweep.runs]
    sizes, reached = {run.batch_size for run in runs}, sum(run.reached for run in runs)
    found = (
        f"Found {counted(len(runs), 'run')} at {counted(len(sizes), 'batch size')} from "
        f"{min(sizes)} to {max(sizes)}, and {reached:,} reached the target."
    )
    return Evidence.of_sweeps(sweeps, [*table.account(), found])


def read_budgets(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps of a table of final losses, or of curves that are judged by their ends."""
    are_curves = options.last_loss and (table.axis() or not holds_final_losses(table, options))
    return (read_last_losses if are_curves else read_final_losses)(table, options)


def read_targets(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps of a table of steps, or of curves that are judged at a target."""
    # A tool's runs are curves, whatever their metrics are called.
    are_curves = (table.find("metric") and table.find("loss")) or table.is_of_curves
    has_loss = are_curves or options.loss_column or table.find("loss") or is_wide(table, options)
    if options.target is not None and has_loss and not study.is_table(table):
        return read_crossings(table, options, options.target)
    if are_curves:
        raise table.error(
            "these are curves, so give --target, the loss that a run has to reach, or if they "
            "trained on equal data, --last-loss"
        )
    return read_steps(table, options)
