"""When a run is checked, what the check records, and how the run ends."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cbs_jax.core.run import Status
from cbs_jax.engine.control import when
from cbs_jax.engine.cpu import on_fast_path
from cbs_jax.engine.evaluate import Measurement, measure, measured_examples
from cbs_jax.engine.timetable import GRID
from cbs_jax.engine.totals import Scoring, with_totals_of
from cbs_jax.problem.feed import count_examples
from cbs_jax.problem.model import Model, PyTree

# The watched value, its standard error, and mean mini-batch losses: since the check before, and of
# the last whole epoch.
CURVE = ("value", "error", "batch_loss", "epoch_mean")
_RUNNING = np.int32(Status.RUNNING.code)


class Data(NamedTuple):
    train: PyTree
    validation: PyTree


class Tally(NamedTuple):
    """Sums of the mini-batch losses, kept at every step, and when each training rule passed."""

    since_check: jax.Array
    this_epoch: jax.Array
    epoch_start: jax.Array
    epoch_mean: jax.Array  # Of the last whole epoch; NaN before the first.
    epoch_mean_steps: jax.Array  # The first epoch's end whose mean met the target, or 0.
    full_loss_steps: jax.Array  # The first check whose training loss met the target, or 0.


class Checks(NamedTuple):
    """What the checks found. The curve has a row for each point of `GRID`, whatever the budget."""

    done: jax.Array
    last_step: jax.Array
    examples: jax.Array  # Evaluated so far; a float, since it can pass 2³¹.
    curve: jax.Array  # With the columns of `CURVE`.
    train: Measurement
    validation: Measurement


@dataclasses.dataclass(frozen=True)
class StoppingRule:
    name: str
    target: jax.Array | float
    metric: str = "loss"
    eval_examples: int | None = None
    eval_chunk: int | None = None
    # Under a fixed budget, a run is scored once, at its end, and the target is never met.
    only_at_end: bool = False
    # If this is set, a loss over masked tokens weights a check's chunks by their tokens.
    scoring: Scoring | None = None
    # How many chunks a check scores side by side. That changes nothing but rounding.
    chunks_at_once: int = 1

    def start(self) -> tuple[Tally, Checks]:
        none, zero, nan = (
            jnp.zeros((), jnp.int32),
            jnp.zeros((), float),
            jnp.full((), np.nan, float),
        )
        unknown = Measurement(nan, nan, nan, jnp.zeros((), bool), none)
        curve = jnp.full((len(GRID), len(CURVE)), np.nan, float)
        tally = Tally(zero, zero, none, nan, none, none)
        return tally, Checks(none, none, zero, curve, unknown, unknown)

    def count(
        self, tally: Tally, loss: jax.Array, step: jax.Array, epoch_ends: jax.Array
    ) -> tuple[Tally, jax.Array]:
        """Adds the mini-batch loss of step number `step`. Returns the status that it implies."""
        total = tally.this_epoch + loss
        mean = jnp.where(epoch_ends, total / (step - tally.epoch_start), tally.epoch_mean)
        passes = epoch_ends & (mean <= self.target) & (self.metric == "loss")
        tally = tally._replace(
            since_check=tally.since_check + loss,
            this_epoch=jnp.where(epoch_ends, 0, total),
            epoch_start=jnp.where(epoch_ends, step, tally.epoch_start),
            epoch_mean=mean,
            epoch_mean_steps=_first(tally.epoch_mean_steps, passes, step),
        )
        ends = tally.full_loss_steps > 0 if self.name == "both" else self.name == "epoch-mean"
        return tally, _status(~jnp.isfinite(loss), passes & ends, _RUNNING)

    def check(
        self,
        model: Model,
        params: PyTree,
        state: PyTree,
        data: Data,
        tally: Tally,
        checks: Checks,
        *,
        status: jax.Array,
        step: jax.Array,
        last: jax.Array,
        wanted: jax.Array,
    ) -> tuple[Tally, Checks, jax.Array]:
        """Checks a run whose status so far is `status`; `last` says that its budget is spent.

        Under `vmap` this also runs for lanes where it is not `wanted`, which then score nothing.
        """

        def over(
            part: PyTree, complete: jax.Array | bool, needed: jax.Array, by_accuracy: bool = False
        ) -> Measurement:
            n, own = count_examples(part), model
            examples = min(self.eval_examples or n, n)
            if self.scoring is not None:
                whole = measured_examples(part, examples)
                own = with_totals_of(whole, model, self.scoring, params, state)
            return measure(
                on_fast_path(functools.partial(own.evaluate, params, state)),
                part,
                examples=examples,
                target=self.target,
                by_accuracy=by_accuracy,
                turn=checks.done,
                complete=complete,
                chunk=self.eval_chunk,
                at_once=self.chunks_at_once,
                wanted=wanted & needed,
            )

        diverged, reached = status == Status.DIVERGED.code, status == Status.REACHED.code
        train, validation = checks.train, checks.validation
        value, error, examples = tally.epoch_mean, jnp.full((), np.nan), jnp.int32(0)
        part = data.validation if self.name == "validation" else data.train
        if self.only_at_end:
            ends = last & ~diverged
            found = when(ends, lambda _: over(part, True, ends), train)
            value, error, examples = found.loss, found.error, found.examples
            diverged |= ends & ~jnp.isfinite(found.loss)
            train, validation = (found, validation) if self.name == "full" else (train, found)
        elif self.name == "both":
            # Once the full loss has passed, each look at it would cost a complete pass.
            ends = (reached | last) & ~diverged
            looks = ends | (tally.full_loss_steps == 0)
            train = when(looks, lambda _: over(data.train, ends, looks), train)
            value, error = (jnp.where(looks, x, np.nan) for x in (train.loss, train.error))
            examples = jnp.where(looks, train.examples, 0)
            diverged |= ~jnp.isfinite(train.loss)
            reached |= train.passed & (tally.epoch_mean_steps > 0)
        elif self.name != "epoch-mean":
            found = over(part, last & ~diverged, wanted, self.metric == "accuracy")
            value, error, examples = getattr(found, self.metric), found.error, found.examples
            diverged, reached = diverged | ~jnp.isfinite(found.loss), found.passed
            train, validation = (found, validation) if self.name == "full" else (train, found)
        if self.name in ("full", "both"):
            first = _first(tally.full_loss_steps, train.passed & ~diverged, step)
            tally = tally._replace(full_loss_steps=first)
        elif not self.only_at_end:
            ends = (reached | last) & ~diverged
            train = when(ends, lambda _: over(data.train, True, ends), train)

        batch_loss = tally.since_check / (step - checks.last_step)
        row = jnp.stack([value, error, batch_loss, tally.epoch_mean])
        checks = Checks(
            done=checks.done + 1,
            last_step=step,
            examples=checks.examples + examples,
            curve=checks.curve.at[checks.done].set(row),
            train=train,
            validation=validation,
        )
        tally = tally._replace(since_check=jnp.zeros_like(tally.since_check))
        spent = Status.COMPLETED if self.only_at_end else Status.EXHAUSTED
        return tally, checks, _status(diverged, reached, jnp.where(last, spent.code, _RUNNING))

    def final_loss(self, tally: Tally, checks: Checks) -> jax.Array:
        """The loss that this rule watches, at the latest check."""
        if self.name == "epoch-mean":
            return tally.epoch_mean
        return (checks.validation if self.name == "validation" else checks.train).loss


def _first(known: jax.Array, passes: jax.Array, step: jax.Array) -> jax.Array:
    return jnp.where(passes & (known == 0), step, known)


def _status(diverged: jax.Array, reached: jax.Array, otherwise: ArrayLike) -> jax.Array:
    code = jnp.where(reached, np.int32(Status.REACHED.code), otherwise)
    return jnp.where(diverged, np.int32(Status.DIVERGED.code), code)
