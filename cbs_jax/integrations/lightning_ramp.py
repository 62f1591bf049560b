"""Takes Lightning's `Trainer` along a ramp.

Lightning ends an update wherever the batch's index is a multiple of the accumulation, and at the
end of each epoch. Along a ramp neither holds, so three methods of its loops are replaced.
"""

import contextlib
import functools
import math
from typing import Any

from cbs_jax.core.ramp import Ramp
from cbs_jax.errors import InputError
from cbs_jax.integrations.meter import replaced
from cbs_jax.integrations.ramping import Follower, Script


class RampedLoop:
    """Changes the trainer until it is closed."""

    def __init__(self, trainer: Any, ramp: Ramp, microbatch: float | None, saved: Any) -> None:
        is_scheduled = any("GradientAccumulationSched" in str(type(x)) for x in trainer.callbacks)
        if trainer.strategy.handles_gradient_accumulation or is_scheduled:
            raise InputError("a ramp sets the accumulation, so no strategy or other callback may")
        if not trainer.lightning_module.automatic_optimization:
            raise InputError("a ramp needs automatic optimization")
        loop, accumulation = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        self._trainer, self._taken = trainer, 0
        by_steps = trainer.max_steps * accumulation if trainer.max_steps >= 0 else math.inf
        has_epochs = (trainer.max_epochs or 0) > 0
        by_epochs = trainer.max_epochs * trainer.num_training_batches if has_epochs else math.inf
        steps = trainer.estimated_stepping_batches
        microbatches = by_steps if steps == trainer.max_steps else by_epochs
        script = Script(microbatch, accumulation, min(microbatches, by_epochs), steps)
        self.follower = Follower(ramp, script, trainer.optimizers, trainer.global_step, saved)
        steps = self.follower.last_step

        optimization = loop.automatic_optimization
        zero_grad_at = optimization._make_zero_grad_fn
        self._update_schedules = loop.update_lr_schedulers
        self._changes = contextlib.ExitStack()
        for change in (
            replaced(trainer, accumulate_grad_batches=accumulation),
            replaced(loop, max_steps=steps, _should_accumulate=self._should_accumulate),
            replaced(loop, update_lr_schedulers=self._update_lr_schedulers),
            replaced(
                optimization, _make_zero_grad_fn=lambda _, x: zero_grad_at(self._taken - 1, x)
            ),
        ):
            self._changes.enter_context(change)

    def start_microbatch(self) -> None:
        self._taken = self._taken + 1 if self._should_accumulate() else 1
        self._trainer.accumulate_grad_batches = self.follower.accumulation

    def close(self) -> None:
        self.follower.close()
        self._changes.close()

    def _should_accumulate(self) -> bool:
        return bool(0 < self._taken < self._trainer.accumulate_grad_batches)

    def _update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        update = functools.partial(self._update_schedules, interval, update_plateau_schedulers)
        if interval == "epoch" or update_plateau_schedulers:
            with self.follower.without_factor():
                update()
        elif not self._should_accumulate():
            self.follower.add_update(update)
