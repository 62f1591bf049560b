"""A whole run as one pure function, for a user's own `jit` and `vmap`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Status
from cbs_jax.engine.control import unchecked
from cbs_jax.engine.evaluation import StoppingRule, with_eval_batches
from cbs_jax.engine.gradient import Width
from cbs_jax.engine.lane import Task
from cbs_jax.engine.loop import advance
from cbs_jax.engine.optimizer_set import Choice
from cbs_jax.engine.task import NEEDS_PADDING, data_of, make_task, parameter_shapes
from cbs_jax.errors import InputError, check_count
from cbs_jax.optim.rules import as_transformation
from cbs_jax.problem.model import PyTree
from cbs_jax.problem.problem import Problem, model_of
from cbs_jax.problem.sources import Source, count_examples


class TrainedRun(NamedTuple):
    """How a run ended. If neither flag is set, it used up `max_steps`."""

    steps: jax.Array
    sfo: jax.Array  # A float, since it can pass 2³¹.
    reached: jax.Array
    diverged: jax.Array
    final_loss: jax.Array
    params: PyTree  # Those whose loss is `final_loss`.


def steps_to_target(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    batch_size: ArrayLike,
    *,
    key: jax.Array,
    target: jax.Array | float,
    max_steps: jax.Array | int,
    max_batch_size: int | None = None,
    stopping_rule: str = "full",
    metric: str = "loss",
    sampling: str = "shuffle",
    eval_examples: int | None = None,
    eval_chunk: int | None = None,
) -> TrainedRun:
    """Trains one run to `target`, as a pure function that can be jitted and vmapped.

    With `jax.random.key(seed)`, it is the run that `scan` makes for that seed.

    Args:
      problem: What to train.
      optimizer: An optax transformation.
      batch_size: It may be traced, and is then padded to `max_batch_size`; one outside 1 …
        `max_batch_size` gives 0 steps and a NaN loss.
      key: The source of the initial weights and of the batches.
      target: The loss to reach. It may be traced.
      max_steps: The budget. It may be traced.
      max_batch_size: The width to which a traced batch size is padded.
      stopping_rule, metric, sampling, eval_examples, eval_chunk: As for `scan`.

    Returns:
      The `steps` taken, their examples as `sfo`, the flags `reached` and `diverged`, the
      `final_loss`, and the `params` that it belongs to.

    Examples:
      >>> options = dict(key=jax.random.key(0), target=0.05, max_steps=500)
      >>> print(cbs.steps_to_target(problem, cbs.sgd(0.1), 16, **options).reached)
      True
    """
    paddable = model_of(problem).paddable
    if isinstance(problem.data, Source) or isinstance(problem.eval_data, Source):
        raise InputError(
            "a pure function cannot read a data set or a stream; give arrays, or use scan"
        )
    n = count_examples(problem.data)
    optimizer = as_transformation(optimizer)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError("optimizer must be an optax transformation, such as cbs_jax.adam(1e-3)")
    if max_batch_size is not None:
        check_count("max_batch_size", max_batch_size, n, "the number of examples")
    if not isinstance(max_steps, jax.Array):
        check_count("max_steps", max_steps, MAX_STEPS)
    eval_examples = None if eval_examples is None else check_count("eval_examples", eval_examples)
    eval_chunk = None if eval_chunk is None else check_count("eval_chunk", eval_chunk)
    if not isinstance(batch_size, jax.core.Tracer):
        limit = "max_batch_size" if max_batch_size else "the number of examples"
        size = check_count("a batch size", batch_size, max_batch_size or n, limit)
        width = Width(size, padded=sampling == "epochs")
    elif not paddable:
        raise InputError(f"the batch size is traced, so {NEEDS_PADDING}; or use scan")
    elif max_batch_size is None:
        raise InputError("the batch size is traced, so give max_batch_size= to pad it to")
    elif not jnp.issubdtype(batch_size.dtype, jnp.integer):
        raise InputError(f"a batch size must be an integer, not {batch_size.dtype}")
    else:
        width = Width(max_batch_size, padded=True)

    rule = StoppingRule(stopping_rule, target, metric, eval_examples, eval_chunk)
    task = make_task(problem, [lambda *_: optimizer], rule, sampling, width.size)
    rule = with_eval_batches(rule, task.model, parameter_shapes(problem), data_of(problem, rule))
    task = dataclasses.replace(task, rule=rule)
    with unchecked():
        return _train(problem, task, width, batch_size, key, max_steps)


def _train(
    problem: Problem,
    task: Task,
    width: Width,
    batch_size: ArrayLike,
    key: jax.Array,
    max_steps: ArrayLike,
) -> TrainedRun:
    n = task.sampler.n
    rule = task.rule
    batch_size = jnp.asarray(batch_size, jnp.int32)
    valid = (batch_size >= 1) & (batch_size <= width.size)
    budget = jnp.where(valid, jnp.asarray(max_steps, jnp.int32), 0)
    lane = task.start(key, Choice(jnp.int32(0), jnp.zeros(()), batch_size, budget))
    data = jax.tree.map(jnp.asarray, data_of(problem, rule))
    lane = advance(task, lane, data, [width], 0, MAX_STEPS)
    end = lane.training
    return TrainedRun(
        steps=end.step,
        sfo=end.cursor.epoch.astype(float) * n + end.cursor.offset,
        reached=end.status == Status.REACHED.code,
        diverged=end.status == Status.DIVERGED.code,
        final_loss=rule.final_loss(end.tally, lane.evaluations),
        params=task.optimizer_set.eval_params(lane.choice, end.pool, end.params),
    )
