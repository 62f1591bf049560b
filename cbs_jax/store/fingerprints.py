"""Short fingerprints of data, code and sharded arrays, by which a folder recognises its own."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from cbs_jax.core.run import digest
from cbs_jax.problem.model import PyTree
from cbs_jax.stats.jaxprs import jaxpr_text

# A larger array is recognised by evenly spaced rows, since reading it could take minutes.
HASHED_BYTES = 2**32
_BLOCK_BYTES = 2**24


def data_digest(data: PyTree) -> str:
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(data):
        if jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.atleast_1d(leaf)
        dtype = jnp.result_type(leaf)
        hashed.update(f"{array.shape} {dtype}".encode())
        rows = array[:: array.nbytes // HASHED_BYTES + 1]
        for block in np.array_split(rows, rows.nbytes // _BLOCK_BYTES + 1):
            hashed.update(np.ascontiguousarray(block, dtype).tobytes())
    return hashed.hexdigest()[:16]


def code_digest(fun: Callable[..., Any], *shapes: Any) -> str:
    """Of the computation that `fun` traces to, with the arrays that it closes over."""
    return trace_digest(jax.make_jaxpr(fun)(*shapes))


def trace_digest(traced: Any) -> str:
    return digest([jaxpr_text(traced), data_digest(list(_constants(traced)))])


def _constants(node: Any) -> Iterator[Any]:
    if isinstance(node, tuple):
        for item in node:
            yield from _constants(item)
    elif isinstance(node, core.ClosedJaxpr | core.Jaxpr):
        yield from getattr(node, "consts", ())
        for eqn in node.eqns:
            yield from (x.val for x in eqn.invars if isinstance(x, core.Literal) and np.ndim(x.val))
            yield from _constants(tuple(eqn.params.values()))


@jax.jit
def sum_of_words(array: jax.Array) -> jax.Array:
    """The sum, modulo 2³², of each word times an odd number that depends on its place."""
    array = array.astype(np.uint8) if array.dtype == bool else array
    words = jax.lax.bitcast_convert_type(array, f"uint{min(8 * array.dtype.itemsize, 32)}")
    place = jnp.zeros((), np.uint32)
    for axis, size in enumerate(words.shape):
        place = place * np.uint32(size) + jax.lax.broadcasted_iota(np.uint32, words.shape, axis)
    return jnp.sum(words.astype(np.uint32) * (2 * place + 1), dtype=np.uint32)
