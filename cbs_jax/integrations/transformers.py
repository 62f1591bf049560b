"""The callback for Hugging Face's `Trainer`."""

import copy
import inspect
import math
from typing import Any

from transformers import Trainer, TrainerCallback

from cbs_jax.integrations.meter import Meter, checked_every, count_batch, replaced, warn
from cbs_jax.integrations.ramping import as_ramp, check_resumable
from cbs_jax.integrations.transformers_ramp import RampedEpochs


class BatchSizeCallback(TrainerCallback):
    """Prints a line of JSON for each evaluation, and writes it to a file in `output_dir`.

    Args:
        metric: The loss's name among the evaluation's metrics. By default it is `eval_loss`.
        every: The most updates between reports. By default it is a tenth of those so far,
            unless the script evaluates by steps.
        ramp: A `Ramp`, its stages or its file, to follow by changing the accumulation. The run
            keeps the script's examples, and its schedule follows them.
    """

    def __init__(
        self, *, metric: str | None = None, every: int | None = None, ramp: Any = None
    ) -> None:
        self._ramp = as_ramp(ramp)
        self._epochs: RampedEpochs | None = None
        self._metric = metric
        self._every = checked_every(every)
        self._trainer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._release()  # auto_find_batch_size starts again after an error.
        # A callback is given neither the batches, their true losses nor the held-out data.
        callers = (caller.frame.f_locals.get("self") for caller in inspect.stack(0))
        trainer = next(x for x in callers if isinstance(x, Trainer))
        replicas = args.world_size
        if hasattr(trainer, "get_total_train_batch_size"):  # It knows of tensor parallelism.
            per_replica = trainer._train_batch_size * args.gradient_accumulation_steps
            replicas = trainer.get_total_train_batch_size(args) // per_replica
        loader_size = _loader_size(trainer, replicas)
        saved = state.stateful_callbacks.get("cbs_jax", {})
        check_resumable(self._ramp, state.global_step, saved)
        if self._ramp:
            self._epochs = RampedEpochs(trainer, self._ramp, loader_size and loader_size * replicas)
        self._meter = Meter(
            model=trainer.model_wrapped,
            optimizers=[trainer.optimizer],
            folder=str(args.output_dir),
            is_rank_zero=trainer.is_world_process_zero(),
            processes=args.world_size,
            replicas=replicas,
            devices_per_process=max(args.n_gpu, 1),
            loader_size=loader_size,
            device=args.device,
            sum_over_ranks=lambda x: trainer.accelerator.reduce(x, "sum"),
            every=self._every or (math.inf if _evaluates_by_steps(trainer) else None),
            step=state.global_step,
            max_steps=state.max_steps,
            seed=args.seed,
            saved=saved,
            size_varies=bool(self._ramp),
        )
        self._trainer, self._training_step = trainer, trainer.training_step
        trainer.training_step = self._counted_step

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_if_due(is_last=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._epochs:
            self._epochs.add_update()
        has_run_out = getattr(given["train_dataloader"], "end_of_dataloader", False)
        self._meter.add_update(ends_epoch=has_run_out or state.epoch % 1 == 0)
        # Checkpoints keep this. ExportableState would fail on one that was made without it.
        of_the_ramp = self._epochs.follower.state if self._epochs else {}
        state.stateful_callbacks["cbs_jax"] = self._meter.totals | of_the_ramp

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._trainer is None:
            return
        metrics = given["metrics"]
        # Each of several sets comes by itself, under its own name.
        if self._name() in metrics or "eval_runtime" in metrics:
            self._report(metrics)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # By the end of training, the best weights may have replaced the last.
        if control.should_training_stop and not control.should_evaluate:
            self._report_if_due(is_last=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.load_best_model_at_end:
            self._report_if_due(is_last=True)
        self._release()

    def _release(self) -> None:
        if self._trainer is not None:
            self._trainer.training_step = self._training_step
        if self._epochs:
            self._epochs.close()
        self._trainer = self._epochs = None

    def _counted_step(self, model: Any, inputs: Any, *others: Any, **named: Any) -> Any:
        counts = count_batch(inputs)
        loss = self._training_step(model, inputs, *others, **named)
        # That loss is this micro-batch's share of the update's.
        usual = self._trainer.args.gradient_accumulation_steps
        shares = getattr(self._trainer, "current_gradient_accumulation_steps", usual)
        self._meter.add_microbatch(counts, loss.detach() * shares)
        return loss

    def _name(self) -> str:
        if self._metric:
            return "eval_" + self._metric.removeprefix("eval_")
        sets = self._trainer.eval_dataset
        if not isinstance(sets, dict):
            return "eval_loss"
        first_held_out = min(sets, key=lambda name: "train" in name)
        return f"eval_{first_held_out}_loss"

    def _report(self, metrics: dict[str, float]) -> None:
        if self._name() in metrics:
            self._meter.report(metrics[self._name()])
        else:
            self._meter.every = math.inf
            warn(f"found no {self._name()} in {sorted(metrics)}; give metric=, or set label_names")

    def _report_if_due(self, *, is_last: bool) -> None:
        trainer = self._trainer
        if not self._meter.is_due(is_last=is_last):
            return
        if trainer.eval_dataset is None:
            self._meter.report_training_loss()
            return
        # Early stopping, the choice of the best model and the logs never hear of this evaluation.
        compute_metrics = trainer.compute_metrics if self._metric else None
        with (
            self._meter.undisturbed(),
            replaced(trainer, control=copy.copy(trainer.control), compute_metrics=compute_metrics),
            replaced(trainer.callback_handler, callbacks=[]),
            replaced(trainer.state, log_history=[]),
        ):
            self._report(trainer.evaluate())
        if hasattr(trainer.optimizer, "train"):  # A schedule-free one has swapped the weights.
            trainer.optimizer.train()


def _evaluates_by_steps(trainer: Any) -> bool:
    return trainer.args.eval_strategy == "steps" and trainer.eval_dataset is not None


def _loader_size(trainer: Any, replicas: int) -> float | None:
    is_stock = type(trainer).get_train_dataloader is Trainer.get_train_dataloader
    if not is_stock or getattr(trainer.args, "train_sampling_strategy", "") == "batch_rebalance":
        return None
    return float(trainer._train_batch_size / (replicas if trainer.accelerator.split_batches else 1))
