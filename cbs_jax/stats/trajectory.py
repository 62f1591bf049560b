"""What is known at every step: the gradient, the moments, the update and the position."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cbs_jax.optim.trees import select
from cbs_jax.stats.history import History
from cbs_jax.stats.view import Leaves, View, widen

# Sums over coordinates, where u = θ_{k+1} − θ_k and x = θ_{k+1} − θ_1.
SUMS = ("g·g", "m·m", "u·u", "x·x", "m·x", "m·u", "breaches")
LARGEST = ("max |g|", "max v")
LEAST = ("min v", "min positive v")
COLUMNS = (*SUMS, *LARGEST, *LEAST, "|u|", "rate")
_IS_LEAST = np.isin(COLUMNS, LEAST)
# An infimum of nothing.
UNSEEN = np.finfo(np.float32).max
_ABSENT = _IS_LEAST * UNSEEN
# No running sum is longer than this, which keeps float32 accurate.
_STRETCH = 2**16
# On a CPU, XLA vectorises a float sum only if it is short and runs across rows.
_ROWS = 8
_ROW = 16


class Trajectory(NamedTuple):
    steps: jax.Array
    skipped: jax.Array
    # One entry for each of `COLUMNS`.
    known: jax.Array
    latest: jax.Array
    extremes: jax.Array  # Infima for `LEAST`; suprema for the rest.
    history: History
    # Like the parameters. With these, any θ can be chosen once the run is over.
    start: Leaves
    low: Leaves
    high: Leaves
    m_sum: Leaves


def start_trajectory(params: Leaves, *, with_m: bool) -> Trajectory:
    def copies() -> Leaves:
        return [jnp.array(x, jnp.result_type(x), copy=True) for x in params]

    return Trajectory(
        steps=jnp.zeros((), jnp.int32),
        skipped=jnp.zeros((), jnp.int32),
        known=jnp.zeros(len(COLUMNS), bool),
        latest=jnp.zeros(len(COLUMNS), float),
        extremes=jnp.asarray(_ABSENT, float),
        history=History.empty(len(COLUMNS)),
        start=copies(),
        low=copies(),
        high=copies(),
        m_sum=[jnp.zeros_like(widen(x)) for x in params] if with_m else [],
    )


def observe_step(
    old: Trajectory,
    grads: Leaves,
    params: Leaves | None,
    updates: Leaves | None,
    view: View,
    counts: jax.Array | bool = True,
) -> tuple[Trajectory, jax.Array]:
    """Adds one step if `counts`, unless it holds a NaN or an infinity. `params` are after it.

    Also returns a row for each array, with its values of `SUMS`, `LARGEST` and `LEAST`.
    """
    if not grads:
        return old, jnp.zeros((0, len(COLUMNS) - 2), float)
    values, layers = _measure(old, grads, params, updates, view)
    known = _known(old, params, updates, view)
    return _add(old, values, jnp.asarray(known), params, view.m, counts), layers


def observe_chosen_step(
    old: Trajectory,
    grads: Leaves,
    params: Leaves,
    views: Sequence[View],
    chosen: Sequence[jax.Array],
    counts: jax.Array,
) -> Trajectory:
    """`observe_step` for the one of `views` whose flag is set, without a branch."""

    def pick(options: Sequence[Leaves | None]) -> Leaves | None:
        if not any(options):
            return None
        filled = (x or list(map(jnp.zeros_like, grads)) for x in options)
        return [select(chosen, arrays) for arrays in zip(*filled, strict=True)]

    view = View(
        m=pick([x.m for x in views]),
        v=pick([x.v for x in views]),
        falls_below=pick([x.falls_below for x in views]),
        rate=select(chosen, [0.0 if x.rate is None else x.rate for x in views]),
    )
    values, _ = _measure(old, grads, params, pick([x.updates for x in views]), view)
    known = select(chosen, [_known(old, params, x.updates, x) for x in views])
    return _add(old, jnp.where(known, values, _ABSENT), known, params, view.m, counts)


def _known(
    old: Trajectory, params: Leaves | None, updates: Leaves | None, view: View
) -> np.ndarray:
    """Which of `COLUMNS` a step with these parts can tell."""
    parts = {"m": view.m, "u": updates, "x": params and old.start, "v": view.v}
    has = {name: any(x is not None for x in arrays or ()) for name, arrays in parts.items()}
    has["g"] = True
    breaches = view.monotone or bool(view.falls_below)
    others = [breaches, True, has["v"], has["v"], has["v"], has["u"], view.rate is not None]
    return np.array([all(has[x] for x in name.split("·")) for name in SUMS[:-1]] + others, bool)


def _measure(
    old: Trajectory, grads: Leaves, params: Leaves | None, updates: Leaves | None, view: View
) -> tuple[jax.Array, jax.Array]:
    """A step's values of `COLUMNS`, and each array's part in them."""
    arrays = [view.m, updates, params, old.start, view.v, view.falls_below]
    reduced = [_reduce(g, *(x[i] if x else None for x in arrays)) for i, g in enumerate(grads)]
    absent = dict(zip(COLUMNS[:-2], _ABSENT.tolist(), strict=False))
    layers = jnp.array([list((absent | row).values()) for row in reduced], float)
    sums, largest, least = jnp.split(layers, np.cumsum([len(SUMS), len(LARGEST)]), axis=1)
    sums = sums.sum(0)
    # v̂_1 is g², so rounding alone would decide the first step.
    share = (old.steps > 0) / sum(g.size for g in grads)
    extra = [
        sums[-1] * share,
        jnp.sqrt(sums[SUMS.index("u·u")]),
        0 if view.rate is None else view.rate,
    ]
    breaches, length, rate = jnp.array(extra, float)[:, None]
    return jnp.concatenate(
        [sums[:-1], breaches, largest.max(0), least.min(0), length, rate]
    ), layers


def _add(
    old: Trajectory,
    values: jax.Array,
    known: jax.Array,
    params: Leaves | None,
    m: Leaves | None,
    counts: jax.Array | bool,
) -> Trajectory:
    finite = jnp.isfinite(values).all()
    kept = finite & counts
    steps = old.steps + kept
    further = jnp.where(_IS_LEAST, values < old.extremes, values > old.extremes)
    new = old._replace(
        steps=steps,
        skipped=old.skipped + (~finite & counts),
        known=known,
        latest=jnp.where(kept, values, old.latest),
        extremes=jnp.where(kept & further, values, old.extremes),
        history=old.history.add(steps, values, kept),
    )
    if params is not None:
        # A NaN fails both comparisons.
        new = new._replace(
            low=[jnp.where(x < low, x, low) for x, low in zip(params, old.low, strict=True)],
            high=[jnp.where(x > high, x, high) for x, high in zip(params, old.high, strict=True)],
        )
    if m and old.m_sum:
        totals = zip(old.m_sum, m, strict=True)
        sums = [s if x is None else s + jnp.where(kept, x, 0).astype(s.dtype) for s, x in totals]
        new = new._replace(m_sum=sums)
    return new


def _reduce(g: jax.Array, *others: jax.Array | None) -> dict[str, jax.Array]:
    """Every reduction of one array, in two passes: memory traffic is what statistics cost."""
    g = widen(g)
    m, u, params, start, v, falls_below = (x if x is None else x.astype(g.dtype) for x in others)
    x = None if params is None or start is None else params - start
    factors = {"g": g, "m": m, "u": u, "x": x}
    pairs = {name: [factors[part] for part in name.split("·")] for name in SUMS[:-1]}
    products = {name: a * b for name, (a, b) in pairs.items() if a is not None and b is not None}

    terms = {"max |g|": jnp.abs(g)}
    if v is not None:
        terms |= {"max v": v, "min v": v, "min positive v": jnp.where(v > 0, v, UNSEEN)}
    breaches = {} if falls_below is None else {"breaches": g * g < falls_below}
    if jax.default_backend() == "gpu":
        # A GPU's sums are trees, so one pass is accurate, and takes the fewest kernels.
        counted = {name: x.astype(g.dtype) for name, x in breaches.items()}
        return _together(products | terms | counted, np.array(UNSEEN, g.dtype))

    # Floats ≥ 0 sort as their bits do, and on a CPU XLA vectorises integer reductions best.
    integer = jnp.dtype(f"int{8 * g.dtype.itemsize}")
    bits = {name: x.view(integer) for name, x in terms.items()}
    bits |= {name: x.astype(integer) for name, x in breaches.items()}
    found = dict(zip(products, _sums(tuple(products.values())), strict=True))
    for name, x in _together(bits, np.array(UNSEEN, g.dtype).view(integer)).items():
        found[name] = x.astype(g.dtype) if name in SUMS else x.view(g.dtype)
    return found


def _together(terms: dict[str, jax.Array], unseen: np.ndarray) -> dict[str, jax.Array]:
    """The sum, the least or the largest of each term, as its name says, in one pass."""
    ways = [lax.add if name in SUMS else lax.min if name in LEAST else lax.max for name in terms]
    results = lax.reduce(
        tuple(terms.values()),
        tuple(unseen if name in LEAST else np.zeros_like(unseen) for name in terms),
        lambda a, b: tuple(way(x, y) for way, x, y in zip(ways, a, b, strict=True)),
        range(terms["max |g|"].ndim),
    )
    return dict(zip(terms, results, strict=True))


def _sums(terms: tuple[jax.Array, ...]) -> list[jax.Array]:
    def add(terms: tuple[jax.Array, ...], axes: Sequence[int]) -> tuple[jax.Array, ...]:
        zeros = (np.zeros((), terms[0].dtype),) * len(terms)
        return tuple(lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), axes))

    first = terms[0]
    whole = jax.default_backend() == "cpu" and not any(jax.typeof(first).sharding.spec)
    if whole and first.size and first.size % (_ROWS * _ROW) == 0:
        terms = add(tuple(x.reshape(-1, _ROWS, _ROW) for x in terms), [1])
    shape = terms[0].shape
    axes = [i for i in range(len(shape)) if i == len(shape) - 1 or math.prod(shape[i:]) <= _STRETCH]
    return [part.sum() for part in add(terms, axes)]
