"""The public calls that join several parts. JAX and matplotlib load only when one needs them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from cbs_jax.study.folder import Folder
from cbs_jax.study.result import ScanResult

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
    )
    design = make_design(
        problem, make_recipes(optimizers, learning_rates, hyperparameters), settings
    )
    shown = display(settings.target, metric) if progress else contextlib.nullcontext(lambda _: None)
    with shown as report:
        return run_scan(design, None if out is None else Folder(out), report)
