"""What both callbacks need to follow a ramp: each update's accumulation and rate.

The script describes a run of one batch size. Along a ramp it keeps that run's examples, and each
update has the rate that that run has after as many examples, times its stage's factor.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cbs_jax.core.ramp import Ramp, Stage
from cbs_jax.errors import InputError
from cbs_jax.integrations.meter import highest_rate


def as_ramp(given: Any) -> Ramp | None:
    """From a ramp, the path of its file, or whatever `Ramp` takes."""
    if given is None or isinstance(given, Ramp):
        return given
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and given.endswith(".json"))
    return Ramp.load(given) if is_file else Ramp(given)


class Follower:
    """Follows a ramp from one start of a run.

    Attributes:
        step: The updates so far.
        microbatch: The examples in one micro-batch, over all devices.
    """

    def __init__(
        self,
        ramp: Ramp,
        optimizers: Sequence[Any],
        *,
        step: int,
        microbatch: float | None,
        accumulation: int,
    ) -> None:
        """`accumulation` is the script's own."""
        if microbatch is None or math.isnan(microbatch):
            raise InputError("a ramp needs one training loader, with a fixed batch_size")
        self.step, self.microbatch = step, round(microbatch)
        self._ramp, self._script_size = ramp, self.microbatch * accumulation
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if odd := [x.batch_size for x in ramp.stages if x.batch_size % self.microbatch]:
            raise InputError(
                f"the ramp has a batch of {odd[0]}, which is no multiple of the {self.microbatch} "
                "examples that the devices take at a time; lower the batch size of each device"
            )
        if step:  # The checkpoint's rates have their factor already.
            return
        rate = highest_rate(optimizers)
        if ramp.learning_rate and not math.isclose(rate, ramp.learning_rate, rel_tol=1e-5):
            raise InputError(
                f"this ramp goes with the learning rate {ramp.learning_rate:g}, not {rate:g}"
            )
        self._scale_rates(self._stage.rate_factor)

    @property
    def accumulation(self) -> int:
        """The micro-batches of the next update."""
        return self._stage.batch_size // self.microbatch

    @property
    def microbatches_taken(self) -> int:
        return int(self._ramp.examples_at(self.step)) // self.microbatch

    @property
    def stage_end(self) -> float:
        """The step at which the accumulation next changes."""
        return min((first for first in self._ramp.by_step if first > self.step), default=math.inf)

    def steps_within(self, microbatches: int) -> int:
        return self._ramp.steps_within(microbatches * self.microbatch)

    def add_update(self, step_schedule: Callable[[], object]) -> None:
        """Steps the script's schedule as often as keeps it up with the examples, if at all."""
        before, after = (self._ramp.examples_at(self.step + x) // self._script_size for x in (0, 1))
        with self.without_factor():
            self.step += 1
            for _ in range(after - before):
                step_schedule()

    @contextlib.contextmanager
    def without_factor(self) -> Iterator[None]:
        """For stepping a schedule, which may set the rates anew or go on from their last values."""
        self._scale_rates(1 / self._stage.rate_factor)
        yield
        self._scale_rates(self._stage.rate_factor)

    @property
    def _stage(self) -> Stage:
        return max(item for item in self._ramp.by_step.items() if item[0] <= self.step)[1]

    def _scale_rates(self, factor: float) -> None:
        for group in self._groups if factor != 1 else ():
            group["lr"] = group["lr"] * factor
