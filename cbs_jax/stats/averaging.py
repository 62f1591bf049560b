"""Tells, without running it, how each output of a loss depends on the examples of its batch.

The loss is traced at two batch sizes, n and 2n, and the traces are compared an equation at a time.
An axis whose length differs is a batch axis, and a constant that doubles is n. This is a test for
the usual ways of not being a mean, and not a proof: a primitive that it does not know is taken to
treat the rows of a batch separately.
"""

import dataclasses
import enum
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from cbs_jax.stats.jaxprs import equations, inner_jaxprs

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "scan"}
_COLLECTIVES = {"psum", "psum_invariant"}
# These are linear in each operand, and so keep a mean a mean and a sum a sum.
_LINEAR = {"add", "sub", "neg", "reduce_sum", "slice", "concatenate", "stack", "name", "copy"}
_LINEAR |= {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}
_LINEAR |= {"stop_gradient", "sharding_constraint", "reshard", "pvary", *_COLLECTIVES}
# Along a batch axis, these bring examples together.
_REORDERING = {"rev", "sort", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
_CUTTING = {"slice", "dynamic_slice", "split", "concatenate", "pad"}


class Kind(enum.Enum):
    """How a batch's value follows from those of its parts."""

    MEAN = enum.auto()  # Their mean, or the same in each.
    SUM = enum.auto()
    ROWS = enum.auto()  # Theirs side by side.
    MIXED = enum.auto()  # A plain mean plus something else, which no one set of weights fits.
    OTHER = enum.auto()  # In no known way.


@dataclasses.dataclass(frozen=True)
class _Value:
    """What is known of one array in a trace."""

    # What it depends on: "params", "examples", "position" in the batch, and constants by index.
    sources: frozenset[Hashable] = frozenset()
    # It grows as this power of n. NaN stands for no power, and None for any, as with zero.
    power: float | None = 0
    # Whether it takes in many examples, and the nonlinear equations that it has passed since.
    pooled: bool = False
    nonlinear: frozenset[int] = frozenset()
    # Whether what one example adds to it depends on the others.
    coupled: bool = False
    mixed: bool = False
    joined: bool = False  # Whether it has been summed over the data-parallel axis.
    invariant: bool = False  # The same, for a function of the parameters under `shard_map`.


class LossTrace:
    """Of two jaxprs whose inputs are so many `parameters` and then a batch, of sizes n and 2n.

    Attributes:
      kinds: one for each output.
      is_invariant: whether the first output has been through a `psum` that `shard_map` checks.
      normalises: whether a layer such as BatchNorm scales by the batch's statistics.
      draw_sources: the sources of each draw of random numbers that grows with the batch.
    """

    def __init__(self, small: Any, large: Any, parameters: int, axis_name: Hashable | None) -> None:
        self._axis_name = axis_name
        self._equations = 0
        self._examples = small.in_avals[-1].shape[0]
        # The nonlinear equations that belong to a layer such as BatchNorm.
        self._normalising: set[int] = set()
        self.draw_sources: list[frozenset[Hashable]] = []
        names = ["params"] * parameters + ["examples"] * (len(small.in_avals) - parameters)
        inputs = [_Value(frozenset([name])) for name in names]
        constants = [_Value(frozenset([index])) for index in range(len(small.consts))]
        outputs = self._follow(small, large, inputs, constants)
        axes = map(batch_axes, small.out_avals, large.out_avals)
        self.is_invariant = outputs[0].invariant
        self.normalises = bool(self._normalising)
        self.kinds = [self._kind(value, bool(x)) for value, x in zip(outputs, axes, strict=True)]

    def _kind(self, value: _Value, has_rows: bool) -> Kind:
        if value.mixed:
            return Kind.MIXED
        # BatchNorm's variance belongs to each part, since each is normalised alone.
        if value.coupled or value.nonlinear - self._normalising:
            return Kind.OTHER
        if value.power in (0, None):
            return Kind.ROWS if has_rows else Kind.MEAN
        return Kind.SUM if value.power == 1 and not (has_rows or value.joined) else Kind.OTHER

    def _follow(
        self, small: Any, large: Any, inputs: Sequence[_Value], constants: Sequence[_Value] = ()
    ) -> list[_Value]:
        values = zip(getattr(small, "consts", ()), getattr(large, "consts", ()), strict=False)
        placed = [_by_position(*pair) for pair in values]
        small, large = (getattr(jaxpr, "jaxpr", jaxpr) for jaxpr in (small, large))
        if [eqn.primitive for eqn in small.eqns] != [eqn.primitive for eqn in large.eqns]:
            return [_Value(coupled=True)] * len(small.outvars)
        known = dict(zip(small.invars, inputs, strict=True))
        known |= dict(zip(small.constvars, constants, strict=False))
        known |= {x: own for x, own in zip(small.constvars, placed, strict=False) if own}

        def read(a: Any, b: Any) -> _Value:
            return _literal(a, b) if isinstance(a, core.Literal) else known.get(a, _Value())

        for a, b in zip(small.eqns, large.eqns, strict=True):
            operands = list(map(read, a.invars, b.invars))
            if a.primitive.name in _CALLS and a.params.get("length") == b.params.get("length"):
                results = self._follow(inner_jaxprs(a)[0], inner_jaxprs(b)[0], operands)
            else:
                results = [self._apply(a, b, operands, i) for i in range(len(a.outvars))]
                if _random_numbers(b) > _random_numbers(a):
                    self.draw_sources.append(results[0].sources)
            known |= dict(zip(a.outvars, results, strict=True))
        return list(map(read, small.outvars, large.outvars))

    def _apply(self, eqn: Any, larger: Any, operands: Sequence[_Value], output: int) -> _Value:
        """What is known of one output of an equation."""
        name = eqn.primitive.name
        aval = eqn.outvars[output].aval
        rows = [batch_axes(x.aval, y.aval) for x, y in zip(eqn.invars, larger.invars, strict=False)]
        axes = batch_axes(aval, larger.outvars[output].aval)
        sources = frozenset().union(*(x.sources for x in operands))
        if name == "iota" and eqn.params["dimension"] in axes:
            sources |= {"position"}
        joins = name in _COLLECTIVES and self._axis_name in eqn.params["axes"]
        value = _Value(
            sources=sources,
            power=_power(name, [x.power for x in operands]),
            pooled=any(x.pooled for x in operands),
            nonlinear=frozenset().union(*(x.nonlinear for x in operands)),
            coupled=any(x.coupled for x in operands),
            mixed=any(x.mixed for x in operands),
            joined=joins or any(x.joined for x in operands),
            invariant=(joins and name == "psum_invariant" and "params" in sources)
            or any(x.invariant for x in operands),
        )
        if axes:
            is_float = jnp.issubdtype(aval.dtype, jnp.inexact)
            coupled = (
                value.coupled
                or len(axes) > 1
                or aval.shape[axes[0]] < self._examples  # A row is then a group of examples.
                or (is_float and sources == {"position"})
                or (is_float and name == "select_n" and operands[0].sources == {"position"})
                or _mixes_rows(eqn, larger, rows, aval)
                or not _normalises(eqn, operands)
            )
            if not coupled:
                self._normalising |= value.nonlinear
            # An index may have n added to it, and a normalised value does not grow with n.
            return _Value(
                sources, value.power if is_float and not value.pooled else 0, coupled=coupled
            )

        pooled = [x for x in operands if x.pooled]
        if any(rows):
            is_linear = name in ("reduce_sum", "dot_general") and not pooled
            power = None if value.power is None else value.power + 1
            value = dataclasses.replace(value, power=power, pooled="examples" in value.sources)
        elif name == "convert_element_type" and not jnp.issubdtype(aval.dtype, jnp.inexact):
            is_linear = value.power == 1 and aval.dtype != bool  # A count is whole already.
        elif name in ("mul", "div"):
            is_linear = len(pooled) == 1 and (name == "mul" or operands[0].pooled)
        else:
            is_linear = name in _LINEAR or (name == "select_n" and not operands[0].pooled)
        if name in ("add", "sub") and len(pooled) == 2 and aval.size == 1:
            value = dataclasses.replace(
                value, mixed=value.mixed or sum(not x.nonlinear for x in pooled) == 1
            )
        if is_linear or not value.pooled:
            return value
        self._equations += 1
        return dataclasses.replace(value, nonlinear=value.nonlinear | {self._equations})


def batch_axes(small: Any, large: Any) -> list[int]:
    """The axes along which an array grows with the batch."""
    shapes = (getattr(aval, "shape", ()) for aval in (small, large))
    return [i for i, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b]


def _by_position(small: Any, large: Any) -> _Value | None:
    """What is known of a constant that NumPy made with another value for each place in a batch."""
    axes = batch_axes(small, large)
    if not axes or isinstance(large, jax.core.Tracer):
        return None
    if jnp.issubdtype(large.dtype, jax.dtypes.prng_key):
        return None
    if (np.asarray(large) == np.take(np.asarray(large), [0], axes[0])).all():
        return None
    return _Value(frozenset(["position"]), coupled=bool(jnp.issubdtype(large.dtype, jnp.inexact)))


def _literal(small: Any, large: Any) -> _Value:
    if not isinstance(large, core.Literal):
        return _Value()
    if np.ndim(small.val):
        return _by_position(small.val, large.val) or _Value()
    a, b = (complex(np.asarray(x.val)) for x in (small, large))
    if not a or np.isnan(a):
        return _Value(power=None)
    powers = (power for power in (0, 1, -1) if np.isclose(b, a * 2.0**power, atol=0))
    return _Value(power=0 if a == b else next(powers, math.nan))


def _power(name: str, powers: Sequence[float | None]) -> float | None:
    """The power of n in a primitive's result, given those in its operands."""
    if name in ("mul", "div", "dot_general"):
        first, second = powers
        return None if first is None else first + (second or 0) * (-1 if name == "div" else 1)
    # The first operand of a selection is its condition.
    distinct = set(powers[1:] if name == "select_n" else powers) - {None}
    if name in _LINEAR or name == "select_n":
        return math.nan if len(distinct) > 1 else next(iter(distinct), None)
    return 0 if distinct <= {0} else math.nan


def _mixes_rows(eqn: Any, larger: Any, rows: Sequence[Sequence[int]], result: Any) -> bool:
    """Whether an equation whose operands have batch axes `rows` moves values between examples."""
    name = eqn.primitive.name
    params = eqn.params
    if name in _REORDERING:
        along = params.get("dimensions") or [params.get("dimension", params.get("axis"))]
        return any(axis in rows[0] for axis in along)
    if name in _CUTTING:
        return any(eqn.invars[0].aval.shape[axis] != result.shape[axis] for axis in rows[0])
    return bool(name == "scan" and params["length"] != larger.params["length"])


def _normalises(eqn: Any, operands: Sequence[_Value]) -> bool:
    """Whether the pooled operands of an equation on rows are used as BatchNorm uses its own.

    That subtracts a value for each feature, and scales by one that depends on the parameters.
    """
    return all(
        variable.aval.size > 1
        and x.power != 1
        and (eqn.primitive.name in ("add", "sub") or "params" in x.sources)
        for variable, x in zip(eqn.invars, operands, strict=True)
        if x.pooled
    )


def _random_numbers(eqn: Any) -> int:
    """How many keys and random numbers an equation makes."""
    inside = (inner for jaxpr in inner_jaxprs(eqn) for inner in equations(jaxpr))
    draws = (x for x in (eqn, *inside) if x.primitive.name.startswith("random_"))
    return sum(result.aval.size for draw in draws for result in draw.outvars)
