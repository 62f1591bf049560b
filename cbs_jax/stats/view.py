"""Finds m, v and the preconditioner H inside an optimizer's state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbs_jax.optim.rules import OWN, RULES, Moments, PyTree, RuleTransformation, precondition
from cbs_jax.optim.trees import positions_in

Leaves = list[jax.Array]
KINDS = (*RULES, OWN)
_OPTAX_EPS = 1e-8


def widen(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))


class View(NamedTuple):
    """An optimizer after a step. Each list has one array for each array of the parameters.

    None stands for what the optimizer lacks, or hides. Under a mask, it can stand for one array.
    """

    m: Leaves | None = None
    v: Leaves | None = None
    # H = √h_squared + eps.
    h_squared: Leaves | None = None
    eps: Any = _OPTAX_EPS
    # Whether condition (2) holds by construction. If not, it fails where g² is under `falls_below`.
    monotone: bool = False
    falls_below: Leaves | None = None
    rate: Any = None
    # Where the state implies them. Computing them again is cheaper than storing them.
    updates: Leaves | None = None

    def weigh(self, squares: Leaves) -> Leaves:
        """H⁻¹ times `squares`, where an optimizer with no v counts as H = 1."""
        if self.h_squared is None:
            return squares
        pairs = zip(squares, self.h_squared, strict=True)
        return [x if h is None else precondition(x, h, self.eps) for x, h in pairs]


def view_of(
    optimizer: optax.GradientTransformation | None,
    state: optax.OptState,
    grads: PyTree,
    pack: Callable[[PyTree], Leaves] | None = None,
) -> View:
    """The view of `optimizer`, whose `state` already includes `grads`."""
    leaves = pack or jax.tree.leaves
    if not isinstance(optimizer, RuleTransformation):
        m, v = (find_moment(state, grads, names) for names in (("m", "mu", "trace"), ("v", "nu")))
        if pack:
            m, v = (pack(x) if x and all(y is not None for y in x) else None for x in (m, v))
        return View(m, v, h_squared=v)

    rule = optimizer.rule
    moments = state[0]
    rate = optimizer.learning_rate
    rate = rate(moments.step - 1) if callable(rate) else rate
    view = View(
        updates=[-rate * widen(d) for d in leaves(rule.direction(grads, moments))],
        m=leaves(grads if rule.name == "sgd" else moments.m),
        rate=rate,
    )
    if not rule.adaptive:
        return view
    squares = leaves(rule.h_squared(moments))
    v = leaves(moments.v_max if rule.name == "amsgrad" else moments.v)
    view = view._replace(v=v, h_squared=squares, eps=rule.eps)
    if rule.preconditioner:
        pairs = zip(v, leaves(moments.v_max), strict=True)
        return view._replace(falls_below=[jnp.where(now < last, jnp.inf, 0) for now, last in pairs])
    # Adam's v̂ is a weighted mean of its last value and g², so it has fallen iff it is above g².
    return (
        view._replace(falls_below=squares) if rule.name == "adam" else view._replace(monotone=True)
    )


def find_moment(state: optax.OptState, like: PyTree, names: tuple[str, ...]) -> list[Any] | None:
    """For each leaf of `like`, its array in the one field of `state` that has one of `names`.

    Under masks several fields each cover some leaves, and a leaf that none covers gets None.
    """
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(like)]

    def fields(node: Any) -> list[PyTree]:
        own = isinstance(node, Moments) or type(node).__module__.startswith("optax")
        return [
            getattr(node, name) for name in names if own and name in getattr(node, "_fields", ())
        ]

    found: dict[int, jax.Array] = {}
    for node in jax.tree.leaves(state, is_leaf=lambda node: bool(fields(node))):
        for tree in fields(node):
            try:
                positions = positions_in(like, tree)
                arrays = jax.tree.leaves(tree)
            except ValueError:  # It is not a part of `like`.
                continue
            if [shapes[i] for i in positions] == list(map(jnp.shape, arrays)):
                if found.keys() & positions:
                    return None
                found |= dict(zip(positions, arrays, strict=True))
    return [found.get(i) for i in range(len(shapes))] if found else None


def rule_numbers(optimizer: optax.GradientTransformation | None) -> list[Any]:
    """(1 + index in `KINDS`, 1−β1, 1−β2, eps), or zeros. The complements survive float32."""
    if not isinstance(optimizer, RuleTransformation):
        return [0, 0, 0, 0]
    rule = optimizer.rule
    kind = OWN if rule.preconditioner else rule.name
    return [1 + KINDS.index(kind), 1 - rule.b1, 1 - rule.b2, rule.eps]
