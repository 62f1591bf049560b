"""Several optimizers behind one state, so that one compiled step can serve them all."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from cbs_jax.engine.control import cast_like
from cbs_jax.engine.model import PyTree

T = TypeVar("T")
Pool = list[jax.Array]


class Choice(NamedTuple):
    """A run's optimizer, by its index in the bank, and the arguments of its factory."""

    optimizer: jax.Array
    learning_rate: jax.Array
    batch_size: jax.Array
    total_steps: jax.Array


class Bank:
    """A run uses one optimizer, so their states share arrays wherever shape and dtype agree."""

    def __init__(
        self, factories: Sequence[Callable[..., optax.GradientTransformation]], params: PyTree
    ) -> None:
        self._factories = factories
        self._layouts: list[tuple[Any, list[int]]] = []
        places: dict[tuple[Any, ...], int] = {}
        choice = Choice(
            *(jax.ShapeDtypeStruct((), t) for t in ("i4", jnp.result_type(float), "i4", "i4"))
        )
        for index in range(len(factories)):
            state = jax.eval_shape(functools.partial(self._init, index), choice, params)
            leaves, structure = jax.tree.flatten(state)
            taken: collections.Counter[Any] = collections.Counter()
            slots = []
            for kind in ((leaf.shape, leaf.dtype) for leaf in leaves):
                slots.append(places.setdefault((*kind, taken[kind]), len(places)))
                taken[kind] += 1
            self._layouts.append((structure, slots))
        self._kinds = list(places)

    def init(self, choice: Choice, params: PyTree) -> Pool:
        def start(index: int) -> Pool:
            pool = [jnp.zeros(shape, dtype) for shape, dtype, _ in self._kinds]
            return self._store(index, self._init(index, choice, params), pool)

        branches = [functools.partial(start, index) for index in range(len(self._factories))]
        pool: Pool = lax.switch(choice.optimizer, branches)
        return pool

    def apply(
        self,
        choice: Choice,
        pool: Pool,
        fun: Callable[[optax.GradientTransformation, optax.OptState], tuple[optax.OptState, T]],
    ) -> tuple[Pool, T]:
        """Calls `fun(transformation, state) -> (state, result)` for the chosen optimizer."""

        def run(index: int, pool: Pool) -> tuple[Pool, T]:
            structure, slots = self._layouts[index]
            state = structure.unflatten([pool[slot] for slot in slots])
            new, result = fun(self._factories[index](*choice[1:]), state)
            return self._store(index, cast_like(new, state), pool), result

        branches = [functools.partial(run, index) for index in range(len(self._factories))]
        outcome: tuple[Pool, T] = lax.switch(choice.optimizer, branches, pool)
        return outcome

    def _init(self, index: int, choice: Choice, params: PyTree) -> optax.OptState:
        state = self._factories[index](*choice[1:]).init(params)
        return cast_like(state, state)

    def _store(self, index: int, state: optax.OptState, pool: Pool) -> Pool:
        stored = dict(zip(self._layouts[index][1], jax.tree.leaves(state), strict=True))
        return [stored.get(slot, old) for slot, old in enumerate(pool)]
