"""What both callbacks need to follow a ramp: each update's accumulation and rate.

The script describes a run of one batch size. Along a ramp it keeps that run's examples, and each
update has the rate that that run has after as many examples, times its stage's factor.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from cbs_jax.core.ramp import Ramp, Stage, as_text
from cbs_jax.errors import InputError
from cbs_jax.integrations.meter import highest_rate


def as_ramp(given: Any) -> Ramp | None:
    """From a ramp, the path of its file, or whatever `Ramp` takes."""
    if given is None or isinstance(given, Ramp):
        return given
    is_file = isinstance(given, os.PathLike) or (isinstance(given, str) and given.endswith(".json"))
    return Ramp.load(given) if is_file else Ramp(given)


def check_resumable(ramp: Ramp | None, step: int, saved: Mapping[str, Any]) -> None:
    """Raises unless the `saved` run followed this same ramp, or both have none."""
    was, now = saved.get("ramp"), ramp and as_text(ramp)
    if step and was != now:
        raise InputError(
            f"the checkpoint's run had {f'the ramp {was}' if was else 'no ramp'}, so its steps "
            "stand for other examples; resume with the same ramp="
        )


class Script(NamedTuple):
    """The run that the script describes. Both counts are infinite if it names no end.

    Attributes:
        microbatch: The examples in one micro-batch, over all devices, if that can be told.
    """

    microbatch: float | None
    accumulation: int
    microbatches: float
    steps: float


class Follower:
    """Follows a ramp from one start of a run.

    Attributes:
        step: The updates so far.
        last_step: That at which the script's examples are used up, or -1.
    """

    def __init__(
        self,
        ramp: Ramp,
        script: Script,
        optimizers: Sequence[Any],
        step: int,
        saved: Mapping[str, Any],
    ) -> None:
        """`saved` has the `state` that a checkpoint kept."""
        if script.microbatch is None or math.isnan(script.microbatch):
            raise InputError("a ramp needs one training loader, with a fixed batch_size")
        self.step, self._ramp, self._microbatch = step, ramp, round(script.microbatch)
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if odd := [x.batch_size for x in ramp.stages if x.batch_size % self._microbatch]:
            raise InputError(
                f"the ramp has a batch of {odd[0]}, which is no multiple of the {self._microbatch} "
                "examples that the devices take at a time; lower the batch size of each device"
            )
        self.last_step, self._script_size = -1, Fraction(self._microbatch * script.accumulation)
        if math.isfinite(script.microbatches):
            examples = int(script.microbatches) * self._microbatch
            self.last_step = ramp.steps_within(examples)
            # It is less than a whole batch where each of the script's epochs ends on a short one.
            self._script_size = Fraction(examples, int(script.steps))
        if not self.last_step:
            raise InputError(
                "the ramp's first batch is larger than the whole run; train for longer"
            )
        rate = highest_rate(optimizers)
        if not step and not math.isclose(rate, ramp.learning_rate or rate, rel_tol=1e-5):
            raise InputError(
                f"this ramp goes with the learning rate {ramp.learning_rate:g}, not {rate:g}"
            )
        self._factor = saved.get("rate_factor", 1) if step else 1
        self._set_factor(self._stage.rate_factor)

    @property
    def state(self) -> dict[str, Any]:
        """For a checkpoint: the ramp, and the factor that the optimizer's rates now have."""
        return {"ramp": as_text(self._ramp), "rate_factor": self._factor}

    def close(self) -> None:
        self._set_factor(1)

    @property
    def accumulation(self) -> int:
        """The micro-batches of the next update."""
        return self._stage.batch_size // self._microbatch

    @property
    def microbatches_taken(self) -> int:
        return int(self._ramp.examples_at(self.step)) // self._microbatch

    @property
    def stage_end(self) -> float:
        """The step at which the accumulation next changes."""
        return min((first for first in self._ramp.by_step if first > self.step), default=math.inf)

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
        self._set_factor(1)
        yield
        self._set_factor(self._stage.rate_factor)

    @property
    def _stage(self) -> Stage:
        return max(item for item in self._ramp.by_step.items() if item[0] <= self.step)[1]

    def _set_factor(self, factor: float) -> None:
        for group in self._groups if factor != self._factor else ():
            group["lr"] = group["lr"] / self._factor * factor
        self._factor = factor
