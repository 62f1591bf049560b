"""The optimizers of the paper's Algorithm 1.

A `Rule` is an update rule as pure functions. `sgd`, `adam` and the others make optax
transformations of them.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from cbs_jax.errors import InputError, check_choice

PyTree = Any
RULES = ("sgd", "momentum", "adam", "adam-monotone", "amsgrad")
# The kind of any rule with a preconditioner of the user's.
OWN = "own"
_MONOTONE = ("adam-monotone", "amsgrad")


class Moments(NamedTuple):
    """What a rule remembers after `step` steps. Parts that it does not need are None."""

    step: jax.Array
    m: PyTree
    v: PyTree
    # The largest v̂ so far under condition (2); the largest v for AMSGrad; or an own rule's last v.
    v_max: PyTree


@dataclasses.dataclass(frozen=True)
class Rule:
    """One of the paper's rules, θ ← θ − α H⁻¹ m / c, without its learning rate α.

    With m ← β1 m + (1−β1) g and v ← β2 v + (1−β2) g², at step k = 1, 2, …::

        name            c          H
        sgd             1          1, and m = g
        momentum        1          1
        adam            1 − β1^k   √v̂ + eps, where v̂ = v / (1 − β2^k)
        adam-monotone   1 − β1^k   √(largest v̂ so far) + eps
        amsgrad         1          √(largest v so far) + eps

    With a `preconditioner`, c = 1 and H = √v + eps, where v starts at 0 and follows your function.
    Call a rule with a learning rate to get an optax transformation. So it is also a factory.

    With eps = 0, as in the paper, 0/0 counts as 0. Moments are kept in at least float32, because
    bfloat16 cannot resolve a decay of 0.999. For complex parameters, `g²` is `|g|²`.

    Args:
      name: One of those above, or with a `preconditioner` any other.
      b1: β1, the decay of the average gradient m.
      b2: β2, the decay of the average squared gradient v.
      eps: What is added to the root.
      preconditioner: `(v, g, m, k) -> v`, for one coordinate at step k. `m` already includes `g`.

    Examples:
      >>> adagrad = cbs.Rule("adagrad", preconditioner=lambda v, g, m, k: v + g**2)
      >>> optimizer = cbs.track_statistics(inner=adagrad(0.1))
      >>> rule, grads = cbs.Rule("adam"), jnp.array([3.0, -0.5])
      >>> print(rule.direction(grads, rule.accumulate(grads, rule.init(grads))).round(4))
      [ 1. -1.]
    """

    name: str
    _: dataclasses.KW_ONLY
    b1: ArrayLike = 0.9
    b2: ArrayLike = 0.999
    eps: ArrayLike = 1e-8
    preconditioner: Callable[..., jax.Array] | None = None

    def __post_init__(self) -> None:
        if self.preconditioner is None:
            check_choice("rule", self.name, RULES)
        elif self.name in RULES or not callable(self.preconditioner):
            raise InputError("a preconditioner is a function, and its rule needs a name of its own")
        for name, limit in ("b1", 1), ("b2", 1), ("eps", float("inf")):
            value = getattr(self, name)
            # Arrays may be tracers, as under `optax.inject_hyperparams`.
            if not isinstance(value, jax.Array) and not (
                isinstance(value, numbers.Real) and 0 <= float(value) < limit
            ):
                raise InputError(f"{name} must be a number in [0, {limit}), not {value!r}")

    def __call__(self, learning_rate: optax.ScalarOrSchedule) -> "RuleTransformation":
        """This rule at that rate, as an optax transformation."""
        return _transformation(self, learning_rate)

    @property
    def adaptive(self) -> bool:
        """Whether H depends on the gradients."""
        return self.name not in ("sgd", "momentum")

    def init(self, params: PyTree) -> Moments:
        """The moments before the first step."""

        def real_zeros(needed: bool) -> PyTree:
            return jax.tree.map(lambda x: _wide_zeros(x).real, params) if needed else None

        return Moments(
            step=jnp.zeros((), jnp.int32),
            m=None if self.name == "sgd" else jax.tree.map(_wide_zeros, params),
            v=real_zeros(self.adaptive),
            v_max=real_zeros(self.name in _MONOTONE or bool(self.preconditioner)),
        )

    def accumulate(self, grads: PyTree, moments: Moments) -> Moments:
        """The moments after one more gradient."""
        step = jnp.minimum(moments.step, 2**31 - 2) + 1
        m = v = v_max = None
        if self.name != "sgd":
            m = jax.tree.map(lambda m, g: _average(m, g.astype(m.dtype), self.b1), moments.m, grads)
        if self.preconditioner:
            return Moments(step, m, self._own_v(moments.v, grads, m, step), moments.v)
        if self.adaptive:
            v = jax.tree.map(
                lambda v, g: _average(v, squared_modulus(g, v.dtype), self.b2), moments.v, grads
            )
        if self.name in _MONOTONE:
            latest = v if self.name == "amsgrad" else debias(v, self.b2, step)
            v_max = jax.tree.map(jnp.maximum, moments.v_max, latest)
        return Moments(step, m, v, v_max)

    def h_squared(self, moments: Moments) -> PyTree:
        """(H − eps)² of an adaptive rule."""
        if self.preconditioner:
            return moments.v
        return moments.v_max if self.name in _MONOTONE else debias(moments.v, self.b2, moments.step)

    def direction(self, grads: PyTree, moments: Moments) -> PyTree:
        """H⁻¹ m / c in the dtypes of `grads`, which `moments` must already include."""
        direction = grads if self.name == "sgd" else moments.m
        if self.name in ("adam", "adam-monotone"):
            direction = debias(direction, self.b1, moments.step)
        if self.adaptive:
            squares = self.h_squared(moments)
            direction = jax.tree.map(lambda m, v: precondition(m, v, self.eps), direction, squares)
        return jax.tree.map(lambda d, g: d.astype(g.dtype), direction, grads)

    def _own_v(self, v: PyTree, grads: PyTree, m: PyTree, step: jax.Array) -> PyTree:
        assert self.preconditioner
        # It sees single numbers, since a scan may join a model's small arrays into one.
        each = jnp.vectorize(self.preconditioner)
        return jax.tree.map(
            lambda v, g, m: each(v, g.astype(m.dtype), m, step).astype(v.dtype), v, grads, m
        )


class RuleTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """A transformation that remembers its rule and rate, which the theorem needs."""

    rule: Rule
    learning_rate: optax.ScalarOrSchedule


def sgd(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Stochastic gradient descent.

    Each step moves the parameters θ against the gradient g::

        θ ← θ − α g

    Args:
      learning_rate: α, as a number or a schedule.

    Returns:
      An optax transformation.

    Examples:
      >>> optimizer, grads = cbs.sgd(0.5), jnp.array([2.0, -0.5])
      >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
      >>> print(updates.round(4))
      [-1.    0.25]

    References:
      Iiduka 2022, https://arxiv.org/abs/2208.09814, Algorithm 1.
    """
    return _transformation(Rule("sgd"), learning_rate)


def momentum(
    learning_rate: optax.ScalarOrSchedule, *, b1: ArrayLike = 0.9
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent on a moving average of the gradients.

    Each step is::

        m ← β1 m + (1 − β1) g
        θ ← θ − α m

    This is `optax.sgd(α * (1 - b1), momentum=b1)`. PyTorch's heavy ball, `optax.sgd(α,
    momentum=b1)`, takes steps 1/(1 − β1) times as long.

    Args:
      learning_rate: α, as a number or a schedule.
      b1: β1, the decay of the average gradient m.

    Returns:
      An optax transformation.

    Examples:
      >>> optimizer, grads = cbs.momentum(1.0, b1=0.5), jnp.array([2.0, -0.5])
      >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
      >>> print(updates.round(4))
      [-1.    0.25]

    References:
      Iiduka 2022, https://arxiv.org/abs/2208.09814, Algorithm 1.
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
    """Adam, which scales each coordinate's step by the size of its recent gradients.

    Step k = 1, 2, … is::

        m ← β1 m + (1 − β1) g        m̂ = m / (1 − β1^k)
        v ← β2 v + (1 − β2) |g|²     v̂ = v / (1 − β2^k)
        θ ← θ − α m̂ / (√v̂ + eps)

    Args:
      learning_rate: α, as a number or a schedule.
      b1: β1, the decay of the average gradient m.
      b2: β2, the decay of the average squared gradient v.
      eps: What is added to the root. With 0, as in the paper, 0/0 counts as 0.
      monotone: Replace v̂ by its largest value so far. That enforces the paper's condition (2),
        which Theorem 3.1 assumes, and gives what optax calls `amsgrad`.

    Returns:
      An optax transformation.

    Examples:
      >>> optimizer, grads = cbs.adam(0.5), jnp.array([2.0, -0.5])
      >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
      >>> print(updates.round(4))
      [-0.5  0.5]

    References:
      Kingma and Ba 2015, https://arxiv.org/abs/1412.6980

      Iiduka 2022, https://arxiv.org/abs/2208.09814, Algorithm 1.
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
    """AMSGrad, a form of Adam whose divisor never falls.

    Unlike `optax.amsgrad`, it has no bias correction. Each step is::

        m ← β1 m + (1 − β1) g
        v ← β2 v + (1 − β2) |g|²     ṽ ← max(ṽ, v)
        θ ← θ − α m / (√ṽ + eps)

    Args:
      learning_rate: α, as a number or a schedule.
      b1: β1, the decay of the average gradient m.
      b2: β2, the decay of the average squared gradient v.
      eps: What is added to the root. With 0, as in the paper, 0/0 counts as 0.

    Returns:
      An optax transformation.

    Examples:
      >>> optimizer, grads = cbs.amsgrad(1.0, b1=0.75, b2=0.75), jnp.array([2.0, -0.5])
      >>> updates, _ = optimizer.update(grads, optimizer.init(grads))
      >>> print(updates.round(4))
      [-0.5  0.5]

    References:
      Reddi, Kale and Kumar 2018, https://arxiv.org/abs/1904.09237
    """
    return _transformation(Rule("amsgrad", b1=b1, b2=b2, eps=eps), learning_rate)


def parallel_sgd(
    learning_rate: optax.ScalarOrSchedule, *, axis_name: Hashable
) -> optax.GradientTransformationExtraArgs:
    """Parallelizing SGD: each member of an axis takes a step, and the results are averaged.

    Give it each member's own gradient g_p, under `shard_map`, `pmap` or `vmap`. With P members::

        θ ← θ − α (g_1 + … + g_P) / P

    Args:
      learning_rate: α, as a number or a schedule.
      axis_name: The axis to average over.

    Returns:
      An optax transformation.

    Examples:
      >>> optimizer = cbs.parallel_sgd(0.5, axis_name="machines")
      >>> step = lambda grads: optimizer.update(grads, optimizer.init(grads))[0]
      >>> print(jax.vmap(step, axis_name="machines")(jnp.array([1.0, 3.0])))
      [-1. -1.]

    References:
      Iiduka 2022, https://arxiv.org/abs/2208.09814, Appendix A.8.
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
    transformation.rule = rule
    transformation.learning_rate = learning_rate
    return transformation


def debias(average: PyTree, decay: ArrayLike, step: jax.Array) -> PyTree:
    """`average` / (1 − decay^step), without the cancellation that a decay near 1 brings."""

    def divide(x: jax.Array) -> jax.Array:
        return x * (-1 / jnp.expm1(step.astype(x.dtype) * jnp.log1p(-_weight(decay, x))))

    return jax.tree.map(divide, average)


def precondition(x: jax.Array, v: jax.Array, eps: ArrayLike) -> jax.Array:
    """x / (√v + eps), or 0 where that divisor is 0."""
    divisor = jnp.sqrt(v) + jnp.asarray(eps, v.dtype)
    return x / jnp.where(divisor == 0, jnp.inf, divisor)


def squared_modulus(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """|x|², computed in the real `dtype`."""
    square = jnp.square(x.real.astype(dtype))
    return square + jnp.square(x.imag.astype(dtype)) if jnp.iscomplexobj(x) else square


def _average(old: jax.Array, new: jax.Array, decay: ArrayLike) -> jax.Array:
    weight = _weight(decay, old)
    return (1 - weight) * old + weight * new


def _weight(decay: ArrayLike, like: jax.Array) -> jax.Array:
    """1 − decay. `inject_hyperparams` rounds 0.999 to 1 under bfloat16, and 2⁻¹⁰ undoes that."""
    if isinstance(decay, jax.Array) and decay.dtype == jnp.bfloat16:
        return jnp.maximum(1 - decay.astype(like.dtype), 2**-10)
    return jnp.asarray(1 - decay, like.dtype)


def _wide_zeros(x: jax.Array) -> jax.Array:
    return jnp.zeros_like(x, jnp.promote_types(jnp.result_type(x), jnp.float32))
