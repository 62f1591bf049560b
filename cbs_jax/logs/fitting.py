"""Reading and fitting in one call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cbs_jax.analysis.final_loss import fit_final_losses
from cbs_jax.analysis.fit import Fit
from cbs_jax.analysis.fitting import check_settings, fit_observations
from cbs_jax.analysis.question import Question
from cbs_jax.logs import read_logs


def fit_logs(
    source: Any,
    *,
    target: float | None = None,
    overhead: float = 0.2,
    reference_batch: int = 256,
    multiple_of: int | None = None,
    higher_is_better: bool | None = None,
    by: str | Sequence[str] | None = None,
    batch_column: str | None = None,
    steps_column: str | Sequence[str] | None = None,
    loss_column: str | None = None,
    run_column: str | None = None,
    lr_column: str | None = None,
    time_column: str | None = None,
    runs: Any = None,
    pattern: str | None = None,
    updates_per_step: float = 1,
    devices: int | str | None = None,
    smooth: float = 0,
    decimal: str | None = None,
) -> Fit:
    r"""Finds the batch size to train with from a table of steps or final losses, or from curves.

    Args:
        source: A CSV, TSV or JSON Lines file, a folder of those or of TensorBoard events, a data
            frame, named columns, records, `{batch_size: steps}` or `(batch_sizes, steps)`.
        target: The loss that a curve has to reach.
        overhead: The share of extra examples that `recommended` and `b_overhead` accept.
        reference_batch: B_ref in `b_overhead`.
        multiple_of: What the size to use must be a multiple of.
        higher_is_better: Whether the metric rises. By default its name decides.
        by: The columns to group by, in place of optimizer, model and dataset.
        batch_column, steps_column, loss_column, run_column, lr_column, time_column: Columns
            whose names are not the usual ones. A table may have several columns of steps.
        runs: A second source with each run's name and batch size.
        pattern: A regular expression that finds the batch size in a run's name, as `bs(\d+)`
            does. Named groups give the `batch_size`, `lr`, `seed` or labels to group by.
        updates_per_step: The optimizer updates in one logged step.
        devices: Multiplies a batch size that is per device: a number, or a column.
        smooth: Below 1, TensorBoard's smoothing weight. From 1, values to average around each.
        decimal: The decimal mark, "." or ",", for a file that leaves it in doubt.
    """
    check_settings(target, reference_batch)
    question = Question(overhead, multiple_of)
    logs = read_logs(
        source,
        target=target,
        higher_is_better=higher_is_better,
        by=by,
        batch_column=batch_column,
        steps_column=steps_column,
        loss_column=loss_column,
        run_column=run_column,
        lr_column=lr_column,
        time_column=time_column,
        runs=runs,
        pattern=pattern,
        updates_per_step=updates_per_step,
        devices=devices,
        smooth=smooth,
        decimal=decimal,
    )
    if logs.final_losses:
        return fit_final_losses(logs.final_losses, question, logs.notes)
    if target is not None and any(run.curve for run in logs.observations):
        question = dataclasses.replace(question, goal=f"the target of {target:g}")
    return fit_observations(
        logs.observations,
        question,
        target=target,
        higher_is_better=logs.higher_is_better,
        reference_batch=reference_batch,
        notes=logs.notes,
    )
