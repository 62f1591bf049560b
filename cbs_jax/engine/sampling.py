"""Which examples a step trains on. They are computed from a cursor, with nothing stored."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cbs_jax.engine.control import on_gpu

Array = TypeVar("Array", jax.Array, np.ndarray)
_ROUNDS = 6
# A GPU takes this many turns of the cycle walk without testing whether it is done. Each turn brings
# over half of the indices into range, so more are seldom needed.
_BLIND_TURNS = 32


class Cursor(NamedTuple):
    """A place in the stream of examples. Their total count could overflow an int32."""

    epoch: jax.Array
    offset: jax.Array


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Batches from `n` examples.

    `shuffle` goes through a new permutation each epoch, and a batch may straddle two. `epochs`
    ends each epoch with a short batch instead. `independent` draws with replacement.
    """

    n: int
    mode: str

    def count(self, cursor: Cursor, batch_size: jax.Array) -> jax.Array:
        """The number of examples in the batch at `cursor`."""
        return (
            jnp.minimum(batch_size, self.n - cursor.offset) if self.mode == "epochs" else batch_size
        )

    def move(self, cursor: Cursor, count: jax.Array) -> Cursor:
        """The cursor `count` ≤ n examples on."""
        wraps = count >= self.n - cursor.offset
        return Cursor(cursor.epoch + wraps, cursor.offset + jnp.where(wraps, count - self.n, count))

    def skip(self, cursor: Cursor, batch_size: jax.Array, batches: jax.Array) -> Cursor:
        """The cursor so many `batches` on, which must hold fewer than 2³¹ examples."""
        offset, size, n = (jnp.asarray(x, jnp.uint32) for x in (cursor.offset, batch_size, self.n))
        batches = batches.astype(jnp.uint32)
        epochs, place = jnp.divmod(offset + batches * size, n)
        if self.mode == "epochs":
            in_this = (n - offset + size - 1) // size
            whole, more = jnp.divmod(batches - in_this, (n + size - 1) // size)
            epochs = jnp.where(batches < in_this, 0, whole + 1)
            place = jnp.where(batches < in_this, place, more * size)
        return Cursor(cursor.epoch + epochs.astype(jnp.int32), place.astype(jnp.int32))

    def indices(
        self,
        salt: jax.Array,
        cursor: Cursor,
        count: jax.Array,
        width: int,
        independent: jax.Array | None = None,
        first: jax.Array | int = 0,
    ) -> jax.Array:
        """`width` indices, from the place `first` in the batch of `count` examples at `cursor`.

        Any beyond its end repeat its last example, so padding brings in no value that it lacks.
        Where `independent` is true, the draw is with replacement whatever the mode.
        """
        places = jnp.minimum(first + jnp.arange(width, dtype=jnp.int32), count - 1)
        epoch, offset = (x.astype(jnp.uint32) for x in self.move(cursor, places))
        salt = _mix(salt + _mix(epoch))
        drawn = _draw(offset, self.n, salt)
        if self.mode == "independent":
            return drawn
        shuffled = permute(offset, self.n, salt)
        return shuffled if independent is None else jnp.where(independent, drawn, shuffled)

    def indices_on_host(
        self, salt: int, first: int, count: int, independent: bool = False
    ) -> np.ndarray:
        """What `indices` gives for the `count` examples that follow the `first` so many."""
        epoch, offset = (x.astype(np.uint32) for x in np.divmod(first + np.arange(count), self.n))
        salts = _mix(np.uint32(salt) + _mix(epoch))
        if independent or self.mode == "independent":
            return _draw(offset, self.n, salts)
        return permute_on_host(offset, self.n, salts)


def permute(index: jax.Array, n: int, salt: jax.Array) -> jax.Array:
    """A bijection of range(n), chosen by `salt`.

    A Feistel network permutes the next power of two, and is applied again to whatever lands outside
    the range (Black and Rogaway 2002, "cycle walking").
    """

    def walk(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x = jnp.where(carry[1], _network(carry[0], n, salt), carry[0])
        return x, x >= n

    start = index.astype(jnp.uint32), jnp.ones(index.shape, bool)
    if on_gpu():
        start = lax.fori_loop(0, _BLIND_TURNS, lambda _, carry: walk(carry), start, unroll=8)
    inside, _ = lax.while_loop(lambda carry: carry[1].any(), walk, start)
    return jnp.asarray(inside, jnp.int32)


def permute_on_host(index: np.ndarray, n: int, salt: Any) -> np.ndarray:
    """`permute` in NumPy, which does not wait for a device that is training."""
    x = _network(index.astype(np.uint32), n, salt)
    salts = np.broadcast_to(salt, index.shape)
    outside = np.flatnonzero(x >= n)
    while outside.size:
        x[outside] = _network(x[outside], n, salts[outside])
        outside = np.flatnonzero(x >= n)
    return np.asarray(x, np.int32)


def _network(x: Any, n: int, salt: Any) -> Any:
    bits = max((n - 1).bit_length(), 6)
    low_bits = bits // 2
    high = x >> low_bits
    low = x & (2**low_bits - 1)
    for turn in range(0, _ROUNDS, 2):
        high = (high + _mix(salt ^ (low * _ROUNDS + turn))) & (2 ** (bits - low_bits) - 1)
        low = (low + _mix(salt ^ (high * _ROUNDS + turn + 1))) & (2**low_bits - 1)
    return high << low_bits | low


def _draw(index: Array, n: int, salt: Array) -> Array:
    """Uniform on range(n), to within n/2³²."""
    return (_mix(_mix(index) ^ salt) % n).astype(np.int32)  # type: ignore[no-any-return]


def _mix(x: Any) -> Any:
    """MurmurHash3's finaliser: each input bit flips each output bit half of the time."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
