"""The statistics as an optax transformation, for anyone's training loop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbs_jax.core.statistics import Statistics
from cbs_jax.errors import InputError, check_count
from cbs_jax.optim.ramping import weight_share
from cbs_jax.optim.rules import PyTree, as_transformation
from cbs_jax.optim.trees import find_nodes, positions_in
from cbs_jax.stats.history import History
from cbs_jax.stats.noise import (
    NOISE_COLUMNS,
    GradientNoise,
    NoiseScale,
    NoiseWindow,
    Spread,
    match_noise,
    observe_noise,
)
from cbs_jax.stats.summary import summarise, summarise_layer
from cbs_jax.stats.trajectory import COLUMNS, Trajectory, observe_step, start_trajectory
from cbs_jax.stats.view import Leaves, find_moment, rule_numbers, view_of

_MAX_WINDOW = 10**6
# As the batch size: the steps have accumulated different numbers of examples.
_VARYING = -1
_MISPLACED = (
    "The batch size is unknown, and steps may count micro-batches. Give optax.MultiSteps itself as "
    "inner=, with any chain inside it, and the size of a micro-batch as batch_size=."
)


class StatisticsState(NamedTuple):
    """Arrays only, so that it can be checkpointed like any optimizer state."""

    trajectory: Trajectory
    noise: History
    spread: Spread | None  # Of the micro-batches so far, around `optax.MultiSteps`.
    # For each array of the parameters: the latest reductions, and sums of its σ² and ‖∇f‖².
    layers: PyTree
    rule: jax.Array
    batch_size: jax.Array
    inner: optax.OptState


class WindowedState(NamedTuple):
    """The state with `noise_window`. Without, it has the layout that users' checkpoints hold."""

    statistics: StatisticsState
    window: NoiseWindow


def track_statistics(
    *,
    inner: optax.GradientTransformation | optax.MultiSteps | None = None,
    batch_size: int | None = None,
    noise_window: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Records statistics of training for `get_statistics`, and changes no update.

    First in a chain it sees the gradients and the parameters. Around `inner` it also sees the
    updates and the moments. σ² needs more than one gradient a step: wrap `optax.MultiSteps`, or
    call `update(..., noise=result.noise)` with a result of `cbs_jax.value_and_grad`.

    Args:
      inner: the optimizer to wrap.
      batch_size: the examples behind each gradient that `update` gets.
      noise_window: keep the noise of so many of the latest steps, for `get_noise_scale`.

    Returns:
      An optax transformation whose updates are those of `inner`, or else the gradients.

    Examples:
      >>> optimizer, w = cbs.track_statistics(inner=cbs.sgd(0.5)), jnp.array([3.0, 4.0])
      >>> updates, state = jax.jit(optimizer.update)(w, optimizer.init(w), w)
      >>> cbs.get_statistics(state).update_norm
      2.5
    """
    if noise_window is not None and check_count("noise_window", noise_window, _MAX_WINDOW) < 2:
        raise InputError("noise_window must be at least 2 steps, to give an error")
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if not isinstance(inner, optax.GradientTransformation | optax.MultiSteps | None):
        raise InputError("inner must be an optax transformation, such as cbs_jax.adam(1e-3)")
    core = inner.inner_opt if isinstance(inner, optax.MultiSteps) else inner
    wrapped = optax.with_extra_args_support(as_transformation(inner) or optax.identity())

    def init(params: PyTree) -> StatisticsState | WindowedState:
        leaves = jax.tree.leaves(params)
        inner_state = wrapped.init(params)
        if any(map(jnp.iscomplexobj, leaves)):
            raise InputError(
                "the statistics need real parameters; wrap track_statistics(...) in "
                "optax.contrib.split_real_and_imaginary"
            )
        guarded = batch_size and isinstance(inner_state, optax.ApplyIfFiniteState)
        accumulates = isinstance(
            inner_state.inner_state if guarded else inner_state, optax.MultiStepsState
        )
        state = StatisticsState(
            trajectory=start_trajectory(leaves, with_m=inner is not None),
            noise=History.empty(len(NOISE_COLUMNS)),
            spread=Spread.empty(leaves) if accumulates else None,
            layers=jax.tree.map(lambda _: jnp.zeros(len(COLUMNS), float), params),
            rule=jnp.array(rule_numbers(core), float),
            batch_size=jnp.zeros((), jnp.int32),
            inner=inner_state,
        )
        return WindowedState(state, NoiseWindow.empty(noise_window)) if noise_window else state

    def update(
        grads: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        noise: GradientNoise | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, StatisticsState | WindowedState]:
        if not isinstance(noise, GradientNoise | None):
            raise InputError("noise= takes the `noise` of a result of cbs_jax.value_and_grad")
        state, window = state if noise_window else (state, None)
        updates, inner_state = wrapped.update(grads, state.inner, params, **extra_args)
        gradient = jax.tree.leaves(grads)
        if not gradient:
            state = state._replace(inner=inner_state)
            return updates, WindowedState(state, window) if window else state
        noise = noise and match_noise(noise, grads)
        examples = noise.parts * noise.examples if noise else batch_size or 0
        spread = state.spread
        core_state = inner_state
        stepped = jnp.array(True)
        if spread is not None:
            before, after = find_nodes([state.inner, inner_state], optax.MultiStepsState)
            stepped = after.gradient_step > before.gradient_step
            core_state = after.inner_opt_state
            # MultiSteps may refuse a micro-batch.
            accepted = stepped | (after.mini_step > before.mini_step)
            share = weight_share(after, extra_args.get("weight"))
            if share is None:
                added = spread.add(gradient, before.mini_step == 0)
            else:
                added = spread.add_weighted(gradient, before.mini_step == 0, share)
            spread = optax.tree.where(accepted, added, spread)
            if noise is None and batch_size is not None:
                noise = spread.noise(batch_size)
            gradient = spread.mean
            examples = examples * spread.parts
            is_constant = (state.batch_size == 0) | (state.batch_size == examples)
            examples = jnp.where(is_constant, examples, _VARYING)

        view = view_of(core, core_state, jax.tree.unflatten(jax.tree.structure(grads), gradient))
        moves = None if inner is None else jax.tree.leaves(updates)
        position = None if params is None else _leaves_like(params, grads)
        if position and moves:
            position = optax.apply_updates(position, moves)
        trajectory, latest = observe_step(
            state.trajectory, gradient, position, moves, view, stepped
        )
        # H is that of a whole step only after its last micro-batch.
        kept = trajectory.steps > state.trajectory.steps
        rows, structure = jax.tree.flatten(state.layers)
        layers = jnp.stack(rows)
        latest = jnp.where(kept, latest, layers[:, :-2])
        sums = layers[:, -2:]
        history = state.noise
        if noise is not None:
            frozen = _find_frozen(state.trajectory, latest, moves, position)
            restart = kept & frozen.newly_found
            weight = kept & frozen.known
            history, sums = jax.tree.map(lambda x: x * ~restart, (history, sums))
            history, parts = observe_noise(
                history, trajectory.steps, noise, view, weight, ~frozen.arrays
            )
            sums += parts
            window = window and window.add(parts.sum(0), restart)
        state = StatisticsState(
            trajectory=trajectory,
            noise=history,
            spread=spread,
            layers=jax.tree.unflatten(structure, list(jnp.hstack([latest, sums]))),
            rule=state.rule,
            batch_size=jnp.where(kept, examples, state.batch_size),
            inner=inner_state,
        )
        return updates, WindowedState(state, window) if window else state

    return optax.GradientTransformationExtraArgs(init, update)


class _Frozen(NamedTuple):
    arrays: jax.Array  # A flag for each.
    known: jax.Array  # Whether this step can tell.
    newly_found: jax.Array


def _find_frozen(
    before: Trajectory, layers: jax.Array, moves: Leaves | None, position: Leaves | None
) -> _Frozen:
    """Which arrays are not being trained, going by the latest step.

    A frozen array is one that stands still while others move. Until any moves, as at the start of
    a warm-up, all count; those estimates are dropped if some array then proves to be frozen.
    """
    column = COLUMNS.index("u·u" if moves else "x·x" if position else "g·g")
    moving = layers[:, column] > 0
    has_moved = before.extremes[column] > 0
    arrays = ~moving & moving.any()
    return _Frozen(arrays, moving.any() | ~has_moved, ~has_moved & arrays.any())


def _leaves_like(params: PyTree, like: PyTree) -> Leaves:
    """The leaves of `params` that `like` has. An Equinox model holds more than its arrays."""
    leaves = jax.tree.leaves(params)
    try:
        return [leaves[i] for i in positions_in(params, like)]
    except (ValueError, TypeError):
        raise InputError("params must have the structure of the parameters being trained") from None


def get_noise_scale(opt_state: optax.OptState) -> NoiseScale:
    """The current noise scale σ²/‖∇f‖², with its error and a lower bound. It works under `jit`.

    Args:
      opt_state: an optimizer state that holds `track_statistics(noise_window=...)`.

    Returns:
      `value`, `error` and `lower_bound`, over the latest `noise_window` steps that measured noise.
      While ‖∇f‖² cannot be told from 0, the first two are NaN.

    Examples:
      >>> state = cbs.track_statistics(noise_window=100).init(jnp.ones(2))
      >>> print(jax.jit(cbs.get_noise_scale)(state).value)  # No step has measured noise yet.
      nan
    """
    found = find_nodes(opt_state, WindowedState)
    if len(found) != 1:
        raise InputError(
            f"this state holds {len(found)} windows of noise; put "
            "track_statistics(noise_window=100) in the optimizer once"
        )
    window: NoiseWindow = _plain_arrays(found[0].window)
    return window.noise_scale()


def _plain_arrays(tree: PyTree) -> PyTree:
    """NNX keeps each array in a variable."""
    return jax.tree.map(
        lambda x: jax.tree.leaves(x)[0], tree, is_leaf=lambda x: hasattr(x, "get_value")
    )


def get_statistics(
    opt_state: optax.OptState, params: PyTree = None, *, reference: PyTree = None
) -> Statistics:
    """Reads the state of `track_statistics`, wherever it is in `opt_state`. Call it outside `jit`.

    Args:
      opt_state: an optimizer state, or the `opt_state` of an `nnx.Optimizer`.
      params: the current parameters. Without them, all that depends on a point θ is None.
      reference: the theorem's θ; `params` by default.

    Returns:
      The statistics so far, as plain numbers.

    Examples:
      >>> optimizer, w = cbs.track_statistics(inner=cbs.sgd(0.5)), jnp.array([3.0, 4.0])
      >>> updates, state = jax.jit(optimizer.update)(w, optimizer.init(w), w)
      >>> cbs.get_statistics(state, w + updates).initial_distance
      2.5
    """
    found = find_nodes(opt_state, StatisticsState)
    if len(found) != 1:
        raise InputError(
            f"this state holds {len(found)} sets of statistics; put track_statistics() in the "
            "optimizer once, or pass the part of the state that holds one"
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(found)):
        raise InputError("get_statistics returns plain numbers; call it outside jit")
    if reference is not None and params is None:
        raise InputError("a reference point also needs params, the current parameters")
    state = _plain_arrays(found[0])
    if state.rule.ndim > 1:
        raise InputError("this state has a leading axis of runs or devices; index one of them")

    total = float(np.sum(state.noise.weights))
    layers = {
        jax.tree_util.keystr(path, simple=True, separator="/"): summarise_layer(
            row, state.trajectory, start.size, total
        )
        for (path, row), start in zip(
            jax.tree.leaves_with_path(state.layers), state.trajectory.start, strict=True
        )
    }
    statistics = summarise(
        state.trajectory,
        state.noise,
        rule=state.rule,
        batch_size=max(int(state.batch_size), 0) or None,
        params=None if params is None else _leaves_like(params, state.layers),
        reference=None if reference is None else _leaves_like(reference, state.layers),
        m=find_moment(state.inner, state.trajectory.start, ("m",)) or [],
        layers=layers,
        accumulates=state.spread is not None,
    )
    around = [tuple(node) for node in find_nodes(opt_state, optax.MultiStepsState)]
    is_inside = total > 0 and find_nodes(around, StatisticsState)
    if is_inside or (state.spread is None and find_nodes(state.inner, optax.MultiStepsState)):
        notes = (*statistics.notes, _MISPLACED)
        return dataclasses.replace(statistics, batch_size=None, notes=notes)
    return statistics
