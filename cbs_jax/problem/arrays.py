"""Turns a user's examples into arrays that JAX can hold, or says what is wrong with them.

`as_arrays` takes data that is given whole, and `Fields` examples that are read as they are needed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.errors import InputError, SourceError
from cbs_jax.problem.model import PyTree

# Names an example, by its row among some that were read together.
Where = Callable[[int], str]


def as_arrays(data: PyTree, name: str) -> PyTree:
    """`data` as a tree of arrays of equal length. `name` is what errors call it."""
    data = jax.tree.map(
        lambda x: x if isinstance(x, jax.Array | np.ndarray) else np.asarray(x),
        data,
        is_leaf=_is_list_of_numbers,
    )
    leaves = {
        name + jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(data)
    }
    for path, leaf in leaves.items():
        if leaf.ndim == 0 or not _holds_numbers(leaf):
            raise InputError(f"{path} must be an array of numbers with the examples along axis 0")
        narrow = jnp.result_type(leaf)
        if not _fits(leaf, narrow):
            raise InputError(f"{path} does not fit in {narrow}; rescale it, or set jax_enable_x64")
    lengths = {len(leaf) for leaf in leaves.values()}
    if len(lengths) > 1:
        found = ", ".join(f"{path} has {len(leaf)}" for path, leaf in leaves.items())
        raise InputError(f"arrays of unequal length ({found}); give each one row an example")
    if not any(lengths):
        raise InputError(f"{name} holds no examples")
    return data


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and np.isscalar(jax.tree.leaves(node[0])[0])


def _holds_numbers(array: Any) -> bool:
    return bool(array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number))


def _fits(array: Any, dtype: Any) -> bool:
    """Without x64, JAX narrows 64-bit integers, and wraps those that are too large in silence."""
    if np.dtype(dtype).kind not in "iu" or dtype == array.dtype or not array.size:
        return True
    return bool(np.iinfo(dtype).min <= array.min() and array.max() <= np.iinfo(dtype).max)


class Fields:
    """The structure, shapes and dtypes of a source's first example, which all others must have.

    A field of text is left out, since JAX cannot hold it.
    """

    def __init__(self, name: str, first: PyTree, *, is_chunk: bool) -> None:
        """With `is_chunk`, `first` and all that follow have an axis of examples."""
        root = _plain(first)
        self._structure: Any
        found, self._structure = jax.tree.flatten_with_path(
            root, lambda x: isinstance(x, list) and (x is not root or _is_list_of_numbers(x))
        )
        self._name = name
        self._is_chunk = is_chunk
        # By the place of each field that is kept: its name, and one example's shape and dtype.
        self._kept: dict[int, tuple[str, tuple[int, ...], np.dtype[Any]]] = {}
        for place, (path, leaf) in enumerate(found):
            field = name + jax.tree_util.keystr(path)
            array = _copy(leaf, field)
            if array.size and isinstance(array.flat[0], str | bytes):
                continue
            if not _holds_numbers(array):
                raise SourceError(f"{field} must be numbers, not a {type(leaf).__name__}")
            if is_chunk and not array.ndim:
                raise SourceError(
                    f"{field} is a single number, but a stream gives chunks, with the examples "
                    "along axis 0 of each array; batch it"
                )
            self._kept[place] = field, array.shape[is_chunk:], np.dtype(jnp.result_type(array))
        if not self._kept:
            raise SourceError(f"the examples of {name} hold no numbers; turn text into token IDs")

    def split(self, item: PyTree, where: str) -> list[np.ndarray]:
        """Copies of the arrays of an example or a chunk, since a source may reuse its buffers."""
        try:
            leaves = self._structure.flatten_up_to(_plain(item))
        except ValueError as error:
            fault = f"has another structure than the first, {self._structure}"
            fault = "is None, as after a filter; make it a stream" if item is None else fault
            raise SourceError(f"{where} of {self._name} {fault}") from error
        arrays = []
        for place, (field, shape, _) in self._kept.items():
            array = _copy(leaves[place], field)
            arrays.append(array)
            if array.ndim != len(shape) + self._is_chunk or array.shape[self._is_chunk :] != shape:
                raise SourceError(
                    f"{field} has the shape {array.shape[self._is_chunk :]} in {where}, and "
                    f"{shape} in the first example; pad or cut all examples to one shape"
                )
        return arrays

    def join(self, arrays: Sequence[np.ndarray], where: Where) -> PyTree:
        """The tree of `arrays`, which have an axis of examples."""
        leaves: list[Any] = [None] * self._structure.num_leaves
        for array, (place, (field, _, dtype)) in zip(arrays, self._kept.items(), strict=True):
            if len(array) != len(arrays[0]):
                raise SourceError(f"the arrays of {self._name} differ in length at {where(0)}")
            if not (np.can_cast(array.dtype, dtype, "same_kind") and _fits(array, dtype)):
                raise SourceError(f"{field} does not fit in its {dtype} at or after {where(0)}")
            with np.errstate(over="ignore"):
                leaves[place] = array = array.astype(dtype, copy=False)
            if jnp.issubdtype(dtype, jnp.inexact) and not np.isfinite(array).all():
                row = np.argwhere(~np.isfinite(array))[0, 0]
                raise SourceError(
                    f"{field} has a NaN or an infinity in {where(row)}; "
                    "put a number there, and mask it if need be"
                )
        return self._structure.unflatten(leaves)


def _plain(item: Any) -> PyTree:
    """JAX takes a mapping that is not a dict for one leaf."""
    return dict(item) if isinstance(item, Mapping) else item


def _copy(leaf: Any, field: str) -> np.ndarray:
    try:
        return np.asarray(leaf).copy()
    except ValueError as error:
        raise SourceError(f"{field} is ragged; pad or cut all examples to one shape") from error
