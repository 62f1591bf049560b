"""From a limit on the batch size to a setting that can be pasted into a trainer."""

import math
import operator
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypedDict

import numpy as np

from cbs_jax.core.scaling import rescaled


class Use(TypedDict):
    """A batch size with its settings. The rate is None where the runs do not tell it."""

    batch_size: int
    learning_rate: float | None
    hyperparameters: dict[str, Any]


class Tried(Protocol):
    """The settings of one run."""

    @property
    def batch_size(self) -> int: ...
    @property
    def learning_rate(self) -> float | None: ...
    @property
    def hyperparameters(self) -> Mapping[str, Any] | None: ...


def round_size(limit: int) -> int:
    """The largest 2^k or 3·2^k up to `limit`."""
    power = 1 << limit.bit_length() - 1
    return max(x for x in (power, power + power // 2) if x <= limit)


def practical_size(
    limit: int, is_cheap: Callable[[int], bool], sizes_run: Iterable[int], multiple_of: int | None
) -> int | None:
    """The largest practical size up to `limit` that is cheap, if there is one.

    Without `multiple_of`, those are 2^k, 3·2^k and the sizes that were run, or failing all of
    them the limit itself.
    """
    run = {size for size in sizes_run if size <= limit}
    if multiple_of:
        largest = limit // multiple_of * multiple_of
        multiples = {largest, largest - multiple_of, *(x for x in run if x % multiple_of == 0)}
        choices = sorted(multiples, reverse=True)
    else:
        rounded = {round_size(limit), 1 << limit.bit_length() - 1}
        choices = [*sorted(rounded | run, reverse=True), limit]
    return next((size for size in choices if size > 0 and is_cheap(size)), None)


def setting_at(
    size: int, runs: Iterable[Tried], hyper_scaling: str, rate: float | None = None
) -> Use:
    """The settings for `size`, from the runs whose rates suit their own sizes.

    Unless the `rate` is given, theirs are joined by straight lines on log axes, which is exact
    for a rule of scaling.
    """
    rates: dict[int, list[float]] = {}
    first: dict[int, Tried] = {}
    for run in sorted(runs, key=operator.attrgetter("batch_size")):
        first.setdefault(run.batch_size, run)
        if run.learning_rate and run.learning_rate > 0:
            rates.setdefault(run.batch_size, []).append(run.learning_rate)
    if rates and rate is None:
        logs = [statistics.fmean(map(math.log, own)) for own in rates.values()]
        between = math.exp(np.interp(math.log(size), np.log([*rates]), logs))
        given = (x for own in rates.values() for x in own if math.isclose(x, between))
        rate = next(given, float(f"{between:.4g}"))

    nearest = first[min(first, key=lambda other: abs(math.log(other / size)))]
    values = dict(nearest.hyperparameters or {})
    if hyper_scaling != "none":
        slower = nearest.learning_rate / rate if nearest.learning_rate and rate else 1
        scaled = rescaled(hyper_scaling, values, size / nearest.batch_size, slower)
        values |= {name: float(f"{value:.6g}") for name, value in scaled.items()}
    return Use(batch_size=size, learning_rate=rate, hyperparameters=values)
