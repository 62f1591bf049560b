"""What a scan trains: initial weights, a loss and data."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from cbs_jax.errors import InputError, check_count
from cbs_jax.models.transformer import Transformer
from cbs_jax.problem import adapters
from cbs_jax.problem.model import LossTerms, Model, PyTree
from cbs_jax.problem.sources import Source, Stream, as_data, count_examples, sample_of

Augment = Callable[[jax.Array, PyTree], PyTree]
_TARGETS = {"label", "labels", "target", "targets"}


class Problem:
    """A training problem. Give exactly one of `loss` and `example_loss`.

    Args:
      init: `init(key) -> params`, any pytree of float arrays.
      data: any pytree of arrays, with the examples along the first axis of each; or a data set with
        `__len__` and `__getitem__`; or a stream, which is a function from a seed to an iterable of
        such pytrees, each with any number of examples.
      loss: `loss(params, batch) -> mean`, or `LossTerms`. It only sees batches of their true size.
      example_loss: `example_loss(params, batch)`, a value an example, each independent of the rest.
        Such a loss can be padded, so runs of different batch sizes can be vmapped together.
      eval_loss: what evaluations score in place of that loss, in the same form.
      eval_data: held-out data, for a fixed budget or the stopping rule `validation`.
      accuracy: `accuracy(params, batch)`, a mean or a value an example.
      tokens_per_example: if given, budgets and answers can be in tokens.
      augment: `augment(key, example) -> example`, applied on the device, in training only.

    Examples:
      >>> problem = cbs.Problem(
      ...     init=lambda key: jnp.zeros(()),
      ...     example_loss=lambda mean, batch: (batch - mean) ** 2,
      ...     data=np.linspace(0, 2, 100),
      ... )
      >>> problem.num_examples
      100
    """

    def __init__(
        self,
        *,
        init: Callable[[jax.Array], PyTree],
        data: Any,
        loss: Callable[[PyTree, PyTree], jax.Array | LossTerms] | None = None,
        example_loss: Callable[[PyTree, PyTree], jax.Array] | None = None,
        eval_loss: Callable[[PyTree, PyTree], jax.Array] | None = None,
        eval_data: Any = None,
        accuracy: Callable[[PyTree, PyTree], jax.Array] | None = None,
        tokens_per_example: int | None = None,
        augment: Augment | None = None,
    ) -> None:
        given = loss or example_loss
        if given is None or (loss and example_loss):
            raise InputError("give Problem exactly one of loss= and example_loss=")

        def losses(params: PyTree, batch: PyTree) -> jax.Array | LossTerms:
            value = given(params, batch)
            return _one_each(value, batch) if example_loss else _scalar(value)

        model = Model(
            init=lambda key: (init(key), ()),
            train=lambda params, state, batch, key, mask: (losses(params, batch), state),
            evaluate=lambda params, state, batch: (
                losses(params, batch),
                accuracy(params, batch) if accuracy else None,
            ),
            paddable=example_loss is not None,
            microbatch_multiple=int(example_loss is not None),
        )
        if eval_loss:

            def evaluate(params: PyTree, state: PyTree, batch: PyTree) -> Any:
                value = eval_loss(params, batch)
                check = functools.partial(_one_each, batch=batch) if example_loss else _scalar
                scored = check(value, name="eval_loss")
                return scored, accuracy(params, batch) if accuracy else None

            model = model._replace(evaluate=evaluate)
        self._set(model, data, eval_data, tokens=tokens_per_example, augment=augment)

    @classmethod
    def with_state(
        cls,
        *,
        init: Callable[[jax.Array], tuple[PyTree, PyTree]],
        loss: Callable[[PyTree, PyTree, PyTree, jax.Array, bool], tuple[Any, PyTree]],
        data: Any,
        eval_data: Any = None,
        accuracy: Callable[[PyTree, PyTree, PyTree], jax.Array] | None = None,
        tokens_per_example: int | None = None,
        augment: Augment | None = None,
    ) -> Self:
        """A problem whose loss has model state or draws random numbers.

        `init(key) -> (params, state)`, and `loss(params, state, batch, key, train) -> (mean,
        state)`. The stopping rule calls `loss` with `train=False` and a fixed key, and discards the
        state that it returns. `accuracy` takes `(params, state, batch)`.
        """

        def call(*args: Any) -> tuple[jax.Array | LossTerms, PyTree]:
            value, state = _pair(loss(*args), "loss", "(mean, state)")
            return _scalar(value), state

        model = Model(
            init=lambda key: _pair(init(key), "init", "(params, state)"),
            train=lambda params, state, batch, key, mask: call(params, state, batch, key, True),
            evaluate=lambda params, state, batch: (
                call(params, state, batch, jax.random.key(0), False)[0],
                accuracy(params, state, batch) if accuracy else None,
            ),
            paddable=False,
        )
        return cls.__new__(cls)._set(
            model, data, eval_data, tokens=tokens_per_example, augment=augment
        )

    @classmethod
    def from_flax(
        cls,
        model: Any,
        *,
        data: Any,
        loss: adapters.Loss | None = None,
        eval_loss: adapters.Loss | None = None,
        eval_data: Any = None,
        running_averages: bool = False,
        tokens_per_example: int | None = None,
        augment: Augment | None = None,
    ) -> Self:
        """A problem from a Linen module, or from a function `rngs -> NNX module`.

        Args:
          model: called on the inputs. If it has an argument `train`, `training`, `is_training` or
            `deterministic`, that is set.
          data: `(inputs, targets)`, as arrays, or from a data set or a stream as for `Problem`.
          loss: `loss(outputs, targets)`, whose result is averaged. The default is softmax
            cross-entropy on integer labels, and also gives the accuracy. It may return `LossTerms`.
          eval_loss: what evaluations score in place of `loss`, with the same arguments.
          eval_data: held-out `(inputs, targets)`, for a fixed budget or the rule `validation`.
          running_averages: evaluate with BatchNorm's running averages. By default each evaluation
            batch is normalised by its own statistics, because the averages lag and so overstate
            the steps of short runs.
          tokens_per_example: if given, budgets and answers can be in tokens. For the built-in
            transformer it is the length of the inputs.
          augment: `augment(key, (input, target))`, as for `Problem`.
        """
        parts = _as_pairs(data, eval_data, "from_flax")
        adapted = adapters.from_flax(model, parts, loss, eval_loss, running_averages)
        if isinstance(model, Transformer) and tokens_per_example is None:
            tokens_per_example = sample_of(parts[0])[0].shape[-1]
        return cls.__new__(cls)._set(adapted, *parts, tokens=tokens_per_example, augment=augment)

    @classmethod
    def from_equinox(
        cls,
        model: Callable[[jax.Array], Any],
        *,
        data: Any,
        loss: adapters.Loss | None = None,
        eval_loss: adapters.Loss | None = None,
        eval_data: Any = None,
        tokens_per_example: int | None = None,
        augment: Augment | None = None,
    ) -> Self:
        """A problem from a function `key -> Equinox module`, with the arguments of `from_flax`.

        The module is called on one example's inputs, with a `key` if it takes one. It is evaluated
        in inference mode. `loss` gets the outputs and targets of a whole batch.
        """
        parts = _as_pairs(data, eval_data, "from_equinox")
        adapted = adapters.from_equinox(model, parts, loss, eval_loss)
        return cls.__new__(cls)._set(adapted, *parts, tokens=tokens_per_example, augment=augment)

    def _set(
        self,
        model: Model,
        data: Any,
        eval_data: Any = None,
        *,
        tokens: int | None,
        augment: Augment | None,
    ) -> Self:
        self._model = model._replace(augment=augment)
        self.tokens_per_example = (
            None if tokens is None else check_count("tokens_per_example", tokens)
        )
        self.data = as_data(data, "data")
        self.eval_data = None if eval_data is None else as_data(eval_data, "eval_data")
        _check_alike(self.data, self.eval_data, self.tokens_per_example)
        return self

    @property
    def num_examples(self) -> int | None:
        """n, the number of training examples. A stream has none."""
        return self.data.length if isinstance(self.data, Source) else count_examples(self.data)


def model_of(problem: Problem) -> Model:
    """The functions behind a problem, in the one form that the engine calls."""
    if not isinstance(problem, Problem):
        raise InputError(f"expected a cbs_jax.Problem, not {type(problem).__name__}")
    return problem._model


def with_model(problem: Problem, model: Model) -> Problem:
    """A copy of `problem` with other functions behind it."""
    other = copy.copy(problem)
    other._model = model
    return other


def _check_alike(data: PyTree, eval_data: PyTree, tokens: int | None) -> None:
    """Among other faults, this finds a source that takes examples for chunks, or the reverse."""
    hint = "a stream gives chunks of several examples, and a data set one example at a time"

    def shapes(part: PyTree) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree.leaves_with_path(sample_of(part))
        return {jax.tree_util.keystr(path): x.shape[1:] for path, x in leaves}

    own = shapes(data)
    if isinstance(data, Stream) and (tokens or 1) > 1 and not any(own.values()):
        raise InputError(
            f"the examples of data are single numbers, and not {tokens} tokens; {hint}"
        )
    if eval_data is None:
        return
    held_out = shapes(eval_data)
    if held_out.keys() != own.keys():
        raise InputError(f"eval_data must have the same structure as data: {own}, not {held_out}")
    is_read = isinstance(data, Source) or isinstance(eval_data, Source)
    if is_read and any(len(own[path]) != len(held_out[path]) for path in own):
        raise InputError(f"data has examples of the shapes {own}, and eval_data {held_out}; {hint}")


def _as_pairs(data: Any, eval_data: Any, caller: str) -> list[PyTree]:
    """The data, and any held-out data, with examples that are `(inputs, targets)`."""

    def as_pair(examples: PyTree) -> tuple[PyTree, PyTree]:
        if isinstance(examples, dict):
            names = [name for name, value in examples.items() if value is not None]
            examples = [examples[x] for x in sorted(names, key=lambda name: name in _TARGETS)]
            examples = examples if len(_TARGETS.intersection(names)) == 1 else ()
        if not isinstance(examples, tuple | list) or len(examples) != 2:
            raise InputError(
                f"{caller} needs data=(inputs, targets), or two fields of which one is named label "
                "or target; use Problem for other data"
            )
        return examples[0], examples[1]

    given = {"data": data} | ({} if eval_data is None else {"eval_data": eval_data})
    # A list would be read as one array if its first part held plain numbers.
    return [as_data(tuple(x) if type(x) is list else x, name, as_pair) for name, x in given.items()]


def _scalar(value: Any, name: str = "the loss") -> Any:
    if isinstance(value, LossTerms):
        return LossTerms(*(_scalar(term, "each of LossTerms") for term in value))
    if isinstance(value, tuple | list | dict) or value is None or jnp.ndim(value) != 0:
        others = ", or LossTerms of two, or pass a value an example as example_loss="
        raise InputError(
            f"{name} must be a scalar, not {_describe(value)}; return its mean"
            + others * (name == "the loss")
        )
    return jnp.asarray(value)


def _one_each(value: Any, batch: PyTree, name: str = "example_loss") -> jax.Array:
    if getattr(value, "shape", None) != (count_examples(batch),):
        raise InputError(
            f"{name} must give one value for each of {count_examples(batch)} examples, "
            f"not {_describe(value)}; for means, use loss="
        )
    return jnp.asarray(value)


def _pair(value: Any, function: str, expected: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple) or isinstance(value, LossTerms) or len(value) != 2:
        raise InputError(f"with_state's {function} must return {expected}, not {_describe(value)}")
    return value


def _describe(value: Any) -> str:
    return f"shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
