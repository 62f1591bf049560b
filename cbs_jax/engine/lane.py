"""One run as a pure function: start it, then advance it by any number of steps."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from cbs_jax.engine.bank import Bank, Choice, Pool
from cbs_jax.engine.control import cast_like, when
from cbs_jax.engine.cpu_kernels import on_fast_path
from cbs_jax.engine.model import Model, PyTree, take
from cbs_jax.engine.sampling import Cursor, Sampler
from cbs_jax.engine.stopping import GRID, Checks, Data, Status, StoppingRule, Tally

# `init` gets the run's key itself. These tags are far from anything that it would fold in.
_EXAMPLES, _NOISE = 0xE0000000, 0xE0000001


class Width(NamedTuple):
    """The size of the arrays that hold a batch, and whether a batch may be smaller."""

    size: int
    padded: bool


class Draws(NamedTuple):
    """The sources of a run's examples and of its model's random keys."""

    salt: jax.Array
    key: jax.Array


def draws_of(key: jax.Array, batch_size: jax.Array) -> Draws:
    """All batch sizes of a seed cut their batches from one stream, which steadies comparisons."""
    noise = jax.random.fold_in(jax.random.fold_in(key, _NOISE), batch_size)
    salt = jax.random.bits(jax.random.fold_in(key, _EXAMPLES), dtype=jnp.uint32)
    return Draws(salt, jax.random.key_data(noise))


class Training(NamedTuple):
    """What every step changes."""

    params: PyTree
    model_state: PyTree
    pool: Pool
    cursor: Cursor
    step: jax.Array
    status: jax.Array
    tally: Tally


class Lane(NamedTuple):
    """The whole state of a run. It has one shape for all the runs of a scan."""

    choice: Choice
    draws: Draws
    training: Training
    checks: Checks


@dataclasses.dataclass(frozen=True)
class Task:
    """What the runs of a scan have in common."""

    model: Model
    bank: Bank
    sampler: Sampler
    rule: StoppingRule

    def start(self, key: jax.Array, choice: Choice) -> Lane:
        """A run before its first step. One with no budget is a filler, and is already stopped."""
        variables = self.model.init(key)
        params, model_state = cast_like(variables, variables)
        zero = jnp.zeros((), jnp.int32)
        status = jnp.where(choice.total_steps > 0, zero, np.int32(Status.STOPPED))
        tally, checks = self.rule.start()
        pool = self.bank.init(choice, params)
        training = Training(params, model_state, pool, Cursor(zero, zero), zero, status, tally)
        return Lane(choice, draws_of(key, choice.batch_size), training, checks)

    def advance(
        self,
        lane: Lane,
        data: Data,
        widths: Sequence[Width],
        which: jax.Array | int,
        steps: jax.Array | int,
        rehearse: jax.Array | bool = False,
    ) -> Lane:
        """Takes up to `steps` steps at `widths[which]`. How a run is sliced changes no bit of it.

        A rehearsal, which is for timing, takes exactly `steps` steps and checks nothing.
        """
        first, budget = lane.training.step, lane.choice.total_steps
        step = functools.partial(self._step, lane.choice, lane.draws, data.train, widths, which)

        def goes_on(training: Training) -> jax.Array:
            return (training.step - first < steps) & (
                rehearse | (training.status == Status.RUNNING)
            )

        def check(lane: Lane) -> Lane:
            now = lane.training
            tally, checks, status = self.rule.check(
                self.model,
                now.params,
                now.model_state,
                data,
                now.tally,
                lane.checks,
                now.step,
                now.status,
                last=now.step >= budget,
            )
            return lane._replace(training=now._replace(tally=tally, status=status), checks=checks)

        def train_and_check(lane: Lane) -> Lane:
            due = jnp.minimum(jnp.asarray(GRID)[lane.checks.done], budget)
            # Under vmap this also runs for lanes that have ended, which must ask for no check.
            wanted = goes_on(lane.training) & jnp.logical_not(rehearse)
            now = lax.while_loop(
                lambda t: goes_on(t) & (rehearse | (t.step < due)), step, lane.training
            )
            arrived = (now.step == due) | (now.status != Status.RUNNING)
            return when(wanted & arrived, check, lane._replace(training=now))

        return lax.while_loop(lambda lane: goes_on(lane.training), train_and_check, lane)

    def _step(
        self,
        choice: Choice,
        draws: Draws,
        data: PyTree,
        widths: Sequence[Width],
        which: jax.Array | int,
        now: Training,
    ) -> Training:
        count = self.sampler.count(now.cursor, choice.batch_size)
        key = jax.random.fold_in(jax.random.wrap_key_data(draws.key), now.step)

        def at(width: Width) -> tuple[tuple[jax.Array, PyTree], PyTree]:
            batch = take(data, self.sampler.indices(draws.salt, now.cursor, count, width.size))
            mask = jnp.arange(width.size) < count if width.padded else None
            return on_fast_path(self.gradient)(now.params, now.model_state, batch, key, mask)

        # Only the gradient depends on the width, so the rest of the program is compiled once.
        (loss, model_state), grads = lax.switch(which, [functools.partial(at, w) for w in widths])

        def update(
            optimizer: optax.GradientTransformation, state: optax.OptState
        ) -> tuple[optax.OptState, PyTree]:
            updates, state = optax.with_extra_args_support(optimizer).update(
                grads, state, now.params, value=loss
            )
            return state, optax.apply_updates(now.params, updates)

        pool, params = self.bank.apply(choice, now.pool, update)
        cursor, step = self.sampler.move(now.cursor, count), now.step + 1
        tally, status = self.rule.count(now.tally, loss, step, cursor.epoch > now.cursor.epoch)
        return Training(params, model_state, pool, cursor, step, status, tally)

    def gradient(
        self, params: PyTree, state: PyTree, batch: PyTree, key: jax.Array, mask: jax.Array | None
    ) -> tuple[tuple[jax.Array, PyTree], PyTree]:
        """The mean loss of the examples that `mask` keeps, the new state, and the gradient."""

        def mean_loss(params: PyTree) -> tuple[jax.Array, PyTree]:
            losses, new = self.model.train(params, state, batch, key, mask)
            return losses.astype(float).mean(where=mask), cast_like(new, state)

        result: tuple[tuple[jax.Array, PyTree], PyTree]
        result = jax.value_and_grad(mean_loss, has_aux=True)(params)
        return result
