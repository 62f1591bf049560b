"""Several optimizers behind one state, so that one compiled step can serve them all.

They work on *packed* parameters, in which a model's small arrays are joined into one, since each
array costs a kernel launch and a compilation. They also share one pool of arrays for their states.
A run uses one optimizer, so a scan of many needs only the memory of the largest.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from cbs_jax.engine.control import cast_like, when
from cbs_jax.optim.eval_params import get_eval_params, has_eval_params
from cbs_jax.optim.ramping import scale_updates
from cbs_jax.optim.rules import RuleTransformation
from cbs_jax.optim.schedules import StagePosition
from cbs_jax.problem.model import PyTree
from cbs_jax.stats.jaxprs import equations
from cbs_jax.stats.view import Leaves, View, view_of

T = TypeVar("T")
Pool = list[jax.Array]

# Copying costs more than it saves for an array above this size, or this share of the model.
SMALL = 2**16
SMALL_SHARE = 1 / 16


class Choice(NamedTuple):
    """A run's optimizer, by its index in the set, and the arguments of its factory."""

    optimizer: Any
    learning_rate: Any
    batch_size: Any
    total_steps: Any
    stage: StagePosition | None = None  # Only in a study with ramps, where every run has one.


_ANY_CHOICE = Choice(0, 0.0, 1, 1)


# What optimizers such as Muon and Shampoo do, beyond a few passes over the weights.
_COSTLY = {"dot_general", "cholesky", "eigh", "lu", "qr", "svd", "sort"}


class Packing:
    """Converts between trees shaped like `params` and a short list of arrays.

    Small arrays are joined, since each one costs every kernel a launch and a compilation.
    """

    def __init__(self, params: PyTree, specs: PyTree = None) -> None:
        """An array that `specs` split over devices stays apart, as do others of its shape."""
        self._leaves, self._structure = jax.tree.flatten(params)
        limit = min(SMALL, SMALL_SHARE * sum(leaf.size for leaf in self._leaves))
        pairs = zip(self._leaves, jax.tree.leaves(specs), strict=False)
        split = {leaf.shape for leaf, spec in pairs if any(spec)}
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        for index, leaf in enumerate(self._leaves):
            is_joined = leaf.size <= limit and leaf.shape not in split
            groups[str(leaf.dtype) if is_joined else index].append(index)
        self._groups = list(groups.values())

    def pack(self, tree: PyTree) -> Leaves:
        leaves = jax.tree.leaves(tree)
        join: Any = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
        packed = []
        for group in self._groups:
            if len(group) > 1:
                packed.append(join.concatenate([leaves[i].ravel() for i in group]))
            else:
                packed.append(leaves[group[0]])
        return packed

    def unpack(self, packed: Leaves) -> PyTree:
        leaves = {}
        for group, array in zip(self._groups, packed, strict=True):
            ends = np.cumsum([self._leaves[i].size for i in group])
            parts = jnp.split(array, ends[:-1]) if len(group) > 1 else [array]
            for index, part in zip(group, parts, strict=True):
                leaves[index] = part.reshape(self._leaves[index].shape)
        return jax.tree.unflatten(self._structure, [leaves[index] for index in sorted(leaves)])


class PackedOptimizer:
    """A transformation, applied to packed arrays, whose updates may be multiplied by a `factor`."""

    def __init__(
        self, transformation: optax.GradientTransformation, packing: Packing, factor: Any = None
    ) -> None:
        self.transformation = transformation
        self._factor = factor
        # The paper's rules treat each coordinate alone. Any other may need the tree.
        self.is_rule = isinstance(transformation, RuleTransformation)
        self._unpack: Callable[[Leaves], PyTree] = list if self.is_rule else packing.unpack
        self._pack: Callable[[PyTree], Leaves] = list if self.is_rule else packing.pack

    def init(self, params: Leaves) -> optax.OptState:
        state = self.transformation.init(self._unpack(params))
        return cast_like(state, state)

    def update(
        self, grads: Leaves, state: optax.OptState, params: Leaves, loss: jax.Array
    ) -> tuple[Leaves, optax.OptState]:
        update = optax.with_extra_args_support(self.transformation).update
        tree = self._unpack(cast_like(grads, params))
        updates, new = update(tree, state, self._unpack(params), value=loss)
        return self._scaled(self._pack(updates)), cast_like(new, state)

    def eval_params(self, state: optax.OptState, params: Leaves) -> Leaves:
        """The weights at which this optimizer's runs are evaluated."""
        # The set's own copy of the state's structure holds functions from an earlier trace.
        state = jax.tree.unflatten(jax.tree.structure(self.init(params)), jax.tree.leaves(state))
        return self._pack(get_eval_params(state, self._unpack(params)))

    def trained(self, updates: Leaves, travelled: Leaves) -> Leaves:
        """A mask of the weights that are not frozen: their array has moved, or is about to."""

        def moves(update: jax.Array, distance: jax.Array) -> jax.Array:
            return jnp.full(update.shape, self.is_rule | update.any() | distance.any())

        return self._pack(jax.tree.map(moves, self._unpack(updates), self._unpack(travelled)))

    def view(self, grads: Leaves, state: optax.OptState) -> View:
        view = view_of(self.transformation, state, self._unpack(grads), self._pack)
        if self._factor is None or view.rate is None:
            return view
        return view._replace(updates=self._scaled(view.updates), rate=self._factor * view.rate)

    def _scaled(self, updates: Any) -> Any:
        return updates if self._factor is None else scale_updates(updates, self._factor)


class OptimizerSet:
    """A run uses one optimizer, so their states share arrays wherever shape and dtype agree."""

    def __init__(
        self,
        factories: Sequence[Callable[..., optax.GradientTransformation]],
        params: PyTree,
        specs: PyTree = None,
    ) -> None:
        self.packing = Packing(params, specs)
        self._factories = factories
        self._layouts: list[tuple[Any, list[int]]] = []
        # Whether any optimizer has weights of its own to evaluate, or might leave some frozen.
        self.has_eval_params = self.may_freeze = False
        places: dict[tuple[Any, ...], int] = {}
        self._packed = packed = jax.eval_shape(self.packing.pack, params)

        def look_at(index: int, choice: Choice, params: Leaves) -> optax.OptState:
            optimizer = self.optimizer(index, choice)
            self.may_freeze |= not optimizer.is_rule
            state = optimizer.init(params)
            self.has_eval_params |= has_eval_params(state)
            return state

        for index in range(len(factories)):
            state = jax.eval_shape(functools.partial(look_at, index), _ANY_CHOICE, packed)
            leaves, structure = jax.tree.flatten(state)
            taken: collections.Counter[Any] = collections.Counter()
            slots = []
            for kind in ((leaf.shape, leaf.dtype) for leaf in leaves):
                slots.append(places.setdefault((*kind, taken[kind]), len(places)))
                taken[kind] += 1
            self._layouts.append((structure, slots))
        self._kinds = list(places)

    def init(self, choice: Choice, params: Leaves) -> Pool:
        def start(index: int) -> Pool:
            pool = [jnp.zeros(shape, dtype) for shape, dtype, _ in self._kinds]
            return self.store(index, self.optimizer(index, choice).init(params), pool)

        branches = [functools.partial(start, index) for index in range(len(self._factories))]
        pool: Pool = lax.switch(choice.optimizer, branches)
        return pool

    def step(
        self,
        choice: Choice,
        fun: Callable[[PackedOptimizer, optax.OptState, T], tuple[optax.OptState, T]],
        pool: Pool,
        value: T,
        wanted: jax.Array | None = None,
    ) -> tuple[Pool, T]:
        """If `wanted`, applies `fun(optimizer, state, value)` to the chosen optimizer's state."""

        def run(index: int, carry: tuple[Pool, T]) -> tuple[Pool, T]:
            new, value = fun(self.optimizer(index, choice), self.state(index, carry[0]), carry[1])
            return self.store(index, new, carry[0]), value

        if wanted is None and len(self._factories) == 1:
            return run(0, (pool, value))
        # A switch would copy every array that the chosen branch passes through.
        for index in range(len(self._factories)):
            chosen = (choice.optimizer == index) & (True if wanted is None else wanted)
            pool, value = when(chosen, functools.partial(run, index), (pool, value))
        return pool, value

    def without_branches(self) -> Sequence[int] | None:
        """All the optimizers, if computing every one's step costs less than branching on a GPU."""

        def update(index: int, choice: Choice, params: Leaves) -> Any:
            optimizer = self.optimizer(index, choice)
            return optimizer.update(params, optimizer.init(params), params, jnp.zeros(()))

        def is_costly(index: int) -> bool:
            traced = jax.make_jaxpr(functools.partial(update, index))(_ANY_CHOICE, self._packed)
            return any(
                x.primitive.name == "while"
                or (x.primitive.name in _COSTLY and x.outvars[0].aval.shape)
                for x in equations(traced)
            )

        indices = range(len(self._factories))
        if len(indices) > 1 and any(map(is_costly, indices)):
            return None
        return indices

    def read(
        self, choice: Choice, fun: Callable[[PackedOptimizer, optax.OptState], T], pool: Pool
    ) -> T:
        """`fun(optimizer, state)` of the chosen optimizer."""

        def run(index: int) -> T:
            return fun(self.optimizer(index, choice), self.state(index, pool))

        branches = [functools.partial(run, index) for index in range(len(self._factories))]
        result: T = lax.switch(choice.optimizer, branches)
        return result

    def eval_params(self, choice: Choice, pool: Pool, params: Leaves) -> PyTree:
        """The tree of weights at which a run is evaluated, from the packed ones that it trains."""
        trained = params
        if self.has_eval_params:
            params = self.read(choice, lambda x, state: x.eval_params(state, trained), pool)
        return self.packing.unpack(params)

    def state(self, index: int, pool: Pool) -> optax.OptState:
        structure, slots = self._layouts[index]
        return structure.unflatten([pool[slot] for slot in slots])

    def store(self, index: int, state: optax.OptState, pool: Pool) -> Pool:
        stored = dict(zip(self._layouts[index][1], jax.tree.leaves(state), strict=True))
        return [stored.get(slot, old) for slot, old in enumerate(pool)]

    def optimizer(self, index: int, choice: Choice) -> PackedOptimizer:
        _, rate, size, total_steps, stage = choice
        if stage is None:
            return PackedOptimizer(self._factories[index](rate, size, total_steps), self.packing)
        transformation = self._factories[index](rate, size, stage.total_steps, stage=stage)
        return PackedOptimizer(transformation, self.packing, stage.rate_factor)
