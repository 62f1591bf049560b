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
    sampling: str = "shuffle",
    layout: str = "auto",
    lanes: int | None = None,
    timing: bool = True,
    statistics: bool = True,
    reference: Any = "last",
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> ScanResult:
    """Trains every optimizer, rate, batch size and seed until the loss reaches `target`."""
    from cbs_jax.engine.problem import model_of
    from cbs_jax.study.design import make_design
    from cbs_jax.study.display import display
    from cbs_jax.study.optimizers import make_recipes
    from cbs_jax.study.scan import run_scan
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
        sampling=sampling,
        layout=layout,
        lanes=lanes,
        timing=timing,
        statistics=statistics,
    )
    recipes = make_recipes(optimizers, learning_rates, hyperparameters)
    design = make_design(problem, recipes, settings, reference)
    shown = display(settings.target, metric) if progress else contextlib.nullcontext(lambda _: None)
    with shown as report:
        return run_scan(design, None if out is None else Folder(out), report)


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
