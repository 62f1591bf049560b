"""Takes Hugging Face's `Trainer` along a ramp.

`Trainer` fixes the accumulation for an epoch. So its loop for an epoch is called once for each
stretch of updates that share a stage and an epoch, on one stream of micro-batches.
"""

import contextlib
import inspect
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any

from accelerate import skip_first_batches
from transformers.trainer_utils import has_length

from cbs_jax.core.ramp import Ramp
from cbs_jax.errors import InputError
from cbs_jax.integrations.meter import replaced
from cbs_jax.integrations.ramping import Follower, Script


class RampedEpochs:
    """Stands in for the trainer's `_run_epoch` until closed. One call trains the whole run."""

    def __init__(self, trainer: Any, ramp: Ramp, microbatch: float | None) -> None:
        if not hasattr(trainer, "_run_epoch"):
            raise InputError("a ramp needs a newer transformers; it is tested with 5.27")
        if trainer.is_deepspeed_enabled:
            raise InputError("DeepSpeed fixes its own accumulation, so it cannot follow a ramp")
        self._scheduler = trainer.lr_scheduler
        if "metrics" in inspect.signature(self._scheduler.step).parameters:
            raise InputError("a schedule that waits for a plateau cannot follow a ramp's examples")
        args, state, loader = trainer.args, trainer.state, trainer.callback_handler.train_dataloader
        accumulation = args.gradient_accumulation_steps
        self._trainer, self._run_epoch = trainer, trainer._run_epoch
        self._epoch_length = len(loader) if has_length(loader) else math.inf
        microbatches = state.max_steps * accumulation
        if args.max_steps <= 0:
            microbatches = int(args.num_train_epochs * self._epoch_length)
        # Accelerate knows it of a loader that a subclass made, too.
        microbatch = microbatch or getattr(loader, "total_batch_size", None)
        script = Script(microbatch, accumulation, microbatches, state.max_steps)
        saved = state.stateful_callbacks.get("cbs_jax", {})
        self.follower = Follower(ramp, script, [trainer.optimizer], state.global_step, saved)
        state.max_steps = self.follower.last_step
        if not state.global_step:  # Such as eval_steps may be shares of the steps.
            state.compute_steps(args, state.max_steps)
        self._finalize = trainer._finalize_training
        trainer._run_epoch, trainer._finalize_training = self, self._finish

    def close(self) -> None:
        self.follower.close()
        del self._trainer._run_epoch, self._trainer._finalize_training

    def add_update(self) -> None:
        follower, state = self.follower, self._trainer.state
        follower.add_update(self._scheduler.step)
        state.epoch = follower.microbatches_taken / self._epoch_length or (
            state.global_step / state.max_steps
        )

    def __call__(self, *, train_dataloader: Any, resume_from_checkpoint: Any, **given: Any) -> None:
        trainer, follower = self._trainer, self.follower
        handler, state = trainer.callback_handler, trainer.state
        given |= {"train_dataloader": self._microbatches(train_dataloader, resume_from_checkpoint)}
        while state.global_step < state.max_steps and not trainer.control.should_training_stop:
            epoch, taken = divmod(follower.microbatches_taken, self._epoch_length)
            # The update that takes an epoch's last micro-batch fills up from the next epoch.
            left = min(self._epoch_length - taken, state.max_steps * follower.accumulation)
            epoch_end = follower.step + math.ceil(left / follower.accumulation)
            end = int(min(epoch_end, follower.stage_end, state.max_steps))
            updates, ends_epoch = end - follower.step, end in (epoch_end, state.max_steps)
            stretch = {
                "epoch": int(epoch),
                "num_update_steps_per_epoch": updates,
                "steps_in_epoch": updates * follower.accumulation,
            }
            trainer.control.should_epoch_stop = False
            with (
                replaced(trainer.args, gradient_accumulation_steps=follower.accumulation),
                replaced(trainer, lr_scheduler=_Idle(self._scheduler)),
                contextlib.nullcontext() if ends_epoch else _without_epoch_end(handler),
            ):
                self._run_epoch(**given | stretch, resume_from_checkpoint=None)
            if ends_epoch and not trainer.control.should_training_stop:
                trainer.control = handler.on_epoch_begin(trainer.args, state, trainer.control)
        trainer.control.should_training_stop = True

    def _finish(self, *arguments: Any) -> Any:
        """Resumed past the script's last step, the trainer begins no epoch, though data is left."""
        trainer, known = self._trainer, sys._getframe(1).f_locals
        if not trainer.control.should_training_stop:
            trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            self(
                **{name: known.get(name) for name in inspect.signature(self._run_epoch).parameters}
            )
        return self._finalize(*arguments)

    def _microbatches(self, loader: Any, checkpoint: str | None) -> Iterator[Any]:
        """Epoch after epoch, from where the run stands."""
        first, skipped = map(int, divmod(self.follower.microbatches_taken, self._epoch_length))
        skipped = 0 if self._trainer.args.ignore_data_skip else skipped
        for epoch in itertools.count(first):
            own = skip_first_batches(loader, skipped) if skipped else loader
            if hasattr(own, "set_epoch"):
                own.set_epoch(epoch)
            if checkpoint and not skipped:
                self._trainer._load_rng_state(checkpoint)
            is_empty = True
            for microbatch in own:
                if checkpoint and skipped and is_empty:  # Starting an epoch draws random numbers.
                    self._trainer._load_rng_state(checkpoint)
                is_empty = False
                yield microbatch
            if is_empty and not skipped:
                return
            checkpoint, skipped = None, 0


def _without_epoch_end(handler: Any) -> contextlib.AbstractContextManager[None]:
    def on_epoch_end(args: Any, state: Any, control: Any) -> Any:
        is_cut_short = control.should_training_stop
        return (
            type(handler).on_epoch_end(handler, args, state, control) if is_cut_short else control
        )

    return replaced(handler, on_epoch_end=on_epoch_end)


class _Idle:
    """The script's scheduler as the trainer sees it, which would step it once for each update."""

    def __init__(self, scheduler: Any) -> None:
        self.state_dict, self._optimizer = scheduler.state_dict, scheduler.optimizer

    def step(self) -> None:
        pass

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self._optimizer.param_groups]
