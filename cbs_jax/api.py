"""The public calls that join several parts. JAX and matplotlib load only when one needs them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cbs_jax.analysis import Fit, fit_logs
from cbs_jax.errors import InputError
from cbs_jax.study.folder import Folder
from cbs_jax.study.result import ScanResult, load

if TYPE_CHECKING:
    from cbs_jax.engine.problem import Problem
    from cbs_jax.study.optimizers import Optimizers


def scan(
    problem: Problem,
    optimizers: Optimizers,
    *,
    batch_sizes: Iterable[int],
    target: float,
    learning_rates: float | Iterable[float] | None = None,
    hyperparameters: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 1,
    max_epochs: float | None = None,
    max_steps: int | None = None,
    max_examples: int | None = None,
    stopping_rule: str = "full",
    metric: str = "loss",
    eval_examples: int | None = None,
    eval_chunk: int | None = None,
    sampling: str = "shuffle",
    precision: str | None = None,
    layout: str = "auto",
    lanes: int | None = None,
    timing: bool = True,
    statistics: bool = True,
    reference: Any = "last",
    memory: int | None = None,
    out: str | os.PathLike[str] | None = None,
    time_limit: float | None = None,
    checkpoint_seconds: float = 60,
    dry_run: bool = False,
    progress: bool = False,
) -> ScanResult:
    """Trains every optimizer, rate, batch size and seed until the loss reaches `target`.

    Args:
      problem: what to train.
      optimizers: one, a list, or a dict by label. Each is an optax transformation, a name such as
        `"optax:adamw(weight_decay=0.1)"`, or a factory. A factory gets whichever of
        `learning_rate`, `batch_size` and `total_steps` it names.
      batch_sizes: any whole numbers from 1 to the number of examples.
      target: the loss, or accuracy, that ends a run.
      learning_rates: the rates to try with each name or factory.
      hyperparameters: a value or a list by name, tried with each optimizer that takes that name.
      seeds: how many, or which.
      max_epochs, max_steps, max_examples: a run's budget is the tightest; 200 epochs if none.
      stopping_rule: `full` (the training loss), `epoch-mean` or `validation`.
      metric: what `validation` watches: `loss` or `accuracy`.
      eval_examples: check on a fixed sample of this size instead of all the data.
      eval_chunk: the examples that a check takes at a time; about 128 by default.
      sampling: `shuffle`, `independent`, or `epochs`, which keeps each epoch's short last batch.
      precision: of matrix products and convolutions on an accelerator: `tensorfloat32` by default,
        `float32`, or `bfloat16`. The weights keep their own precision.
      layout: `auto`, `fused` (one program of vmapped lanes) or `split` (a program a width).
      lanes: the most runs to vmap together.
      timing: measure each run's `seconds`.
      statistics: record each run's `statistics`.
      reference: the theorem's θ: `"last"`, `"twin"`, or a tree of parameters.
      memory: the bytes that the scan may use on each device.
      out: a folder for results and checkpoints. Repeating the call resumes, and can add runs.
      time_limit: seconds after which to save and return an unfinished result.
      checkpoint_seconds: the longest time between checkpoints.
      dry_run: only plan and time the runs; see `result.settings["plan"]`.
      progress: show progress on standard error.
    """
    from cbs_jax.engine.problem import model_of
    from cbs_jax.study.design import make_design
    from cbs_jax.study.display import Display
    from cbs_jax.study.optimizers import make_recipes
    from cbs_jax.study.progress import Watcher
    from cbs_jax.study.scan import Scan
    from cbs_jax.study.settings import make_settings

    model_of(problem)
    settings = make_settings(
        problem.num_examples,
        batch_sizes=batch_sizes,
        target=target,
        seeds=seeds,
        max_epochs=max_epochs,
        max_steps=max_steps,
        max_examples=max_examples,
        stopping_rule=stopping_rule,
        metric=metric,
        eval_examples=eval_examples,
        eval_chunk=eval_chunk,
        sampling=sampling,
        precision=precision,
        layout=layout,
        lanes=lanes,
        timing=timing,
        statistics=statistics,
        memory=memory,
        time_limit=time_limit,
        checkpoint_seconds=checkpoint_seconds,
    )
    recipes = make_recipes(optimizers, learning_rates, hyperparameters)
    design = make_design(problem, recipes, settings, reference)
    watcher = Display(settings.target, metric) if progress else contextlib.nullcontext(Watcher())
    with watcher as watching:
        study = Scan(design, None if out is None else Folder(out), watching)
        return study.dry_run() if dry_run else study.run(_write_page)


def _write_page(result: ScanResult) -> None:
    if result.folder is not None:
        from cbs_jax.report import write_report

        write_report(result, result.folder, complete=False)


def fit(
    source: Any,
    *,
    target: float | None = None,
    overhead: float = 0.2,
    reference_batch: int = 256,
    **reading: Any,
) -> Fit:
    """The batch size to train with, from a scan or from anyone's logs.

    Args:
      source: a `ScanResult` or its folder; a file or folder of logs; a data frame; or arrays.
      target: the loss that curves have to reach. For a scan, its own target or a looser one.
      overhead: the share of extra examples that `recommended` and `b_overhead` accept.
      reference_batch: B_ref in `b_overhead`.
      **reading: how to read logs, as `docs/logs.md` lists.
    """
    settings: dict[str, Any] = {"overhead": overhead, "reference_batch": reference_batch}
    if isinstance(source, str | os.PathLike) and Folder(source).holds_a_scan():
        source = load(source)
    if not isinstance(source, ScanResult):
        return fit_logs(source, target=target, **settings, **reading)
    if reading:
        raise InputError(
            f"{min(reading)} is for reading logs; drop it, or name the scan's runs.csv"
        )
    return source.fit(target=target, **settings)
