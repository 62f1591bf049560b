"""A run's whole state, and what the runs of a scan have in common."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Status
from cbs_jax.engine import noise_samples
from cbs_jax.engine.control import cast_like
from cbs_jax.engine.evaluation import Evaluations, StoppingRule, Tally
from cbs_jax.engine.noise_samples import NoiseSamples
from cbs_jax.engine.optimizer_set import Choice, OptimizerSet, Pool
from cbs_jax.engine.sampling import Cursor, Sampler
from cbs_jax.engine.totals import Accumulation
from cbs_jax.problem.model import Model, PyTree
from cbs_jax.stats.trajectory import Trajectory
from cbs_jax.stats.view import Leaves

# Tags for a run's random streams. `init` gets the run's key itself, and would never fold these in.
TRAINING = np.uint32(0xE0000000)
NOISE_SAMPLING = np.uint32(0xE0000001)
TWIN = np.uint32(0xE0000002)


class Draws(NamedTuple):
    """The sources of a run's examples and of its model's random keys."""

    salt: jax.Array
    key: jax.Array


def draws_of(key: jax.Array, stream: ArrayLike, batch_size: ArrayLike) -> Draws:
    """All batch sizes of a seed cut their batches from one stream, which steadies comparisons."""
    key = jax.random.fold_in(key, stream)
    noise = jax.random.fold_in(key, batch_size)
    return Draws(jax.random.bits(key, dtype=jnp.uint32), jax.random.key_data(noise))


class TrainState(NamedTuple):
    """What every step changes."""

    params: Leaves  # Packed.
    model_state: PyTree
    pool: Pool
    cursor: Cursor
    step: jax.Array
    status: jax.Array
    tally: Tally
    trajectory: Trajectory | None


class PrefetchBuffer(NamedTuple):
    """Examples that the host has read for a run: a batch for each gradient from `first` to `end`.

    The batches lie end to end, in the order in which the run's steps and noise samples take them.
    """

    examples: PyTree
    first: Any
    end: Any


class Lane(NamedTuple):
    """The whole state of a run. It has one shape for all the runs of a scan."""

    choice: Choice
    draws: Draws
    noise_draws: Draws
    training: TrainState
    noise_samples: NoiseSamples | None
    evaluations: Evaluations
    limit: jax.Array  # The run pauses after its first evaluation at or beyond this step.
    buffer: PrefetchBuffer | None = None  # None if the data is on the device.

    @property
    def gradients_taken(self) -> jax.Array:
        """For steps and for noise samples."""
        samples = self.noise_samples
        for_noise = 0 if samples is None else noise_samples.gradients_taken(samples)
        return self.training.step + for_noise

    @property
    def steps_in_stage(self) -> Any:
        """The steps that are left at this batch size; 0 if the run is in another stage."""
        stage = self.choice.stage
        step = self.training.step
        if stage is None:
            return MAX_STEPS
        return (stage.end_step - step) * ((stage.first_step <= step) & (step < stage.end_step))


@dataclasses.dataclass(frozen=True)
class Task:
    """What the runs of a scan have in common."""

    model: Model
    optimizer_set: OptimizerSet
    sampler: Sampler
    rule: StoppingRule
    statistics: bool = False
    has_ramps: bool = False
    precision: str | None = None
    # With this, each device takes a part of a batch.
    batch_sharding: jax.NamedSharding | None = None
    accumulation: Accumulation = Accumulation()  # noqa: RUF009 (it is immutable)

    def start(self, key: jax.Array, choice: Choice, stream: ArrayLike = TRAINING) -> Lane:
        """A run before its first step. One with no budget is a filler, and is already stopped."""
        variables = self.model.init(key)
        tree, model_state = cast_like(variables, variables)
        params = self.optimizer_set.packing.pack(tree)
        zero = jnp.zeros((), jnp.int32)
        status = jnp.where(choice.total_steps > 0, zero, np.int32(Status.STOPPED.code))
        tally, evaluations = self.rule.start()
        trajectory, samples = (
            noise_samples.start_statistics(params) if self.statistics else (None, None)
        )
        pool = self.optimizer_set.init(choice, params)
        cursor = Cursor(zero, zero)
        training = TrainState(params, model_state, pool, cursor, zero, status, tally, trajectory)
        draws = draws_of(key, stream, choice.batch_size)
        noise_draws = draws_of(key, NOISE_SAMPLING, choice.batch_size)
        limit = zero + MAX_STEPS
        return Lane(choice, draws, noise_draws, training, samples, evaluations, limit)
