"""Turns Linen, NNX and Equinox modules into the engine's `Model`.

A module's outputs are scored by cross-entropy, or by the user's own loss.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbs_jax.errors import InputError, SourceError
from cbs_jax.models.base import Classifier
from cbs_jax.problem.adapters.equinox import adapt_equinox
from cbs_jax.problem.adapters.linen import adapt_linen
from cbs_jax.problem.arrays import Where
from cbs_jax.problem.model import Apply, Init, LossTerms, Mode, Model, PyTree
from cbs_jax.problem.sources import Source, count_examples, sample_of

Loss = Callable[[Any, PyTree], jax.Array | LossTerms]


def from_flax(
    module: Any,
    data: list[PyTree],
    loss: Loss | None,
    eval_loss: Loss | None,
    running_averages: bool,
) -> Model:
    """The `Model` of a Linen module, or of a function from rngs to an NNX module.

    `data` has the training data and any held-out data, as pairs of inputs and targets.
    """
    if isinstance(module, nn.Module):
        inputs, _ = sample_of(data[0])
        init, apply = adapt_linen(module, jax.tree.map(lambda x: x[:2], inputs))
    elif callable(module) and not (isinstance(module, type) and issubclass(module, nn.Module)):
        # NNX rests on JAX's internals, so it is the first to break on a new JAX.
        from cbs_jax.problem.adapters.nnx import adapt_nnx

        init, apply = adapt_nnx(module)
    else:
        raise InputError(
            "from_flax needs a Linen module instance, or a function rngs -> NNX module"
        )
    mode = Mode.RUNNING if running_averages else Mode.FRESH
    model = _scored(init, apply, data, loss, eval_loss, mode)
    # A user's loss may compare examples, whatever the model.
    is_ours = type(module).__module__.startswith("cbs_jax.")
    if not (isinstance(module, Classifier) and is_ours) or loss or eval_loss:
        return model
    name = module.description + (" with running averages" if running_averages else "")
    # Running averages would be updated once for each micro-batch.
    multiple = 0 if running_averages else module.microbatch_multiple
    return model._replace(paddable=True, microbatch_multiple=multiple, name=name)


def from_equinox(
    make: Callable[[jax.Array], Any], data: list[PyTree], loss: Loss | None, eval_loss: Loss | None
) -> Model:
    """The `Model` of a function from a key to an Equinox module."""
    model = _scored(*adapt_equinox(make), data, loss, eval_loss, Mode.FRESH)
    return model if loss or eval_loss else model._replace(paddable=True, microbatch_multiple=1)


def _scored(
    init: Init,
    apply: Apply,
    data: list[PyTree],
    loss: Loss | None,
    eval_loss: Loss | None,
    checking: Mode,
) -> Model:
    """A module with its loss, as a model that cannot be padded.

    `checking` is the mode of evaluation. A closure's names are part of the digest of a user's
    trainer that holds it, so that one stays.
    """
    score = CrossEntropy(data) if loss is None else functools.partial(_custom_loss, loss)

    def train(
        params: PyTree, state: PyTree, batch: PyTree, key: jax.Array, mask: jax.Array | None
    ) -> tuple[Any, PyTree]:
        outputs, state = apply(params, state, batch[0], key, mask, Mode.TRAIN)
        return score(outputs, batch[1])[0], state

    def evaluate(params: PyTree, state: PyTree, batch: PyTree) -> tuple[Any, Any]:
        return score(apply(params, state, batch[0], jax.random.key(0), None, checking)[0], batch[1])

    def evaluate_apart(params: PyTree, state: PyTree, batch: PyTree) -> tuple[Any, Any]:
        assert eval_loss
        outputs, _ = apply(params, state, batch[0], jax.random.key(0), None, checking)
        return _custom_loss(eval_loss, outputs, batch[1])[0], score(outputs, batch[1])[1]

    return Model(init, train, evaluate_apart if eval_loss else evaluate, paddable=False)


class CrossEntropy:
    """The loss and accuracy of each example, for pairs whose targets are integer labels.

    A label out of range would be wrapped in silence, so all are checked: those of arrays when the
    logits first show the number of classes, and those of a source as they are read.
    """

    def __init__(self, data: list[PyTree]) -> None:
        targets = [sample_of(part)[1] for part in data]
        if not all(jnp.issubdtype(getattr(x, "dtype", float), jnp.integer) for x in targets):
            raise InputError("the default loss needs integer labels; for other targets, pass loss=")
        # Traced labels have no values to check.
        known = [np.asarray(x) for x in targets if not isinstance(x, jax.core.Tracer)]
        self._least = min((x.min() for x in known), default=0)
        self._largest = max((x.max() for x in known), default=0)
        self._classes = 0  # Until the logits have been seen.
        for source in (part for part in data if isinstance(part, Source)):
            source.check = self._check_read

    def __call__(self, logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        if getattr(logits, "shape", ())[:-1] != labels.shape:
            raise InputError(
                f"the default loss needs logits of shape {(*labels.shape, 'classes')}, not "
                f"{getattr(logits, 'shape', type(logits).__name__)}; pass loss= for other outputs"
            )
        self._classes = logits.shape[-1]
        if self._least < 0 or self._largest >= self._classes:
            raise InputError(
                f"the labels run from {self._least} to {self._largest}, {self._advice()}"
            )
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return _by_example(losses), _by_example(logits.argmax(-1) == labels)

    def _check_read(self, examples: PyTree, where: Where) -> None:
        if not self._classes:
            return
        labels = examples[1]
        wrong = (labels < 0) | (labels >= self._classes)
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            raise SourceError(f"{where(place[0])} has the label {labels[place]}, {self._advice()}")

    def _advice(self) -> str:
        return (
            f"but the model has {self._classes} classes; number them from 0 and give the model an "
            "output for each, or pass a loss= that masks them"
        )


def _custom_loss(loss: Loss, outputs: Any, targets: PyTree) -> tuple[jax.Array | LossTerms, None]:
    """A user's loss, averaged within each example if it has an axis for them, and no accuracy."""
    values = loss(outputs, targets)
    if isinstance(values, LossTerms):
        return LossTerms(_averaged(values.main, targets), jnp.mean(values.auxiliary)), None
    return _averaged(values, targets), None


def _averaged(values: Any, targets: PyTree) -> jax.Array:
    if not isinstance(values, jax.Array):
        raise InputError(
            f"loss(outputs, targets) must return an array or LossTerms, not {type(values).__name__}"
        )
    has_examples = values.shape[:1] == (count_examples(targets),)
    return _by_example(values) if has_examples else values.mean()


def _by_example(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1).mean(1)
