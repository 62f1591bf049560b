"""Finds the source of a NaN or an infinity, where that is not a learning rate that is too high."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.core.run import Run, Status
from cbs_jax.engine import loop, step
from cbs_jax.engine.control import unchecked
from cbs_jax.engine.evaluation import EVAL_BATCH_SIZE, eval_batch_size
from cbs_jax.engine.gradient import loss_and_gradient
from cbs_jax.errors import InputError
from cbs_jax.problem.model import PyTree
from cbs_jax.problem.sources import Source, count_examples
from cbs_jax.store.fingerprints import HASHED_BYTES
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.plan import make_width

_BLOCK_BYTES = 2**24
# How many batches of suspect examples are tried before training.
_TRIALS = 8
# How many batches of the smallest size are tried after every run has diverged.
_SMALL_BATCHES = 256


def check_data(design: Design) -> None:
    """Refuses data with a NaN or an infinity that reaches the loss. A loss may well mask them."""
    for name, data in _data_sets(design):
        size = _trial_size(design, data)
        for path, leaf in jax.tree.leaves_with_path(data):
            bad = _rows_not_finite(leaf)
            if not len(bad):
                continue
            # A mean over none but masked examples could be 0/0, so each batch has others too.
            clean = np.setdiff1d(np.arange(min(len(leaf), len(bad) + size)), bad)[: size // 2]
            parts = np.array_split(bad, -(-len(bad) // (size - len(clean))))[:_TRIALS]
            is_finite = _finite_at_start(design, gradient=name == "data")
            if not all(is_finite(data, np.resize(np.append(clean, x), size)) for x in parts):
                raise InputError(
                    f"{name}{jax.tree_util.keystr(path)} has a NaN or an infinity in {len(bad):,} "
                    f"of its examples, first in number {bad[0]}, and the loss or its gradient is "
                    "not finite on them; drop or mend those examples"
                )


def check_initial_loss(design: Design) -> None:
    """For a scan in which every run diverged: raises if the loss was never finite to begin with."""
    advice = "before any update, so the learning rate is not the cause; check the data and the loss"
    is_finite = _finite_at_start(design, gradient=False)
    for name, data in _data_sets(design):
        n = count_examples(data)
        batch_size = _trial_size(design, data)
        least = design.options.all_sizes[0]
        # A mean over unmasked examples can be 0/0 in a small batch, and in no larger one.
        small = (
            range(0, min(n - least + 1, _SMALL_BATCHES * least), least) if name == "data" else ()
        )
        spans = [
            (first, batch_size) for first in (*range(0, n - batch_size, batch_size), n - batch_size)
        ]
        for first, size in (*spans, *((first, least) for first in small)):
            if not is_finite(data, np.arange(first, first + size)):
                is_sample = isinstance(getattr(design.problem, name), Source)
                which = "some examples" if is_sample else f"examples {first} to {first + size - 1}"
                raise InputError(f"the loss on {which} of {name} is not finite {advice}")
    data = design.data.train
    if not _finite_at_start(design, gradient=True)(data, np.arange(_trial_size(design, data))):
        raise InputError(f"the gradient of the loss is not finite {advice}")


def raise_at_source(design: Design, run: Run, *, nans: bool, infs: bool) -> NoReturn:
    """Raises at the operation where a run diverged, as `jax.debug_nans` does for a function.

    A run of one size on arrays is trained again, its last two steps one operation at a time.
    """
    task = design.task
    start = design.start(run)
    size = design.stage(run, int(run.steps) - 1)[1].batch_size
    found = FloatingPointError(
        f"the loss of {run.label} at b = {size}, seed {run.seed}, was not finite at step "
        f"{run.steps}"
    )
    if isinstance(design.problem.data, Source) or run.ramp:
        raise found
    data = jax.tree.map(jnp.asarray, design.data)
    padded = design.options.sampling == "epochs"
    microbatch = design.options.microbatch_size or math.inf
    width = make_width(run.batch_size, padded, microbatch, task.model.paddable)
    choice = jax.tree.map(jnp.asarray, start.choice)
    with jax.set_mesh(design.mesh):
        advance = jax.jit(
            lambda lane, data, gradients: loop.advance(task, lane, data, [width], 0, gradients)
        )
        lane = task.start(jax.random.key(start.seed), choice)
        # A bad gradient shows only in the loss of the step after it.
        for steps in range(max(int(run.steps) - 2, 0), int(run.steps)):
            while lane.training.step < steps and lane.training.status == Status.RUNNING.code:
                lane = advance(lane, data, steps - int(lane.training.step))
            with jax.debug_nans(nans), jax.debug_infs(infs):
                step.debug_step(task, lane, data, start.choice.optimizer)
    raise found


def _data_sets(design: Design) -> Iterator[tuple[str, PyTree]]:
    sets = zip(("data", "eval_data"), design.data, strict=True)
    return ((name, data) for name, data in sets if data is not None)


def _trial_size(design: Design, data: PyTree) -> int:
    """The examples to try at a time: few, since gradients are taken too."""
    asked = design.options.eval_chunk
    return eval_batch_size(count_examples(data), asked and min(asked, EVAL_BATCH_SIZE))


def _rows_not_finite(array: Any) -> np.ndarray:
    """The examples that hold a NaN or an infinity, once narrowed. A huge array is not read."""
    if not jnp.issubdtype(array.dtype, jnp.inexact) or array.nbytes > HASHED_BYTES:
        return np.empty(0, int)
    blocks = np.array_split(np.asarray(array), array.nbytes // _BLOCK_BYTES + 1)
    with np.errstate(over="ignore"):
        finite = (np.isfinite(block.astype(jnp.result_type(array), copy=False)) for block in blocks)
        return np.flatnonzero(~np.concatenate([x.all(tuple(range(1, x.ndim))) for x in finite]))


def _finite_at_start(design: Design, *, gradient: bool) -> Any:
    """A function of data and indices: whether the loss on them is finite at the initial weights."""
    model = design.task.model
    key = jax.random.key(design.options.seeds[0])
    initial = functools.cache(lambda: jax.jit(model.init)(key))

    @jax.jit
    def finite(params: PyTree, state: PyTree, batch: PyTree) -> jax.Array:
        if gradient:
            (loss, _), grads = loss_and_gradient(model, params, state, batch, key, None)
        else:
            loss = model.evaluate(params, state, batch)[0]
            grads = ()
        return jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves((loss, grads))]).all()

    def is_finite(data: PyTree, indices: np.ndarray) -> bool:
        with unchecked(), jax.set_mesh(design.mesh), np.errstate(over="ignore"):
            return bool(finite(*initial(), jax.tree.map(lambda x: x[indices], data)))

    return is_finite
