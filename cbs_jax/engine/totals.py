"""Lets a loss be summed over micro-batches, though it divides by a count of the whole batch.

A *total* is a scalar that a loss computes from its batch alone, such as the number of unmasked
tokens. Each micro-batch is given the whole batch's totals in place of its own, so a mean over
tokens stays one, and does not become a mean of means. Evaluation batches are treated alike.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from cbs_jax.errors import InputError, blaming, option
from cbs_jax.problem.model import LossTerms, Model, PyTree
from cbs_jax.problem.sources import batch_shapes, count_examples
from cbs_jax.stats.averaging import Kind, LossTrace

# Takes a total, and whether it is about to be divided by. Returns the value to use in its place.
Visit = Callable[[jax.Array, bool], Any]
_VARIES = "takes another course at each size of batch"


class Accumulation(NamedTuple):
    """How the losses of a batch's micro-batches make up the batch's own."""

    # Whether they are added as they are, and not weighted by their shares of the examples.
    is_sum: bool = False
    # Whether a micro-batch divides by its share of a total, and not by all of it.
    shares_divisors: bool = False
    # Whether a layer such as BatchNorm sees each micro-batch alone.
    normalises: bool = False
    # Whether the loss has an auxiliary term, which also sees each micro-batch alone.
    has_auxiliary: bool = False


class Scoring(NamedTuple):
    """How evaluation batches make up the loss and the accuracy; None for a plain mean."""

    loss: Accumulation | None
    accuracy: Accumulation | None


class _Origin(enum.IntEnum):
    """What an array in a trace depends on."""

    CONSTANTS = 0
    BATCH = 1
    MODEL = 2


_Known = tuple[Any, _Origin]


def batch_totals(model: Model, *arguments: Any) -> list[jax.Array]:
    """The totals of `model.train(*arguments)`. A compiler drops the rest of that call."""
    totals = []

    def keep(total: jax.Array, _: bool) -> jax.Array:
        totals.append(total)
        return total

    _visiting(model, keep, arguments, remat=False)
    return totals


def for_microbatch(model: Model, totals: Sequence[jax.Array], share: float | None) -> Model:
    """`model` with the whole batch's `totals`. If a `share` is given, it divides by that much."""

    def train(*arguments: Any) -> Any:
        left = list(totals)

        def replace(own: jax.Array, is_divisor: bool) -> Any:
            if not left or jnp.result_type(left[0]) != jnp.result_type(own):
                raise _refusal(_VARIES)
            total = left.pop(0)
            return total * share if is_divisor and share else total

        loss, state = _visiting(model, replace, arguments, remat=True)
        if left:
            raise _refusal(_VARIES)
        # The state counts the micro-batch's own examples. XLA joins what the two calls share.
        return loss, model.train(*arguments)[1] if jax.tree.leaves(state) else state

    return model._replace(train=train) if totals else model


def without_auxiliary(model: Model) -> Model:
    """A model whose loss is `LossTerms`, with only the main one."""

    def train(*arguments: Any) -> Any:
        terms, state = model.train(*arguments)
        return terms.main, state

    return model._replace(train=_pruned(train))


def with_auxiliary_of(whole: Model, main: Model, weight: float) -> Model:
    """`main`, with the auxiliary term of `whole` times a `weight`. XLA joins what they share."""

    def train(*arguments: Any) -> Any:
        terms, state = whole.train(*arguments)
        return LossTerms(main.train(*arguments)[0], weight * terms.auxiliary), state

    return main._replace(train=train)


def find_accumulation(
    model: Model, params: PyTree, state: PyTree, data: PyTree, microbatch: int
) -> Accumulation:
    """How to accumulate a loss in micro-batches of that size. Raises if no way is exact."""
    key = jax.eval_shape(jax.random.key, 0)
    microbatch = max(microbatch, 2)  # An axis of length 1 traces differently from any other.

    def trace(size: int, shared: bool) -> Any:
        def loss(variables: Any, totals: list[jax.Array], batch: PyTree) -> Any:
            own = for_microbatch(model, totals, size / (4 * microbatch) if shared else None)
            params, state, key = variables
            return own.train(params, state, batch, key, None)[0]

        return jax.make_jaxpr(loss)((params, state, key), totals, batch_shapes(data, size))

    with blaming("the loss on a part of a batch"):
        whole = params, state, batch_shapes(data, 4 * microbatch), key, None
        has_auxiliary = isinstance(jax.eval_shape(model.train, *whole)[0], LossTerms)
        model = without_auxiliary(model) if has_auxiliary else model
        totals = jax.eval_shape(functools.partial(batch_totals, model), *whole)
        fixed = len(jax.tree.leaves((params, state, key, totals)))
        for shared in (False, True) if totals else (False,):
            analysis = LossTrace(
                trace(microbatch, shared), trace(2 * microbatch, shared), fixed, None
            )
            if analysis.kinds[0] in (Kind.MEAN, Kind.ROWS, Kind.SUM):
                is_sum = analysis.kinds[0] is Kind.SUM
                return Accumulation(is_sum, shared, analysis.normalises, has_auxiliary)
    raise _refusal(
        "may compare or weight its examples by place, divide by anything but one count from the "
        "data, or branch with lax.cond"
    )


def find_scoring(
    model: Model, params: PyTree, state: PyTree, data: PyTree, batch_size: int
) -> Scoring | None:
    """How evaluation batches add up, if the loss or accuracy has totals to share.

    Raises if one has, and yet no way is exact.
    """
    arguments = (
        params,
        state,
        batch_shapes(data, batch_size),
        jax.eval_shape(jax.random.key, 0),
        None,
    )

    def way_of(score: int) -> Accumulation | None:
        scoring = _for_evaluation(model, score)
        if not jax.eval_shape(functools.partial(batch_totals, scoring), *arguments):
            return None
        return find_accumulation(scoring, params, state, data, batch_size)

    found = Scoring(way_of(0), way_of(1))
    return found if any(found) else None


def with_totals_of(whole: PyTree, model: Model, ways: Scoring, *variables: PyTree) -> Model:
    """`model`, scoring a batch of `whole` so that the mean over all batches is the whole's."""
    key = jax.random.key(0)
    totals = [
        way and batch_totals(_for_evaluation(model, score), *variables, whole, key, None)
        for score, way in enumerate(ways)
    ]

    def evaluate(params: PyTree, state: PyTree, batch: PyTree) -> Any:
        share = count_examples(batch) / count_examples(whole)
        # XLA joins what these calls share.
        scores = list(model.evaluate(params, state, batch))
        for score, (way, shared) in enumerate(zip(ways, totals, strict=True)):
            if way and shared:
                divided = share if way.shares_divisors else None
                own = for_microbatch(_for_evaluation(model, score), shared, divided)
                value, _ = own.train(params, state, batch, key, None)
                scores[score] = value / share if way.is_sum else value
        return tuple(scores)

    return model._replace(evaluate=evaluate)


def _for_evaluation(model: Model, score: int) -> Model:
    """A model whose training loss is the loss (0) or the accuracy (1) of `model`'s evaluations."""

    def train(params: PyTree, state: PyTree, batch: PyTree, *_: Any) -> Any:
        return model.evaluate(params, state, batch)[score], ()

    return model._replace(train=_pruned(train))


def _pruned(train: Callable[..., Any]) -> Callable[..., Any]:
    """Without what it computes and drops, whose totals must not pass for its own."""

    def pruned(*arguments: Any) -> Any:
        traced, shape = jax.make_jaxpr(train, return_shape=True)(*arguments)
        wanted = [True] * len(traced.out_avals)
        jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, wanted, instantiate=True)
        outputs = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, traced.consts))(
            *jax.tree.leaves(arguments)
        )
        return jax.tree.unflatten(jax.tree.structure(shape), outputs)

    return pruned


def _refusal(fault: str) -> InputError:
    return InputError(
        f"micro-batches would not add up to the batch, as far as its trace shows: the loss "
        f"{fault}; drop {option('microbatch_size')}, or make the loss a mean over examples or over "
        "a mask in the data. Return any auxiliary term apart, in cbs_jax.LossTerms"
    )


def _visiting(model: Model, visit: Visit, arguments: Sequence[Any], *, remat: bool) -> Any:
    """`model.train(*arguments)`, with each use of a total passed through `visit`.

    Unless `remat`, calls of `jax.checkpoint` are undone, so that `visit` may keep what it is given.
    """
    traced, shape = jax.make_jaxpr(model.train, return_shape=True)(*arguments)
    origins = _Origin.MODEL, _Origin.MODEL, _Origin.BATCH, _Origin.MODEL, _Origin.MODEL
    inputs = [
        (x, own)
        for tree, own in zip(arguments, origins, strict=True)
        for x in jax.tree.leaves(tree)
    ]
    outputs = [value for value, _ in _evaluate(traced, inputs, visit, remat)]
    return jax.tree.unflatten(jax.tree.structure(shape), outputs)


def _evaluate(traced: Any, inputs: Sequence[_Known], visit: Visit, remat: bool) -> list[_Known]:
    """The outputs of a jaxpr."""
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {x: (c, _Origin.CONSTANTS) for x, c in zip(jaxpr.constvars, constants, strict=True)}

    def read(x: Any) -> _Known:
        return (x.val, _Origin.CONSTANTS) if isinstance(x, core.Literal) else known[x]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        name = eqn.primitive.name
        origins = {origin for _, origin in operands}
        if name == "remat2" and remat and _Origin.BATCH in origins:
            results = _rematerialised(eqn, operands, visit)
        elif name in ("jit", "remat2") and _Origin.BATCH in origins:
            results = _evaluate(eqn.params["jaxpr"], operands, visit, remat)
        else:
            origin = max(origins, default=_Origin.CONSTANTS)
            values = [x for x, _ in operands]
            # What a scalar of the batch goes into may be a total itself.
            if origin is _Origin.MODEL or any(x.aval.shape for x in eqn.outvars):
                for place, (value, own) in enumerate(operands):
                    if own is _Origin.BATCH and not jnp.shape(value):
                        values[place] = visit(value, _is_divisor(eqn, place))
            results = [(x, origin) for x in _bind(eqn, *values)]
            if name == "scan" and origins >= {_Origin.BATCH, _Origin.MODEL}:
                results = _by_own_origins(eqn, operands, results)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _rematerialised(eqn: Any, operands: Sequence[_Known], visit: Visit) -> list[_Known]:
    """The outputs of a call of `jax.checkpoint`, made as another such call."""
    values, given = zip(*operands, strict=True)
    origins: list[_Origin] = []

    def call(*values: Any) -> list[Any]:
        results = _evaluate(eqn.params["jaxpr"], list(zip(values, given, strict=True)), visit, True)
        origins.extend(origin for _, origin in results)
        return [value for value, _ in results]

    return list(
        zip(jax.checkpoint(call, policy=eqn.params["policy"])(*values), origins, strict=True)
    )


def _bind(eqn: Any, *values: Any) -> list[Any]:
    with eqn.ctx.manager:
        found = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return list(found) if eqn.primitive.multiple_results else [found]


def _by_own_origins(eqn: Any, operands: Sequence[_Known], results: list[_Known]) -> list[_Known]:
    """A loop over parts of a sequence may count the tokens beside summing their losses."""
    values, origins = zip(*operands, strict=True)
    jaxpr = jax.make_jaxpr(functools.partial(_bind, eqn))(*values).jaxpr

    def origin(place: int) -> _Origin:
        _, used = partial_eval.dce_jaxpr(jaxpr, [i == place for i in range(len(results))])
        return max(itertools.compress(origins, used), default=_Origin.CONSTANTS)

    return [(x, own if jnp.shape(x) else origin(i)) for i, (x, own) in enumerate(results)]


def _is_divisor(eqn: Any, place: int) -> bool:
    is_float = jnp.issubdtype(eqn.invars[place].aval.dtype, jnp.floating)
    return bool(eqn.primitive.name == "div" and place == 1 and is_float)
