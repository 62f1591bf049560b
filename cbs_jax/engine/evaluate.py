"""The loss over a whole data set, given up early once it is clearly above a threshold."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import stdtrit

from cbs_jax.engine.control import when
from cbs_jax.engine.sampling import permute, permute_on_host
from cbs_jax.problem.feed import count_examples, take
from cbs_jax.problem.model import PyTree

CHUNK = 128
# The one-sided level at which a partial pass is declared above the threshold.
FALSE_ALARM = 1e-3
_T_QUANTILES = stdtrit(np.arange(1, 129), 1 - FALSE_ALARM).astype(np.float32)
# Data may be sorted, so chunks come from a permutation. It is the same for every run.
_ORDER = np.uint32(0x9E3779B9)

Score = Callable[[PyTree], tuple[jax.Array, jax.Array | None]]


class Measurement(NamedTuple):
    """Means over the examples seen; NaN where unknown. `error` is that of the watched one."""

    loss: jax.Array
    accuracy: jax.Array
    error: jax.Array
    passed: jax.Array
    examples: jax.Array


class _Sums(NamedTuple):
    examples: jax.Array
    loss: jax.Array
    accuracy: jax.Array
    values: jax.Array  # How many values of the watched quantity came: one an example or a chunk.
    squares: jax.Array  # Their summed squared deviations from their mean.


def chunk_size(examples: int, asked: int | None) -> int:
    """By default a divisor near `CHUNK`, since a remainder is one more shape to compile."""
    if asked:
        return min(asked, examples)
    divisors = [size for size in range(CHUNK // 2, 2 * CHUNK) if examples % size == 0]
    return min(divisors, key=lambda size: abs(size - CHUNK), default=min(CHUNK, examples))


def measured_indices(examples: int, n: int) -> np.ndarray:
    """The indices of the `examples` that `measure` scores among `n`.

    They are in such an order that measuring those examples alone gives the same chunks.
    """
    places, indices = np.arange(examples), np.empty(examples, np.int32)
    indices[permute_on_host(places, examples, _ORDER)] = permute_on_host(places, n, _ORDER)
    return indices


def measured_examples(data: PyTree, examples: int) -> PyTree:
    """All the `examples` of `data` that `measure` scores."""
    return take(data, permute(jnp.arange(examples), count_examples(data), jnp.asarray(_ORDER)))


def measure(
    score: Score,
    data: PyTree,
    *,
    examples: int,
    target: jax.Array | float,
    by_accuracy: bool,
    turn: jax.Array | int,
    complete: jax.Array | bool,
    chunk: int | None = None,
    at_once: int = 1,
    wanted: jax.Array | bool = True,
) -> Measurement:
    """Scores `examples` fixed examples of `data`, chunk by chunk.

    Unless `complete`, it stops once a t-test puts the mean on the wrong side of `target`. Only a
    complete pass can pass. Each `turn` starts at another chunk, so that one unlucky chunk does not
    mislead every check. Scoring several chunks `at_once` gives the same result in fewer turns of
    the loop: those after the deciding one are dropped.
    """
    n, size = count_examples(data), chunk_size(examples, chunk)
    # A remainder joins the last chunk, since BatchNorm means little on a handful of examples.
    chunks = examples // size - bool(examples % size)
    sign = -1 if by_accuracy else 1

    def watched(sums: _Sums) -> jax.Array:
        return sums.accuracy if by_accuracy else sums.loss

    def mean(sums: _Sums) -> jax.Array:
        return watched(sums) / jnp.maximum(sums.examples, 1)

    def summed(first: jax.Array | int, count: int) -> _Sums:
        indices = permute(first + jnp.arange(count), n, jnp.asarray(_ORDER))
        loss, accuracy = (
            jnp.asarray(jnp.nan if x is None else x, float) for x in score(take(data, indices))
        )
        values = accuracy if by_accuracy else loss
        loss, accuracy = (x.sum() * (count / x.size) for x in (loss, accuracy))
        squares = values.var() * values.size
        return _Sums(jnp.int32(count), loss, accuracy, jnp.int32(values.size), squares)

    def join(a: _Sums, b: _Sums) -> _Sums:
        # Chan, Golub and LeVeque's update, which does not cancel as raw squares would.
        between = (mean(b) - mean(a)) ** 2 * (a.values / (a.values + b.values)) * b.values
        both = _Sums(*map(jnp.add, a, b))
        return both._replace(squares=both.squares + between)

    def error(sums: _Sums) -> jax.Array:
        unseen = (examples - sums.examples) / examples
        spread = jnp.sqrt(sums.squares / (sums.values - 1) / sums.values * unseen)
        return jnp.where(unseen == 0, 0, spread)

    def undecided(sums: _Sums) -> jax.Array:
        quantile = jnp.asarray(_T_QUANTILES)[jnp.clip(sums.values - 2, 0, len(_T_QUANTILES) - 1)]
        excess = sign * (watched(sums) / sums.examples - target)
        return wanted & (complete | (sums.values < 2) | (excess <= quantile * error(sums)))

    def goes_on(sums: _Sums) -> jax.Array:
        return (sums.examples < chunks * size) & undecided(sums)

    def add_chunks(sums: _Sums) -> _Sums:
        def later(ahead: jax.Array | int) -> _Sums:
            return summed((turn * 7919 + sums.examples // size + ahead) % chunks * size, size)

        if min(at_once, chunks) == 1:
            return join(sums, later(0))
        parts = jax.vmap(later)(jnp.arange(min(at_once, chunks), dtype=jnp.int32))
        totals = join(sums, lax.associative_scan(join, parts))
        last = jnp.argmin(goes_on(totals).at[-1].set(False))
        return _Sums(*(x[last] for x in totals))

    none, zero = jnp.zeros((), jnp.int32), jnp.zeros((), float)
    sums = _Sums(none, zero, zero, none, zero)
    if chunks:
        sums = lax.while_loop(goes_on, add_chunks, sums)
    if rest := examples - chunks * size:
        sums = when(undecided(sums), lambda s: join(s, summed(chunks * size, rest)), sums)
    # Totals, not means: 950 of 1000 must pass a target of 0.95 whatever division rounds to.
    passed = (sums.examples == examples) & (sign * watched(sums) <= sign * target * examples)
    loss, accuracy = sums.loss / sums.examples, sums.accuracy / sums.examples
    return Measurement(loss, accuracy, error(sums), passed, sums.examples)
