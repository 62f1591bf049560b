"""Builds a `Task` from a user's parts, and finds their faults before anything compiles."""

import functools
import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

from cbs_jax.core.options import METRICS, SAMPLINGS, STOPPING_RULES
from cbs_jax.engine.control import with_current_promotion
from cbs_jax.engine.evaluation import Data, StoppingRule
from cbs_jax.engine.gradient import loss_and_gradient
from cbs_jax.engine.lane import Task
from cbs_jax.engine.optimizer_set import OptimizerSet
from cbs_jax.engine.sampling import Sampler
from cbs_jax.errors import InputError, blaming, check_choice, check_number, option
from cbs_jax.problem.model import Model, PyTree, main_term
from cbs_jax.problem.problem import Problem, model_of
from cbs_jax.problem.sources import batch_shapes

# A run counts a stream's examples in epochs of this length, since their number can overflow.
_STREAM_EPOCH = 2**31 - 1


def parameter_shapes(problem: Problem) -> tuple[PyTree, PyTree]:
    """The shapes of a problem's parameters and model state."""
    with blaming("init"):
        params, state = jax.eval_shape(lambda: model_of(problem).init(jax.random.key(0)))
    leaves = jax.tree.leaves(params)
    if not leaves or not all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves):
        raise InputError("init must return parameters that are all real floating-point arrays")
    return params, state


def make_task(
    problem: Problem,
    factories: Sequence[Callable[..., optax.GradientTransformation]],
    rule: StoppingRule,
    sampling: str,
    batch_size: int,
) -> Task:
    """The task of training `problem`. Its loss is tried, on shapes alone, at `batch_size`."""
    model = model_of(problem)
    model = model._replace(
        init=with_current_promotion(model.init),
        train=with_current_promotion(model.train),
        evaluate=with_current_promotion(functools.partial(_main_scores, model)),
        augment=model.augment and with_current_promotion(model.augment),
    )
    check_choice("stopping rule", rule.name, STOPPING_RULES)
    check_choice("metric", rule.metric, METRICS)
    check_choice("sampling", sampling, SAMPLINGS)
    if not (rule.only_at_end or isinstance(rule.target, jax.core.Tracer)):
        check_number(option("target"), rule.target)
    if rule.name == "validation" and problem.eval_data is None:
        raise InputError("the stopping rule 'validation' needs a problem with eval_data")
    if sampling == "epochs" and not model.paddable:
        raise InputError(f"{option('sampling')} 'epochs' ends on a short batch, so {NEEDS_PADDING}")

    params, state = parameter_shapes(problem)
    sampler = Sampler(problem.num_examples or _STREAM_EPOCH, sampling)
    specs = model.partitioning and model.partitioning.params
    task = Task(model, OptimizerSet(factories, params, specs), sampler, rule)
    if task.optimizer_set.has_eval_params and rule.name in ("epoch-mean", "both"):
        raise InputError(
            f"the stopping rule {rule.name!r} sees the loss at the training weights, but an "
            "optimizer here is to be evaluated at other weights; use the rule 'full' or "
            "'validation'"
        )
    batch = batch_shapes(problem.data, batch_size)
    key = jax.eval_shape(jax.random.key, 0)
    if model.augment:
        _check_augment(model.augment, key, batch)
    with blaming("the loss"):
        jax.eval_shape(functools.partial(loss_and_gradient, model), params, state, batch, key, None)
        _, accuracy = jax.eval_shape(model.evaluate, params, state, batch)
    if rule.name == "validation":
        with blaming("the loss on eval_data"):
            jax.eval_shape(
                model.evaluate, params, state, batch_shapes(problem.eval_data, batch_size)
            )
    if accuracy is not None and getattr(accuracy, "shape", None) not in ((), (batch_size,)):
        raise InputError("accuracy must return a mean, or one value an example")
    if rule.metric == "accuracy":
        if rule.name != "validation":
            raise InputError("the metric 'accuracy' needs the stopping rule 'validation'")
        if accuracy is None:
            raise InputError("the metric 'accuracy' needs a problem with accuracy=")
        if isinstance(rule.target, numbers.Real) and not 0 < float(rule.target) <= 1:
            raise InputError(f"an accuracy target is a share in (0, 1], not {rule.target}")
    return task


def _main_scores(model: Model, *arguments: PyTree) -> tuple[jax.Array, jax.Array | None]:
    """An evaluation leaves out any auxiliary term."""
    loss, accuracy = model.evaluate(*arguments)
    return main_term(loss), accuracy


def _check_augment(augment: Callable[..., PyTree], key: jax.Array, batch: PyTree) -> None:
    with blaming("augment"):
        changed = jax.eval_shape(jax.vmap(augment, (None, 0)), key, batch)
    before, after = (
        jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", tree) for tree in (batch, changed)
    )
    if before != after:
        raise InputError(
            f"augment must keep an example's form, since evaluations go without it, but it turns "
            f"{before} into {after}"
        )


def data_of(problem: Problem, rule: StoppingRule) -> Data:
    """The data that `rule` needs."""
    return Data(problem.data, problem.eval_data if rule.name == "validation" else None)


NEEDS_PADDING = (
    "it needs a loss that can be padded: a built-in model, or a Problem with example_loss="
)
