"""The public calls that join several parts. JAX and matplotlib load only when one needs them."""

from __future__ import annotations

import datetime
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack

from cbs_jax.core.answer import Question
from cbs_jax.core.hardware import checked_hardware
from cbs_jax.core.option_types import COUNTS
from cbs_jax.core.options import OPTIONS
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.statistics import Statistics
from cbs_jax.errors import InputError, check_count, option
from cbs_jax.report.result import Result
from cbs_jax.study import running, sources
from cbs_jax.study.estimate import of_a_loop
from cbs_jax.study.ladder import climb

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from cbs_jax.problem.problem import Problem
    from cbs_jax.trainers.compiled.optimizers import Optimizers
    from cbs_jax.trainers.external.function import Train

F = TypeVar("F", bound=Callable[..., Any])
_OF_A_LOOP = "batch_sizes", "overhead", "multiple_of"


class ScanOptions(TypedDict, total=False):
    """The options of `scan` that `search` and `estimate` pass on, for editors to show."""

    fixed_examples: int | Iterable[int] | None
    fixed_tokens: int | Iterable[int] | None
    learning_rates: float | Iterable[float] | None
    lr_scaling: str | None
    lr_batch: int | None
    hyper_scaling: str
    hyperparameters: Mapping[str, Any] | None
    max_epochs: float | None
    max_steps: int | None
    max_examples: int | None
    stopping_rule: str | None
    metric: str
    eval_examples: int | None
    eval_chunk: int | None
    sampling: str
    microbatch_size: int | None
    precision: str | None
    mesh: Mesh | None
    multiple_of: int | None
    command: str | Sequence[str] | None
    queue: bool
    jobs: int
    silence_limit: float
    layout: str
    lanes: int | None
    timing: bool
    statistics: bool
    reference: Any
    memory: int | None
    out: str | os.PathLike[str] | None
    time_limit: float | None
    checkpoint_seconds: float
    assume_unchanged: bool
    dry_run: bool
    progress: bool
    cache: bool
    handle_signals: bool


def _listing_options(function: F) -> F:
    """Puts the help of each option that `function` names at the `{options}` in its docstring."""
    lines = (
        f"{name}: {OPTIONS[name].help}" for name in function.__annotations__ if name in OPTIONS
    )
    margin = re.search(r"( *)\{options\}", function.__doc__ or "")
    if function.__doc__ and margin:
        fill = textwrap.TextWrapper(100, margin[1], margin[1] + "  ").fill
        function.__doc__ = function.__doc__.replace(margin[0], "\n".join(map(fill, lines)))
    return function


@_listing_options
def scan(
    problem: Problem | Train | None = None,
    optimizers: Optimizers | None = None,
    *,
    batch_sizes: Iterable[int | Ramp],
    target: float | None = None,
    fixed_examples: int | Iterable[int] | None = None,
    fixed_tokens: int | Iterable[int] | None = None,
    learning_rates: float | Iterable[float] | None = None,
    lr_scaling: str | None = None,
    lr_batch: int | None = None,
    hyper_scaling: str = "none",
    hyperparameters: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 1,
    max_epochs: float | None = None,
    max_steps: int | None = None,
    max_examples: int | None = None,
    stopping_rule: str | None = None,
    metric: str = "loss",
    eval_examples: int | None = None,
    eval_chunk: int | None = None,
    sampling: str = "shuffle",
    microbatch_size: int | None = None,
    precision: str | None = None,
    mesh: Mesh | None = None,
    multiple_of: int | None = None,
    command: str | Sequence[str] | None = None,
    queue: bool = False,
    jobs: int = 1,
    silence_limit: float = 1800,
    layout: str = "auto",
    lanes: int | None = None,
    timing: bool = True,
    statistics: bool = True,
    reference: Any = "last",
    memory: int | None = None,
    out: str | os.PathLike[str] | None = None,
    time_limit: float | None = None,
    checkpoint_seconds: float = 60,
    assume_unchanged: bool = False,
    dry_run: bool = False,
    progress: bool = False,
    cache: bool = True,
    handle_signals: bool = True,
) -> Result:
    """Trains every optimizer, rate, batch size and seed to a `target`, or on a fixed budget.

    Args:
      problem: What to train; or your own function, which takes a trial and yields each step and
        loss; or nothing, with a `command`.
      {options}

    Returns:
      The runs, with the answers as `groups`. Print it to read them.

    Examples:
      >>> result = cbs.scan(problem, "sgd(lr=0.1)", batch_sizes=[4, 32], target=0.05)
      >>> [(run.batch_size, run.status) for run in result.runs]
      [(4, 'reached'), (32, 'reached')]
    """
    given = {name: value for name, value in locals().items() if name != "problem"}
    return running.run("scan", problem, given)


@_listing_options
def search(
    problem: Problem | Train | None = None,
    optimizers: Optimizers | None = None,
    *,
    batch_sizes: Iterable[int],
    target: float | None = None,
    seeds: int | Iterable[int] | None = None,
    overhead: float = 0.2,
    budget: int | None = None,
    **options: Unpack[ScanOptions],
) -> Result:
    """Finds the batch size to train with, from the few runs of a scan that decide it.

    Args:
      problem: What to train; or your own function, which takes a trial and yields each step and
        loss; or nothing, with a `command`.
      {options}
      **options: Any other option of `scan`.

    Returns:
      The runs that it chose, with the answers as `groups`. Print it to read the answer.

    Examples:
      >>> result = cbs.search(problem, "sgd(lr=0.1)", batch_sizes=[4, 32], target=0.05)
      >>> 4 <= result.groups[0].recommended.value <= 32
      True
    """
    return running.run("search", problem, _given(locals()))


@_listing_options
def estimate(
    problem: Problem | Statistics,
    optimizers: Optimizers | None = None,
    *,
    batch_sizes: Iterable[int],
    target: float | None = None,
    seeds: int | Iterable[int] | None = None,
    pilot_batch: int | None = None,
    overhead: float = 0.2,
    budget: int | None = None,
    losses: Any = None,
    **options: Unpack[ScanOptions],
) -> Result:
    """Predicts the batch size to train with, from one pilot run and up to three branches of it.

    Args:
      problem: What to train; or the `Statistics` of your own loop, which is then the pilot.
      {options}
      losses: With `Statistics`, the mini-batch loss of each step.
      **options: Any other option of `scan`.

    Returns:
      A prediction for each optimizer and rate. Print it to read the answer.

    Examples:
      >>> prediction = cbs.estimate(problem, "sgd(lr=0.02)", batch_sizes=[4, 32], target=0.05)
      >>> 4 <= prediction.groups[0].recommended.value <= 32
      True
    """
    given = _given(locals())
    if not isinstance(problem, Statistics):
        if optimizers is None or losses is not None:
            raise InputError("give estimate a problem and optimizers, or Statistics and losses=")
        return running.run("estimate", problem, given)
    if extra := [x for x in given if given[x] is not None and x not in _OF_A_LOOP]:
        raise InputError(f"a loop's prediction is for the loss that it reached; drop {extra[0]}")
    sizes = sorted({check_count("a batch size", size) for size in batch_sizes})
    if not sizes:
        raise InputError("give at least one batch size")
    question = Question().changed(overhead=overhead, multiple_of=options.get("multiple_of"))
    return of_a_loop(problem, losses, sizes, question)


@_listing_options
def find_ramp(
    problem: Problem,
    optimizers: Optimizers,
    *,
    batch_sizes: Iterable[int],
    target: float | None = None,
    seeds: int | Iterable[int] = 3,
    overhead: float = 0.2,
    **options: Unpack[ScanOptions],
) -> Result:
    """Measures on fresh seeds what a batch size that grows during training saves.

    The ramp is that of `plan`. Its limit comes from any scan of these sizes in the folder `out`,
    and otherwise from a search.

    Args:
      problem: What to train.
      {options}
      **options: Any other option of `scan`, such as a fixed budget in place of the target.

    Returns:
      The runs, with each optimizer's ramp in `groups`. Print it to read the answer.

    Examples:
      >>> cbs.find_ramp(problem, "sgd", batch_sizes=[4, 8], target=0.1)
      Traceback (most recent call last):
      cbs_jax.errors.InputError: a ramp needs sizes to grow through; give at least three
    """
    return running.run("ramp", problem, _given(locals()))


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options among a call's named arguments, and those in its `**options`."""
    if unknown := arguments["options"].keys() - ScanOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    named = {name: x for name, x in arguments.items() if name in OPTIONS}
    return named | dict(arguments["options"])


def load(folder: str | os.PathLike[str]) -> Result:
    """Opens the folder of any study, finished or not, without starting JAX.

    Args:
      folder: What was given as `out`.

    Returns:
      What that study returned.

    Examples:
      >>> len(cbs.load("results").runs)
      6
    """
    return sources.load(folder)


def fit(
    source: Any,
    *,
    target: float | None = None,
    overhead: float | None = None,
    reference_batch: int = 256,
    multiple_of: int | None = None,
    **reading: Any,
) -> Result:
    """The batch size to train with, from any study or anyone's logs.

    Args:
      source: a result or its folder; a file or folder of logs; a data frame or arrays; or a
        list of those, each of which gets answers of its own.
      target: the loss that curves have to reach. For a scan, its own target or a looser one.
      overhead: the share of extra examples that `recommended` and `b_overhead` accept; by
        default a study's own, or 0.2.
      reference_batch: B_ref in `b_overhead`.
      multiple_of: what the size to use must be a multiple of, such as devices × micro-batch.
      **reading: how to read logs, with a keyword for each flag in `cbs-jax fit --help`.

    Returns:
      The answers for each optimizer and rate. Print it to read them.

    Examples:
      >>> steps = {16: 6600, 64: 1800, 256: 600, 1024: 300, 4096: 225}
      >>> round(cbs.fit(steps).groups[0].b_crit.value)
      512
    """
    asked = {"overhead": overhead, "reference_batch": reference_batch, "multiple_of": multiple_of}
    return sources.opened(source, reading, target=target, **asked).fit()


def extrapolate(
    source: Any,
    *,
    parameters: float | None = None,
    tokens: float | None = None,
    examples: float | None = None,
    overhead: float | None = None,
    reference_batch: int = 256,
    multiple_of: int | None = None,
    out: str | os.PathLike[str] | None = None,
    assume_unchanged: bool = False,
    **reading: Any,
) -> Result:
    """Predicts the batch size for a run too large to sweep, from sweeps at smaller scales.

    Args:
      source: whatever `fit` takes, at several scales. Logs and tables have to say how many
        parameters each run had.
      parameters: those of the run to predict for.
      tokens: those that it will train on.
      examples: the same, in place of tokens.
      overhead: the share of extra data that `recommended` and `b_overhead` accept; by default
        the studies' own, or 0.2.
      reference_batch: B_ref in `b_overhead`.
      multiple_of: what the size to use must be a multiple of, such as devices × micro-batch.
      out: a folder for the figure and the page.
      assume_unchanged: take scans for those of one trainer, though their commands or code differ.
      **reading: how to read logs and tables: as for `fit`, and `parameters_column`,
        `tokens_column`, `examples_column` or `final_loss_column`.

    Returns:
      The prediction for each optimizer, with its law and its backtest. Print it to read them.

    Examples:
      >>> cbs.extrapolate(sweeps, examples=1e8).groups[0].use["batch_size"]
      1536
    """
    asked = _larger_run(parameters, tokens, examples) | {
        "target": reading.pop("target", None),
        "overhead": overhead,
        "reference_batch": reference_batch,
        "multiple_of": multiple_of,
    }
    given = {name: value for name, value in reading.items() if value is not None}
    return sources.predict(source, asked, given, out, assume_unchanged)


def plan(
    source: Any = None,
    *,
    parameters: float | None = None,
    tokens: float | None = None,
    examples: float | None = None,
    device_counts: int | str | Iterable[int] | None = None,
    step_times: Any = None,
    microbatch_size: int | None = None,
    price: float | None = None,
    deadline: str | float | datetime.timedelta | None = None,
    ramp: bool = False,
    target: float | None = None,
    overhead: float | None = None,
    multiple_of: int | None = None,
    out: str | os.PathLike[str] | None = None,
    assume_unchanged: bool = False,
    **reading: Any,
) -> Result:
    """What to run on each number of devices, how long it takes and what it costs.

    Args:
      source: whatever `fit` or `extrapolate` takes; or nothing, for the published laws of language
        models, which need `tokens_per_example` too.
      parameters: those of a larger run to plan. By default it plans the run that was swept.
      tokens: those that the larger run would train on, at its best batch size.
      examples: the same, in place of tokens.
      device_counts: the numbers of data-parallel devices; by default those that were timed.
      step_times: a table of `devices`, `microbatch_size` and `seconds_per_step`, the callbacks'
        logs, a study, or a list of those. By default the source's own timings.
      microbatch_size: the most examples that fit on a device; by default the most timed.
      price: of one device for one hour.
      deadline: a time such as "72h", or seconds. The cheapest set-up that meets it is chosen.
      ramp: also plan a batch size that grows, as each answer's `ramp`. Exports then follow it.
      target: the loss that curves have to reach. For a scan, its own target or a looser one.
      overhead: the share of extra examples that `recommended` accepts.
      multiple_of: what every batch size must be a multiple of.
      out: a folder for the page and the plan as JSON.
      assume_unchanged: as for `extrapolate`.
      **reading: how to read logs and tables, as for `fit` and `extrapolate`.

    Returns:
      The answers, with their `setups`. It also has a `winner`, and can `export` its settings.

    Examples:
      >>> steps = {16: 6600, 64: 1800, 256: 600, 1024: 300, 4096: 225}
      >>> times = {"devices": [8, 8], "microbatch_size": [8, 128], "seconds_per_step": [1, 3]}
      >>> (setup,) = cbs.plan(steps, step_times=times).groups[0].setups
      >>> setup.batch_size, setup.microbatch_size, round(setup.hours, 1)
      (384, 48, 0.2)
    """
    given = {name: value for name, value in reading.items() if value is not None}
    timings = () if step_times is None else sources.timings_in(step_times, given.get("decimal"))
    hardware = checked_hardware(device_counts, timings, microbatch_size, price, deadline)
    asked = {"target": target, "overhead": overhead, "multiple_of": multiple_of, "ramp": ramp}
    if (parameters, tokens, examples) != (None, None, None):
        asked |= _larger_run(parameters, tokens, examples)
    return sources.plan(source, asked | {"hardware": hardware}, given, out, assume_unchanged)


@_listing_options
def ladder(
    family: Callable[[int], Problem | Train] | None = None,
    optimizers: Optimizers | None = None,
    *,
    model_sizes: int | Iterable[int] = 1,
    parameters: float | None = None,
    tokens: float | None = None,
    examples: float | None = None,
    spend: float | None = None,
    batch_sizes: Iterable[int] | None = None,
    paired: bool = False,
    seeds: int | Iterable[int] = 1,
    overhead: float = 0.2,
    **options: Unpack[ScanOptions],
) -> Result:
    """Searches on small models and budgets, and predicts the size and rate for a larger run.

    Args:
      family: A function from one of `model_sizes` to the problem of that size, or to your own
        function that trains it; or nothing, with a `command` that has `{model_size}`.
      model_sizes: Whole numbers, such as widths. One model needs none.
      parameters: Those of the run to predict for.
      tokens: Those that it will train on.
      examples: The same, in place of tokens.
      spend: The most that the ladder may cost, as a share of that run's parameters × data. It is
        0.05 by default, unless you give budgets.
      paired: Give each model one of your budgets, in order of size, and not all of them.
      {options}
      **options: Any other option of a search on a fixed budget. `fixed_tokens` or `fixed_examples`
        list budgets of your own. `time_limit` is for the whole ladder.

    Returns:
      What `extrapolate` makes of the searches. Its `spent` is what they cost.

    Examples:
      >>> found = cbs.ladder(lambda size: problem, "sgd", examples=1e6, dry_run=True)
      >>> [round(rung["data"]) for rung in found.settings["plan"]["rungs"]]
      [200, 800, 4000]
    """
    given = _given(locals())
    question = Question().changed(**_larger_run(parameters, tokens, examples))
    sizes = COUNTS.check(option("model_sizes"), model_sizes)
    return climb(family, sizes, paired, spend, question, given)


def _larger_run(
    parameters: float | None, tokens: float | None, examples: float | None
) -> dict[str, Any]:
    if (parameters, tokens, examples) == (None, None, None) or None not in (tokens, examples):
        data = f"{option('tokens')} or {option('examples')}"
        raise InputError(f"name the run to predict for: {option('parameters')}, and {data}")
    return {"parameters": parameters, "tokens": tokens, "examples": examples}
