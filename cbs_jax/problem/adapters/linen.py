"""Initialises and calls a Linen module."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.errors import InvalidRngError

from cbs_jax.models import resnet
from cbs_jax.models.base import Classifier
from cbs_jax.problem.model import Apply, Init, Mode, PyTree, mode_flags, same_structure
from cbs_jax.problem.sources import batch_shapes
from cbs_jax.stats.jaxprs import jaxpr_text

# From the names of a model's random streams to their keys.
Rngs = dict[str, jax.Array]
T = TypeVar("T")


def adapt_linen(module: nn.Module, sample: PyTree) -> tuple[Init, Apply]:
    """`sample` is a small batch of the module's inputs."""
    arguments = inspect.signature(type(module).__call__).parameters
    fields = module.__dataclass_fields__.keys() - arguments.keys()

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        # Some layers only exist in training.
        trained = module.clone(**mode_flags(fields, Mode.TRAIN))
        inputs = jax.tree.map(jnp.asarray, sample)
        flags = mode_flags(arguments, Mode.TRAIN)
        variables, _ = _adding_streams(
            lambda names: trained.init(_keys(key, names), inputs, **flags), []
        )
        state = dict(jax.tree.map(_placed, variables, is_leaf=_is_box))
        return state.pop("params", {}), state

    def call(
        params: PyTree, state: PyTree, inputs: PyTree, rngs: Rngs, mask: Any, mode: Mode
    ) -> tuple[Any, PyTree]:
        # Each device then has runs of its own, and none of the axes that the variables may name.
        if jax.sharding.get_abstract_mesh().manual_axes:
            params = jax.tree.map(
                lambda x: x.unbox(False) if _is_box(x) else x, params, is_leaf=_is_box
            )
        options = mode_flags(arguments, mode) | ({} if mask is None else {"mask": mask})
        with nn.intercept_methods(functools.partial(_force_mode, mode)):
            outputs, new = module.clone(**mode_flags(fields, mode)).apply(
                {"params": params, **state}, inputs, rngs=rngs, mutable=list(state), **options
            )
        # A collection that `sow` appends to would grow at each step.
        kept = {name: new[name] for name in state if same_structure(new[name], state[name])}
        return outputs, state | kept

    @functools.cache
    def streams() -> list[str]:
        if isinstance(module, Classifier):
            return []
        key = jax.eval_shape(jax.random.key, 0)
        variables = jax.eval_shape(init, key)

        def trace(names: list[str]) -> str:
            def forward(key: jax.Array, params: PyTree, state: PyTree, inputs: PyTree) -> Any:
                return call(params, state, inputs, dict.fromkeys(names, key), None, Mode.TRAIN)

            return jaxpr_text(jax.make_jaxpr(forward)(key, *variables, batch_shapes(sample, 2)))

        return _streams_that_matter(trace)

    def apply(
        params: PyTree, state: PyTree, inputs: PyTree, key: jax.Array, mask: Any, mode: Mode
    ) -> tuple[Any, PyTree]:
        # A model may take a dropout stream to mean that it is training.
        names = [name for name in streams() if mode is Mode.TRAIN or name != "dropout"]
        return _adding_streams(
            lambda x: call(params, state, inputs, _keys(key, x), mask, mode), names
        )[0]

    return init, apply


def _is_box(node: Any) -> bool:
    return isinstance(node, nn.meta.AxisMetadata)


def _placed(variable: Any) -> Any:
    """Linen applies a variable's partitioning only when it takes the value out of its box."""
    return variable.replace_boxed(variable.unbox()) if _is_box(variable) else variable


def _keys(key: jax.Array, streams: list[str]) -> Rngs:
    return {"params": key} | {name: jax.random.fold_in(key, i) for i, name in enumerate(streams)}


def _streams_that_matter(trace: Callable[[list[str]], str]) -> list[str]:
    """The streams to give keys of their own. `trace` is the model's computation with some streams.

    Linen falls back on "params" for a stream that it lacks. That is harmless unless the model
    treats the two differently, as `nn.scan` can. Where it is harmless the fallback stays, since
    a results folder can be resumed only by the computation that wrote it.
    """
    # A model may ask whether it has a dropout stream, and go without if not.
    named, names = _adding_streams(trace, ["dropout"], or_else="params")
    with contextlib.suppress(InvalidRngError):
        plain = trace(["params"])
        if plain == named or plain == trace(["params", *names]):
            return []
    return names


def _adding_streams(
    call: Callable[[list[str]], T], names: list[str], or_else: str | None = None
) -> tuple[T, list[str]]:
    """`call(names)` and those names, after adding each stream that Linen says is missing."""
    try:
        return call(names), names
    except InvalidRngError as error:
        asked = re.findall(r'needs PRNG for "(.*?)"', str(error))
        new = [name for name in (*asked, or_else) if name and name not in names]
        if not new:
            raise
    return _adding_streams(call, [*names, new[0]], or_else)


def _force_mode(mode: Mode, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Sets BatchNorm and dropout apart, where a model ties both to one flag."""
    layer = context.module
    if isinstance(layer, nn.BatchNorm | resnet.BatchNorm):
        name = "use_running_average"
        value = mode is Mode.RUNNING
    elif isinstance(layer, nn.Dropout):
        name = "deterministic"
        value = mode is not Mode.TRAIN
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
