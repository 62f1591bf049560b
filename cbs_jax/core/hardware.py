"""The devices that a user can get, how fast they are, and one way to train on them."""

import dataclasses
import datetime
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cbs_jax.core.option_types import COUNTS, POSITIVE, SECONDS
from cbs_jax.core.run import Run
from cbs_jax.errors import InputError, check_count, option

MOST_DEVICES, MOST_COUNTS = 10**7, 100


class Timing(NamedTuple):
    """The seconds of one update, in which each device takes `accumulation` micro-batches.

    Attributes:
        sync: The part of them that is paid once an update, however many micro-batches it has.
        labels: What it was taken on, such as its optimizer, by the name of each setting.
    """

    devices: int
    microbatch_size: int
    accumulation: int
    seconds: float
    sync: float | None = None
    labels: Mapping[str, str] = {}
    parameters: int | None = None
    tokens_per_example: int | None = None


def timings_of(runs: Iterable[Run]) -> list[Timing]:
    """Those of the runs that were timed. A run that names no devices counts as one device's."""
    found = []
    for run in runs:
        devices = run.devices or 1
        microbatch = min(run.microbatch_size or run.batch_size, run.batch_size // devices)
        if run.seconds_per_step and microbatch and not run.ramp:
            accumulation = round(run.batch_size / devices / microbatch)
            found.append(Timing(devices, microbatch, accumulation, run.seconds_per_step))
    return found


@dataclasses.dataclass(frozen=True)
class Hardware:
    """What a plan is for.

    Attributes:
        device_counts: Without any, those that were timed.
        timings: Without any, the evidence's own.
        microbatch_size: The most examples that fit on a device; by default the most timed.
        price: Of one device for one hour.
        deadline: In seconds.
    """

    device_counts: tuple[int, ...] = ()
    timings: tuple[Timing, ...] = ()
    microbatch_size: int | None = None
    price: float | None = None
    deadline: float | None = None


def checked_hardware(
    device_counts: Any, timings: Sequence[Timing], microbatch_size: Any, price: Any, deadline: Any
) -> Hardware:
    """From a user's values, any of which may be None."""
    counts = () if device_counts is None else COUNTS.read("device_counts", device_counts)
    check_count(option("device_counts"), max(counts, default=1), MOST_DEVICES)
    if len(counts) > MOST_COUNTS:
        raise InputError(f"{option('device_counts')} takes up to {MOST_COUNTS} counts; give fewer")
    if microbatch_size is not None:
        microbatch_size = check_count(option("microbatch_size"), microbatch_size)
    if isinstance(deadline, datetime.timedelta):
        deadline = deadline.total_seconds()
    return Hardware(
        counts,
        tuple(timings),
        microbatch_size,
        None if price is None else POSITIVE.read("price", price),
        None if deadline is None else SECONDS.read("deadline", deadline),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """One way to train. `batch_size` is `devices` × `microbatch_size` × `accumulation`.

    Attributes:
        label: That of the answer whose optimizer it uses.
        steps, examples: What it needs to reach the plan's loss; None if the evidence lacks them.
        hours: None without timings for so many devices. It leaves out evaluations and start-up.
        cost: The device-hours times the price, if one was given.
    """

    label: str
    devices: int
    batch_size: int
    microbatch_size: int
    accumulation: int
    learning_rate: float | None
    hyperparameters: dict[str, Any]
    steps: int | None
    examples: int | None
    hours: float | None = None
    hours_interval: tuple[float, float] | None = None
    device_hours: float | None = None
    cost: float | None = None
