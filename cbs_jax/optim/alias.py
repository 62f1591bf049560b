"""The paper's optimizers as optax transformations."""

import math
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from cbs_jax.errors import InputError
from cbs_jax.optim.rules import Moments, PyTree, Rule


class RuleTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """A transformation that remembers its rule and rate, which the theorem needs."""

    rule: Rule
    learning_rate: optax.ScalarOrSchedule


def sgd(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """θ ← θ − α g."""
    return _transformation(Rule("sgd"), learning_rate)


def momentum(
    learning_rate: optax.ScalarOrSchedule, *, b1: ArrayLike = 0.9
) -> optax.GradientTransformationExtraArgs:
    """θ ← θ − α m, where m ← β1 m + (1−β1) g is an average of the gradients.

    This is `optax.sgd(α * (1 - b1), momentum=b1)`. PyTorch's heavy ball, `optax.sgd(α,
    momentum=b1)`, takes steps 1/(1−β1) times as long.
    """
    return _transformation(Rule("momentum", b1=b1), learning_rate)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    monotone: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam (Kingma and Ba 2015): θ ← θ − α m̂ / (√v̂ + eps).

    With `monotone`, v̂ is replaced by its largest value so far. That enforces the paper's condition
    (2), which Theorem 3.1 assumes, and gives what optax calls `amsgrad`.
    """
    name = "adam-monotone" if monotone else "adam"
    return _transformation(Rule(name, b1=b1, b2=b2, eps=eps), learning_rate)


def amsgrad(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """AMSGrad (Reddi et al. 2018): θ ← θ − α m / (√ṽ + eps), where ṽ is the largest v so far.

    Unlike `optax.amsgrad`, it has no bias correction.
    """
    return _transformation(Rule("amsgrad", b1=b1, b2=b2, eps=eps), learning_rate)


def parallel_sgd(
    learning_rate: optax.ScalarOrSchedule, *, axis_name: Hashable
) -> optax.GradientTransformationExtraArgs:
    """Parallelizing SGD (Appendix A.8): each member of an axis steps, and the results are averaged.

    Give it each member's own gradient, under `shard_map`, `pmap` or `vmap`.
    """
    average = optax.stateless(lambda updates, _: jax.lax.pmean(updates, axis_name))
    return optax.chain(sgd(learning_rate), average)


def as_transformation(optimizer: Any) -> Any:
    """`optax.MultiSteps` acts as a transformation without being one. Anything else is unchanged."""
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optimizer


def _transformation(rule: Rule, learning_rate: optax.ScalarOrSchedule) -> RuleTransformation:
    if not (
        callable(learning_rate)
        or isinstance(learning_rate, jax.Array)
        or (isinstance(learning_rate, numbers.Real) and 0 <= float(learning_rate) < math.inf)
    ):
        raise InputError(
            f"learning_rate must be a schedule or a finite number ≥ 0, not {learning_rate!r}"
        )
    scale = optax.scale_by_learning_rate(learning_rate)

    def init(params: PyTree) -> tuple[Moments, optax.OptState]:
        return rule.init(params), scale.init(params)

    def update(
        grads: PyTree, state: tuple[Moments, optax.OptState], params: PyTree = None, **_: object
    ) -> tuple[PyTree, tuple[Moments, optax.OptState]]:
        moments = rule.accumulate(grads, state[0])
        updates, scale_state = scale.update(rule.direction(grads, moments), state[1])
        # A float32 rate must not promote bfloat16 updates.
        return optax.tree.cast_like(updates, grads), (moments, scale_state)

    transformation = RuleTransformation(init, update)
    transformation.rule, transformation.learning_rate = rule, learning_rate
    return transformation
