"""The callback for Lightning's `Trainer`, from either `lightning` or `pytorch_lightning`."""

import contextlib
import copy
import functools
import importlib
import math
import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from cbs_jax.integrations.lightning_ramp import RampedLoop
from cbs_jax.integrations.meter import Meter, checked_every, count_batch, replaced, warn
from cbs_jax.integrations.ramping import as_ramp, check_resumable

# Each package has a Callback of its own, and the script may not have imported either yet.
_BASES: list[Any] = []
for _package in "lightning.pytorch", "pytorch_lightning":
    with contextlib.suppress(ImportError):
        _BASES.append(importlib.import_module(_package).Callback)
if not _BASES:
    raise ImportError("this callback needs lightning or pytorch_lightning")

_WHOLE_LOSS = re.compile(r"((val|valid|validation|eval)[\W_]?)?loss([\W_]val)?", re.IGNORECASE)
_AVERAGES_WEIGHTS = re.compile(r"EMA|Ema(?![a-z])|Averag")


class BatchSizeCallback(*_BASES):  # type: ignore[misc]
    """Prints a line of JSON for each validation, and writes it to a file in `log_dir`.

    Args:
        metric: The name under which validation logs its loss. By default it is one such as
            `val_loss`, or else the loss is what `validation_step` returns.
        every: The most updates between reports. By default it is a tenth of those so far,
            unless the script sets `val_check_interval`.
        ramp: A `Ramp`, its stages or its file, to follow by changing the accumulation. The run
            keeps the script's examples, and its schedule follows them.
    """

    def __init__(
        self, *, metric: str | None = None, every: int | None = None, ramp: Any = None
    ) -> None:
        self._ramp = as_ramp(ramp)
        self._loop: RampedLoop | None = None
        self._script_steps: int | None = None
        self._metric = metric
        self._every = checked_every(every)
        self._saved: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._saved | (self._loop.follower.state if self._loop else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._ramp and trainer.ckpt_path:
            # A resumed ramp may be past the script's last step, and still have data to go.
            self._script_steps, trainer.fit_loop.epoch_loop.max_steps = trainer.max_steps, -1

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._global_step = trainer.global_step
        saved = self._saved if self._saved.get("global_step") == trainer.global_step else {}
        # Lightning counts a step for each optimizer, so only a checkpoint knows the updates.
        if len(trainer.optimizers) > 1 and trainer.global_step and not saved:
            raise ValueError("with several optimizers, resume from a run that had this callback")
        sampling = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
        replicas = sampling.get("num_replicas", trainer.world_size)
        loader_size = _loader_size(trainer.fit_loop._combined_loader.flattened)
        self._release(trainer)
        max_steps = trainer.estimated_stepping_batches if module.automatic_optimization else -1
        check_resumable(self._ramp, trainer.global_step, saved)
        if self._ramp and not trainer.fast_dev_run:
            microbatch = loader_size and loader_size * replicas
            self._loop = RampedLoop(trainer, self._ramp, microbatch, saved)
            max_steps = trainer.max_steps
        is_timed = getattr(trainer, "_val_check_time_interval", None)
        has_cadence = trainer.enable_validation and (is_timed or trainer.val_check_interval != 1)
        self._meter = Meter(
            model=trainer.model,
            optimizers=trainer.optimizers,
            folder=str(trainer.log_dir or trainer.default_root_dir),
            is_rank_zero=trainer.is_global_zero,
            processes=trainer.world_size,
            replicas=replicas,
            loader_size=loader_size,
            device=trainer.strategy.root_device,
            sum_over_ranks=functools.partial(trainer.strategy.reduce, reduce_op="sum"),
            every=self._every or (math.inf if has_cadence else None),
            step=saved.get("step", trainer.global_step),
            max_steps=max_steps if max_steps > 0 else math.nan,
            seed=float(os.environ.get("PL_GLOBAL_SEED", "nan")),
            saved=saved,
            size_varies=bool(self._ramp),
        )

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._report_if_due(trainer, is_last=False)
        self._counts = count_batch(batch)
        if self._loop:
            self._loop.start_microbatch()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss = _loss_in(outputs)  # Lightning has divided it for accumulation.
        undivided = None if loss is None else loss * trainer.accumulate_grad_batches
        self._meter.add_microbatch(self._counts, undivided)
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._meter.add_update(ends_epoch=trainer.is_last_batch)
            steps = {"global_step": trainer.global_step, "step": self._meter.step}
            self._saved = steps | self._meter.totals

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._returned: list[tuple[Any, float]] = []

    def on_validation_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        loss, (rows, _) = _loss_in(outputs), count_batch(batch)
        if loss is not None and loader == 0:
            self._returned.append((loss, 1 if math.isnan(rows) else rows))

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        logged = sorted({x.meta.name for x in trainer._results.values() if x.meta.on_epoch})
        losses = [name for name in logged if "loss" in name.lower()]
        names = list(filter(_WHOLE_LOSS.fullmatch, losses)) or losses
        name = self._metric or (names[0] if len(names) == 1 else "")
        # The metrics also hold whatever training has logged.
        metrics = trainer.callback_metrics if name.startswith(tuple(logged)) else {}
        value = metrics.get(name, metrics.get(f"{name}/dataloader_idx_0"))
        returned = [] if self._metric else self._returned
        parts = returned if value is None else [(value, 1)]
        # Unless the script logs with sync_dist, each rank has only its own loss.
        weighted = sum(float(loss) * weight for loss, weight in parts)
        total, weights = self._meter.summed([weighted, sum(weight for _, weight in parts)])
        if weights:
            self._meter.report(total / weights)
        else:
            self._meter.every = math.inf
            warn(f"found no {self._metric or 'val_loss'} in {logged}; name one with metric=")

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._report_if_due(trainer, is_last=True)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._release(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._release(trainer)

    def _release(self, trainer: Any) -> None:
        """Undoes what a ramp has changed."""
        if self._loop:
            self._loop.close()
            self._saved = self.state_dict()
        if self._script_steps is not None:
            trainer.fit_loop.epoch_loop.max_steps = self._script_steps
        self._loop = self._script_steps = None

    def _report_if_due(self, trainer: Any, *, is_last: bool) -> None:
        if not self._meter.is_due(is_last=is_last):
            return
        if not trainer.enable_validation:
            self._meter.report_training_loss()
            return
        loop, logs = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector
        loaders = trainer.fit_loop._combined_loader.flattened
        generators = [x.generator for x in loaders if getattr(x, "generator", None)]
        # Checkpoints, early stopping, schedules and the logs never hear of this validation.
        # A callback that averages the weights does, since it decides which are validated.
        averaging = [x for x in trainer.callbacks if _AVERAGES_WEIGHTS.search(str(type(x).mro()))]
        # So does a progress bar, since Rich's looks itself up from another thread.
        bars = [trainer.progress_bar_callback] if trainer.progress_bar_callback else []
        timer = {"_last_val_time": 0} if hasattr(trainer, "_last_val_time") else {}
        with (
            self._meter.undisturbed(generators),
            replaced(trainer, callbacks=[*averaging, *bars, self], loggers=[], **timer),
            replaced(trainer.state, stage=type(trainer.state.stage).VALIDATING),
            replaced(loop, batch_progress=copy.deepcopy(loop.batch_progress), _has_run=False),
            replaced(logs, _callback_metrics={}, _logged_metrics={}, _progress_bar_metrics={}),
            replaced(logs, _first_loop_iter=None, _current_fx=None),
        ):
            loop.run()


def _loss_in(outputs: Any) -> Any:
    loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss.detach() if torch.is_tensor(loss) and loss.ndim == 0 else None


def _loader_size(loaders: list[Any]) -> float | None:
    if len(loaders) > 1:  # An example could be one item of each, or of any.
        return math.nan
    sampler: Any = getattr(loaders[0], "batch_sampler", None)
    return sampler.batch_size if type(sampler) is torch.utils.data.BatchSampler else None
