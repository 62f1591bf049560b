"""Turns Linen and NNX modules into the engine's `Model`."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from cbs_jax.engine.feed import count_examples
from cbs_jax.engine.model import Model, PyTree, same_structure
from cbs_jax.errors import InputError
from cbs_jax.models import norm
from cbs_jax.models.base import Classifier


class Mode(enum.Enum):
    TRAIN = enum.auto()
    FRESH = enum.auto()  # No dropout; BatchNorm uses the batch's own statistics.
    RUNNING = enum.auto()  # No dropout; BatchNorm uses its running averages.


Init = Callable[[jax.Array], tuple[PyTree, PyTree]]
# params, state, inputs, key, mask, mode -> outputs, state
Apply = Callable[[PyTree, PyTree, PyTree, jax.Array, jax.Array | None, Mode], tuple[Any, PyTree]]


def adapt(
    module: Any,
    inputs: PyTree,
    targets: list[PyTree],
    loss: Callable[[Any, PyTree], jax.Array] | None,
    running_averages: bool,
) -> Model:
    """The `Model` of a Linen module, or of a function from rngs to an NNX module."""
    if isinstance(module, nn.Module):
        init, apply = _linen(module, jax.tree.map(lambda x: x[:2], inputs))
    elif isinstance(module, nnx.Module):
        raise InputError(
            "each seed needs its own weights, so pass a function that makes the NNX module: "
            f"from_flax(lambda rngs: {type(module).__name__}(..., rngs=rngs), ...)"
        )
    elif callable(module) and not (isinstance(module, type) and issubclass(module, nn.Module)):
        init, apply = _nnx(module)
    else:
        raise InputError(
            "from_flax needs a Linen module instance, or a function rngs -> NNX module"
        )
    score = _classification(targets) if loss is None else functools.partial(_custom, loss)
    checking = Mode.RUNNING if running_averages else Mode.FRESH

    def train(
        params: PyTree, state: PyTree, batch: PyTree, key: jax.Array, mask: jax.Array | None
    ) -> tuple[jax.Array, PyTree]:
        outputs, state = apply(params, state, batch[0], key, mask, Mode.TRAIN)
        return score(outputs, batch[1])[0], state

    def evaluate(params: PyTree, state: PyTree, batch: PyTree) -> tuple[jax.Array, Any]:
        return score(apply(params, state, batch[0], jax.random.key(0), None, checking)[0], batch[1])

    # A user's loss may compare examples, whatever the model.
    if not isinstance(module, Classifier) or loss is not None:
        return Model(init, train, evaluate, paddable=False)
    name = module.description + (" with running averages" if running_averages else "")
    # Running averages would be updated once for each piece.
    grain = 0 if running_averages else module.grain
    return Model(init, train, evaluate, paddable=True, grain=grain, name=name)


def _classification(
    targets: list[Any],
) -> Callable[[Any, Any], tuple[jax.Array, jax.Array | None]]:
    if not all(jnp.issubdtype(getattr(x, "dtype", float), jnp.integer) for x in targets):
        raise InputError("the default loss needs integer labels; for other targets, pass loss=")
    # Traced labels have no values to check.
    known = [np.asarray(x) for x in targets if not isinstance(x, jax.core.Tracer)] or [np.zeros(1)]
    least, largest = min(x.min() for x in known), max(x.max() for x in known)

    def score(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        if getattr(logits, "shape", ())[:-1] != labels.shape:
            raise InputError(
                f"the default loss needs logits of shape {(*labels.shape, 'classes')}, not "
                f"{getattr(logits, 'shape', type(logits).__name__)}; pass loss= for other outputs"
            )
        if least < 0 or largest >= logits.shape[-1]:
            raise InputError(
                f"the labels run from {least} to {largest}, but the model has {logits.shape[-1]} "
                "classes; number them from 0, and give the model an output for each"
            )
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return _by_example(losses), _by_example(logits.argmax(-1) == labels)

    return score


def _custom(
    loss: Callable[[Any, PyTree], jax.Array], outputs: Any, targets: PyTree
) -> tuple[jax.Array, None]:
    values = loss(outputs, targets)
    if not isinstance(values, jax.Array):
        raise InputError(
            f"loss(outputs, targets) must return an array, not {type(values).__name__}"
        )
    has_examples = values.shape[:1] == (count_examples(targets),)
    return _by_example(values) if has_examples else values.mean(), None


def _by_example(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1).mean(1)


def _flags(names: Any, mode: Mode) -> dict[str, Any]:
    train = mode is Mode.TRAIN
    flags = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    return {name: value for name, value in flags.items() if name in names}


def _linen(module: nn.Module, sample: PyTree) -> tuple[Init, Apply]:
    arguments = inspect.signature(type(module).__call__).parameters
    fields = module.__dataclass_fields__.keys() - arguments.keys()

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        # Some layers only exist in training.
        trained = module.clone(**_flags(fields, Mode.TRAIN))
        inputs = jax.tree.map(jnp.asarray, sample)
        state = dict(trained.init(key, inputs, **_flags(arguments, Mode.TRAIN)))
        return state.pop("params", {}), state

    def apply(
        params: PyTree, state: PyTree, inputs: PyTree, key: jax.Array, mask: Any, mode: Mode
    ) -> tuple[Any, PyTree]:
        options = _flags(arguments, mode) | ({} if mask is None else {"mask": mask})
        with nn.intercept_methods(functools.partial(_force_mode, mode)):
            outputs, new = module.clone(**_flags(fields, mode)).apply(
                {"params": params, **state},
                inputs,
                # Linen falls back on the "params" stream for any other name.
                rngs={"params": key},
                mutable=list(state),
                **options,
            )
        # A collection that `sow` appends to would grow at each step.
        kept = {name: new[name] for name in state if same_structure(new[name], state[name])}
        return outputs, state | kept

    return init, apply


def _force_mode(mode: Mode, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Sets BatchNorm and dropout apart, where a model ties both to one flag."""
    layer = context.module
    if isinstance(layer, nn.BatchNorm | norm.BatchNorm):
        name, value = "use_running_average", mode is Mode.RUNNING
    elif isinstance(layer, nn.Dropout):
        name, value = "deterministic", mode is not Mode.TRAIN
    else:
        return method(*args, **kwargs)
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    given = args[1] if len(args) > 1 else kwargs.get(name)
    if mode is Mode.TRAIN and (given, getattr(layer, name, None)) != (None, None):
        return method(*args, **kwargs)
    # Linen refuses a value both here and in the call. This layer is a copy, made for one `apply`.
    object.__setattr__(layer, name, None)
    rest = {key: argument for key, argument in kwargs.items() if key != name}
    return method(*args[:1], value, *args[2:], **rest) if args else method(**rest, **{name: value})


def _nnx(make: Callable[..., nnx.Module]) -> tuple[Init, Apply]:
    def build(key: jax.Array) -> nnx.Module:
        rngs = nnx.Rngs(key)
        by_name = isinstance(make, type) or "rngs" in inspect.signature(make).parameters
        module = make(rngs=rngs) if by_name else make(rngs)
        if not isinstance(module, nnx.Module):
            raise InputError(f"the function must return an NNX module, not {type(module).__name__}")
        return module

    def split(module: nnx.Module) -> Any:
        return nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, nnx.Intermediate, ...)

    abstract = nnx.eval_shape(lambda: build(jax.random.key(0)))
    graph, _, keys, counts, _, _ = split(abstract)
    arguments = inspect.signature(type(abstract).__call__).parameters

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        _, params, *_, state = split(build(key))
        return params, state

    def apply(
        params: PyTree, state: PyTree, inputs: PyTree, key: jax.Array, mask: Any, mode: Mode
    ) -> tuple[Any, PyTree]:
        # The streams restart from the step's key, so a run's keys depend on nothing else.
        streams, structure = jax.tree.flatten(keys)
        fresh = [
            jax.random.split(jax.random.fold_in(key, i), s.shape) for i, s in enumerate(streams)
        ]
        zeros = jax.tree.map(lambda count: jnp.zeros(count.shape, count.dtype), counts)
        module = nnx.merge(
            graph, params, jax.tree.unflatten(structure, fresh), zeros, state, copy=True
        )
        module.train() if mode is Mode.TRAIN else module.eval()
        if mode is Mode.FRESH:
            for _, layer in nnx.iter_modules(module):
                if type(layer) is nnx.BatchNorm:
                    object.__setattr__(layer, "__class__", _FreshBatchNorm)
        options: dict[str, Any] = _flags(arguments, mode)
        if "rngs" in arguments:
            options["rngs"] = nnx.Rngs(jax.random.fold_in(key, len(streams)))
        outputs = module(inputs, **options)
        return outputs, split(module)[-1] if mode is Mode.TRAIN else state

    return init, apply


class _FreshBatchNorm(nnx.BatchNorm):
    """Uses the batch's statistics, whatever the model's call asks for."""

    def __call__(self, x: Any, use_running_average: bool | None = None, **options: Any) -> Any:
        return super().__call__(x, False, **options)
